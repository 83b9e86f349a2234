//! One worker's connections to backends: where their events go, and those that are idle.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::connection::{Connection, Key, Slot};
use super::spool::SpoolSettings;
use crate::cmd::serve::body::Queue;
use crate::cmd::serve::stats::Stats;
use crate::daemon::metrics::Handle;
use crate::daemon::reactor::{self, Readiness, Table, Token};

/// The lane of the tokens that belong to a [`Pool`].
pub const LANE: u8 = 1;

/// Idle connections kept for each backend.
const MOST_IDLE: usize = 256;
const IDLE_TIME: Duration = Duration::from_secs(30);
/// A request that could not be sent again takes only a connection that has been idle for less than
/// this, so that it does not cross the backend's own close: gunicorn's comes after 2 s, Node's 5 s.
const RECENT: Duration = Duration::from_secs(1);
/// A busy connection is replaced at this age, so that it follows a name to new addresses.
const LIFETIME: Duration = Duration::from_secs(60);
/// The most memory that an idle connection keeps for its next request.
const KEPT_BYTES: usize = 8 << 10;

pub struct Pool {
    /// One that only this table holds belongs to a connection that has closed.
    slots: Table<Rc<Slot>>,
    /// The one that was used last is last.
    #[allow(clippy::vec_box, reason = "exchanges take them boxed")]
    idle: HashMap<Key, Vec<Box<Connection>>>,
    pub(super) spool: Option<Arc<SpoolSettings>>,
    pub(super) disk: reactor::Pool,
    pub(super) stats: Handle<Stats>,
}

impl Pool {
    pub fn new(disk: reactor::Pool, stats: Handle<Stats>) -> Self {
        Self { slots: Table::new(), idle: HashMap::default(), spool: None, disk, stats }
    }

    /// Takes new settings, whose origins have no use for the connections that are idle now.
    pub fn configure(&mut self, spool: Option<Arc<SpoolSettings>>) {
        self.spool = spool;
        self.shed();
    }

    /// Takes an event of a token in [`LANE`], and returns whom to wake for it.
    pub fn note(&mut self, token: Token, readiness: Readiness) -> Option<Token> {
        let slot = self.slots.get_mut(token)?;
        slot.events.set(slot.events.get() | readiness);
        if slot.owner.get().is_none() && readiness.readable {
            self.idle.get_mut(&slot.key)?.retain_mut(|connection| {
                !Rc::ptr_eq(&connection.slot, slot) || connection.is_reusable(false)
            });
        }
        slot.owner.get()
    }

    /// Closes the connections that have been idle for too long.
    pub fn sweep(&mut self, now: Instant) {
        self.idle.retain(|_, idle| {
            idle.retain(|connection| connection.rested.is_some_and(|at| now - at < IDLE_TIME));
            !idle.is_empty()
        });
        self.slots.retain(|slot| Rc::strong_count(slot) > 1);
    }

    /// Closes every idle connection. False if there was none.
    pub fn shed(&mut self) -> bool {
        self.idle.drain().any(|(_, idle)| !idle.is_empty())
    }

    /// A slot for a new socket, and the token to register it with.
    pub(super) fn open(&mut self, key: Key, owner: Token) -> (Rc<Slot>, Token) {
        let slot = Rc::new(Slot { key, owner: Cell::new(Some(owner)), events: Cell::default() });
        (Rc::clone(&slot), self.slots.insert(slot).with_lane(LANE))
    }

    /// An idle connection. Unless the request `may_repeat`, it is one that is very likely open.
    pub(super) fn take(
        &mut self,
        key: Key,
        may_repeat: bool,
        owner: Token,
        now: Instant,
    ) -> Option<Box<Connection>> {
        let idle = self.idle.get_mut(&key)?;
        loop {
            let mut connection = idle.pop()?;
            let is_recent = connection.rested.is_some_and(|at| now - at < RECENT);
            // HTTP/2 announces its close, and says which request it has not seen.
            let is_safe = is_recent || connection.http2.is_some();
            if may_repeat || (is_safe && connection.is_reusable(true)) {
                connection.slot.owner.set(Some(owner));
                return Some(connection);
            }
        }
    }

    /// Keeps a connection whose request and response have both ended where they said they would.
    pub(super) fn put(&mut self, mut connection: Box<Connection>, now: Instant) {
        let idle = self.idle.entry(connection.slot.key).or_default();
        let is_wanted = idle.len() < MOST_IDLE && now - connection.opened < LIFETIME;
        if is_wanted && connection.is_reusable(false) {
            if connection.out.capacity() + connection.input.capacity() > KEPT_BYTES {
                connection.out = Queue::default();
                connection.input.shrink_to_fit();
            }
            connection.slot.owner.set(None);
            connection.rested = Some(now);
            idle.push(connection);
        }
    }
}
