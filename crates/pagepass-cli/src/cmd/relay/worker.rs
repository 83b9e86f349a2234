//! One event loop's connections.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pagepass::internal::Pipe;

use super::End;
use super::capture::{Capture, Recorder};
use super::connection::Connection;
use super::ending::{Ending, Reason};
use super::mirror::{self, Mirrors};
use super::plan::{Entrance, Plan};
use super::report::Counters;
use super::socket::{self, Socket};
use crate::daemon::log::{Log, Writer};
use crate::daemon::metrics::PerWorker;
use crate::daemon::reactor::{Reactor, Readiness, Service, Table, Token};

/// The longest that a log line or a captured packet waits in its batch.
const FLUSH_TIME: Duration = Duration::from_millis(100);
const FLUSH: Token = Token::fixed(0);

pub struct Worker {
    connections: Table<Connection>,
    tools: Tools,
    is_flush_due: bool,
    is_draining: bool,
}

pub enum Message {
    Plan(Arc<Plan>),
    /// This connection is first in its queue.
    Wake(Token),
}

/// What a worker's connections share.
pub struct Tools {
    pub worker: usize,
    pub plan: Arc<Plan>,
    pub mirrors: Mirrors,
    pub log: Option<Writer>,
    pub recorder: Option<Recorder>,
    /// Counts the connections that end before they have a route.
    pub unrouted: PerWorker<Counters>,
}

/// One connection's turn on the loop.
pub struct Turn<'a> {
    pub reactor: &'a mut Reactor<Worker>,
    pub tools: &'a mut Tools,
    pub token: Token,
}

impl Turn<'_> {
    pub fn now(&self) -> Instant {
        self.reactor.now()
    }
}

impl Worker {
    pub fn new(reactor: &Reactor<Self>, unrouted: PerWorker<Counters>) -> Self {
        let (worker, plan, mirrors) = (reactor.index(), Arc::default(), Mirrors::new(reactor));
        let tools = Tools { worker, plan, mirrors, log: None, recorder: None, unrouted };
        Self { connections: Table::new(), tools, is_flush_due: false, is_draining: false }
    }

    /// Gives a connection a turn, and closes it on `Err`.
    fn with(
        &mut self,
        reactor: &mut Reactor<Self>,
        token: Token,
        act: impl FnOnce(&mut Connection, &mut Turn<'_>) -> Result<(), Ending>,
    ) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        let mut turn = Turn { reactor, tools: &mut self.tools, token: token.with_lane(0) };
        if let Err(ending) = act(connection, &mut turn)
            && let Some(connection) = self.connections.remove(token)
        {
            connection.close(ending, &mut self.tools, reactor.now());
        }
    }

    fn tokens(&mut self) -> Vec<Token> {
        self.connections.iter_mut().map(|(token, _)| token).collect()
    }
}

impl Service for Worker {
    type Tag = Arc<Entrance>;
    type Message = Message;

    fn accept(
        &mut self,
        reactor: &mut Reactor<Self>,
        socket: OwnedFd,
        peer: Option<SocketAddr>,
        entrance: &Arc<Entrance>,
    ) {
        let socket = Socket::new(socket, peer.is_some());
        let token = self.connections.insert(Connection::new(socket, peer, entrance, reactor.now()));
        self.with(reactor, token, |connection, turn| {
            turn.reactor.register(connection.socket(), token).map_err(|error| Ending {
                error: Some(socket::errno(&error)),
                ..Ending::relay(Reason::Error)
            })?;
            connection.ready(End::Client, Readiness::default(), turn)
        });
    }

    fn ready(&mut self, reactor: &mut Reactor<Self>, token: Token, readiness: Readiness) {
        if token == FLUSH {
            self.is_flush_due = false;
            self.tools.log.iter_mut().for_each(Writer::flush);
            self.tools.recorder.iter_mut().for_each(Recorder::flush);
        } else if token.lane() == mirror::LANE {
            self.tools.mirrors.ready(reactor, token, readiness);
        } else {
            let end = End::BOTH[usize::from(token.lane())];
            self.with(reactor, token, |connection, turn| connection.ready(end, readiness, turn));
        }
    }

    fn message(&mut self, reactor: &mut Reactor<Self>, message: Message) {
        match message {
            Message::Wake(token) => reactor.again(token),
            Message::Plan(plan) => {
                let timeouts = plan.routes.iter().map(|route| route.timeouts.shortest());
                reactor.set_tick(timeouts.min().unwrap_or(Duration::MAX));
                self.tools.log = plan.log.as_ref().map(Log::writer);
                self.tools.recorder = plan.capture.as_ref().map(Capture::recorder);
                self.tools.plan = plan;
            }
        }
    }

    fn end_turn(&mut self, reactor: &mut Reactor<Self>) {
        let Tools { log, recorder, .. } = &self.tools;
        let is_pending =
            log.iter().any(Writer::is_pending) || recorder.iter().any(Recorder::is_pending);
        if is_pending && !std::mem::replace(&mut self.is_flush_due, true) {
            reactor.wake_at(reactor.now() + FLUSH_TIME, FLUSH);
        }
    }

    fn tick(&mut self, reactor: &mut Reactor<Self>) {
        for token in self.tokens() {
            self.with(reactor, token, Connection::tick);
        }
        self.tools.mirrors.tick(reactor.now());
    }

    fn is_full(&self, reactor: &Reactor<Self>) -> bool {
        reactor.total_accepted() >= self.tools.plan.max_connections
    }

    fn shed(&mut self) -> bool {
        Pipe::shed() || self.tools.mirrors.shed()
    }

    fn drain(&mut self, _: &mut Reactor<Self>) {
        self.is_draining = true;
    }

    /// A drain waits for the mirrors too, but they take no client's place.
    fn connections(&self) -> usize {
        self.connections.len() + if self.is_draining { self.tools.mirrors.len() } else { 0 }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        for token in self.tokens() {
            if let Some(connection) = self.connections.remove(token) {
                connection.close(Ending::relay(Reason::Shutdown), &mut self.tools, Instant::now());
            }
        }
        self.tools.mirrors.shed();
    }
}
