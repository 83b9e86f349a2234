use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::io::{Errno, Result as SysResult};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::{Address, SocketAccess};
use crate::base::failure::Failure;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// A non-blocking listening socket. Accepted TCP sockets inherit its options, `TCP_NODELAY` among
/// them, which saves a syscall per option and connection.
///
/// `SO_REUSEPORT` is never set, so a port in use is always an error. A Unix socket's file stays
/// after exit; the next start replaces it.
#[derive(Debug)]
pub struct Listener {
    socket: OwnedFd,
    address: Address,
}

impl Listener {
    pub fn bind(address: &Address) -> Result<Self, Failure> {
        Self::bind_for(address, SocketAccess::default())
    }

    /// A Unix socket has its `access` before anyone can connect.
    pub fn bind_for(address: &Address, access: SocketAccess<'_>) -> Result<Self, Failure> {
        let bound = match address {
            Address::Tcp(address) => bind_tcp(*address, Families::One),
            Address::Everywhere(port) => bind_everywhere(*port),
            Address::Unix(path) => bind_unix(path),
        };
        if let (Ok(_), Address::Unix(path)) = (&bound, address) {
            access.apply(path)?;
        }
        let listening = bound.and_then(|socket| net::listen(&socket, BACKLOG).map(|()| socket));
        listening.and_then(Self::adopt).map_err(|errno| cannot_listen(address, errno))
    }

    /// Fails where [`bind`](Self::bind) would, but listens on nothing. An address that is in use
    /// passes, since the server that is about to be reloaded may be what uses it.
    pub fn check(addresses: &[Address]) -> Result<(), Failure> {
        // Set for a service's reload command. Its sockets may come from systemd, which has rights
        // that the service lacks.
        let is_reload = std::env::var_os("MAINPID").is_some();
        for (index, address) in addresses.iter().enumerate() {
            if let Some(earlier) = addresses[..index].iter().find(|other| overlap(other, address)) {
                return Err(Failure::new(format_args!(
                    "cannot listen on both {earlier} and {address}"
                ))
                .remedy("remove one, or give it another port"));
            }
            let tried = match address {
                Address::Tcp(address) => bind_tcp(*address, Families::One).map(drop),
                Address::Everywhere(port) => bind_everywhere(*port).map(drop),
                Address::Unix(path) => check_unix(path),
            };
            match tried {
                Err(Errno::ADDRINUSE) if address.port().is_some() => {}
                Err(Errno::ACCESS | Errno::ROFS) if is_reload => {}
                tried => tried.map_err(|errno| cannot_listen(address, errno))?,
            }
        }
        Ok(())
    }

    /// Takes over a socket that is already listening.
    pub fn adopt(socket: OwnedFd) -> SysResult<Self> {
        if !sockopt::socket_acceptconn(&socket)? {
            return Err(Errno::INVAL);
        }
        rustix::io::ioctl_fionbio(&socket, true)?;
        let name = net::getsockname(&socket)?;
        let address = if name.address_family() == AddressFamily::UNIX {
            let name = SocketAddrUnix::try_from(name)?;
            Address::Unix(std::ffi::OsStr::from_bytes(name.path_bytes().unwrap_or_default()).into())
        } else {
            sockopt::set_tcp_nodelay(&socket, true)?;
            let name = SocketAddr::try_from(name)?;
            let everywhere = name.ip() == Ipv6Addr::UNSPECIFIED && !sockopt::ipv6_v6only(&socket)?;
            if everywhere { Address::Everywhere(name.port()) } else { Address::Tcp(name) }
        };
        Ok(Self { socket, address })
    }

    /// The address really bound: port 0 has become a number.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The next connection, non-blocking, with its address unless it is a Unix socket.
    pub fn accept(&self) -> SysResult<(OwnedFd, Option<SocketAddr>)> {
        accept(self, FLAGS)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) fn accept(
    listener: impl AsFd,
    flags: SocketFlags,
) -> SysResult<(OwnedFd, Option<SocketAddr>)> {
    let (socket, peer) = net::acceptfrom_with(listener, flags)?;
    let peer = peer.and_then(|peer| SocketAddr::try_from(peer).ok());
    Ok((socket, peer.map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port()))))
}

fn cannot_listen(address: &Address, errno: Errno) -> Failure {
    let failure = Failure::cannot(format_args!("listen on {address}"), errno);
    match (errno, address) {
        (Errno::ADDRINUSE, Address::Unix(_)) => {
            failure.remedy("stop the server that uses it, or choose another path")
        }
        (Errno::ADDRINUSE, _) => failure
            .remedy("stop the program that uses it, or choose another port; 0 picks a free one"),
        (_, Address::Unix(_)) => failure.remedy("choose a directory that exists and is writable"),
        (Errno::ACCESS, _) => {
            failure.remedy("use a port above 1023, or grant CAP_NET_BIND_SERVICE")
        }
        (Errno::ADDRNOTAVAIL, _) => {
            failure.remedy("use an address of this machine, or :PORT for all")
        }
        _ => failure,
    }
}

fn overlap(a: &Address, b: &Address) -> bool {
    match (a, b) {
        _ if a.port() == Some(0) || a.port() != b.port() => false,
        (Address::Tcp(a), Address::Tcp(b)) if a.is_ipv4() == b.is_ipv4() => {
            a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified()
        }
        (Address::Everywhere(_), _) | (_, Address::Everywhere(_)) => true,
        _ => a == b,
    }
}

#[derive(PartialEq)]
enum Families {
    One,
    Both,
}

fn bind_everywhere(port: u16) -> SysResult<OwnedFd> {
    match bind_tcp((Ipv6Addr::UNSPECIFIED, port).into(), Families::Both) {
        Err(Errno::AFNOSUPPORT) => bind_tcp((Ipv4Addr::UNSPECIFIED, port).into(), Families::One),
        bound => bound,
    }
}

fn bind_tcp(address: SocketAddr, families: Families) -> SysResult<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, families == Families::One)?;
    }
    net::bind(&socket, &address).map(|()| socket)
}

fn bind_unix(path: &Path) -> SysResult<OwnedFd> {
    let address = SocketAddrUnix::new(path)?;
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
    // Only a socket that nobody answers is removed: never a live one, never another kind of file.
    let is_socket = path.symlink_metadata().is_ok_and(|status| status.file_type().is_socket());
    if is_socket && net::connect(open()?, &address) == Err(Errno::CONNREFUSED) {
        rustix::fs::unlink(path)?;
    }
    let socket = open()?;
    net::bind(&socket, &address).map(|()| socket)
}

fn check_unix(path: &Path) -> SysResult<()> {
    SocketAddrUnix::new(path)?;
    if path.symlink_metadata().is_ok_and(|status| !status.file_type().is_socket()) {
        return Err(Errno::ADDRINUSE);
    }
    crate::base::machine::may_create(path)
}
