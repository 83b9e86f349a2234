//! The cookies that servers set during one download (RFC 6265). None is stored.

use std::net::IpAddr;

use cookie::Cookie;
use cookie::time::OffsetDateTime;

use super::{Response, Url};

/// The least that RFC 6265, section 6.1, asks for. The oldest cookie makes room for a new one.
const MAX_COOKIES: usize = 50;
const MAX_LEN: usize = 4096;

#[derive(Default)]
pub struct Cookies(Vec<Stored>);

struct Stored {
    name: String,
    value: String,
    domain: String,
    /// It goes to the hosts below `domain` too.
    has_subdomains: bool,
    path: String,
    is_secure: bool,
}

impl Cookies {
    /// Takes those of a response from `url`.
    pub fn store(&mut self, url: &Url, response: &Response) {
        let lines = response.all("Set-Cookie").filter_map(|line| str::from_utf8(line).ok());
        lines.for_each(|line| self.set(url, line));
    }

    fn set(&mut self, url: &Url, line: &str) {
        let is_sound = line.len() <= MAX_LEN && !line.contains(char::is_control);
        let Some(cookie) = Cookie::parse(line).ok().filter(|_| is_sound) else { return };
        let domain = cookie.domain().map(str::to_ascii_lowercase);
        let is_allowed = |domain: &String| {
            domain == url.host() || (domain.contains('.') && is_below(url.host(), domain))
        };
        if !domain.as_ref().is_none_or(is_allowed) {
            return;
        }
        let directory = url.path().rsplit_once('/').map_or("", |(directory, _)| directory);
        let path = cookie.path().filter(|path| path.starts_with('/')).unwrap_or(directory);
        let new = Stored {
            name: cookie.name().into(),
            value: cookie.value().into(),
            has_subdomains: domain.is_some(),
            domain: domain.unwrap_or_else(|| url.host().into()),
            path: path.trim_end_matches('/').into(),
            is_secure: cookie.secure() == Some(true),
        };
        self.0.retain(|old| {
            (&old.name, &old.domain, &old.path) != (&new.name, &new.domain, &new.path)
        });
        let has_expired = match cookie.max_age() {
            Some(age) => !age.is_positive(),
            None => cookie.expires_datetime().is_some_and(|end| end < OffsetDateTime::now_utc()),
        };
        self.0.extend((!has_expired).then_some(new));
        self.0.drain(..self.0.len().saturating_sub(MAX_COOKIES));
    }

    /// Each `name=value` that a request for `url` carries.
    pub fn pairs(&self, url: &Url) -> Vec<String> {
        let applies = |cookie: &&Stored| {
            let rest = url.path().strip_prefix(&cookie.path);
            let is_subdomain = cookie.has_subdomains && is_below(url.host(), &cookie.domain);
            (cookie.domain == url.host() || is_subdomain)
                && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
                && (url.is_https() || !cookie.is_secure)
        };
        self.0
            .iter()
            .filter(applies)
            .map(|cookie| format!("{}={}", cookie.name, cookie.value))
            .collect()
    }
}

fn is_below(host: &str, domain: &str) -> bool {
    host.parse::<IpAddr>().is_err() && host.strip_suffix(domain).is_some_and(|s| s.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_goes_only_where_its_server_may_send_it() {
        let mut cookies = Cookies::default();
        for line in [
            "host=1; Path=/",
            "wide=2; Domain=.A.test; Path=/",
            "here=3",
            "secret=4; Secure; Path=/",
            "foreign=5; Domain=b.test; Path=/",
            "top=6; Domain=test; Path=/",
            "gone=7; Path=/",
            "gone=; Path=/; Max-Age=0",
            "forged=8\r\nX: y",
        ] {
            cookies.set(&"https://www.a.test/dir/f".parse().unwrap(), line);
        }
        for (url, sent) in [
            ("https://www.a.test/dir/g", "host=1; wide=2; here=3; secret=4"),
            ("http://www.a.test/directory", "host=1; wide=2"),
            ("https://cdn.a.test/dir/g", "wide=2"),
            ("https://nota.test/", ""),
            ("https://b.test/", ""),
        ] {
            assert_eq!(cookies.pairs(&url.parse().unwrap()).join("; "), sent, "{url}");
        }
    }
}
