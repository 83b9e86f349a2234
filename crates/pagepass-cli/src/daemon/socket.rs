//! A connected socket, and what epoll has said about it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;

use pagepass::internal::{Buffer, Pipe};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SocketAddrAny, SocketFlags, SocketType, sockopt,
};
use rustix::pipe::{SpliceFlags, splice};

use super::reactor::Readiness;

/// Unanswered keepalive probes before a peer counts as gone.
const PROBES: u32 = 4;

pub struct Socket {
    fd: OwnedFd,
    is_tcp: bool,
    pub readable: bool,
    pub writable: bool,
    /// A short read may not mean that it is empty: see `Pump::trust_short_reads`.
    pub stops_short: bool,
    /// The kernel reports an error once, and then a reset looks like a clean end. So it is kept.
    pub error: Option<Errno>,
}

impl Socket {
    pub fn new(fd: OwnedFd, is_tcp: bool) -> Self {
        Self { fd, is_tcp, readable: false, writable: false, stops_short: !is_tcp, error: None }
    }

    /// Starts to connect. It has ended when the socket is writable.
    pub fn connect(
        address: &SocketAddrAny,
        mark: Option<u32>,
        source: Option<IpAddr>,
    ) -> Result<Self> {
        Ok(Self::new(
            connect(address, mark, source)?,
            address.address_family() != AddressFamily::UNIX,
        ))
    }

    pub fn note(&mut self, readiness: Readiness) {
        self.readable |= readiness.readable;
        self.writable |= readiness.writable;
        self.stops_short |= readiness.read_closed | readiness.urgent;
        if readiness.failed && self.error.is_none() {
            self.error = sockopt::socket_error(&self.fd).ok().and_then(Result::err);
        }
    }

    /// Whether the peer was reached, even if it has reset the connection since.
    pub fn has_connected(&self) -> bool {
        self.writable && matches!(self.error, None | Some(Errno::CONNRESET | Errno::PIPE))
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        let address = SocketAddr::try_from(net::getsockname(&self.fd).ok()?).ok()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// Where the client was going before netfilter redirected it here. `None` if it came here of
    /// its own accord: forwarding that would loop.
    pub fn original_destination(&self) -> Option<SocketAddr> {
        let local = self.local_address()?;
        let original = match local {
            SocketAddr::V4(_) => sockopt::ip_original_dst(&self.fd).ok()?.into(),
            SocketAddr::V6(_) => sockopt::ipv6_original_dst(&self.fd).ok()?.into(),
        };
        let is_other =
            |other: &SocketAddr| (other.ip(), other.port()) != (local.ip(), local.port());
        Some(original).filter(is_other)
    }

    pub fn keep_alive(&self, idle: Duration) {
        if self.is_tcp {
            keep_alive(self.fd.as_fd(), idle);
        }
    }

    /// Sends the end of the stream. If that fails, epoll reports the cause.
    pub fn finish(&self) {
        let _ = net::shutdown(&self.fd, net::Shutdown::Write);
    }

    /// Makes closing send a reset. Unix sockets have none.
    pub fn reset_on_close(&self) {
        let _ = sockopt::set_socket_linger(&self.fd, Some(Duration::ZERO));
    }

    /// The written bytes that a reset would destroy.
    pub fn unacknowledged(&self) -> u64 {
        if self.is_tcp && self.error.is_none() {
            crate::sys::socket::unacknowledged(self)
        } else {
            0
        }
    }

    /// Reads once and throws the bytes away. Returns whether the stream has ended.
    pub fn discard(&mut self) -> bool {
        // With TRUNC, TCP does not even copy them.
        let flags = if self.is_tcp { RecvFlags::TRUNC } else { RecvFlags::empty() };
        let result = net::recv(&self.fd, &mut Buffer::take()[..], flags).map(|(_, len)| len);
        self.readable = matches!(result, Ok(1..) | Err(Errno::INTR));
        if let Err(errno) = result
            && !matches!(errno, Errno::AGAIN | Errno::INTR)
        {
            self.error.get_or_insert(errno);
        }
        result == Ok(0)
    }
}

/// Has TCP probe a peer that was silent for `idle`, and give up on it after as long again. Failure
/// leaves a socket that works, so it is ignored.
pub fn keep_alive(socket: BorrowedFd<'_>, idle: Duration) {
    let _ = sockopt::set_tcp_keepidle(socket, idle);
    let _ = sockopt::set_tcp_keepintvl(socket, (idle / PROBES).max(Duration::from_secs(1)));
    let _ = sockopt::set_tcp_keepcnt(socket, PROBES);
    let _ = sockopt::set_socket_keepalive(socket, true);
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl crate::net::Socket for Socket {}

/// Moves what `socket` takes of the bytes in `pipe`.
pub fn drain_pipe(pipe: &mut Pipe, socket: BorrowedFd<'_>) -> Result<()> {
    while !pipe.is_empty() {
        match splice(pipe.reader(), None, socket, None, pipe.len(), SpliceFlags::NONBLOCK) {
            Ok(0) | Err(Errno::AGAIN) => break,
            Ok(len) => pipe.drained(len),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// A non-blocking socket that has started to connect. A `source` need not be this machine's.
pub fn connect(
    address: &SocketAddrAny,
    mark: Option<u32>,
    source: Option<IpAddr>,
) -> Result<OwnedFd> {
    let (family, flags) = (address.address_family(), SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
    let fd = net::socket_with(family, SocketType::STREAM, flags, None)?;
    if family != AddressFamily::UNIX {
        sockopt::set_tcp_nodelay(&fd, true)?;
        if let Ok(address) = SocketAddr::try_from(address.clone()) {
            skip_pacing_on_loopback(&fd, address);
        }
        if let Some(mark) = mark {
            set_mark(&fd, mark).map_err(|error| errno(&error))?;
        }
        if let Some(source) = source {
            set_transparent(&fd).map_err(|error| errno(&error))?;
            net::bind(&fd, &SocketAddr::new(source, 0))?;
        }
    }
    match net::connect(&fd, address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(fd),
        Err(errno) => Err(errno),
    }
}

/// BBR paces with timers and models a bottleneck, and loopback has none. So where BBR is the
/// default, a socket that stays on this machine gets Reno. Real networks keep the operator's choice.
pub fn skip_pacing_on_loopback(socket: impl AsFd, address: SocketAddr) {
    static DEFAULT_PACES: OnceLock<bool> = OnceLock::new();
    let paces = || sockopt::tcp_congestion(&socket).is_ok_and(|name| name.starts_with("bbr"));
    if address.ip().to_canonical().is_loopback() && *DEFAULT_PACES.get_or_init(paces) {
        let _ = sockopt::set_tcp_congestion(&socket, "reno");
    }
}

pub fn set_mark(socket: impl AsFd, mark: u32) -> std::io::Result<()> {
    crate::sys::socket::set_option(socket, libc::SOL_SOCKET, libc::SO_MARK, mark as i32)
}

/// Lets a socket have other machines' addresses, for TPROXY. It holds for IPv6 too.
pub fn set_transparent(socket: impl AsFd) -> std::io::Result<()> {
    crate::sys::socket::set_option(socket, libc::SOL_IP, libc::IP_TRANSPARENT, 1)
}

/// Whether this machine ran out of something, which is no fault of the peer's.
pub fn is_shortage(errno: Errno) -> bool {
    matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM | Errno::NOSPC)
}

pub fn errno(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}
