//! A relayed connection as the TCP packets that a direct one would have been, in pcapng blocks.
//!
//! The relay sees streams, not packets, so the headers are made up: one handshake, then segments
//! whose sequence numbers count the stream's bytes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::cmd::relay::End;

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const PACKET: u32 = 6;
/// Packets start at the IP header, of either version.
const LINKTYPE_RAW: u32 = 101;
/// Leaves room for the headers within IP's 16-bit length.
pub const MAX_SEGMENT: usize = 60 << 10;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
/// The largest segment size and window scale, so that readers report no full window.
const SYN_OPTIONS: [u8; 8] = [2, 4, 0xff, 0xff, 1, 3, 3, 14];

/// What every file starts with: pcapng version 1.0, and one interface that counts microseconds.
pub fn file_header() -> Vec<u8> {
    let mut header = Vec::new();
    block(&mut header, SECTION_HEADER, |body| words(body, &[0x1a2b_3c4d, 1, u32::MAX, u32::MAX]));
    block(&mut header, INTERFACE, |body| words(body, &[LINKTYPE_RAW, 0]));
    header
}

/// The lengths of the blocks that `bytes` consists of.
pub fn block_lengths(mut bytes: &[u8]) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let len = u32::from_le_bytes(*bytes.get(4..)?.first_chunk()?) as usize;
        bytes = bytes.get(len..)?;
        Some(len)
    })
}

fn block(output: &mut Vec<u8>, kind: u32, body: impl FnOnce(&mut Vec<u8>)) {
    let start = output.len();
    words(output, &[kind, 0]);
    body(output);
    output.resize(output.len().next_multiple_of(4), 0);
    let len = (output.len() + 4 - start) as u32;
    output[start + 4..start + 8].copy_from_slice(&len.to_le_bytes());
    words(output, &[len]);
}

fn words(output: &mut Vec<u8>, words: &[u32]) {
    output.extend(words.iter().flat_map(|word| word.to_le_bytes()));
}

/// One connection's addresses and sequence numbers, by [`End`].
pub struct Flow {
    addresses: [SocketAddr; 2],
    next: [u32; 2],
}

impl Flow {
    /// An end without an IP address gets one from the range kept for documentation.
    pub fn new(client: Option<SocketAddr>, server: Option<SocketAddr>) -> Self {
        let made_up = |host, port| SocketAddr::new(Ipv4Addr::new(192, 0, 2, host).into(), port);
        let client =
            client.unwrap_or_else(|| made_up(fastrand::u8(2..255), fastrand::u16(32768..)));
        let addresses = [client, server.unwrap_or(made_up(1, 1))];
        // Random starts tell two connections with the same addresses apart.
        Self { addresses, next: [fastrand::u32(..), fastrand::u32(..)] }
    }

    /// Counts bytes that are not recorded, so that readers show the gap.
    pub fn skip(&mut self, from: End, len: usize) {
        self.next[from] = self.next[from].wrapping_add(len as u32);
    }

    /// Appends one packet with at most [`MAX_SEGMENT`] bytes of payload.
    pub fn packet(&mut self, output: &mut Vec<u8>, from: End, flags: u8, payload: &[u8]) {
        let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let options = if flags & SYN == 0 { &[][..] } else { &SYN_OPTIONS };
        let tcp_len = (20 + options.len() + payload.len()) as u16;
        block(output, PACKET, |body| {
            words(body, &[0, (micros >> 32) as u32, micros as u32, 0, 0]);
            let ip = body.len();
            let pseudo_header = self.ip_header(body, from, tcp_len);
            let tcp = body.len();
            let acknowledged = if flags & ACK == 0 { 0 } else { self.next[from.other()] };
            body.extend(self.addresses[from].port().to_be_bytes());
            body.extend(self.addresses[from.other()].port().to_be_bytes());
            body.extend(self.next[from].to_be_bytes());
            body.extend(acknowledged.to_be_bytes());
            body.extend([(20 + options.len() as u8) << 2, flags, 0xff, 0xff, 0, 0, 0, 0]);
            body.extend_from_slice(options);
            body.extend_from_slice(payload);
            let checksum = checksum(pseudo_header + sum(&body[tcp..]));
            body[tcp + 16..tcp + 18].copy_from_slice(&checksum);
            let len = ((body.len() - ip) as u32).to_le_bytes();
            body[ip - 8..ip].copy_from_slice([len, len].as_flattened());
        });
        self.skip(from, payload.len() + usize::from(flags & (SYN | FIN) != 0));
    }

    /// Appends the IP header, and returns its share of the TCP checksum.
    fn ip_header(&self, output: &mut Vec<u8>, from: End, tcp_len: u16) -> u32 {
        let start = output.len();
        let addresses =
            match [from, from.other()].map(|end| self.addresses[end].ip().to_canonical()) {
                [IpAddr::V4(source), IpAddr::V4(sink)] => {
                    let [high, low] = (20 + tcp_len).to_be_bytes();
                    output.extend([0x45, 0, high, low, 0, 0, 0x40, 0, 64, 6, 0, 0]);
                    output.extend([source.octets(), sink.octets()].as_flattened());
                    let checksum = checksum(sum(&output[start..]));
                    output[start + 10..start + 12].copy_from_slice(&checksum);
                    start + 12
                }
                both => {
                    let [high, low] = tcp_len.to_be_bytes();
                    output.extend([0x60, 0, 0, 0, high, low, 6, 64]);
                    output.extend(both.map(|ip| as_v6(ip).octets()).as_flattened());
                    start + 8
                }
            };
        sum(&output[addresses..]) + 6 + u32::from(tcp_len)
    }
}

fn as_v6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// The sum of RFC 1071, not yet folded. One packet cannot overflow it.
fn sum(bytes: &[u8]) -> u32 {
    let (pairs, odd) = bytes.as_chunks();
    let sum: u32 = pairs.iter().map(|&pair| u32::from(u16::from_be_bytes(pair))).sum();
    sum + odd.first().map_or(0, |&byte| u32::from(byte) << 8)
}

fn checksum(sum: u32) -> [u8; 2] {
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    (!(fold(fold(sum)) as u16)).to_be_bytes()
}
