use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use super::Service;
use crate::net::Listener;

/// Sends to one worker from any thread, and wakes it.
pub struct Mailbox<S: Service>(Arc<Shared<S>>);

struct Shared<S: Service> {
    letters: Mutex<Vec<Letter<S>>>,
    /// Watched edge-triggered, where every write is an edge, so it is never read.
    bell: OwnedFd,
}

pub(super) enum Letter<S: Service> {
    Message(S::Message),
    Connection(OwnedFd, Option<SocketAddr>, S::Tag),
    Listen(Vec<(Arc<Listener>, S::Tag)>),
    Drain,
    Stop,
}

impl<S: Service> Mailbox<S> {
    pub(super) fn new() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
        Ok(Self(Arc::new(Shared { letters: Mutex::default(), bell })))
    }

    /// Messages reach [`Service::message`] in the order sent.
    pub fn send(&self, message: S::Message) {
        self.post(Letter::Message(message));
    }

    pub(super) fn post(&self, letter: Letter<S>) {
        let mut letters = self.0.letters.lock().unwrap_or_else(PoisonError::into_inner);
        letters.push(letter);
        let first = letters.len() == 1;
        drop(letters);
        if first {
            // It can only fail after 2^64 writes.
            let _ = rustix::io::write(&self.0.bell, &1_u64.to_ne_bytes());
        }
    }

    /// Swaps the waiting letters into `empty`.
    pub(super) fn collect(&self, empty: &mut Vec<Letter<S>>) {
        std::mem::swap(&mut *self.0.letters.lock().unwrap_or_else(PoisonError::into_inner), empty);
    }

    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.0.bell.as_fd()
    }
}

impl<S: Service> Clone for Mailbox<S> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}
