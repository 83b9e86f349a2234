use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Acquire};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use super::Token;
use crate::net::Listener;

/// Sends to one worker from any thread, and wakes it.
pub struct Mailbox<M, T>(Arc<Shared<M, T>>);

struct Shared<M, T> {
    commands: Mutex<Vec<Command<M, T>>>,
    /// Watched edge-triggered, where every write is an edge, so it is never read.
    eventfd: OwnedFd,
}

pub(super) enum Command<M, T> {
    Message(M),
    Connection(OwnedFd, Option<SocketAddr>, T),
    Listen(Vec<(Arc<Listener>, T)>),
    Wake(Token),
    Drain,
    Stop,
}

impl<M, T> Mailbox<M, T> {
    pub(super) fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
        Ok(Self(Arc::new(Shared { commands: Mutex::default(), eventfd })))
    }

    /// Messages reach [`Service::message`](super::Service::message) in the order sent.
    pub fn send(&self, message: M) {
        self.post(Command::Message(message));
    }

    pub(super) fn post(&self, command: Command<M, T>) {
        let mut commands = self.0.commands.lock().unwrap_or_else(PoisonError::into_inner);
        commands.push(command);
        let first = commands.len() == 1;
        drop(commands);
        if first {
            // It can only fail after 2^64 writes.
            let _ = rustix::io::write(&self.0.eventfd, &1_u64.to_ne_bytes());
        }
    }

    /// Swaps the waiting commands into `empty`.
    pub(super) fn collect(&self, empty: &mut Vec<Command<M, T>>) {
        std::mem::swap(&mut *self.0.commands.lock().unwrap_or_else(PoisonError::into_inner), empty);
    }

    pub(super) fn eventfd(&self) -> BorrowedFd<'_> {
        self.0.eventfd.as_fd()
    }
}

impl<M, T> Clone for Mailbox<M, T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// What the other threads know of a worker, on cache lines of its own.
#[repr(align(128))]
pub(super) struct WorkerState<M, T> {
    pub mailbox: Mailbox<M, T>,
    /// Written only by the worker itself.
    pub connections: AtomicUsize,
    /// Connections waiting in the mailbox.
    pub incoming: AtomicUsize,
    pub draining: AtomicBool,
}

impl<M, T> WorkerState<M, T> {
    pub fn open(&self) -> usize {
        // In this order, a connection that moves from one count to the other is never missed.
        self.incoming.load(Acquire) + self.connections.load(Acquire)
    }
}
