//! Work that may wait for a disk, done on a thread for an exchange.

use std::sync::{Arc, Mutex};

use super::Host;
use crate::daemon::reactor::Token;

/// Dropping it lets the work finish unseen.
pub struct Job<T>(Arc<Mutex<Option<T>>>);

impl<T: Send + 'static> Job<T> {
    /// `owner` is woken when the result is there.
    pub fn start(
        host: &mut impl Host,
        owner: Token,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Self {
        let (job, wake) = (Self(Arc::default()), host.reactor().waker(owner));
        let place = Arc::clone(&job.0);
        host.pool().disk.run(move || {
            let result = work();
            place.lock().into_iter().zip([result]).for_each(|(mut place, it)| *place = Some(it));
            wake();
        });
        job
    }

    pub fn take(&self) -> Option<T> {
        self.0.lock().ok()?.take()
    }
}
