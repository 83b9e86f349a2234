//! The gateway's settings that have a syntax: upstreams, rules for request fields, and rates.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use super::rules::HeaderRule;
use crate::base::units::Time;
use crate::daemon::upstream::Target;
use crate::net::Endpoint;

crate::base::units::deserialize_by_parsing!(ProxyRule, AuthServer, RequestRule, RequestRate);

/// Each scheme, whether it is secure, and whether it is HTTP/2.
const SCHEMES: [(&str, bool, bool); 6] = [
    ("http", false, false),
    ("https", true, false),
    ("h2c", false, true),
    ("h2", true, true),
    ("grpc", false, true),
    ("grpcs", true, true),
];

/// `SCHEME://HOST[:PORT][/PATH]` or `[SCHEME://]unix:SOCKET[:/PATH]`, then `,weight=N`, `,max=N` and
/// `,backup`.
#[derive(Clone, Debug)]
pub struct UpstreamUrl {
    pub target: Target,
    pub is_secure: bool,
    pub is_http2: bool,
    /// As it was written; empty if the URL has none.
    pub path: String,
    pub is_backup: bool,
}

impl FromStr for UpstreamUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |why: &str| format!("{:?} is not an upstream: {why}", text.trim());
        // As it may be copied from nginx.
        let mut parts = text.trim().trim_end_matches(';').split(',').map(str::trim);
        let url = parts.next().unwrap_or_default();
        let is_unix = |url: &str| url.get(..5).is_some_and(|it| it.eq_ignore_ascii_case("unix:"));
        let (scheme, rest) = match url.split_once("://") {
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
                ("http", &*format!("unix:{path}"))
            }
            Some(pair) => pair,
            None if is_unix(url) => ("http", url),
            None => return Err(wrong("write it like http://127.0.0.1:3000 or unix:/run/app.sock")),
        };
        let known = SCHEMES.iter().find(|(name, ..)| name.eq_ignore_ascii_case(scheme));
        let &(_, is_secure, is_http2) =
            known.ok_or_else(|| wrong("use http, https, h2c, h2, grpc or grpcs"))?;
        let (address, path) = if is_unix(rest) {
            let (socket, path) = rest[5..].split_once(':').unwrap_or((&rest[5..], ""));
            (format!("unix:{socket}"), path)
        } else {
            let (host, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            if host.contains('@') {
                return Err("an upstream's URL cannot hold a password \
                            (set Authorization with proxy-header)"
                    .into());
            } else if host.is_empty() || !pagepass_http::http1::is_authority(host.as_bytes()) {
                return Err(wrong("it names no host"));
            }
            let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
            let usual = if is_secure { ":443" } else { ":80" };
            (format!("{}{}", host.to_ascii_lowercase(), if has_port { "" } else { usual }), path)
        };
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"?#$".contains(&byte);
        if !path.bytes().all(is_plain) || !(path.is_empty() || path.starts_with('/')) {
            return Err(wrong("its path must be plain, with no query or variable"));
        }
        let (backup, counts): (Vec<_>, Vec<_>) =
            parts.partition(|part| part.eq_ignore_ascii_case("backup"));
        let target: Target =
            [&*address].into_iter().chain(counts).collect::<Vec<_>>().join(",").parse()?;
        if matches!(target.endpoint, Endpoint::Tcp { port: 0, .. }) {
            return Err(wrong("give the real port, not 0"));
        }
        Ok(Self { target, is_secure, is_http2, path: path.into(), is_backup: !backup.is_empty() })
    }
}

/// `[/PATH=]URL`.
#[derive(Clone, Debug)]
pub struct ProxyRule {
    /// Below its site's own path; empty for that itself.
    pub below: String,
    pub url: UpstreamUrl,
}

impl FromStr for ProxyRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pair = text.split_once('=').filter(|(path, _)| !path.contains(':'));
        let (path, url) = pair.unwrap_or(("", text));
        // Other servers write a prefix as `/api/*`.
        let below = path.trim().trim_end_matches('*').trim_matches('/');
        if below.contains(['*', '?', '~', '^', ' ']) {
            return Err(format!("{path:?} is not a prefix (write it like /api, with no pattern)"));
        }
        Ok(Self { below: below.into(), url: url.parse()? })
    }
}

/// A URL, or `off` for a site inside one that has it.
#[derive(Clone, Debug)]
pub struct AuthServer(pub Option<UpstreamUrl>);

impl FromStr for AuthServer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_off = text.trim().eq_ignore_ascii_case("off");
        (!is_off).then(|| text.parse()).transpose().map(Self)
    }
}

/// `[GLOB] Name: value`, for requests to an upstream.
#[derive(Clone, Debug)]
pub struct RequestRule(pub HeaderRule);

/// What a request rule's value may name.
#[derive(Clone, Copy)]
pub enum Variable {
    Client,
    Host,
    Authority,
    Scheme,
    Target,
    User,
    RequestId,
    Upstream,
}

/// The names are nginx's.
const VARIABLES: [(&str, Variable); 8] = [
    ("remote_addr", Variable::Client),
    ("host", Variable::Host),
    ("http_host", Variable::Authority),
    ("scheme", Variable::Scheme),
    ("request_uri", Variable::Target),
    ("remote_user", Variable::User),
    ("request_id", Variable::RequestId),
    ("proxy_host", Variable::Upstream),
];

impl RequestRule {
    /// The value as text and the variable that follows it. `Err` holds an unknown one's name.
    pub fn parts(&self) -> impl Iterator<Item = (&str, Option<Result<Variable, &str>>)> {
        let is_name = |c: char| c.is_ascii_lowercase() || c == '_';
        let mut rest = Some(&*self.0.value);
        std::iter::from_fn(move || {
            let text = rest.take()?;
            let mut starts = text.match_indices('$').map(|(at, _)| at);
            let Some(at) = starts.find(|at| text[at + 1..].starts_with(is_name)) else {
                return Some((text, None));
            };
            let after = &text[at + 1..];
            let (name, after) = after.split_at(after.find(|c| !is_name(c)).unwrap_or(after.len()));
            rest = Some(after);
            let known = VARIABLES.iter().find(|(known, _)| *known == name);
            Some((&text[..at], Some(known.map(|&(_, variable)| variable).ok_or(name))))
        })
    }
}

impl FromStr for RequestRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = Self(HeaderRule::parse(text)?);
        let name = &rule.0.name;
        if !pagepass_http::hop::is_end_to_end(name.as_bytes())
            || name.eq_ignore_ascii_case("expect")
        {
            return Err(format!(
                "pagepass sets {name} itself, for WebSockets too (leave the rule out)"
            ));
        }
        if let Some(unknown) = rule.parts().find_map(|(_, variable)| variable?.err()) {
            let known = VARIABLES.map(|(name, _)| format!("${name}")).join(", ");
            return Err(format!(
                "there is no variable ${unknown} (use {known}; X-Forwarded-For needs no rule)"
            ));
        }
        Ok(rule)
    }
}

/// `10/s`, `100/m` or `5/10s`; 0 is no limit.
#[derive(Clone, Copy, Debug)]
pub struct RequestRate(pub Option<(NonZeroU32, Duration)>);

impl FromStr for RequestRate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (count, period) = text.split_once('/').unwrap_or((text, "s"));
        let (count, period) = (count.trim().trim_end_matches(['r', 'R']), period.trim());
        let one = if period.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
        match (count.parse(), format!("{one}{period}").parse()) {
            (Ok(count), Ok(Time(period))) if (1..=86_400).contains(&period.as_secs()) => {
                Ok(Self(NonZeroU32::new(count).map(|count| (count, period))))
            }
            _ => Err(format!("{text:?} is not a rate of requests (write it like 10/s or 100/m)")),
        }
    }
}
