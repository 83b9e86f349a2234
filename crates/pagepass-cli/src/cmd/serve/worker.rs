//! One worker of the server.
//!
//! A turn has two halves: first every ready connection is read, then all are answered. The cache
//! must take in the kernel's events between a request's arrival and its answer, and this way it
//! does so once for the whole batch.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use super::body::sweep_snapshots;
use super::connection::{Connection, DRAIN_GRACE};
use super::context::{Context, Local, Message, Reactor};
use super::deferred;
use super::downstream::Downstream;
use super::http2;
use super::live;
use super::origin;
use super::store::{self, Tasks};
use super::transport::{Security, Transport};
use crate::daemon::log::errors;
use crate::daemon::reactor::{Readiness, Service, Table, Token};

/// The most that one connection reads in a turn.
const READ: usize = 128 << 10;
/// Room for a turn's input. When it runs short, the batch is answered early.
const ARENA: usize = 2 * READ;
/// How long a line may wait in a worker before it goes to the access log.
const LOG_DELAY: Duration = Duration::from_millis(400);

pub struct Worker {
    connections: Table<Connection>,
    local: Local,
    /// What it does for the store, and for no client.
    tasks: Tasks,
    arena: Box<[u8]>,
    used: usize,
    /// Connections with new input, and where in the arena it is.
    asking: Vec<(Token, Range<usize>)>,
    /// Connections with none. They go last, so that small requests do not wait behind downloads.
    continuing: Vec<Token>,
}

impl Worker {
    pub fn new(reactor: &mut Reactor, local: Local) -> Self {
        let arena = vec![0; ARENA].into_boxed_slice();
        let worker = Self {
            connections: Table::new(),
            tasks: Tasks::new(local.settings.store, |token| reactor.waker(token)),
            local,
            arena,
            used: 0,
            asking: Vec::new(),
            continuing: Vec::new(),
        };
        worker.set_tick(reactor);
        worker
    }

    fn set_tick(&self, reactor: &mut Reactor) {
        let (timeouts, local) = (self.local.settings.timeouts, &self.local);
        let others = [
            local.draining.then_some(DRAIN_GRACE),
            local.settings.log.is_some().then_some(4 * LOG_DELAY),
        ];
        let shortest = others
            .into_iter()
            .flatten()
            .chain([timeouts.tunnel, timeouts.upstream])
            .fold(timeouts.idle.min(timeouts.head).min(timeouts.stall), Duration::min);
        reactor.set_tick(shortest);
    }

    fn drive(&mut self, reactor: &mut Reactor, token: Token, input: Range<usize>) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        let context = &mut Context { reactor, local: &mut self.local };
        connection.is_listed = false;
        if !matches!(connection.drive(&self.arena[input], context), Ok(true)) {
            self.close(reactor, token);
        }
    }

    /// Lets every connection see a drain or a reload, which HTTP/2 tells its client of.
    fn drive_all(&mut self) {
        self.continuing.extend(self.connections.iter_mut().map(|(token, _)| token));
    }

    fn answer_batch(&mut self, reactor: &mut Reactor) {
        for index in 0..self.asking.len() {
            let (token, input) = self.asking[index].clone();
            self.drive(reactor, token, input);
        }
        self.asking.clear();
        self.used = 0;
    }

    /// Takes an event of a connection to an upstream. A client with many is driven once for all.
    fn wake_owner(&mut self, reactor: &mut Reactor, token: Token, readiness: Readiness) {
        let Some(owner) = self.local.upstreams.note(token, readiness) else { return };
        if owner.lane() == store::LANE {
            self.tasks.wake(owner, &mut Context { reactor, local: &mut self.local });
        } else if let Some(connection) = self.connections.get_mut(owner)
            && !std::mem::replace(&mut connection.is_listed, true)
        {
            self.continuing.push(owner);
        }
    }

    fn close(&mut self, reactor: &mut Reactor, token: Token) {
        if let Some(mut connection) = self.connections.remove(token) {
            connection.abandon(&mut Context { reactor, local: &mut self.local });
            self.local.stats.open.sub(1);
        }
    }
}

impl Service for Worker {
    type Tag = Security;
    type Message = Message;

    fn accept(
        &mut self,
        reactor: &mut Reactor,
        socket: OwnedFd,
        peer: Option<SocketAddr>,
        security: &Security,
    ) {
        let Ok(transport) = Transport::accept(socket, *security, &self.local.settings) else {
            return;
        };
        let client = Downstream::new(
            transport,
            peer.map(|peer| peer.ip()),
            reactor.now(),
            self.local.settings.rate_limit,
        );
        let token = self.connections.insert(Connection::new(client));
        self.connections.get_mut(token).expect("just inserted").client.token = token;
        self.local.stats.accepted.add(1);
        self.local.stats.open.add(1);
        // The request has often arrived with the connection.
        self.ready(reactor, token, Readiness::default());
    }

    fn ready(&mut self, reactor: &mut Reactor, token: Token, readiness: Readiness) {
        if token.lane() == origin::LANE {
            return self.wake_owner(reactor, token, readiness);
        } else if token.lane() == store::LANE {
            return self.tasks.wake(token, &mut Context { reactor, local: &mut self.local });
        } else if self.used + READ > ARENA {
            self.answer_batch(reactor);
        }
        let Some(connection) = self.connections.get_mut(token) else { return };
        connection.client.note(readiness);
        let context = &mut Context { reactor, local: &mut self.local };
        match connection.receive(&mut self.arena[self.used..][..READ], context) {
            Ok(0) if !readiness.failed || connection.client.orphan() => self.continuing.push(token),
            Ok(count @ 1..) => {
                self.local.cache.suspect();
                self.asking.push((token, self.used..self.used + count));
                self.used += count;
            }
            _ => self.close(reactor, token),
        }
    }

    fn end_turn(&mut self, reactor: &mut Reactor) {
        self.answer_batch(reactor);
        for index in 0..self.continuing.len() {
            self.drive(reactor, self.continuing[index], 0..0);
        }
        self.continuing.clear();
        self.tasks.collect(&mut Context { reactor, local: &mut self.local });
        deferred::send_batch();
    }

    fn message(&mut self, reactor: &mut Reactor, message: Message) {
        match message {
            Message::Reload(settings) => {
                self.local.reload(settings);
                self.set_tick(reactor);
                self.drive_all();
            }
            Message::Done { token, stream, done } => {
                // The job may have changed a file, or read a further request.
                self.local.cache.suspect();
                let Some(connection) = self.connections.get_mut(token) else { return };
                match connection.done(
                    stream,
                    done,
                    &mut Context { reactor, local: &mut self.local },
                ) {
                    Ok(()) => self.continuing.push(token),
                    Err(_) => self.close(reactor, token),
                }
            }
        }
    }

    fn tick(&mut self, reactor: &mut Reactor) {
        // A request that has just been read must not be timed out unanswered.
        self.end_turn(reactor);
        let context = &mut Context { reactor, local: &mut self.local };
        let ended = self
            .connections
            .iter_mut()
            .filter_map(|(token, connection)| (!connection.tick(context)).then_some(token));
        for token in ended.collect::<Vec<_>>() {
            self.close(reactor, token);
        }
        self.tasks.tick(&mut Context { reactor, local: &mut self.local });
        self.local.cache.sweep(reactor.now());
        http2::sweep(reactor.now());
        sweep_snapshots();
        live::sweep(self.local.settings.timeouts.stall);
        self.local.upstreams.sweep(reactor.now());
        errors::sweep(Some(reactor.now()));
        self.local.log.iter_mut().for_each(|log| log.flush());
    }

    fn spare_descriptors(limit: usize) -> usize {
        (limit / 8).clamp(8, 1024)
    }

    fn shed(&mut self) -> bool {
        self.local.cache.shed() || self.local.upstreams.shed()
    }

    fn drain(&mut self, reactor: &mut Reactor) {
        self.local.draining = true;
        self.set_tick(reactor);
        self.drive_all();
    }

    fn stop(&mut self, reactor: &mut Reactor) {
        let context = &mut Context { reactor, local: &mut self.local };
        self.connections.iter_mut().for_each(|(_, connection)| connection.abandon(context));
    }

    fn connections(&self) -> usize {
        self.connections.len()
    }
}
