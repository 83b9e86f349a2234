//! The event loop that the servers share: one epoll loop per worker thread.
//!
//! A command implements [`Service`]; [`Workers`] runs one instance of it per thread and deals the
//! connections out. The main thread only waits for [`Signals`].

mod accept;
mod mailbox;
mod pool;
mod signals;
mod table;
mod turn;
mod workers;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

pub use mailbox::Mailbox;
use mailbox::{Command, WorkerState};
pub use pool::Pool;
pub use signals::{Signal, Signals};
pub use table::{Table, Token};
pub use workers::{Workers, raise_descriptor_limit};

/// The token of the mailbox. The loop's own tokens have the top bit set.
const MAILBOX: u64 = 1 << 63;
/// The bytes that one connection may move in a turn. Each such turn adds to the latency of the
/// small messages beside it, but with none around, longer ones save 5% of the CPU time.
const SHORT_TURN: u64 = 256 << 10;
const LONG_TURN: u64 = 1 << 20;
/// How long after a small message the turns stay short.
const WARINESS: Duration = Duration::from_secs(1);

pub type ReactorOf<S> = Reactor<<S as Service>::Message, <S as Service>::Tag>;
/// Wakes one token of one worker, from any thread.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// What a server does on its loop. No method may wait for a disk, DNS or a peer.
pub trait Service: Sized + 'static {
    /// What a listener is for. Each connection arrives with its listener's tag.
    type Tag: Clone + Send + 'static;
    /// What other threads send to a worker.
    type Message: Send + 'static;

    /// A new non-blocking connection. `peer` is `None` on a Unix socket.
    fn accept(
        &mut self,
        reactor: &mut ReactorOf<Self>,
        socket: OwnedFd,
        peer: Option<SocketAddr>,
        tag: &Self::Tag,
    );

    /// A registered descriptor changed, or a wake-up that was asked for is due. The token may
    /// belong to a connection that has closed since.
    fn ready(&mut self, reactor: &mut ReactorOf<Self>, token: Token, readiness: Readiness);

    fn message(&mut self, reactor: &mut ReactorOf<Self>, message: Self::Message);

    /// Called after each batch of events, before the loop waits again.
    fn end_turn(&mut self, _: &mut ReactorOf<Self>) {}

    /// Called once per [`Reactor::set_tick`] period, to look for timeouts.
    fn tick(&mut self, reactor: &mut ReactorOf<Self>);

    /// Asked before each accept. While it holds, new clients wait in the listener's backlog.
    fn is_full(&self, _: &ReactorOf<Self>) -> bool {
        false
    }

    /// How many of the process's `limit` descriptors new connections must leave for the work of
    /// the open ones.
    fn spare_descriptors(_limit: usize) -> usize {
        0
    }

    /// Descriptors have run out. Closes some that are only kept for speed; false if there are none.
    fn shed(&mut self) -> bool;

    /// No more connections will be accepted: finish the open ones.
    fn drain(&mut self, reactor: &mut ReactorOf<Self>);

    /// The loop is ending, perhaps with connections that the drain did not wait for.
    fn stop(&mut self, _: &mut ReactorOf<Self>) {}

    /// The open connections, by which the load is balanced and the end of a drain is seen.
    fn connections(&self) -> usize;
}

/// What epoll reported. These are edges: remember each until a call gives EAGAIN. All are false
/// for a wake-up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Readiness {
    pub readable: bool,
    pub writable: bool,
    /// The peer sends no more. Its end of file waits behind any data, and raises no further edge.
    pub read_closed: bool,
    /// The socket has an error pending. It then counts as readable and writable too.
    pub failed: bool,
    /// TCP urgent data has come. A read stops short at its mark, and no further edge follows.
    pub urgent: bool,
}

impl std::ops::BitOr for Readiness {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            readable: self.readable | other.readable,
            writable: self.writable | other.writable,
            read_closed: self.read_closed | other.read_closed,
            failed: self.failed | other.failed,
            urgent: self.urgent | other.urgent,
        }
    }
}

/// One worker's handle on its loop. It names the message `M` and the listeners' tag `T`, and not
/// the service, so that the parts of a service need not import the whole.
pub struct Reactor<M, T> {
    epoll: OwnedFd,
    now: Instant,
    again: Vec<Token>,
    timers: BinaryHeap<Reverse<(Instant, Token)>>,
    tick: Duration,
    next_tick: Instant,
    short_turns_until: Instant,
    index: usize,
    states: Arc<[WorkerState<M, T>]>,
}

impl<M: Send + 'static, T: Send + 'static> Reactor<M, T> {
    /// When this turn began.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// The bytes that one connection may move before the others have their turn.
    pub fn budget(&self) -> u64 {
        if self.now < self.short_turns_until { SHORT_TURN } else { LONG_TURN }
    }

    /// Says that this loop carries small messages, which long turns would hold up.
    pub fn note_small_message(&mut self) {
        self.short_turns_until = self.now + WARINESS;
    }

    /// This worker's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Watches `fd`, edge-triggered, for everything in [`Readiness`], until it is closed.
    pub fn register(&self, fd: impl AsFd, token: Token) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token.0), flags | EventFlags::PRI)?)
    }

    /// Wakes `token` on the next turn, after that turn's events: for a spent budget.
    pub fn again(&mut self, token: Token) {
        self.again.push(token);
    }

    /// Wakes `token` at `when`. It cannot be cancelled, so use it for short waits such as a rate
    /// limit's, and [`Service::tick`] for timeouts.
    pub fn wake_at(&mut self, when: Instant, token: Token) {
        self.timers.push(Reverse((when, token)));
    }

    /// Sets the period of [`Service::tick`] for the shortest timeout in use, which is then overrun
    /// by at most a quarter, or a second.
    pub fn set_tick(&mut self, shortest_timeout: Duration) {
        self.tick = (shortest_timeout / 4).clamp(Duration::from_millis(10), Duration::from_secs(1));
        self.next_tick = self.next_tick.min(self.now + self.tick);
    }

    /// Where other threads can reach this worker.
    pub fn mailbox(&self) -> Mailbox<M, T> {
        self.states[self.index].mailbox.clone()
    }

    pub fn waker(&self, token: Token) -> Waker {
        let mailbox = self.mailbox();
        Arc::new(move || mailbox.post(Command::Wake(token)))
    }

    /// The connections that all workers have taken on, not counting one that is being accepted.
    pub fn total_connections(&self) -> usize {
        self.states.iter().map(|state| state.connections.load(Ordering::Relaxed)).sum()
    }

    /// The same, with those that are on their way from one worker to another.
    pub fn total_accepted(&self) -> usize {
        self.states.iter().map(WorkerState::open).sum()
    }
}
