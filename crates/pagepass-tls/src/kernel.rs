//! What this kernel's TLS can do.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::LazyLock;

use crate::Version;
use crate::record::{Cipher, Material};
use crate::sys::{self, Direction};

/// Which directions of a session to hand to the kernel. Whatever it refuses stays in user space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    /// Neither.
    #[default]
    None,
    /// Sending, so that sendfile works.
    Send,
    /// Receiving too, so that splice works. In TLS 1.3 that needs
    /// [`key_updates`](KernelSupport::key_updates), or the peer's next update would end the session.
    Both,
}

/// The kernel has TLS.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KernelSupport {
    /// Whether it takes a new key for a running TLS 1.3 session, as Linux does from 6.14.
    pub key_updates: bool,
}

/// Whether the kernel has TLS, or why not. The first call tries it on a loopback connection.
///
/// Make that call before giving up privileges: it loads the `tls` module if the process may.
pub fn kernel_support() -> Result<KernelSupport, &'static str> {
    static SUPPORT: LazyLock<Result<KernelSupport, String>> = LazyLock::new(|| {
        probe().map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT) => "the kernel has no tls module, or it is not loaded".into(),
            _ => format!("a trial on loopback failed: {error}"),
        })
    });
    SUPPORT.as_ref().copied().map_err(String::as_str)
}

pub(crate) fn takes_key_updates() -> bool {
    kernel_support().is_ok_and(|support| support.key_updates)
}

fn probe() -> io::Result<KernelSupport> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let socket = TcpStream::connect(listener.local_addr()?)?;
    let (version, cipher) = (Version::Tls13, Cipher::Aes128Gcm);
    let material = Material { version, cipher, key: &[0; 16], iv: [0; 12], sequence: 0 };
    sys::attach(socket.as_fd())?;
    sys::set_key(socket.as_fd(), Direction::Send, &material)?;
    let key_updates = sys::set_key(socket.as_fd(), Direction::Send, &material).is_ok();
    Ok(KernelSupport { key_updates })
}
