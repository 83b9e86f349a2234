//! One client, through its three stages.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::End;
use super::dial::Dial;
use super::ending::{Ending, Reason};
use super::greeting::Greeting;
use super::link::Link;
use super::plan::{Entrance, Route};
use super::report;
use super::socket::Socket;
use super::worker::{Tools, Turn};
use crate::daemon::reactor::Readiness;

pub struct Connection {
    client: Client,
    /// While greeting, the listener's first.
    route: Arc<Route>,
    stage: Stage,
}

pub struct Client {
    pub socket: Socket,
    pub started: Instant,
    /// The socket's peer, or the one that a PROXY header named. `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    /// What the client connected to, if that was not this socket.
    pub destination: Option<SocketAddr>,
    pub server_name: Option<Box<str>>,
    /// Payload that was read along with the preamble.
    pub early: Vec<u8>,
}

enum Stage {
    Greeting(Greeting),
    Dialing(Dial),
    Linked(Link),
}

impl Connection {
    pub fn new(
        socket: Socket,
        address: Option<SocketAddr>,
        entrance: &Arc<Entrance>,
        now: Instant,
    ) -> Self {
        let early = Vec::new();
        Self {
            client: Client {
                socket,
                started: now,
                address,
                destination: None,
                server_name: None,
                early,
            },
            route: Arc::clone(&entrance.first),
            stage: Stage::Greeting(Greeting::new(Arc::clone(entrance))),
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.client.socket
    }

    /// Takes in an event or a wake-up, and goes as far as it can. `Err` ends the connection.
    pub fn ready(
        &mut self,
        end: End,
        readiness: Readiness,
        turn: &mut Turn<'_>,
    ) -> Result<(), Ending> {
        match (end, &mut self.stage) {
            (End::Client, _) => self.client.socket.note(readiness),
            (End::Backend, Stage::Linked(link)) => link.upstream.socket.note(readiness),
            (End::Backend, Stage::Dialing(dial)) => {
                dial.socket().into_iter().for_each(|socket| socket.note(readiness))
            }
            (End::Backend, Stage::Greeting(_)) => {}
        }
        if let Stage::Linked(link) = &mut self.stage {
            let is_event = readiness.readable || readiness.writable || readiness.urgent;
            if link.is_scheduled && is_event {
                return Ok(());
            }
            link.is_scheduled = false;
        }
        self.advance(turn)
    }

    fn advance(&mut self, turn: &mut Turn<'_>) -> Result<(), Ending> {
        let Self { client, route, stage } = self;
        loop {
            *stage = match stage {
                Stage::Linked(link) => return link.advance(&mut client.socket, route, turn),
                Stage::Greeting(greeting) => {
                    let Some(chosen) = greeting.advance(client)? else { return Ok(()) };
                    *route = chosen;
                    route.counters.of(turn.reactor.index()).accepted.add(1);
                    Stage::Dialing(Dial::default())
                }
                Stage::Dialing(dial) => {
                    // What a client sent before it failed is still delivered, unless it would wait.
                    if client.socket.error.is_some() && dial.is_queued() {
                        return Err(Ending::of(End::Client, client.socket.error));
                    }
                    // A backend that a reload has removed must get no new connection.
                    if route.generation < turn.tools.plan.generation
                        && let Some(newer) = turn.tools.plan.route(&route.name)
                        && Arc::ptr_eq(&newer.queue, &route.queue)
                    {
                        *route = Arc::clone(newer);
                    }
                    let Some(upstream) = dial.advance(client, route, turn)? else { return Ok(()) };
                    Stage::Linked(Link::new(client, upstream, route, turn))
                }
            };
        }
    }

    /// Applies the timeouts. `Err` ends the connection.
    pub fn tick(&mut self, turn: &mut Turn<'_>) -> Result<(), Ending> {
        match &mut self.stage {
            Stage::Greeting(_)
                if turn.now() - self.client.started < self.route.timeouts.preamble =>
            {
                Ok(())
            }
            Stage::Greeting(_) => Err(Ending::relay(Reason::PreambleTimeout)),
            Stage::Dialing(_) => self.advance(turn),
            Stage::Linked(link) => link.tick(&self.client.socket, &self.route, turn.now()),
        }
    }

    /// Closes the sockets. Only a stream that was passed on whole gets a clean end: anything else
    /// is a reset, so that no peer takes a part for the whole.
    pub fn close(mut self, ending: Ending, tools: &mut Tools, now: Instant) {
        if ending.reason != Reason::Closed {
            self.client.socket.reset_on_close();
            if let Stage::Linked(link) = &mut self.stage {
                link.abort(ending, tools);
            }
        }
        let (route, link) = match &self.stage {
            Stage::Greeting(_) => (None, None),
            Stage::Dialing(_) => (Some(&*self.route), None),
            Stage::Linked(link) => (Some(&*self.route), Some(link)),
        };
        let counters = route.map_or(&tools.unrouted, |route| &route.counters).of(tools.worker);
        counters.closed[ending.reason as usize].add(1);
        if let Some(log) = &mut tools.log {
            log.record(|line| report::describe(line, &self.client, route, link, ending, now));
        }
        drop(self.stage);
        self.route.queue.wake_first();
    }
}
