//! The accept loop of a listener that has a thread of its own, outside the event loops.

use std::io;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle, sleep};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::net::SocketFlags;

use super::listener::accept;
use crate::base::failure::Failure;

/// More at one time than this are closed unanswered.
const MOST_CLIENTS: usize = 32;
/// The pause when descriptors have run out: the listener stays readable, and must not be spun on.
const REST: Duration = Duration::from_millis(50);

/// A running accept loop. Dropping this leaves it running until the process ends.
pub struct AcceptThread {
    stop: Arc<OwnedFd>,
    thread: JoinHandle<()>,
}

impl AcceptThread {
    /// Returns once the listener has been let go, so that another process can have its address.
    pub fn stop(self) {
        if rustix::io::write(&self.stop, &1_u64.to_ne_bytes()).is_ok() {
            let _ = self.thread.join();
        }
    }
}

/// Gives `take` each connection, which blocks, and each failure to accept one, until it breaks.
/// Returns at once.
pub fn accept_each(
    name: &str,
    listener: impl AsFd + Send + 'static,
    mut take: impl FnMut(io::Result<(OwnedFd, Option<SocketAddr>)>) -> ControlFlow<()> + Send + 'static,
) -> Result<AcceptThread, Failure> {
    let stop = eventfd(0, EventfdFlags::CLOEXEC).map(Arc::new);
    let stop = stop.map_err(|errno| Failure::cannot("make an event descriptor", errno))?;
    let stopped = Arc::clone(&stop);
    let thread = Builder::new().name(name.into()).spawn(move || {
        loop {
            let mut polled =
                [PollFd::new(&listener, PollFlags::IN), PollFd::new(&stopped, PollFlags::IN)];
            let _ = poll(&mut polled, None);
            if !polled[1].revents().is_empty() {
                return;
            }
            let accepted = accept(&listener, SocketFlags::CLOEXEC);
            match accepted {
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => continue,
                Err(_) => sleep(REST),
                Ok(_) => {}
            }
            if take(accepted.map_err(Into::into)).is_break() {
                return;
            }
        }
    });
    let thread = thread.map_err(|error| Failure::cannot("start a thread", error))?;
    Ok(AcceptThread { stop, thread })
}

/// Runs `answer` on a thread for each connection, for a listener that few clients call.
pub fn answer_each(
    name: &str,
    listener: impl AsFd + Send + 'static,
    answer: impl Fn(OwnedFd) + Send + Sync + 'static,
) -> Result<AcceptThread, Failure> {
    let answer = Arc::new(answer);
    accept_each(name, listener, move |accepted| {
        if let (Ok((client, _)), ..=MOST_CLIENTS) = (accepted, Arc::strong_count(&answer)) {
            let answer = Arc::clone(&answer);
            let _ = Builder::new().spawn(move || answer(client));
        }
        ControlFlow::Continue(())
    })
}
