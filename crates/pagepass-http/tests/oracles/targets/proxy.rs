//! PROXY headers against a direct reading of the specification, however they are cut.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use pagepass_http::preamble::proxy::{self, Addresses, Header};

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

pub fn check(input: &[u8]) -> bool {
    let verdict = proxy::parse(input);
    assert_eq!(verdict.ok().flatten(), version_1(input).or_else(|| version_2(input)));
    let Ok(Some(header)) = verdict else { return false };
    assert_eq!(proxy::parse(&input[..header.len]), verdict, "the payload plays no part");
    for cut in super::cuts(header.len) {
        assert_eq!(proxy::parse(&input[..cut]), Ok(None), "cut at {cut}");
    }
    let canonical = |addresses: Option<Addresses>| {
        let end = |end: SocketAddr| (end.ip().to_canonical(), end.port());
        addresses.map(|addresses| [addresses.source, addresses.destination].map(end))
    };
    for write in [proxy::write_v1, proxy::write_v2] {
        let mut written = Vec::new();
        write(&mut written, header.addresses);
        let read = version_1(&written).or_else(|| version_2(&written)).expect("a valid header");
        assert_eq!(read.len, written.len());
        assert_eq!(canonical(read.addresses), canonical(header.addresses));
    }
    true
}

fn version_1(input: &[u8]) -> Option<Header> {
    let line =
        input.split_inclusive(|&byte| byte == b'\n').next().filter(|line| line.len() <= 107)?;
    let text = String::from_utf8_lossy(line.strip_suffix(b"\r\n")?);
    let end = |family: &str, ip: &str, port: &str| {
        let ip = match family {
            "TCP4" => IpAddr::from(ip.parse::<Ipv4Addr>().ok()?),
            "TCP6" => IpAddr::from(ip.parse::<Ipv6Addr>().ok()?),
            _ => return None,
        };
        port.parse().ok().filter(|number: &u16| number.to_string() == port).map(|n| (ip, n).into())
    };
    let addresses = match text.split(' ').collect::<Vec<_>>()[..] {
        ["PROXY", "UNKNOWN", ..] => None,
        ["PROXY", family, from, to, from_port, to_port] => Some(Addresses {
            source: end(family, from, from_port)?,
            // The one departure from the specification, for nginx.
            destination: end("TCP4", to, to_port).or_else(|| end("TCP6", to, to_port))?,
        }),
        _ => return None,
    };
    Some(Header { len: line.len(), addresses })
}

fn version_2(input: &[u8]) -> Option<Header> {
    let &[command, family, high, low, ref rest @ ..] = input.strip_prefix(SIGNATURE)? else {
        return None;
    };
    let body = rest.get(..usize::from(u16::from_be_bytes([high, low])))?;
    let end = |ip_len: usize, which: usize| {
        let port = u16::from_be_bytes(*body.get(2 * ip_len + 2 * which..)?.first_chunk()?);
        let ip = &body[which * ip_len..][..ip_len];
        let v4 = <[u8; 4]>::try_from(ip).map(IpAddr::from);
        Some((v4.or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?, port).into())
    };
    let addresses = match (command, family >> 4, family & 15) {
        (0x21, version @ 1..=2, 1..=2) => {
            let ip_len = if version == 1 { 4 } else { 16 };
            Some(Addresses { source: end(ip_len, 0)?, destination: end(ip_len, 1)? })
        }
        (0x20, ..) | (0x21, 0..=3, 0..=2) => None,
        _ => return None,
    };
    Some(Header { len: 16 + body.len(), addresses })
}

pub fn seeds() -> Vec<Vec<u8>> {
    super::owned(&[
        b"PROXY TCP4 192.0.2.1 198.51.100.2 56324 443\r\nGET /",
        b"PROXY TCP6 2001:db8::1 ::ffff:192.0.2.1 0 65535\r\n",
        b"PROXY TCP6 2001:db8::1 192.0.2.1 5000 22\r\n",
        b"PROXY UNKNOWN anything\r\n",
        &[SIGNATURE, b"\x21\x11\0\x10\xc0\0\x02\x01\xc6\x33\x64\x02\xdc\x04\x01\xbb\x04\0\x01\0x"]
            .concat(),
        &[SIGNATURE, b"\x21\x21\0\x24", &[0x20; 16], &[0xfe; 16], b"\0\x01\0\x02"].concat(),
        &[SIGNATURE, b"\x20\0\0\0"].concat(),
    ])
}
