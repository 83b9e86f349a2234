//! One client, through its three stages.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::End;
use super::client::Client;
use super::context::{Context, Local};
use super::ending::{Ending, Reason};
use super::greeting::Greeting;
use super::plan::{Frontend, Route};
use super::report;
use super::tunnel::Tunnel;
use crate::daemon::reactor::Readiness;
use crate::daemon::socket::Socket;
use crate::daemon::upstream::Dial;

pub struct Connection {
    client: Client,
    /// While greeting, the listener's first.
    route: Arc<Route>,
    stage: Stage,
}

enum Stage {
    Greeting(Greeting),
    Dialing(Dial),
    Relaying(Tunnel),
}

impl Connection {
    pub fn new(
        socket: Socket,
        address: Option<SocketAddr>,
        frontend: &Arc<Frontend>,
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
            route: Arc::clone(&frontend.first),
            stage: Stage::Greeting(Greeting::new(Arc::clone(frontend))),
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
        turn: &mut Context<'_>,
    ) -> Result<(), Ending> {
        match (end, &mut self.stage) {
            (End::Client, _) => self.client.socket.note(readiness),
            (End::Backend, Stage::Relaying(tunnel)) => tunnel.upstream.socket.note(readiness),
            (End::Backend, Stage::Dialing(dial)) => {
                dial.socket().into_iter().for_each(|socket| socket.note(readiness))
            }
            (End::Backend, Stage::Greeting(_)) => {}
        }
        if let Stage::Relaying(tunnel) = &mut self.stage {
            let is_event = readiness.readable || readiness.writable || readiness.urgent;
            if tunnel.is_scheduled && is_event {
                return Ok(());
            }
            tunnel.is_scheduled = false;
        }
        self.advance(turn)
    }

    fn advance(&mut self, turn: &mut Context<'_>) -> Result<(), Ending> {
        let Self { client, route, stage } = self;
        loop {
            *stage = match stage {
                Stage::Relaying(tunnel) => return tunnel.advance(&mut client.socket, route, turn),
                Stage::Greeting(greeting) => {
                    let Some(chosen) = greeting.advance(client)? else { return Ok(()) };
                    *route = chosen;
                    route.counters.of(turn.reactor.index()).accepted.add(1);
                    let token = turn.token.with_lane(End::Backend as u8);
                    Stage::Dialing(Dial::new(token, client.address.map(|address| address.ip())))
                }
                Stage::Dialing(dial) => {
                    if !route.admits(client.address) {
                        return Err(Ending::relay(Reason::Denied));
                    }
                    // What a client sent before it failed is still delivered, unless it would wait.
                    if client.socket.error.is_some() && dial.is_queued() {
                        return Err(Ending::of(End::Client, client.socket.error));
                    }
                    // A backend that a reload has removed must get no new connection.
                    if route.generation < turn.local.plan.generation
                        && let Some(newer) = turn.local.plan.route(&route.name)
                        && Arc::ptr_eq(&newer.upstream.queue, &route.upstream.queue)
                    {
                        *route = Arc::clone(newer);
                    }
                    if route.is_transparent && !dial.is_connecting() {
                        let original = match &route.tproxy {
                            // One that came to our own port would be sent there again.
                            Some(own) => {
                                client.socket.local_address().filter(|to| !own.contains(&to.port()))
                            }
                            None => client.socket.original_destination(),
                        };
                        let original = original.ok_or(Ending::relay(Reason::NotRedirected))?;
                        client.destination.get_or_insert(original);
                        dial.aim_at(original, &route.upstream, turn.now());
                    }
                    let shed = || _ = turn.local.mirrors.shed();
                    let dialed = dial.advance(&route.upstream, turn.reactor, shed);
                    let dialed = dialed.map_err(|why| Ending::undialed(why, dial.last_error()))?;
                    let Some(upstream) = dialed else { return Ok(()) };
                    Stage::Relaying(Tunnel::new(client, upstream, route, turn))
                }
            };
        }
    }

    /// Applies the timeouts. `Err` ends the connection.
    pub fn tick(&mut self, turn: &mut Context<'_>) -> Result<(), Ending> {
        match &mut self.stage {
            Stage::Greeting(_)
                if turn.now() - self.client.started < self.route.timeouts.preamble =>
            {
                Ok(())
            }
            Stage::Greeting(_) => Err(Ending::relay(Reason::PreambleTimeout)),
            Stage::Dialing(_) => self.advance(turn),
            Stage::Relaying(tunnel) => tunnel.tick(&self.client.socket, &self.route, turn.now()),
        }
    }

    /// Closes the sockets. Only a stream that was passed on whole gets a clean end: anything else
    /// is a reset, so that no peer takes a part for the whole.
    pub fn close(mut self, ending: Ending, local: &mut Local, now: Instant) {
        if ending.reason != Reason::Closed {
            self.client.socket.reset_on_close();
            if let Stage::Relaying(tunnel) = &mut self.stage {
                tunnel.abort(ending, local);
            }
        }
        let (route, tunnel) = match &self.stage {
            Stage::Greeting(_) => (None, None),
            Stage::Dialing(_) => (Some(&*self.route), None),
            Stage::Relaying(tunnel) => (Some(&*self.route), Some(tunnel)),
        };
        let counters = route.map_or(&local.unrouted, |route| &route.counters).of(local.worker);
        counters.closed[ending.reason as usize].add(1);
        if let Some(log) = &mut local.log {
            log.record(|line| report::describe(line, &self.client, route, tunnel, ending, now));
        }
        drop(self.stage);
        self.route.upstream.queue.wake_first();
    }
}
