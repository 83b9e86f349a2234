//! The store's settings that have a syntax.

use std::str::FromStr;

use super::rules::PathGlob;
use crate::base::units::Time;
use crate::net::http::Url;

crate::base::units::deserialize_by_parsing!(LifetimeRule, FollowedHost);

/// `[GLOB] TIME`.
#[derive(Clone, Debug)]
pub struct LifetimeRule {
    glob: Option<PathGlob>,
    seconds: u64,
}

impl FromStr for LifetimeRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (glob, time) = text.rsplit_once([' ', '\t', '=']).unwrap_or(("", text));
        let Ok(Time(time)) = time.parse() else {
            return Err(format!("{text:?} is not a lifetime (write it like '*.deb 30d' or 10m)"));
        };
        let glob = Some(glob.trim_end_matches([' ', '\t', '='])).filter(|glob| !glob.is_empty());
        Ok(Self { glob: glob.map(str::parse).transpose()?, seconds: time.as_secs() })
    }
}

impl LifetimeRule {
    pub fn seconds_for(&self, path: &[u8]) -> Option<u64> {
        self.glob.as_ref().is_none_or(|glob| glob.matches(path)).then_some(self.seconds)
    }
}

/// `[SCHEME://][*.]HOST[:PORT]`.
#[derive(Clone, Debug)]
pub struct FollowedHost {
    host: String,
    is_wild: bool,
    /// Without one, the usual port of the redirect's scheme.
    port: Option<u16>,
    needs_tls: bool,
}

impl FromStr for FollowedHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let (scheme, rest) = lower.split_once("://").unwrap_or(("http", &lower));
        let (name, is_wild) = rest.strip_prefix("*.").map_or((rest, false), |name| (name, true));
        let url = format!("{scheme}://{name}/").parse::<Url>().ok();
        let Some(url) = url.filter(|_| !name.contains(['/', '*', '@', '?', '#', ','])) else {
            return Err(format!(
                "{text:?} is not a host (write it like cdn.example.org or *.example.org)"
            ));
        };
        let has_port = name.rsplit(']').next().is_some_and(|end| end.contains(':'));
        let port = has_port.then_some(url.port());
        Ok(Self { host: url.host().into(), is_wild, port, needs_tls: url.is_https() })
    }
}

impl FollowedHost {
    pub fn covers(&self, url: &Url) -> bool {
        let start = url.host().strip_suffix(&self.host);
        let usual = if url.is_https() { 443 } else { 80 };
        start.is_some_and(|it| if self.is_wild { it.ends_with('.') } else { it.is_empty() })
            && url.port() == self.port.unwrap_or(usual)
            && (url.is_https() || !self.needs_tls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_followed_host_covers_only_its_names_and_port() {
        let covers = |rule: &str, url: &str| {
            rule.parse::<FollowedHost>().unwrap().covers(&url.parse().unwrap())
        };
        assert!(covers(" CDN.example.org ", "https://cdn.example.org/a"));
        assert!(covers("*.example.org", "http://a.b.example.org/"));
        assert!(covers("example.org:81", "http://example.org:81/"));
        assert!(!covers("*.example.org", "https://badexample.org/"));
        assert!(!covers("example.org", "https://a.example.org/"));
        assert!(!covers("example.org", "https://example.org:22/"));
        assert!(!covers("https://example.org/", "http://example.org/"));
        assert!(["*", "", "a/b", "ftp://a"].iter().all(|it| it.parse::<FollowedHost>().is_err()));
    }
}
