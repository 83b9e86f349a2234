//! A connection that has switched protocols, as for a WebSocket: bytes both ways, unread.
//!
//! Between two plain sockets each direction is a pump, which holds no pipe or memory while it is
//! idle. Under TLS or a rate limit, the bytes pass through the two send queues.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use pagepass::internal::Buffer;
use pagepass::relay::Pump;
use pagepass::{Method, Side, Stop};

use crate::cmd::serve::body::Queue;
use crate::cmd::serve::context::Context;
use crate::cmd::serve::downstream::{Downstream, Next, Wait};
use crate::cmd::serve::origin::Upgraded;

/// Read from one peer in a turn.
const BUDGET: u64 = 256 << 10;

pub struct Tunnel {
    upstream: Upgraded,
    /// From the client, and to it.
    pumps: Option<[Pump; 2]>,
    /// The upstream has been told that no more comes, or takes no more.
    is_up_over: bool,
    is_down_over: bool,
}

impl Tunnel {
    /// The head that announces the switch must be in the client's queue.
    pub fn new(mut upstream: Upgraded, client: &mut Downstream, context: &mut Context<'_>) -> Self {
        client.queue(context).push_bytes(&std::mem::take(&mut upstream.connection.input));
        let splices = client.may_splice(context) && upstream.connection.stream.is_plain();
        let pumps = splices.then(Default::default);
        Self { upstream, pumps, is_up_over: false, is_down_over: false }
    }

    pub fn wants_input(&self) -> bool {
        self.pumps.is_none() && !self.is_up_over && self.upstream.connection.is_flushed()
    }

    pub fn drive(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<Next> {
        self.upstream.connection.refresh();
        let moved = self
            .up(client, std::mem::take(input), context)
            .and_then(|()| self.down(client, context));
        if moved.is_err() || client.is_orphaned() {
            self.break_off(client);
            return Ok(Next::Close);
        }
        let is_held =
            !client.is_flushed() || self.pumps.as_ref().is_some_and(|it| it[1].pending() > 0);
        if self.is_down_over && !is_held {
            return Ok(Next::Linger);
        }
        client.wait_for(if is_held { Wait::Progress } else { Wait::Tunnel }, context.now());
        Ok(Next::Stay)
    }

    /// Makes both closes resets, so that neither peer takes a part for the whole.
    fn break_off(&self, client: &Downstream) {
        client.reset_on_close();
        self.upstream.connection.stream.socket.reset_on_close();
    }

    /// An upstream that takes no more may still have something to say, so only the client fails this.
    fn up(
        &mut self,
        client: &mut Downstream,
        input: &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        let connection = &mut *self.upstream.connection;
        if self.is_up_over {
            return Ok(());
        } else if !input.is_empty() {
            connection.out.push_bytes(input);
            client.since = context.now();
        }
        let mut stop = connection.flush();
        if connection.is_flushed() {
            connection.out = Queue::default();
        }
        let socket = &mut connection.stream.socket;
        if let (Some([pump, _]), Ok(Stop::Done), false) = (&mut self.pumps, &stop, client.at_end)
            && if pump.pending() > 0 { socket.writable } else { client.readable }
        {
            let before = pump.moved_by(Method::Splice);
            stop = match pump.trust_short_reads(!client.read_closed).run(
                &client.transport,
                &*socket,
                BUDGET,
            ) {
                Err(error) if error.side() == Side::Source => return Err(error.into()),
                Err(error) => Err(error.into()),
                Ok(progress) => {
                    client.since = context.now();
                    client.at_end = progress.stop == Stop::Done;
                    client.readable = progress.stop != Stop::SourceEmpty;
                    socket.writable = progress.stop != Stop::SinkFull;
                    context
                        .stats()
                        .count_forwarded(progress.bytes, pump.moved_by(Method::Splice) - before);
                    Ok(progress.stop)
                }
            };
        }
        context.stats().count_forwarded(input.len() as u64, 0);
        match stop {
            Ok(Stop::BudgetSpent) => context.reactor.again(client.token),
            Ok(Stop::Done) if client.at_end => {
                let finished = connection.stream.finish();
                self.is_up_over =
                    !finished.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            }
            Ok(_) => {}
            Err(_) => self.is_up_over = true,
        }
        Ok(())
    }

    fn down(&mut self, client: &mut Downstream, context: &mut Context<'_>) -> io::Result<()> {
        let connection = &mut *self.upstream.connection;
        client.flush(context)?;
        if self.is_down_over || !client.is_flushed() {
            return Ok(());
        }
        let Some([_, pump]) = &mut self.pumps else {
            let mut buffer = Buffer::take();
            let read = match connection.can_read().then(|| connection.read(&mut buffer)) {
                // Few servers end a WebSocket with close_notify, and it has a close of its own.
                Some(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => Some(0),
                read => read.transpose()?.flatten(),
            };
            self.is_down_over = read == Some(0);
            client.queue(context).push_bytes(&buffer[..read.unwrap_or(0)]);
            client.flush(context)?;
            if connection.can_read() && client.is_flushed() && !self.is_down_over {
                context.reactor.again(client.token);
            }
            return Ok(());
        };
        let socket = &mut connection.stream.socket;
        if pump.pending() == 0 && !socket.readable {
            return Ok(());
        }
        pump.trust_short_reads(!socket.stops_short);
        match client.pump(pump, socket.as_fd(), context)? {
            Stop::Done => self.is_down_over = socket.error.map_or(Ok(true), Err)?,
            Stop::SourceEmpty => socket.readable = false,
            Stop::BudgetSpent => context.reactor.again(client.token),
            Stop::SinkFull => {}
        }
        Ok(())
    }
}
