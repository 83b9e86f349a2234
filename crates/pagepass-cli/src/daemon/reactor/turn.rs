//! One worker's loop.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

use super::accept::Acceptor;
use super::mailbox::Letter;
use super::workers::Seat;
use super::{Reactor, Readiness, Service, Token};

/// Events taken per turn.
const EVENTS: usize = 256;

// The loop's own tokens have the top bit set.
const BELL: u64 = 1 << 63;
pub(super) const RETRY: Token = Token(BELL + 1);
/// The first listener's; the others follow.
pub(super) const LISTENERS: u64 = BELL + 2;

pub(super) struct Loop<S: Service> {
    reactor: Reactor<S>,
    service: S,
    acceptor: Acceptor<S>,
    letters: Vec<Letter<S>>,
}

impl<S: Service> Loop<S> {
    pub fn new(
        index: usize,
        team: Arc<[Seat<S>]>,
        build: impl Fn(&mut Reactor<S>) -> io::Result<S>,
    ) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let bell = team[index].mailbox.bell();
        epoll::add(&epoll, bell, EventData::new_u64(BELL), EventFlags::IN | EventFlags::ET)?;
        let (now, tick) = (Instant::now(), Duration::from_secs(1));
        let (again, timers) = (Vec::new(), BinaryHeap::new());
        let mut reactor =
            Reactor { epoll, now, again, timers, tick, next_tick: now + tick, index, team };
        let service = build(&mut reactor)?;
        Ok(Self { reactor, service, acceptor: Acceptor::new(), letters: Vec::new() })
    }

    pub fn run(mut self) {
        let (mut events, mut woken) = (Vec::with_capacity(EVENTS), Vec::new());
        loop {
            self.wait(&mut events);
            // Taken first, so that a token woken during this turn waits for the next.
            std::mem::swap(&mut woken, &mut self.reactor.again);
            for event in events.drain(..) {
                if self.dispatch(event).is_break() {
                    return self.service.stop(&mut self.reactor);
                }
            }
            let reactor = &mut self.reactor;
            while let Some(&Reverse((when, token))) = reactor.timers.peek()
                && when <= reactor.now
            {
                reactor.timers.pop();
                woken.push(token);
            }
            for token in woken.drain(..) {
                match token {
                    RETRY => self.acceptor.watch(reactor),
                    _ => self.service.ready(reactor, token, Readiness::default()),
                }
            }
            if reactor.now >= reactor.next_tick {
                reactor.next_tick = reactor.now + reactor.tick;
                self.service.tick(reactor);
            }
            self.service.end_turn(reactor);
            self.publish();
            self.acceptor.resume(&mut self.reactor, &self.service);
        }
    }

    fn wait(&mut self, events: &mut Vec<Event>) {
        let reactor = &mut self.reactor;
        let timer = reactor.timers.peek().map(|&Reverse((when, _))| when);
        let until = match timer {
            _ if !reactor.again.is_empty() => reactor.now,
            Some(when) => when.min(reactor.next_tick),
            None => reactor.next_tick,
        };
        // epoll rounds a timeout up to a millisecond, but this turn itself took a microsecond.
        let timeout = until.saturating_duration_since(reactor.now + Duration::from_micros(1));
        let timeout = timeout.try_into().ok();
        // The only error that valid arguments can give is EINTR, which is an empty turn.
        let _ = epoll::wait(&reactor.epoll, spare_capacity(events), timeout.as_ref());
        reactor.now = Instant::now();
    }

    fn dispatch(&mut self, event: Event) -> ControlFlow<()> {
        match event.data.u64() {
            BELL => return self.read_mail(),
            data @ LISTENERS.. => {
                self.acceptor.accept(
                    &mut self.reactor,
                    &mut self.service,
                    (data - LISTENERS) as usize,
                );
            }
            data => {
                let any = |flags| { event.flags }.intersects(flags);
                let broken = EventFlags::ERR | EventFlags::HUP;
                let readiness = Readiness {
                    readable: any(EventFlags::IN | EventFlags::RDHUP | broken),
                    writable: any(EventFlags::OUT | broken),
                    read_closed: any(EventFlags::RDHUP | broken),
                    failed: any(EventFlags::ERR),
                    urgent: any(EventFlags::PRI),
                };
                self.service.ready(&mut self.reactor, Token(data), readiness);
            }
        }
        ControlFlow::Continue(())
    }

    fn read_mail(&mut self) -> ControlFlow<()> {
        let mut letters = std::mem::take(&mut self.letters);
        self.seat().mailbox.collect(&mut letters);
        for letter in letters.drain(..) {
            match letter {
                Letter::Message(message) => self.service.message(&mut self.reactor, message),
                Letter::Connection(socket, peer, tag) => {
                    self.service.accept(&mut self.reactor, socket, peer, &tag);
                    self.publish();
                    self.seat().incoming.fetch_sub(1, Release);
                }
                Letter::Listen(listeners) => self.acceptor.replace(&mut self.reactor, listeners),
                Letter::Drain => {
                    self.acceptor.close(&mut self.reactor, &mut self.service);
                    self.service.drain(&mut self.reactor);
                    self.seat().draining.store(true, Release);
                }
                Letter::Stop => return ControlFlow::Break(()),
            }
        }
        self.letters = letters;
        ControlFlow::Continue(())
    }

    fn publish(&self) {
        self.seat().connections.store(self.service.connections(), Release);
    }

    fn seat(&self) -> &Seat<S> {
        &self.reactor.team[self.reactor.index]
    }
}
