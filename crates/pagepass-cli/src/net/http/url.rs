//! `http` and `https` URLs, as people paste them and as servers redirect to them.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use fluent_uri::{Uri, UriRef};

/// Far above a signed URL of any object store.
const MAX_LEN: usize = 32 << 10;

/// Displays without its password and its query, which often holds a signature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    uri: Uri<String>,
    https: bool,
    /// In lower case, and an IPv6 address in brackets.
    host: String,
    port: u16,
    target: String,
}

impl Url {
    /// Where `reference` leads from here. A user and password stay only with the same authority.
    pub fn join(&self, reference: &[u8]) -> Result<Self, String> {
        Self::new(parse(reference)?.resolve_against(&self.uri).map_err(|error| error.to_string())?)
    }

    fn new(uri: Uri<String>) -> Result<Self, String> {
        let https = match uri.scheme().as_str().to_ascii_lowercase().as_str() {
            "http" => false,
            "https" => true,
            other => return Err(format!("its scheme is {other}, not http or https")),
        };
        let authority = uri.authority().filter(|authority| !authority.host().is_empty());
        let authority = authority.ok_or("it names no host")?;
        let host = authority.host().to_ascii_lowercase();
        if host.contains('%') {
            return Err("its host is not plain ASCII (use the xn-- form)".into());
        }
        let port = authority.port_to_u16().map_err(|_| "its port is above 65535")?;
        let port = port.unwrap_or(if https { 443 } else { 80 });
        let mut target = if uri.path().is_empty() { "/" } else { uri.path().as_str() }.to_owned();
        if let Some(query) = uri.query() {
            target = format!("{target}?{query}");
        }
        Ok(Self { uri, https, host, port, target })
    }

    pub fn is_https(&self) -> bool {
        self.https
    }

    /// The name or address, without brackets.
    pub fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn host_and_port(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// The value of `Host`.
    pub fn authority(&self) -> String {
        match (self.https, self.port) {
            (false, 80) | (true, 443) => self.host.clone(),
            _ => self.host_and_port(),
        }
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", if self.https { "https" } else { "http" }, self.authority())
    }

    pub fn same_origin(&self, other: &Self) -> bool {
        (self.https, &self.host, self.port) == (other.https, &other.host, other.port)
    }

    /// Whether this is the server of `typed`, or the same reached by HTTPS instead of HTTP.
    pub fn may_get_secrets_of(&self, typed: &Self) -> bool {
        let is_upgrade = (typed.https, typed.port, self.https, self.port) == (false, 80, true, 443);
        self.same_origin(typed) || (is_upgrade && self.host == typed.host)
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    /// The path and the query.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// The last name in the path, decoded. It may be empty, or hold any byte.
    pub fn last_segment(&self) -> Vec<u8> {
        let last = self.uri.path().split('/').next_back();
        last.map(|segment| segment.decode().to_bytes().into_owned()).unwrap_or_default()
    }

    /// The value of `Authorization` for a `user:password@`.
    pub fn credentials(&self) -> Option<String> {
        let userinfo = self.uri.authority()?.userinfo()?;
        let mut pair = userinfo.decode().to_bytes().into_owned();
        if !userinfo.as_str().contains(':') {
            pair.push(b':');
        }
        Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::try_from(text.as_bytes())
    }
}

impl TryFrom<&[u8]> for Url {
    type Error = String;

    fn try_from(text: &[u8]) -> Result<Self, String> {
        Self::new(
            parse(text)?.try_into().map_err(|_| "it does not start with http:// or https://")?,
        )
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin(), self.uri.path())
    }
}

/// Escapes what a browser would, such as spaces, and drops the fragment.
fn parse(text: &[u8]) -> Result<UriRef<String>, String> {
    if text.len() > MAX_LEN {
        return Err("it is over 32 KiB".into());
    }
    let text = text.trim_ascii().split(|&byte| byte == b'#').next().unwrap_or_default();
    let is_delimiter = |byte: &u8| b"/?".contains(byte);
    let authority = match text.iter().position(is_delimiter) {
        Some(at) if text[at..].starts_with(b"//") => {
            let rest = &text[at + 2..];
            at + 2..at + 2 + rest.iter().position(is_delimiter).unwrap_or(rest.len())
        }
        _ => 0..0,
    };
    let last_at = authority.clone().rfind(|&at| text[at] == b'@');

    let mut escaped = String::with_capacity(text.len());
    for (at, &byte) in text.iter().enumerate() {
        let stays = match byte {
            b'%' => {
                text.get(at + 1..at + 3).is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit))
            }
            b'[' | b']' => authority.contains(&at) && Some(at) > last_at,
            b'@' => !authority.contains(&at) || Some(at) == last_at,
            _ => byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=:/?".contains(&byte),
        };
        if stays { escaped.push(byte.into()) } else { escaped += &format!("%{byte:02X}") }
    }
    UriRef::parse(escaped).map_err(|_| "its host or port is malformed".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    #[test]
    fn what_people_paste_is_escaped_once() {
        let pasted = url(" HTTPS://Example.TEST:443/a b/é%20[1]100%?q=x y\r\nZ: 1#part\n");
        assert_eq!(pasted.origin(), "https://example.test");
        assert_eq!(pasted.target(), "/a%20b/%C3%A9%20%5B1%5D100%25?q=x%20y%0D%0AZ:%201");
        assert_eq!(pasted.last_segment(), "é [1]100%".as_bytes());
        let bare = url("http://[::1]:81?x");
        assert_eq!((bare.host(), &*bare.authority(), bare.target()), ("::1", "[::1]:81", "/?x"));
        for wrong in
            ["ftp://a/", "http:///a", "http://a:99999/", "http://é.test/", "a/b", "http://a:b/"]
        {
            assert!(wrong.parse::<Url>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn secrets_are_not_shown_and_do_not_follow_to_another_host() {
        let secret = url("http://me:p@ss@a.test/dir/file?signature=1");
        assert_eq!(secret.to_string(), "http://a.test/dir/file");
        assert_eq!(secret.credentials().unwrap(), "Basic bWU6cEBzcw==");
        let near = secret.join(b"../other file").unwrap();
        assert_eq!((near.target(), near.credentials()), ("/other%20file", secret.credentials()));
        assert_eq!(secret.join(b"//b.test/x").unwrap().credentials(), None);
    }
}
