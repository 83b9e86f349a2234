//! Wakes a thread that may be waiting for sockets as well.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Ends the current wait, or else the next.
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Waits for a ring, for `until`, or for something to happen on `others`, and returns the last.
    pub fn wait<const N: usize>(
        &self,
        until: Option<Instant>,
        others: [Option<(BorrowedFd, PollFlags)>; N],
    ) -> [PollFlags; N] {
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let others = others.map(|other| other.unwrap_or((self.0.as_fd(), PollFlags::empty())));
        let all = others.into_iter().chain([(self.0.as_fd(), PollFlags::IN)]);
        let mut polled: Vec<_> = all.map(|(fd, on)| PollFd::from_borrowed_fd(fd, on)).collect();
        let _ = poll(&mut polled, timeout.as_ref());
        if !polled[N].revents().is_empty() {
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
        std::array::from_fn(|index| polled[index].revents())
    }
}
