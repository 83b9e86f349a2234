//! A [`Guard`] that is asked in place when it need not wait, and else on the blocking pool.

use std::fs::File;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use ::tokio::task::{JoinHandle, coop, spawn_blocking};

use super::{give_way, timer};
use crate::guard::{Guard, Next};
use crate::{Error, Side};

/// The steps of one transfer, with the sleeps taken care of.
#[derive(Debug)]
pub struct Steps {
    file: Arc<File>,
    /// `None` while it is with the job.
    guard: Option<Guard>,
    job: Option<JoinHandle<(Guard, Result<Next, Error>)>>,
    asleep_until: Option<Instant>,
}

impl Steps {
    /// Reads nothing yet.
    pub fn new(file: Arc<File>, guard: Guard) -> Self {
        Self { file, guard: Some(guard), job: None, asleep_until: None }
    }

    /// The file.
    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// As [`Guard::glance`].
    pub fn glance(&self) -> Result<(), Error> {
        self.guard.as_ref().map_or(Ok(()), |guard| guard.glance(&*self.file))
    }

    /// Never [`Next::Sleep`].
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Next, Error>> {
        loop {
            if let Some(left) =
                self.asleep_until.and_then(|until| until.checked_duration_since(Instant::now()))
            {
                timer::wake_after(left, context);
                return Poll::Pending;
            }
            self.asleep_until = None;
            match ready!(self.poll_guard(context))? {
                Next::Sleep(time) if time.is_zero() => return give_way(context),
                Next::Sleep(time) => self.asleep_until = Some(Instant::now() + time),
                next => return Poll::Ready(Ok(next)),
            }
        }
    }

    fn poll_guard(&mut self, context: &mut Context<'_>) -> Poll<Result<Next, Error>> {
        if let Some(guard) = &mut self.guard {
            ready!(coop::poll_proceed(context)).made_progress();
            if let Some(next) = guard.try_next(&*self.file)? {
                return Poll::Ready(Ok(next));
            }
        }
        if let Some(mut guard) = self.guard.take() {
            let file = Arc::clone(&self.file);
            self.job = Some(spawn_blocking(move || {
                let next = guard.next(&*file);
                (guard, next)
            }));
        }
        // Without a job, the last one was lost with its runtime.
        let job = self
            .job
            .as_mut()
            .ok_or_else(|| Error::new(Side::Source, std::io::ErrorKind::Interrupted))?;
        let joined = ready!(Pin::new(job).poll(context));
        self.job = None;
        let (guard, next) = joined.map_err(|error| Error::new(Side::Source, error))?;
        self.guard = Some(guard);
        Poll::Ready(next)
    }
}
