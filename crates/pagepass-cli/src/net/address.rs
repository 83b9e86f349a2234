use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use rustix::net::{SocketAddrAny, SocketAddrUnix};

use crate::base::units::deserialize_by_parsing;

/// Where to listen: `8080` (loopback), `:8080` (every address), `host:8080`, `[::1]:8080`, or a
/// Unix socket as `unix:PATH` or a path with a slash.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    /// This port of every IPv4 and IPv6 address.
    Everywhere(u16),
    Unix(PathBuf),
}

/// Where to connect, written like an [`Address`]. A name stays a name until it is resolved.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

deserialize_by_parsing!(Address, Endpoint);

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |why: &str| format!("{text:?} is not an address: {why}");
        let text = text.trim();
        let unix = text.get(..5).filter(|start| start.eq_ignore_ascii_case("unix:"));
        if unix.is_none() && text.contains("://") {
            return Err(wrong("leave out the scheme, as in 127.0.0.1:8080"));
        }
        if unix.is_some() || text.contains('/') {
            let path = &text[unix.map_or(0, str::len)..];
            if path.is_empty() || SocketAddrUnix::new(path).is_err() {
                return Err(wrong("a socket's path has 1 to 108 bytes"));
            }
            return Ok(Self::Unix(path.into()));
        }
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let port = port
            .parse()
            .map_err(|_| wrong("end it with a port from 0 to 65535, as in 127.0.0.1:8080"))?;
        let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(bare) => bare,
            None if host.contains(':') => {
                return Err(wrong("put IPv6 in brackets, as in [::1]:8080"));
            }
            None if host.is_empty() => "127.0.0.1",
            None => host,
        };
        Ok(Self::Tcp { host: host.to_owned(), port })
    }
}

impl Endpoint {
    /// Every address that this stands for now. Blocks on DNS, so never call it on a loop.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddrAny>> {
        match self {
            Self::Tcp { host, port } => {
                Ok(super::lookup::look_up(host, *port)?.map(Into::into).collect())
            }
            Self::Unix(path) => Ok(vec![SocketAddrUnix::new(path)?.into()]),
        }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = match text.parse()? {
            Endpoint::Unix(path) => return Ok(Self::Unix(path)),
            Endpoint::Tcp { host, port } => (host, port),
        };
        if text.trim_start().starts_with([':', '*']) {
            return Ok(Self::Everywhere(port));
        }
        if host.eq_ignore_ascii_case("localhost") {
            return Ok(Self::Tcp((Ipv4Addr::LOCALHOST, port).into()));
        }
        let found = (&*host, port).to_socket_addrs().ok().and_then(|mut all| all.next());
        found.map(Self::Tcp).ok_or_else(|| format!("{host:?} does not resolve (use an IP address)"))
    }
}

impl Address {
    /// Whether this has port 0, and binding it could have given `bound`.
    pub fn is_any_port_of(&self, bound: &Self) -> bool {
        match (self, bound) {
            (Self::Tcp(asked), Self::Tcp(bound)) => asked.port() == 0 && asked.ip() == bound.ip(),
            (Self::Everywhere(0), Self::Everywhere(_)) => true,
            _ => false,
        }
    }

    /// The TCP port.
    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Tcp(address) => Some(address.port()),
            Self::Everywhere(port) => Some(*port),
            Self::Unix(_) => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Everywhere(port) => write!(f, ":{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_typed() {
        for (text, shown) in [
            ("8080", "127.0.0.1:8080"),
            ("LocalHost:1", "127.0.0.1:1"),
            (":80", ":80"),
            ("*:80", ":80"),
            ("[::1]:80", "[::1]:80"),
            ("UNIX:a.sock", "unix:a.sock"),
            ("/run/a.sock", "unix:/run/a.sock"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for (text, remedy) in
            [("127.0.0.1", "port"), ("::1:80", "brackets"), ("http://a:1", "scheme")]
        {
            assert!(text.parse::<Address>().unwrap_err().contains(remedy), "{text}");
        }
    }
}
