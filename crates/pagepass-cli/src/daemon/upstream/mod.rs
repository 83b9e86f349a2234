//! Upstreams: groups of backends, with balancing, dialling, health checks and name look-ups.
//!
//! The main thread builds an [`Upstream`], looks its names up and keeps a [`Watch`] on each
//! backend. On a worker, a [`Dial`] turns it into one [`Connected`] socket.

mod backend;
mod balance;
mod dial;
mod probe;
mod queue;
mod tls;
mod values;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub use backend::{Backend, Lease};
pub use balance::{Balancer, Loyalty};
pub use dial::{Connected, Dial, DialError};
pub use probe::{Login, Probe};
use queue::Queue;
pub use tls::Tls;
pub use values::{Balance, Escaped, Health, Role, Target, period};
pub use watch::{Checks, Watch};

/// Backends that can stand in for each other. All workers share it.
pub struct Upstream {
    /// What messages call it, such as `route db`.
    pub name: String,
    pub balancer: Balancer,
    /// Pass it on at a reload. Call its `wake_first` after dropping a [`Dial`] or a [`Connected`].
    pub queue: Arc<Queue>,
    pub queue_limit: usize,
    pub queue_timeout: Duration,
    /// For each address, and for each health check.
    pub connect_timeout: Duration,
    /// The firewall mark of its sockets.
    pub mark: Option<u32>,
    /// Its sockets have their clients' addresses.
    pub keeps_source: bool,
}
