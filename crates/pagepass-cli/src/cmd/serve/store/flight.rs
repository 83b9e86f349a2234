//! One request to the origin that others wait for, until its response's head has come.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagepass_http::Status;
use slab::Slab;

use crate::daemon::reactor::Waker;

/// What those who waited should do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Advice {
    /// Look in the store again.
    Look,
    /// Ask for themselves: the response was not for others.
    Ask,
    /// The origin gave no response.
    Fail(Status),
}

#[derive(Default)]
pub struct Flight(Mutex<State>);

#[derive(Default)]
struct State {
    advice: Option<Advice>,
    waiters: Slab<Waker>,
}

pub struct Waiter {
    flight: Arc<Flight>,
    slot: Option<usize>,
}

impl Flight {
    pub fn land(&self, advice: Advice) {
        let mut state = self.lock();
        state.advice = Some(advice);
        state.waiters.iter().for_each(|(_, wake)| wake());
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Waiter {
    pub fn new(flight: Arc<Flight>) -> Self {
        Self { flight, slot: None }
    }

    /// Until there is some, it sees to it that a waker is called.
    pub fn advice(&mut self, waker: impl FnOnce() -> Waker) -> Option<Advice> {
        let mut state = self.flight.lock();
        if state.advice.is_none() && self.slot.is_none() {
            self.slot = Some(state.waiters.insert(waker()));
        }
        state.advice
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            self.flight.lock().waiters.remove(slot);
        }
    }
}
