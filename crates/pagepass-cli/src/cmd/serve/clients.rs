//! Who the client is, and how many connections each has.

use std::io::Write;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use pagepass_http::{Known, Request};

use crate::net::Network;

/// Shared by the workers, and touched only when a connection opens or closes under a limit.
static OPEN: LazyLock<Mutex<HashMap<IpAddr, usize>>> = LazyLock::new(Mutex::default);

/// One of a client's connections, until it is dropped.
pub struct ClientSlot(IpAddr);

impl ClientSlot {
    /// `None` if the client has `limit` already.
    pub fn take(client: IpAddr, limit: usize) -> Option<Self> {
        let key = owner_of(client);
        let mut open = open();
        let count = open.entry(key).or_default();
        (*count < limit).then(|| {
            *count += 1;
            Self(key)
        })
    }
}

impl Drop for ClientSlot {
    fn drop(&mut self) {
        let mut open = open();
        match open.get_mut(&self.0) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(open.remove(&self.0)),
        }
    }
}

/// The address that stands for a client. An IPv6 client is a /64, which is what one gets.
pub fn owner_of(client: IpAddr) -> IpAddr {
    match client {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        IpAddr::V4(_) => client,
    }
}

fn open() -> MutexGuard<'static, HashMap<IpAddr, usize>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `peer` may say who the client is. A Unix socket's peer has no address to list, so it is
/// trusted when anyone is.
pub fn is_trusted(trusted: &[Network], peer: Option<IpAddr>) -> bool {
    peer.map_or(!trusted.is_empty(), |peer| Network::any_holds(trusted, peer))
}

/// The client behind trusted proxies. `X-Forwarded-For` is read from its end, since everything
/// before the first stranger is that stranger's to make up.
pub fn behind_proxies(
    request: &Request<'_>,
    peer: Option<IpAddr>,
    trusted: &[Network],
) -> Option<IpAddr> {
    let mut client = peer;
    for hop in request.list(Known::ForwardedFor).rev() {
        if !is_trusted(trusted, client) {
            break;
        }
        let hop = str::from_utf8(hop).unwrap_or_default();
        match hop.parse::<IpAddr>().or_else(|_| hop.parse::<SocketAddr>().map(|hop| hop.ip())) {
            Ok(hop) => client = Some(hop.to_canonical()),
            // The proxy does not know either; its own address must not stand in.
            Err(_) => return None,
        }
    }
    client
}

pub fn push_address(out: &mut Vec<u8>, address: IpAddr) {
    let IpAddr::V4(address) = address else { return drop(write!(out, "{address}")) };
    // By hand: `Display` would cost as much as the rest of a log line.
    for octet in address.octets() {
        out.extend_from_slice(itoa::Buffer::new().format(octet).as_bytes());
        out.push(b'.');
    }
    out.pop();
}

/// Appends the request's `X-Request-Id` if it has a usable one, or else `own`, which is drawn if it
/// is still 0.
pub fn push_request_id(request: &Request<'_>, own: &mut u64, out: &mut Vec<u8>) {
    let is_usable = |id: &&[u8]| id.len() <= 128 && id.iter().all(u8::is_ascii_graphic);
    if let Some(id) = pagepass_http::hop::list(request.fields, "x-request-id").find(is_usable) {
        return out.extend_from_slice(id);
    } else if *own == 0 {
        *own = fastrand::u64(1..);
    }
    out.extend((0..16).rev().map(|at| b"0123456789abcdef"[(*own >> (4 * at)) as usize & 15]));
}
