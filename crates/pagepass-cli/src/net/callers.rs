//! A thread for each connection, for a listener that few clients call.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle, sleep};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::base::failure::Failure;

/// More at one time than this are closed unanswered.
const MOST_CALLERS: usize = 32;

/// A listener that is being answered. Dropping this leaves it so until the process ends.
pub struct Answering {
    stop: Arc<OwnedFd>,
    thread: JoinHandle<()>,
}

impl Answering {
    /// Returns once the listener has been let go, so that another process can have its address.
    pub fn stop(self) {
        if rustix::io::write(&self.stop, &1_u64.to_ne_bytes()).is_ok() {
            let _ = self.thread.join();
        }
    }
}

/// Gives each connection, which blocks, to `answer`. Returns at once.
pub fn answer_each(
    name: &str,
    listener: impl AsFd + Send + 'static,
    answer: impl Fn(OwnedFd) + Send + Sync + 'static,
) -> Result<Answering, Failure> {
    let stop = eventfd(0, EventfdFlags::CLOEXEC).map(Arc::new);
    let stop = stop.map_err(|errno| Failure::cannot("make an event descriptor", errno))?;
    let (answer, stopped) = (Arc::new(answer), Arc::clone(&stop));
    let thread = Builder::new().name(name.into()).spawn(move || {
        loop {
            let mut polled =
                [PollFd::new(&listener, PollFlags::IN), PollFd::new(&stopped, PollFlags::IN)];
            let _ = poll(&mut polled, None);
            if !polled[1].revents().is_empty() {
                return;
            }
            match accept_with(&listener, SocketFlags::CLOEXEC) {
                Ok(caller) if Arc::strong_count(&answer) <= MOST_CALLERS => {
                    let answer = Arc::clone(&answer);
                    let _ = Builder::new().spawn(move || answer(caller));
                }
                Ok(_) | Err(Errno::AGAIN | Errno::INTR) => {}
                // Out of descriptors: the listener stays readable, so do not spin on it.
                Err(_) => sleep(Duration::from_millis(100)),
            }
        }
    });
    let thread = thread.map_err(|error| Failure::cannot("start a thread", error))?;
    Ok(Answering { stop, thread })
}
