//! One event loop's connections.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pagepass::internal::Pipe;

use super::End;
use super::capture::{Capture, Recorder};
use super::connection::Connection;
use super::context::{Context, Local};
use super::counters::Counters;
use super::ending::{Ending, Reason};
use super::mirror::{self, Mirrors};
use super::plan::{Frontend, Plan, Reactor};
use crate::daemon::log::{Log, Writer};
use crate::daemon::metrics::PerWorker;
use crate::daemon::reactor::{Readiness, Service, Table, Token};
use crate::daemon::socket::{self, Socket};

/// The longest that a log line or a captured packet waits in its batch.
const FLUSH_TIME: Duration = Duration::from_millis(100);
const FLUSH: Token = Token::fixed(0);

pub struct Worker {
    connections: Table<Connection>,
    local: Local,
    is_flush_due: bool,
    is_draining: bool,
}

impl Worker {
    pub fn new(reactor: &Reactor, unrouted: PerWorker<Counters>) -> Self {
        let (worker, plan, mirrors) = (reactor.index(), Arc::default(), Mirrors::new(reactor));
        let local = Local { worker, plan, mirrors, log: None, recorder: None, unrouted };
        Self { connections: Table::new(), local, is_flush_due: false, is_draining: false }
    }

    /// Gives a connection a turn, and closes it on `Err`.
    fn with(
        &mut self,
        reactor: &mut Reactor,
        token: Token,
        act: impl FnOnce(&mut Connection, &mut Context<'_>) -> Result<(), Ending>,
    ) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        let mut turn = Context { reactor, local: &mut self.local, token: token.with_lane(0) };
        if let Err(ending) = act(connection, &mut turn)
            && let Some(connection) = self.connections.remove(token)
        {
            connection.close(ending, &mut self.local, reactor.now());
        }
    }

    fn tokens(&mut self) -> Vec<Token> {
        self.connections.iter_mut().map(|(token, _)| token).collect()
    }
}

impl Service for Worker {
    type Tag = Arc<Frontend>;
    type Message = Arc<Plan>;

    fn accept(
        &mut self,
        reactor: &mut Reactor,
        socket: OwnedFd,
        peer: Option<SocketAddr>,
        frontend: &Arc<Frontend>,
    ) {
        let socket = Socket::new(socket, peer.is_some());
        let token = self.connections.insert(Connection::new(socket, peer, frontend, reactor.now()));
        self.with(reactor, token, |connection, turn| {
            turn.reactor.register(connection.socket(), token).map_err(|error| Ending {
                error: Some(socket::errno(&error)),
                ..Ending::relay(Reason::Error)
            })?;
            connection.ready(End::Client, Readiness::default(), turn)
        });
    }

    fn ready(&mut self, reactor: &mut Reactor, token: Token, readiness: Readiness) {
        if token == FLUSH {
            self.is_flush_due = false;
            self.local.log.iter_mut().for_each(Writer::flush);
            self.local.recorder.iter_mut().for_each(Recorder::flush);
        } else if token.lane() == mirror::LANE {
            self.local.mirrors.ready(reactor, token, readiness);
        } else {
            let end = End::BOTH[usize::from(token.lane())];
            self.with(reactor, token, |connection, turn| connection.ready(end, readiness, turn));
        }
    }

    fn message(&mut self, reactor: &mut Reactor, plan: Arc<Plan>) {
        let timeouts = plan.routes.iter().map(|route| route.shortest_timeout());
        reactor.set_tick(timeouts.min().unwrap_or(Duration::MAX));
        self.local.log = plan.log.as_ref().map(Log::writer);
        self.local.recorder = plan.capture.as_ref().map(Capture::recorder);
        self.local.plan = plan;
    }

    fn end_turn(&mut self, reactor: &mut Reactor) {
        let Local { log, recorder, .. } = &self.local;
        let is_pending =
            log.iter().any(Writer::is_pending) || recorder.iter().any(Recorder::is_pending);
        if is_pending && !std::mem::replace(&mut self.is_flush_due, true) {
            reactor.wake_at(reactor.now() + FLUSH_TIME, FLUSH);
        }
    }

    fn tick(&mut self, reactor: &mut Reactor) {
        for token in self.tokens() {
            self.with(reactor, token, Connection::tick);
        }
        self.local.mirrors.tick(reactor.now());
    }

    fn is_full(&self, reactor: &Reactor) -> bool {
        reactor.total_accepted() >= self.local.plan.max_connections
    }

    fn shed(&mut self) -> bool {
        Pipe::shed() || self.local.mirrors.shed()
    }

    fn drain(&mut self, _: &mut Reactor) {
        self.is_draining = true;
    }

    /// A drain waits for the mirrors too, but they take no client's place.
    fn connections(&self) -> usize {
        self.connections.len() + if self.is_draining { self.local.mirrors.len() } else { 0 }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        for token in self.tokens() {
            if let Some(connection) = self.connections.remove(token) {
                connection.close(Ending::relay(Reason::Shutdown), &mut self.local, Instant::now());
            }
        }
        self.local.mirrors.shed();
    }
}
