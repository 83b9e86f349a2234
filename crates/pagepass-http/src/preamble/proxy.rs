//! The PROXY protocol, versions 1 and 2, by which a proxy names the client that it speaks for.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::{Reader, may_start_with};

/// The longest header: version 2 with all the extensions that its length field allows.
pub const MAX_LEN: usize = 16 + 65535;

const V1_PREFIX: &[u8] = b"PROXY ";
const V1_MAX_LEN: usize = 107;
const V2_PREFIX: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

/// The two ends of the client's own connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    /// The client.
    pub source: SocketAddr,
    /// What it connected to.
    pub destination: SocketAddr,
}

/// A whole header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Its length; the payload starts here.
    pub len: usize,
    /// `None` when the proxy speaks for itself, as in a health check, or the client has no IP
    /// address. The socket's own addresses then apply.
    pub addresses: Option<Addresses>,
}

/// Why the bytes are not a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// They start as neither version does.
    Missing,
    /// They start as a header, and then break its rules.
    Malformed,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "no PROXY header",
            Self::Malformed => "a malformed PROXY header",
        })
    }
}

impl std::error::Error for Error {}

/// Parses a header of either version from the front of `input`.
pub fn parse(input: &[u8]) -> Result<Option<Header>, Error> {
    if may_start_with(input, V2_PREFIX) {
        parse_v2(input)
    } else if may_start_with(input, V1_PREFIX) {
        parse_v1(input)
    } else {
        Err(Error::Missing)
    }
}

fn parse_v1(input: &[u8]) -> Result<Option<Header>, Error> {
    let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(V1_MAX_LEN)]) else {
        return if input.len() < V1_MAX_LEN { Ok(None) } else { Err(Error::Malformed) };
    };
    let line = input[V1_PREFIX.len()..end].strip_suffix(b"\r").ok_or(Error::Malformed)?;
    let addresses = if line == b"UNKNOWN" || line.starts_with(b"UNKNOWN ") {
        None
    } else {
        Some(v1_addresses(line).ok_or(Error::Malformed)?)
    };
    Ok(Some(Header { len: end + 1, addresses }))
}

fn v1_addresses(line: &[u8]) -> Option<Addresses> {
    let words: Vec<_> = str::from_utf8(line).ok()?.split(' ').collect();
    let [family, source, destination, source_port, destination_port] = words[..] else {
        return None;
    };
    let address = |ip: &str, port: &str| {
        let canonical = port == "0" || !port.starts_with(['0', '+']);
        Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok().filter(|_| canonical)?))
    };
    let source = address(source, source_port)?;
    // nginx names the client's family, and writes its own address in whichever family that has.
    let destination = address(destination, destination_port)?;
    (family == if source.is_ipv4() { "TCP4" } else { "TCP6" })
        .then_some(Addresses { source, destination })
}

fn parse_v2(input: &[u8]) -> Result<Option<Header>, Error> {
    let mut reader = Reader(input.get(V2_PREFIX.len()..).unwrap_or_default());
    let Some([command, family]) = reader.array() else { return Ok(None) };
    let local = command == 0x20;
    if !local && (command != 0x21 || family >> 4 > 3 || family & 15 > 2) {
        return Err(Error::Malformed);
    }
    let Some(body) = reader.field(2) else { return Ok(None) };
    let len = 16 + body.0.len();
    let addresses = match family {
        0x11 | 0x12 if !local => Some(v2_addresses::<4>(body).ok_or(Error::Malformed)?),
        0x21 | 0x22 if !local => Some(v2_addresses::<16>(body).ok_or(Error::Malformed)?),
        _ => None,
    };
    Ok(Some(Header { len, addresses }))
}

fn v2_addresses<const N: usize>(mut body: Reader<'_>) -> Option<Addresses>
where
    IpAddr: From<[u8; N]>,
{
    let (source, destination) = (body.array::<N>()?, body.array::<N>()?);
    let mut with_port =
        |ip: [u8; N]| Some(SocketAddr::new(ip.into(), u16::from_be_bytes(body.array()?)));
    Some(Addresses { source: with_port(source)?, destination: with_port(destination)? })
}

/// The addresses in one family, which both versions require.
fn one_family(addresses: Addresses) -> (IpAddr, IpAddr) {
    let mapped = |ip| match ip {
        IpAddr::V4(ip) => IpAddr::V6(ip.to_ipv6_mapped()),
        IpAddr::V6(_) => ip,
    };
    match (addresses.source.ip().to_canonical(), addresses.destination.ip().to_canonical()) {
        both @ (IpAddr::V4(_), IpAddr::V4(_)) => both,
        (source, destination) => (mapped(source), mapped(destination)),
    }
}

/// Appends a version 1 header.
pub fn write_v1(output: &mut Vec<u8>, addresses: Option<Addresses>) {
    let Some(addresses) = addresses else { return output.extend(b"PROXY UNKNOWN\r\n") };
    let (source, destination) = one_family(addresses);
    let family = if source.is_ipv4() { "TCP4" } else { "TCP6" };
    let (from, to) = (addresses.source.port(), addresses.destination.port());
    output.extend(format!("PROXY {family} {source} {destination} {from} {to}\r\n").as_bytes());
}

/// Appends a version 2 header. Without addresses its command is LOCAL.
pub fn write_v2(output: &mut Vec<u8>, addresses: Option<Addresses>) {
    output.extend(V2_PREFIX);
    let Some(addresses) = addresses else { return output.extend([0x20, 0, 0, 0]) };
    let (source, destination) = one_family(addresses);
    output.extend(if source.is_ipv4() { [0x21, 0x11, 0, 12] } else { [0x21, 0x21, 0, 36] });
    for ip in [source, destination] {
        match ip {
            IpAddr::V4(ip) => output.extend(ip.octets()),
            IpAddr::V6(ip) => output.extend(ip.octets()),
        }
    }
    output.extend(addresses.source.port().to_be_bytes());
    output.extend(addresses.destination.port().to_be_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(source: &str, destination: &str) -> Option<Addresses> {
        let (source, destination) = (source.parse().unwrap(), destination.parse().unwrap());
        Some(Addresses { source, destination })
    }

    #[test]
    fn headers_have_the_specified_bytes() {
        let (addresses, mut v1, mut v2) = (between("1.2.3.4:258", "5.6.7.8:80"), vec![], vec![]);
        write_v1(&mut v1, addresses);
        write_v2(&mut v2, addresses);
        assert_eq!(v1, b"PROXY TCP4 1.2.3.4 5.6.7.8 258 80\r\n");
        assert_eq!(v2[12..], [0x21, 0x11, 0, 12, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 0, 80]);
    }

    #[test]
    fn a_header_cut_anywhere_waits_and_a_whole_one_leaves_the_payload() {
        let longest = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535";
        let mixed = between("[::ffff:1.2.3.4]:1", "[::1]:2");
        for addresses in [None, between("1.2.3.4:0", "5.6.7.8:9"), between(longest, longest), mixed]
        {
            for write in [write_v1, write_v2] {
                let mut bytes = Vec::new();
                write(&mut bytes, addresses);
                let len = bytes.len();
                assert!((0..len).all(|cut| parse(&bytes[..cut]) == Ok(None)));
                bytes.extend(b"payload\r\n");
                assert_eq!(parse(&bytes), Ok(Some(Header { len, addresses })));
            }
        }
    }

    #[test]
    fn the_destination_may_be_of_the_other_family() {
        for (line, source, destination) in [
            ("PROXY TCP6 2001:db8::1 192.0.2.1 5000 22\r\n", "[2001:db8::1]:5000", "192.0.2.1:22"),
            ("PROXY TCP4 192.0.2.1 2001:db8::1 5000 22\r\n", "192.0.2.1:5000", "[2001:db8::1]:22"),
        ] {
            let header = Header { len: line.len(), addresses: between(source, destination) };
            assert_eq!(parse(line.as_bytes()), Ok(Some(header)));
        }
    }

    #[test]
    fn extensions_are_stepped_over() {
        let bytes = [V2_PREFIX, &[0x21, 0x11, 0, 16], &[1; 12], &[4, 0, 1, 0]].concat();
        let addresses = between("1.1.1.1:257", "1.1.1.1:257");
        assert_eq!(parse(&bytes), Ok(Some(Header { len: 32, addresses })));
    }

    #[test]
    fn wrong_bytes_are_refused() {
        assert_eq!(parse(b"G"), Err(Error::Missing));
        for bytes in [
            &b"PROXY \n"[..],
            b"PROXY TCP4 1.2.3.4 5.6.7.8 1 2\n",
            b"PROXY TCP4 ::1 ::1 1 2\r\n",
            b"PROXY TCP4 1.2.3.4 5.6.7.8 01 2\r\n",
            b"PROXY TCP4 1.2.3.4 5.6.7.8 1 65536\r\n",
            &[V1_PREFIX, &[b'x'; 101]].concat(),
            &[V2_PREFIX, &[0x31, 0x11]].concat(),
            &[V2_PREFIX, &[0x21, 0x11, 0, 1, 0]].concat(),
        ] {
            assert_eq!(parse(bytes), Err(Error::Malformed), "{}", bytes.escape_ascii());
        }
    }
}
