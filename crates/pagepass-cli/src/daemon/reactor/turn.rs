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

use super::accept::{Acceptor, LISTENERS, RETRY};
use super::mailbox::{Command, WorkerState};
use super::{MAILBOX, Reactor, ReactorOf, Readiness, Service, Token};

/// Events taken per turn.
const EVENTS: usize = 256;

pub(super) struct Loop<S: Service> {
    reactor: ReactorOf<S>,
    service: S,
    acceptor: Acceptor<S>,
    commands: Vec<Command<S::Message, S::Tag>>,
}

impl<S: Service> Loop<S> {
    pub fn new(
        index: usize,
        states: Arc<[WorkerState<S::Message, S::Tag>]>,
        build: impl Fn(&mut ReactorOf<S>) -> io::Result<S>,
    ) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let eventfd = states[index].mailbox.eventfd();
        epoll::add(&epoll, eventfd, EventData::new_u64(MAILBOX), EventFlags::IN | EventFlags::ET)?;
        let (now, tick) = (Instant::now(), Duration::from_secs(1));
        let (again, timers) = (Vec::new(), BinaryHeap::new());
        let mut reactor = Reactor {
            epoll,
            now,
            again,
            timers,
            tick,
            next_tick: now + tick,
            short_turns_until: now,
            index,
            states,
        };
        let service = build(&mut reactor)?;
        Ok(Self { reactor, service, acceptor: Acceptor::new(), commands: Vec::new() })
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
            MAILBOX => return self.run_commands(),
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

    fn run_commands(&mut self) -> ControlFlow<()> {
        let mut commands = std::mem::take(&mut self.commands);
        self.state().mailbox.collect(&mut commands);
        for command in commands.drain(..) {
            match command {
                Command::Message(message) => self.service.message(&mut self.reactor, message),
                Command::Connection(socket, peer, tag) => {
                    self.service.accept(&mut self.reactor, socket, peer, &tag);
                    self.publish();
                    self.state().incoming.fetch_sub(1, Release);
                }
                Command::Listen(listeners) => self.acceptor.replace(&mut self.reactor, listeners),
                Command::Wake(token) => self.reactor.again(token),
                Command::Drain => {
                    self.acceptor.close(&mut self.reactor, &mut self.service);
                    self.service.drain(&mut self.reactor);
                    self.state().draining.store(true, Release);
                }
                Command::Stop => return ControlFlow::Break(()),
            }
        }
        self.commands = commands;
        ControlFlow::Continue(())
    }

    fn publish(&self) {
        self.state().connections.store(self.service.connections(), Release);
    }

    fn state(&self) -> &WorkerState<S::Message, S::Tag> {
        &self.reactor.states[self.reactor.index]
    }
}
