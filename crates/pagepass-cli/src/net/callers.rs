//! A thread for each connection, for a listener that few clients call.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{Builder, sleep};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::failure::Failure;

/// More at one time than this are closed unanswered.
const MOST_CALLERS: usize = 32;

/// Gives each connection, which blocks, to `answer` until the process ends. Returns at once.
pub fn answer_each(
    name: &str,
    listener: impl AsFd + Send + 'static,
    answer: impl Fn(OwnedFd) + Send + Sync + 'static,
) -> Result<(), Failure> {
    let answer = Arc::new(answer);
    let thread = Builder::new().name(name.into()).spawn(move || {
        loop {
            let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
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
    thread.map(drop).map_err(|error| Failure::cannot("start a thread", error))
}
