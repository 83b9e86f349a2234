//! Socket activation and readiness, as in sd_listen_fds(3) and sd_notify(3).

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::time::{ClockId, clock_gettime};

use crate::base::failure::Failure;
use crate::net::Listener;

/// The sockets that the supervisor opened for this process. Call it before opening anything.
pub fn activated_listeners() -> Result<Vec<Listener>, Failure> {
    let unusable = |error| {
        Failure::cannot("use a socket from LISTEN_FDS", error)
            .remedy("use ListenStream= with Accept=no")
    };
    let sockets = crate::sys::inherit::take_passed().map_err(unusable)?;
    sockets
        .into_iter()
        .map(|socket| Listener::adopt(socket).map_err(|errno| unusable(errno.into())))
        .collect()
}

/// Tells the supervisor, if there is one, what state the server is in.
pub struct Supervisor(Option<UnixDatagram>);

impl Supervisor {
    /// Connects now, since a confined process might not be able to.
    pub fn connect() -> Self {
        Self(std::env::var_os("NOTIFY_SOCKET").and_then(|name| {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name),
                None => SocketAddr::from_pathname(&name),
            };
            let socket = UnixDatagram::unbound().ok()?;
            socket.connect_addr(&address.ok()?).ok().map(|()| socket)
        }))
    }

    pub fn ready(&self) {
        self.tell("READY=1");
    }

    pub fn reloading(&self) {
        let now = clock_gettime(ClockId::Monotonic);
        self.tell(&format!(
            "RELOADING=1\nMONOTONIC_USEC={}",
            now.tv_sec * 1_000_000 + now.tv_nsec / 1000
        ));
    }

    pub fn stopping(&self) {
        self.tell("STOPPING=1");
    }

    fn tell(&self, state: &str) {
        // A supervisor that has gone is no reason to stop serving.
        let _ = self.0.as_ref().map(|socket| socket.send(state.as_bytes()));
    }
}
