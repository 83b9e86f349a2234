//! Who closed a connection, and why.

use rustix::io::Errno;

use super::End;
use crate::daemon::upstream::DialError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    /// `None` is the relay itself.
    pub by: Option<End>,
    pub reason: Reason,
    pub error: Option<Errno>,
}

impl Ending {
    pub fn relay(reason: Reason) -> Self {
        Self { by: None, reason, error: None }
    }

    /// No backend was reached.
    pub fn undialed(why: DialError, error: Option<Errno>) -> Self {
        let reason = match why {
            DialError::NoBackend => Reason::NoBackend,
            DialError::ConnectFailed => Reason::ConnectFailed,
            DialError::QueueFull => Reason::QueueFull,
            DialError::QueueTimeout => Reason::QueueTimeout,
        };
        Self { by: None, reason, error }
    }

    /// A peer's doing: a clean close without `error`.
    pub fn of(end: End, error: Option<Errno>) -> Self {
        let (reason, error) = match error {
            None => (Reason::Closed, None),
            Some(Errno::CONNRESET | Errno::PIPE) => (Reason::Reset, None),
            Some(_) => (Reason::Error, error),
        };
        Self { by: Some(end), reason, error }
    }
}

macro_rules! reasons {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($variant,)* }

        impl Reason {
            /// The words in logs and metrics, in the variants' order.
            pub const NAMES: &[&str] = &[$($name,)*];
        }
    };
}

reasons! {
    Closed "closed",
    Reset "reset",
    Error "error",
    IdleTimeout "idle-timeout",
    HalfClosedTimeout "half-closed-timeout",
    UntrustedProxy "untrusted-proxy",
    BadProxyHeader "bad-proxy-header",
    BadClientHello "bad-client-hello",
    PreambleTimeout "preamble-timeout",
    NoRoute "no-route",
    Denied "denied",
    NotRedirected "not-redirected",
    NoBackend "no-backend",
    ConnectFailed "connect-failed",
    BackendDown "backend-down",
    QueueFull "queue-full",
    QueueTimeout "queue-timeout",
    Shutdown "shutdown",
}
