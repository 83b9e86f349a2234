//! Bounds on the work that clients can ask for, and the lines in which requests wait their turn.

pub mod budget;
pub mod logins;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pagepass_http::Status;

/// What the jobs of one connection know of it.
#[derive(Default)]
pub struct Presence {
    /// The client sends no more. It has probably left, but it may be waiting for its answer.
    has_finished: AtomicBool,
    is_closed: AtomicBool,
    pub share: budget::Share,
}

impl Presence {
    pub fn note_finished(&self) {
        self.has_finished.store(true, Relaxed);
    }

    pub fn note_closed(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub fn has_finished(&self) -> bool {
        self.has_finished.load(Relaxed)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}

/// A request that waits in a line. Exactly one of `refuse` and `resume` is called.
pub trait Waiter: Send {
    /// Whether nobody is left to want the answer.
    fn is_abandoned(&self) -> bool;

    fn refuse(self: Box<Self>, status: Status, why: &'static str);

    /// Its turn has come. In the line for logins it blocks, until the secret is checked.
    fn resume(self: Box<Self>, permit: Option<budget::Permit>);
}

const BUSY: &str = "the server is too busy; try again";
