//! How many bytes lie between a pipe or socket and its reader, and how many can.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, getpeername, getsockname,
    netlink, recv, send, socket_with, sockopt,
};
use rustix::pipe::fcntl_getpipe_size;

use crate::sys::socket::unacknowledged;

// From `linux/sock_diag.h` and `linux/inet_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKMEMINFO: u16 = 7;
const TCP_LISTEN: u8 = 10;
/// `nlmsghdr` and `inet_diag_req_v2`.
const REQUEST_LEN: usize = 16 + 56;
/// In a reply: `idiag_state`, `idiag_rqueue`, and the first attribute.
const STATE_AT: usize = 16 + 1;
const UNREAD_AT: usize = 16 + 56;
const ATTRIBUTES_AT: usize = 16 + 72;

thread_local! {
    static NETLINK: RefCell<Option<OwnedFd>> = const { RefCell::new(None) };
}

/// The receiving side of a TCP peer in this network namespace.
#[derive(Default)]
struct Peer {
    unread: u64,
    buffer: u64,
}

/// `None` for a sink that is neither a pipe nor a socket.
pub(super) fn capacity(sink: BorrowedFd<'_>) -> Option<u64> {
    if let Ok(size) = fcntl_getpipe_size(sink) {
        return Some(size as u64);
    }
    let own = sockopt::socket_send_buffer_size(sink).ok()?;
    Some(own as u64 + Peer::of(sink).unwrap_or_default().buffer)
}

/// The count behind [`has_drained`](super::has_drained). It is 0 once the reader has gone.
pub fn queued(sink: impl AsFd) -> u64 {
    let sink = sink.as_fd();
    // Our side first: bytes that move meanwhile are counted twice, not missed.
    let queued = match fcntl_getpipe_size(sink) {
        Ok(_) => rustix::io::ioctl_fionread(sink).unwrap_or(0),
        Err(_) => unacknowledged(sink) + Peer::of(sink).unwrap_or_default().unread,
    };
    // These counts stay as they were when the reader goes. The next write reports that.
    let is_broken = || {
        poll(&mut [PollFd::from_borrowed_fd(sink, PollFlags::empty())], Some(&Timespec::default()))
            == Ok(1)
    };
    if queued > 0 && is_broken() { 0 } else { queued }
}

impl Peer {
    fn of(socket: BorrowedFd<'_>) -> Option<Self> {
        let own = SocketAddr::try_from(getsockname(socket).ok()?).ok()?;
        let peer = SocketAddr::try_from(getpeername(socket).ok()??).ok()?;
        let mut reply = [0; 512];
        let len = NETLINK.with_borrow_mut(|netlink| {
            if netlink.is_none() {
                let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
                *netlink =
                    socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok();
            }
            // The kernel answers within the call.
            send(netlink.as_ref()?, &request(peer, own), SendFlags::DONTWAIT).ok()?;
            Some(recv(netlink.as_ref()?, &mut reply, RecvFlags::DONTWAIT).ok()?.0)
        })?;
        Self::parse(&reply[..len])
    }

    fn parse(reply: &[u8]) -> Option<Self> {
        let short = |at: usize| Some(u16::from_ne_bytes(*reply.get(at..)?.first_chunk()?));
        let long =
            |at: usize| Some(u64::from(u32::from_ne_bytes(*reply.get(at..)?.first_chunk()?)));
        // Without such a connection, the kernel offers a listener on the peer's port.
        if short(4)? != SOCK_DIAG_BY_FAMILY || *reply.get(STATE_AT)? == TCP_LISTEN {
            return None;
        }
        let next = |&at: &usize| Some(at + usize::from(short(at)?).max(4).next_multiple_of(4));
        let mut attributes = std::iter::successors(Some(ATTRIBUTES_AT), next);
        let memory = attributes.find(|&at| short(at + 2) == Some(INET_DIAG_SKMEMINFO));
        Some(Self {
            unread: long(UNREAD_AT)?,
            buffer: memory.and_then(|at| long(at + 8)).unwrap_or(0),
        })
    }
}

/// Asks for the one TCP socket that is bound to `local` and connected to `remote`.
fn request(local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    };
    let family = if local.ip().to_canonical().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let interface = if let SocketAddr::V6(local) = local { local.scope_id() } else { 0 };
    [
        &(REQUEST_LEN as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        // The sequence number and the port.
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_SKMEMINFO - 1), 0],
        // In any state.
        &[0xff; 4],
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &octets(local),
        &octets(remote),
        &interface.to_ne_bytes(),
        // No cookie.
        &[0xff; 8],
    ]
    .concat()
}
