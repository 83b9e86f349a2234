//! Mirrors: second connections that get what a client sends, and whose replies are thrown away.
//!
//! Production never waits for one. A mirror that falls behind or fails is reset and counted, so it
//! has a prefix of the stream. It can outlive its client, to deliver the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pagepass::relay::{Chunk, Tee};

use super::counters::Outcome;
use super::opening::Opening;
use super::plan::{Reactor, Route};
use crate::daemon::reactor::{Readiness, Table, Token};
use crate::daemon::socket::Socket;
use crate::daemon::upstream::Backend;

/// Tells a mirror's token from a connection's.
pub const LANE: u8 = 2;
/// Small messages wait this long to share a write, which is most of what a mirror would cost.
const GATHER_TIME: Duration = Duration::from_millis(50);
const GATHER_SIZE: usize = 16 << 10;
/// The most that all of one worker's mirrors hold in memory, unless one alone may hold more.
const TOTAL_BACKLOG: usize = 64 << 20;
/// Unsent bytes in the kernel, per mirror. TCP's memory is shared with production.
const UNSENT: i32 = 256 << 10;
/// A mirror that takes nothing for this long is cut, and a finished one stops waiting for replies.
const PATIENCE: Duration = Duration::from_secs(10);
/// After a mirror is found slow or unreachable, new connections go without one for this long.
const REST: Duration = Duration::from_secs(1);

/// How far the client has got.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Open,
    Finished,
    /// Finished, and the mirror has been told.
    Delivered,
    Aborted,
}

struct Mirror {
    socket: Socket,
    tee: Tee,
    opening: Opening,
    route: Arc<Route>,
    source: Source,
    has_replied_all: bool,
    is_gathering: bool,
    /// When it last took bytes or had none to take.
    last_progress: Instant,
}

/// One worker's mirrors.
pub struct Mirrors {
    table: Table<Mirror>,
    /// The sum of their backlogs.
    backlog: usize,
    worker: usize,
    now: Instant,
}

impl Mirrors {
    pub fn new(reactor: &Reactor) -> Self {
        Self { table: Table::new(), backlog: 0, worker: reactor.index(), now: reactor.now() }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// A mirror for a new connection, if the route wants one and one can be had.
    pub fn open(
        &mut self,
        reactor: &mut Reactor,
        route: &Arc<Route>,
        header: &[u8],
        descriptors: usize,
    ) -> Option<Token> {
        let settings = route.mirror.as_ref().filter(|settings| settings.takes_next())?;
        let count = |outcome| route.counters.of(self.worker).mirrors[outcome as usize].add(1);
        let addresses = settings.to.addresses();
        // The last quarter of the descriptors is production's alone.
        let is_crowded = (reactor.total_connections() * 3) > descriptors / 4 * 3;
        let Some(address) =
            addresses.first().filter(|_| !is_crowded && !settings.to.is_avoided(reactor.now()))
        else {
            count(Outcome::Skipped);
            return None;
        };
        let Ok(socket) = Socket::connect(address, route.upstream.mark, None) else {
            count(Outcome::Failed);
            rest(&settings.to, reactor.now());
            return None;
        };
        let _ = crate::sys::socket::set_option(
            &socket,
            libc::IPPROTO_TCP,
            libc::TCP_NOTSENT_LOWAT,
            UNSENT,
        );
        let token = self
            .table
            .insert(Mirror {
                socket,
                tee: Tee::new(settings.buffer),
                opening: Opening::new(reactor.now()),
                route: Arc::clone(route),
                source: Source::Open,
                has_replied_all: false,
                is_gathering: false,
                last_progress: reactor.now(),
            })
            .with_lane(LANE);
        self.now = reactor.now();
        let is_open = self.with(token, |mirror| {
            reactor.register(&mirror.socket, token).map_err(|_| Outcome::Skipped)?;
            mirror.tee.push(&mut header.into()).map_err(Outcome::of)
        });
        is_open.then_some(token)
    }

    /// Returns whether the mirror is still there.
    pub fn send(
        &mut self,
        reactor: &mut Reactor,
        token: Token,
        chunk: &mut Chunk<'_>,
        follows_reply: bool,
    ) -> bool {
        self.now = reactor.now();
        self.with(token, |mirror| {
            if mirror.tee.pending() == 0 {
                mirror.last_progress = reactor.now();
            }
            if let Some(held) = mirror.opening.queue(follows_reply, reactor.now()) {
                held.extend(chunk.bytes().map_err(|_| Outcome::Failed)?);
                return mirror.advance(reactor.now());
            }
            if !mirror.socket.writable {
                return mirror.tee.push(chunk).map_err(Outcome::of);
            }
            if mirror.tee.pending() + chunk.len() < GATHER_SIZE {
                if !std::mem::replace(&mut mirror.is_gathering, true) {
                    reactor.wake_at(reactor.now() + GATHER_TIME, token);
                }
                return mirror.tee.push(chunk).map_err(Outcome::of);
            }
            mirror.tee.send(chunk, &mirror.socket).map_err(Outcome::of)?;
            mirror.socket.writable = mirror.tee.pending() == 0;
            Ok(())
        })
    }

    /// The client has sent everything.
    pub fn finish(&mut self, reactor: &mut Reactor, token: Token) {
        self.end(token, Source::Finished);
        reactor.again(token);
    }

    /// The client's stream broke off. The mirror gets what there is, and then a reset.
    pub fn abort(&mut self, token: Token) {
        self.end(token, Source::Aborted);
    }

    fn end(&mut self, token: Token, how: Source) {
        if let Some(mirror) = self.table.get_mut(token) {
            mirror.source = how;
        }
    }

    pub fn ready(&mut self, reactor: &mut Reactor, token: Token, readiness: Readiness) {
        self.now = reactor.now();
        self.with(token, |mirror| {
            let was_writable = mirror.socket.writable;
            mirror.socket.note(readiness);
            if mirror.socket.readable {
                mirror.has_replied_all |= mirror.socket.discard();
                if mirror.socket.readable {
                    mirror.opening.note_reply();
                    reactor.again(token);
                }
            }
            // A reply is no reason to cut the gathering short.
            let is_reply = was_writable && readiness.readable && mirror.source == Source::Open;
            if is_reply && mirror.socket.error.is_none() && mirror.opening.len() == 0 {
                Ok(())
            } else {
                mirror.advance(reactor.now())
            }
        });
    }

    pub fn tick(&mut self, now: Instant) {
        self.now = now;
        let tokens: Vec<_> = self.table.iter_mut().map(|(token, _)| token).collect();
        for token in tokens {
            self.with(token, |mirror| {
                mirror.advance(now)?;
                let is_waited_for = mirror.tee.pending() > 0 || mirror.source != Source::Open;
                match is_waited_for && now - mirror.last_progress >= PATIENCE {
                    false => Ok(()),
                    true if mirror.has_everything() => Err(Outcome::Complete),
                    true => Err(Outcome::Slow),
                }
            });
        }
    }

    /// Cuts them all, to free their descriptors. Returns whether there were any.
    pub fn shed(&mut self) -> bool {
        let tokens: Vec<_> = self.table.iter_mut().map(|(token, _)| token).collect();
        tokens.iter().for_each(|&token| _ = self.with(token, |_| Err(Outcome::Failed)));
        !tokens.is_empty()
    }

    /// Acts on a mirror, keeps the counts, and closes it on `Err`. Returns whether it is still there.
    fn with(&mut self, token: Token, act: impl FnOnce(&mut Mirror) -> Result<(), Outcome>) -> bool {
        let Some(mirror) = self.table.get_mut(token) else { return false };
        let (pending, moved) = (mirror.pending(), mirror.tee.moved());
        let mut result = act(mirror);
        let counters = mirror.route.counters.of(self.worker);
        if mirror.tee.moved() > moved {
            counters.mirrored.add(mirror.tee.moved() - moved);
            mirror.last_progress = self.now;
        }
        self.backlog = self.backlog - pending + mirror.pending();
        // The backlog is charged to one that has stopped taking bytes, not to one that gathers.
        let is_held_up = !mirror.socket.writable || mirror.opening.len() > 0;
        let is_growing = is_held_up && mirror.pending() > pending;
        let buffer = mirror.route.mirror.as_ref().map_or(0, |settings| settings.buffer);
        if is_growing && self.backlog > TOTAL_BACKLOG.max(buffer) {
            result = result.and(Err(Outcome::Slow));
        }
        let Err(outcome) = result else { return true };
        counters.mirrors[outcome as usize].add(1);
        if outcome != Outcome::Complete || mirror.source == Source::Aborted {
            mirror.socket.reset_on_close();
        }
        if let Some(settings) = &mirror.route.mirror
            && (outcome == Outcome::Slow
                || !mirror.socket.has_connected() && mirror.tee.moved() == 0)
        {
            rest(&settings.to, self.now);
        }
        self.backlog -= mirror.pending();
        self.table.remove(token);
        false
    }
}

/// Spares production the cost of a mirror that is in trouble, and moves on to its next address.
fn rest(mirror: &Backend, now: Instant) {
    if let Some(last) = mirror.addresses().last().filter(|_| !mirror.is_avoided(now)) {
        mirror.prefer(last);
    }
    mirror.avoid(now, REST);
}

impl Mirror {
    fn pending(&self) -> usize {
        self.tee.pending() + self.opening.len()
    }

    /// Writes what waits, and passes the client's ending on. `Err` closes the mirror.
    fn advance(&mut self, now: Instant) -> Result<(), Outcome> {
        if self.socket.error.is_some() {
            return Err(Outcome::Failed);
        }
        if let Some(turn) = self.opening.release(now) {
            let turn = &mut turn[..].into();
            match self.socket.writable {
                true => self.tee.send(turn, &self.socket).map_err(Outcome::of)?,
                false => self.tee.push(turn).map_err(Outcome::of)?,
            }
        }
        if !self.socket.writable {
            return Ok(());
        }
        self.is_gathering = false;
        self.tee.flush(&self.socket).map_err(Outcome::of)?;
        self.socket.writable = self.tee.pending() == 0;
        match self.source {
            Source::Finished if self.pending() == 0 => {
                self.socket.finish();
                (self.source, self.last_progress) = (Source::Delivered, now);
            }
            Source::Aborted if self.has_everything() => return Err(Outcome::Complete),
            _ => {}
        }
        // Closing with replies unread would reset it before it has acted on what it was sent. And
        // one that hung up early does not acknowledge what came after, but resets.
        if self.source == Source::Delivered && self.has_replied_all && self.has_everything() {
            Err(Outcome::Complete)
        } else {
            Ok(())
        }
    }

    fn has_everything(&self) -> bool {
        self.socket.writable && self.pending() == 0 && self.socket.unacknowledged() == 0
    }
}
