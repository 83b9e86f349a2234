//! What a worker lends to the connection that it is driving.

use std::sync::Arc;
use std::time::Instant;

use super::capture::Recorder;
use super::counters::Counters;
use super::mirror::Mirrors;
use super::plan::{Plan, Reactor};
use crate::daemon::log::Writer;
use crate::daemon::metrics::PerWorker;
use crate::daemon::reactor::Token;

/// What a worker's connections share.
pub struct Local {
    pub worker: usize,
    pub plan: Arc<Plan>,
    pub mirrors: Mirrors,
    pub log: Option<Writer>,
    pub recorder: Option<Recorder>,
    /// Counts the connections that end before they have a route.
    pub unrouted: PerWorker<Counters>,
}

/// One connection's turn on the loop.
pub struct Context<'a> {
    pub reactor: &'a mut Reactor,
    pub local: &'a mut Local,
    pub token: Token,
}

impl Context<'_> {
    pub fn now(&self) -> Instant {
        self.reactor.now()
    }
}
