//! `http_proxy`, `https_proxy` and `no_proxy`.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Url, invalid};

pub struct Proxies {
    /// A malformed setting is an error only for a request that would use it.
    http: Option<Result<Url, String>>,
    https: Option<Result<Url, String>>,
    exempt: Vec<String>,
}

impl Proxies {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[&'static str]| {
            names
                .iter()
                .find_map(|&name| Some((name, variable(name).filter(|set| !set.is_empty())?)))
        };
        let proxy = |names| {
            let (name, value) = first(names)?;
            let scheme = if value.contains("://") { "" } else { "http://" };
            let url = format!("{scheme}{value}").parse().ok().filter(|url: &Url| !url.is_https());
            Some(url.ok_or_else(|| format!("{name} is not of the form http://HOST:PORT")))
        };
        let exempt = first(&["no_proxy", "NO_PROXY"]).unwrap_or_default().1.to_ascii_lowercase();
        Self {
            // Not HTTP_PROXY: under CGI, a request's `Proxy` field would set it.
            http: proxy(&["http_proxy", "all_proxy", "ALL_PROXY"]),
            https: proxy(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
            exempt: exempt.split([',', ' ']).filter(|s| !s.is_empty()).map(Into::into).collect(),
        }
    }

    /// The proxy for `url`. This machine itself is always reached directly.
    pub fn find(&self, url: &Url) -> io::Result<Option<&Url>> {
        let (host, address) = (url.host(), url.host().parse::<IpAddr>().ok());
        let is_host = |entry: &str| match (address, entry.parse::<IpNet>()) {
            (Some(address), Ok(network)) => network.contains(&address),
            _ => {
                let domain = entry.trim_start_matches(['*', '.', '[']).trim_end_matches(']');
                let below = host.strip_suffix(domain);
                entry == "*" || below.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }
        };
        let port = format!(":{}", url.port());
        let is_exempt =
            |entry: &String| is_host(entry) || entry.strip_suffix(&port).is_some_and(is_host);
        let is_local = host == "localhost" || address.is_some_and(|address| address.is_loopback());
        match if url.is_https() { &self.https } else { &self.http } {
            Some(proxy) if !is_local && !self.exempt.iter().any(is_exempt) => {
                proxy.as_ref().map(Some).map_err(invalid)
            }
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exempt_hosts_are_reached_directly() {
        let proxies = Proxies::new(|name| match name {
            "http_proxy" => Some("proxy.test:3128".into()),
            "HTTPS_PROXY" => Some("socks5://proxy.test".into()),
            "NO_PROXY" => Some(".Inside.test, 192.0.2.0/24,one.test:81,[2001:db8::1]:81".into()),
            _ => None,
        });
        let port = |url: &str| proxies.find(&url.parse().unwrap()).map(|url| url.map(Url::port));
        for direct in ["inside.test", "a.inside.test", "192.0.2.7", "localhost", "[::1]"] {
            assert_eq!(port(&format!("https://{direct}/")).unwrap(), None, "{direct}");
        }
        for host in ["one.test", "[2001:db8::1]"] {
            assert_eq!(port(&format!("http://{host}:81/")).unwrap(), None);
            assert_eq!(port(&format!("http://{host}:82/")).unwrap(), Some(3128));
        }
        assert_eq!(port("http://notinside.test/").unwrap(), Some(3128));
        assert!(port("https://a.test/").unwrap_err().to_string().contains("HTTPS_PROXY"));
    }
}
