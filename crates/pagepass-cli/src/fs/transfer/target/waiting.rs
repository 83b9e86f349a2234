//! How a copy that waits for a lock makes that known, so that a holder whose connection has gone
//! silent can give way at once.
//!
//! The sign is an abstract socket name, which ends with its process. It names no file: a holder
//! that gives way needlessly loses only a connection that was silent anyway.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// The effective user and group.
pub static ME: LazyLock<(u32, u32)> =
    LazyLock::new(|| (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()));

/// The threads of this process that wait.
static WAITING_HERE: AtomicUsize = AtomicUsize::new(0);

pub struct Waiting(Option<UnixDatagram>);

impl Waiting {
    pub fn new() -> Self {
        WAITING_HERE.fetch_add(1, SeqCst);
        Self(None)
    }

    /// Call it again and again: another waiter may have had the name until now.
    pub fn announce(&mut self) {
        if self.0.is_none() {
            self.0 = name().and_then(|name| UnixDatagram::bind_addr(&name)).ok();
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0 = None;
        WAITING_HERE.fetch_sub(1, SeqCst);
    }
}

/// Whether another process of this user waits for a lock, and this one does not.
pub fn another_copy_waits() -> bool {
    let probe = || UnixDatagram::unbound()?.connect_addr(&name()?);
    WAITING_HERE.load(SeqCst) == 0 && probe().is_ok()
}

fn name() -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("pagepass-copy-waiting-{}", ME.0))
}
