//! What the threads of `tail` share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use super::places::Places;
use crate::base::failure::{Failure, say};
use crate::daemon::bell::Bell;
use crate::daemon::metrics::{Counter, Page};
use crate::net::wire::Reader;

pub struct Shared {
    places: Mutex<Places>,
    pub bell: Bell,
    is_stopping: AtomicBool,
    is_saving_failing: AtomicBool,
    pub counts: Counts,
}

#[derive(Default)]
pub struct Counts {
    pub is_connected: AtomicBool,
    /// By each of [`Reader::METHODS`].
    pub received: [Counter; 2],
    pub gaps: Counter,
    pub missed: Counter,
}

impl Shared {
    pub fn new(places: Places) -> Result<Self, Failure> {
        let bell = Bell::new().map_err(|e| Failure::cannot("make an event descriptor", e))?;
        let (is_stopping, is_saving_failing, counts) = Default::default();
        Ok(Self { places: Mutex::new(places), bell, is_stopping, is_saving_failing, counts })
    }

    pub fn places(&self) -> MutexGuard<'_, Places> {
        self.places.lock().unwrap()
    }

    /// A checkpoint whose failure is no reason to stop reading.
    pub fn try_save(&self) {
        let result = self.places().save();
        let was_failing = self.is_saving_failing.swap(result.is_err(), Relaxed);
        if let (Err(failure), false) = (result, was_failing) {
            say(failure.remedy("until that is mended, a restart may read some lines twice"));
        }
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.bell.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    /// Waits until then, unless told to stop.
    pub fn pause(&self, until: Instant) {
        while !self.is_stopping() && Instant::now() < until {
            self.bell.wait(Some(until), []);
        }
    }
}

impl Counts {
    pub fn render(&self, page: &mut Page) {
        page.gauge("tail_connected", "Whether the collector and the receiver are connected.")
            .sample(&[], u64::from(self.is_connected.load(Relaxed)));
        page.counter(
            "tail_received_bytes_total",
            "Bytes received, by the way they were passed on.",
        );
        for (method, count) in Reader::METHODS.iter().zip(&self.received) {
            page.sample(&[("method", method.name())], count.get());
        }
        page.counter("tail_gaps_total", "Times that bytes were deleted before they were read.")
            .sample(&[], self.gaps.get());
        page.counter("tail_missed_bytes_total", "Bytes known to be missing in gaps.")
            .sample(&[], self.missed.get());
    }
}
