//! Moves a response's body into the destination: by splice where the socket is plain.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use pagepass::internal::Buffer;
use pagepass::relay::Pump;
use pagepass::{Method, Side};

use super::error::DownloadError;
use super::transfer::Transfer;
use crate::fs::transfer::fault::Fault;
use crate::fs::transfer::target::Incoming;
use crate::fs::write::write_all;
use crate::net::http::Response;

/// Below this, a read is cheaper than setting up a splice.
const MIN_SLICE: u64 = 16 << 10;
const MAX_SLICE: u64 = 8 << 20;
/// What is waited for as a whole, and then spliced.
const MAX_STEP: u64 = 512 << 10;
/// A slice should take about this long, so that progress shows and a stream can be relieved.
const SLICE_TIME: Duration = Duration::from_millis(50);

/// One connection's way of moving bytes.
pub struct Mover<'a> {
    transfer: &'a Transfer<'a>,
    sink: &'a Incoming,
    slice: u64,
}

impl<'a> Mover<'a> {
    pub fn new(transfer: &'a Transfer<'a>, sink: &'a Incoming) -> Self {
        Self { transfer, sink, slice: 4 * MIN_SLICE }
    }

    /// How much to move next.
    pub fn slice(&self) -> u64 {
        self.slice.min(self.transfer.engine.step() as u64)
    }

    /// Moves `len` bytes to `offset`, or fewer if the body ends. Returns how many are in the sink,
    /// even if it then failed.
    pub fn move_range(
        &mut self,
        response: &mut Response,
        offset: u64,
        len: u64,
    ) -> (u64, Result<(), DownloadError>) {
        let (start, mut moved) = (Instant::now(), 0);
        let result = loop {
            let before = moved;
            let step = match len - moved {
                0 => break Ok(()),
                left => self.step(response, offset + moved, left, &mut moved),
            };
            if step.is_err() || moved == before {
                break step;
            }
        };
        let next = if start.elapsed() < SLICE_TIME { self.slice * 2 } else { self.slice / 2 };
        self.slice = next.clamp(MIN_SLICE, MAX_SLICE);
        (moved, result)
    }

    /// Reads and drops up to `len` bytes, and returns how many.
    pub fn skip(&self, response: &mut Response, len: u64) -> Result<u64, DownloadError> {
        let room = len.min(self.slice()).min(Buffer::SIZE as u64) as usize;
        let len = response.read(&mut Buffer::take()[..room]).map_err(broken)? as u64;
        self.transfer.engine.throttle(len);
        Ok(len)
    }

    fn step(
        &self,
        response: &mut Response,
        offset: u64,
        len: u64,
        moved: &mut u64,
    ) -> Result<(), DownloadError> {
        let (method, timeout) = (self.transfer.options.method, self.transfer.retry.stall_timeout);
        let len = len.min(MAX_STEP);
        let spliceable = response.spliceable().filter(|&(_, span)| {
            span.min(len) >= MIN_SLICE && method.is_none_or(|first| first <= Method::Splice)
        });
        response.gather(if spliceable.is_some() { len } else { len.min(Buffer::SIZE as u64) });
        let Some((socket, span)) = spliceable else {
            return self.copy(response, offset, len).map(|len| *moved += len);
        };
        let mut pump = Pump::starting_at(Method::Splice);
        pump.set_len(span.min(len));
        if !self.sink.is_stream() {
            pump.set_offset(offset);
        }
        // The pump's own wait is the one with a time limit.
        socket.set_nonblocking(true).map_err(broken)?;
        let pumped = pump.run_to_end(socket, self.sink.fd(), Some(timeout));
        let restored = socket.set_nonblocking(false);
        response.spliced(pump.moved());
        *moved += pump.moved();
        Pump::METHODS.iter().for_each(|&method| self.transfer.count(method, pump.moved_by(method)));
        if let Some(refusal) = pump.refusal() {
            self.transfer.report.fell_back(Method::Splice, &refusal);
        }
        match pumped {
            Err(error) if error.side() == Side::Sink => Err(unwritable(error.into())),
            Err(error) => Err(broken(response.explain(error.into()))),
            Ok(_) => restored.map_err(broken),
        }
    }

    fn copy(&self, response: &mut Response, offset: u64, len: u64) -> Result<u64, DownloadError> {
        let mut buffer = Buffer::take();
        let room = len.min(Buffer::SIZE as u64) as usize;
        let len = response.read(&mut buffer[..room]).map_err(broken)?;
        let offset = (!self.sink.is_stream()).then_some(offset);
        write_all(self.sink.fd(), &buffer[..len], offset)
            .map_err(|errno| unwritable(errno.into()))?;
        self.transfer.count(Method::ReadWrite, len as u64);
        Ok(len as u64)
    }
}

fn broken(error: io::Error) -> DownloadError {
    DownloadError::Transient(error)
}

fn unwritable(error: io::Error) -> DownloadError {
    Fault::new(Side::Sink, "write", error).into()
}
