//! A connection's bytes, whatever carries them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use pagepass::Progress;
use rustix::net::{RecvFlags, Shutdown};

use super::response::Queue;
use super::settings::Settings;

/// What a listener is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Plain,
}

pub struct Transport {
    socket: OwnedFd,
}

impl Transport {
    pub fn accept(socket: OwnedFd, door: Door, _: &Settings) -> io::Result<Self> {
        match door {
            Door::Plain => Ok(Self { socket }),
        }
    }

    /// Reads what has arrived; 0 is the end. After a short read nothing more has, unless
    /// [`has_input`](Self::has_input).
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(&self.socket, buffer, RecvFlags::empty())?.0)
    }

    /// Whether bytes were taken from the socket that `read` has not given yet.
    pub fn has_input(&self) -> bool {
        false
    }

    /// As [`Queue::send`].
    pub fn send(&mut self, queue: &mut Queue, budget: u64) -> Result<Progress, pagepass::Error> {
        queue.send(&self.socket, budget)
    }

    /// Whether bytes have left a queue but not reached the socket. `send` passes them on.
    pub fn wants_write(&self) -> bool {
        false
    }

    /// Ends the sending direction. After `WouldBlock`, call it again when the socket is writable.
    pub fn finish(&mut self) -> io::Result<()> {
        Ok(rustix::net::shutdown(&self.socket, Shutdown::Write)?)
    }

    /// Whether the socket carries the client's own bytes, so that it may be spliced from or simply
    /// closed.
    pub fn is_plain(&self) -> bool {
        true
    }
}

impl AsFd for Transport {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
