//! Speaking HTTP to upstreams, without knowing who wants the response.
//!
//! An [`Exchange`] is one request and its response. Its owner feeds it the request's body, takes the
//! response from its [`Backlog`], and calls it again whenever the owner's token is woken. The owner
//! is a client's connection, but it could as well write the response to a file.

mod backlog;
mod connection;
mod exchange;
mod job;
mod pool;
mod spool;

use std::fmt::Display;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pagepass_http::Status;

pub use self::backlog::{BULK, Backlog, FRAMING_READ, Spliced, fill_pipe};
pub use self::exchange::{Exchange, Head, Upgraded};
pub use self::job::Job;
pub use self::pool::{LANE, Pool};
pub use self::spool::{SpoolSettings, spill, spooled_bytes};
use crate::base::failure::reason;
use crate::daemon::reactor::{Reactor, Token};
use crate::daemon::upstream::{Backend, Dial, Tls, Upstream};
use crate::net::Endpoint;

/// Backends that give the same responses, and how to speak to them. All workers share it.
pub struct Origin {
    /// Never used again, so a connection that was made under other settings is never reused.
    pub id: u64,
    pub upstream: Arc<Upstream>,
    pub tls: Option<Tls>,
    pub is_http2: bool,
    /// How long a backend may be silent: as a rule, and in a stream of events or messages.
    pub timeout: Duration,
    pub stream_timeout: Duration,
}

/// What is sent, apart from the body.
#[derive(Clone, Default)]
pub struct Request {
    /// An HTTP/1.1 request line, then the fields as lines, without framing and the empty line.
    pub head: Vec<u8>,
    /// If not, `Host` names the backend.
    pub has_host: bool,
    pub body: BodyLength,
    pub is_head: bool,
    /// It may be sent twice (RFC 9110, section 9.2.2).
    pub is_idempotent: bool,
    /// It asks to switch protocols.
    pub upgrades: bool,
    /// It may leave something behind on its connection, which is therefore not reused.
    pub taints: bool,
    /// Its messages may be far apart.
    pub is_stream: bool,
    pub hold: Hold,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum BodyLength {
    #[default]
    None,
    Known(u64),
    Unknown,
}

/// Where a request's body waits to be whole before a backend is chosen.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Hold {
    #[default]
    Nowhere,
    Memory,
    /// In memory, and once that is full in a file.
    Spool,
    /// The exchange has got to that file.
    Spooling,
}

/// Why there is no response, or no more of it.
#[derive(Clone, Debug)]
pub struct Fault {
    /// 502, 503 or 504.
    pub status: Status,
    pub cause: String,
}

/// The worker that an exchange runs on.
pub trait Host {
    type Message: Send + 'static;
    type Tag: Send + 'static;

    fn parts(&mut self) -> (&mut Reactor<Self::Message, Self::Tag>, &mut Pool);

    fn reactor(&mut self) -> &mut Reactor<Self::Message, Self::Tag> {
        self.parts().0
    }

    fn pool(&mut self) -> &mut Pool {
        self.parts().1
    }
}

impl Origin {
    pub fn next_id() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        NEXT.fetch_add(1, Relaxed)
    }

    /// What `backend` calls itself in `Host`.
    pub fn authority_of(&self, backend: &Backend) -> String {
        let usual = if self.tls.is_some() { ":443" } else { ":80" };
        match (&backend.endpoint, self.tls.as_ref().and_then(|tls| tls.name.as_ref())) {
            (Endpoint::Unix(_), name) => name.map_or("localhost", |name| name).into(),
            (Endpoint::Tcp { port, .. }, Some(name)) => {
                format!("{name}:{port}").trim_end_matches(usual).into()
            }
            _ => backend.label.trim_end_matches(usual).into(),
        }
    }
}

impl Request {
    /// The path and query.
    pub fn target(&self) -> &[u8] {
        self.head.split(|&byte| byte == b' ').nth(1).unwrap_or_default()
    }

    /// How it finds a backend. `owner` is woken meanwhile.
    pub fn dial(&self, owner: Token, client: Option<IpAddr>) -> Dial {
        let path = self.target().split(|&byte| byte == b'?').next().unwrap_or_default();
        Dial::new(owner, client).for_path(path)
    }
}

impl Fault {
    pub fn broken(cause: impl Display) -> Self {
        Self { status: Status::BAD_GATEWAY, cause: cause.to_string() }
    }

    fn of(action: &str, error: &io::Error) -> Self {
        let is_late = error.kind() == io::ErrorKind::TimedOut;
        let status = if is_late { Status::GATEWAY_TIMEOUT } else { Status::BAD_GATEWAY };
        Self { status, cause: format!("cannot {action}: {}", reason(error)) }
    }
}
