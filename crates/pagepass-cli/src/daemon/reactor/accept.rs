//! Accepting, and dealing connections out evenly.
//!
//! All workers watch the same listeners with `EPOLLEXCLUSIVE`, and whichever is woken accepts. It
//! keeps the connection unless another worker has clearly fewer. `SO_REUSEPORT` would deal by
//! hash, which is even only on average: a client's few long connections often land on one core.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::mailbox::Command;
use super::{MAILBOX, ReactorOf, Service, Token};
use crate::base::failure::{Failure, say};
use crate::net::Listener;

pub(super) const RETRY: Token = Token(MAILBOX + 1);
/// The first listener's token; the others follow.
pub(super) const LISTENERS: u64 = MAILBOX + 2;

/// Accepts per listener and turn, so that a flood of new connections does not starve open ones.
const BURST: usize = 64;
/// How long listeners rest when descriptors or memory have run out.
const REST: Duration = Duration::from_millis(50);
/// The least time between two complaints about that.
const COMPLAINT_GAP: Duration = Duration::from_secs(60);

pub(super) struct Acceptor<S: Service> {
    listeners: Vec<(Arc<Listener>, S::Tag)>,
    watching: bool,
    /// Not watching because the service was full.
    paused: bool,
    complained: Option<Instant>,
    /// Descriptors from this number up are kept for the connections already open.
    ceiling: RawFd,
    /// Until then descriptors are short, and each accept first looks for a free one.
    short_until: Option<Instant>,
}

impl<S: Service> Acceptor<S> {
    pub fn new() -> Self {
        let limit = super::raise_descriptor_limit();
        let ceiling =
            limit.saturating_sub(S::spare_descriptors(limit)).try_into().unwrap_or(RawFd::MAX);
        let (complained, short_until) = (None, None);
        Self {
            listeners: Vec::new(),
            watching: false,
            paused: false,
            complained,
            ceiling,
            short_until,
        }
    }

    pub fn replace(&mut self, reactor: &mut ReactorOf<S>, listeners: Vec<(Arc<Listener>, S::Tag)>) {
        self.unwatch(reactor);
        self.listeners = listeners;
        self.watch(reactor);
    }

    /// Takes the connections that are already queued, which closing would reset, and lets go.
    pub fn close(&mut self, reactor: &mut ReactorOf<S>, service: &mut S) {
        for index in 0..self.listeners.len() {
            for _ in 0..BURST {
                if !self.accept(reactor, service, index) {
                    break;
                }
            }
        }
        self.replace(reactor, Vec::new());
    }

    pub fn watch(&mut self, reactor: &mut ReactorOf<S>) {
        if std::mem::replace(&mut self.watching, true) {
            return;
        }
        let added = self.listeners.iter().zip(LISTENERS..).try_for_each(|((listener, _), data)| {
            let flags = EventFlags::IN | EventFlags::EXCLUSIVE;
            epoll::add(&reactor.epoll, listener, EventData::new_u64(data), flags)
        });
        if let Err(errno) = added {
            self.rest(reactor, errno);
        }
    }

    /// Accepts a burst from one listener. Returns whether more may be waiting.
    pub fn accept(&mut self, reactor: &mut ReactorOf<S>, service: &mut S, index: usize) -> bool {
        for _ in 0..BURST {
            let Some((listener, tag)) = self.listeners.get(index) else { return false };
            if service.is_full(reactor) {
                self.unwatch(reactor);
                self.paused = true;
                return false;
            }
            // The kernel gives out the lowest free number, so a high one means that few are left.
            let is_last = |fd: &OwnedFd| fd.as_raw_fd() >= self.ceiling;
            let is_short = self.short_until.is_some_and(|until| reactor.now < until);
            let has_room =
                !is_short || rustix::io::dup(listener).is_ok_and(|probe| !is_last(&probe));
            let accepted = if has_room { listener.accept() } else { Err(Errno::MFILE) };
            if accepted.as_ref().map_or_else(|&errno| errno == Errno::MFILE, |(fd, _)| is_last(fd))
            {
                self.short_until = Some(reactor.now + COMPLAINT_GAP);
            }
            match accepted {
                Ok((socket, peer)) => deal(reactor, service, socket, peer, tag),
                Err(Errno::AGAIN) => return false,
                Err(Errno::MFILE | Errno::NFILE) if service.shed() => {}
                Err(
                    errno @ (Errno::MFILE
                    | Errno::NFILE
                    | Errno::NOBUFS
                    | Errno::NOMEM
                    | Errno::INVAL),
                ) => {
                    self.rest(reactor, errno);
                    return false;
                }
                // That connection failed while it was queued; the next may be fine.
                Err(_) => {}
            }
        }
        true
    }

    /// Ends a pause. Whichever worker has made room sees it here: if that one never paused, it is
    /// still watching.
    pub fn resume(&mut self, reactor: &mut ReactorOf<S>, service: &S) {
        if self.paused && !service.is_full(reactor) {
            self.paused = false;
            self.watch(reactor);
        }
    }

    fn unwatch(&mut self, reactor: &ReactorOf<S>) {
        if std::mem::replace(&mut self.watching, false) {
            for (listener, _) in &self.listeners {
                // ENOENT if adding it failed.
                let _ = epoll::delete(&reactor.epoll, listener);
            }
        }
    }

    /// A level-triggered listener that cannot be served would spin the loop. Clients wait in its
    /// backlog meanwhile.
    fn rest(&mut self, reactor: &mut ReactorOf<S>, errno: Errno) {
        if self.complained.is_none_or(|when| reactor.now - when >= COMPLAINT_GAP) {
            self.complained = Some(reactor.now);
            say(Failure::cannot("accept a connection", errno)
                .remedy("new clients wait; raise ulimit -n"));
        }
        self.unwatch(reactor);
        reactor.wake_at(reactor.now + REST, RETRY);
    }
}

fn deal<S: Service>(
    reactor: &mut ReactorOf<S>,
    service: &mut S,
    socket: OwnedFd,
    peer: Option<SocketAddr>,
    tag: &S::Tag,
) {
    let own = &reactor.states[reactor.index];
    let idlest = reactor.states.iter().min_by_key(|state| state.open()).unwrap_or(own);
    // Handing over costs a wake-up, so a sixteenth more than the idlest is even enough.
    if own.open() > idlest.open() + idlest.open() / 16 && !std::ptr::eq(own, idlest) {
        idlest.incoming.fetch_add(1, Release);
        idlest.mailbox.post(Command::Connection(socket, peer, tag.clone()));
    } else {
        service.accept(reactor, socket, peer, tag);
        reactor.states[reactor.index].connections.store(service.connections(), Release);
    }
}
