//! Ships whole lines or records to a plain socket or to stdout.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use pagepass::{FileSender, Method, Stop};
use rustix::event::PollFlags;

use super::shared::Shared;
use super::shipper::Sink;
use super::track::{Body, Chunk, Extent, Lines, Receipt, Rules};
use crate::base::failure::say;
use crate::daemon::lines::{Destination, MAX_LINE, Origin, Outlet, Renderer};
use crate::net::wire::Error;

/// A chunk that is copied stays in the CPU's cache between its read and its write.
const COPIED: u64 = 256 << 10;
const BY_REFERENCE: u64 = 4 << 20;

/// Where lines go, and in what form.
pub struct Output {
    pub destination: Destination,
    pub renderer: Renderer,
    pub host: String,
    pub method: Option<Method>,
}

pub struct StreamSink<'a> {
    shared: &'a Shared,
    output: &'a Output,
    outlet: Outlet<Receipt>,
    /// For files that were declared append-only.
    sender: FileSender,
    buffer: Vec<u8>,
    rendered: Vec<u8>,
}

impl Output {
    pub fn connect<'a>(&'a self, shared: &'a Shared) -> Result<StreamSink<'a>, Error> {
        let (outlet, (buffer, rendered)) = (Outlet::open(&self.destination)?, Default::default());
        let sender = self.method.map_or_else(FileSender::new, FileSender::starting_at);
        Ok(StreamSink { shared, output: self, outlet, sender, buffer, rendered })
    }
}

impl StreamSink<'_> {
    fn can_lend(&self) -> bool {
        self.output.renderer.is_untouched() && self.outlet.is_plain()
    }

    /// Passes the receipts of what has been delivered to the tracker, whatever came of a call.
    fn settle(&mut self, result: io::Result<()>) -> Result<(), Error> {
        self.shared.track(|tracker| tracker.deliver(self.outlet.delivered()));
        result.map_err(|error| self.outlet.explain(error))
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.outlet.write(bytes)?;
        self.shared.traffic.sent(Method::ReadWrite).add(bytes.len() as u64);
        Ok(())
    }

    /// A file that shrinks now has broken its promise in the middle of a line. Only the end of the
    /// connection keeps the next line from being joined to it.
    fn send_file(&mut self, extent: &Extent) -> io::Result<()> {
        let mut offset = extent.range.start;
        loop {
            let rest = extent.range.end - offset;
            let sent = self.sender.send(&extent.log.file, &self.outlet, offset, rest);
            let progress = sent.map_err(|error| match error.cause().kind() {
                io::ErrorKind::UnexpectedEof => io::Error::other("an append-only file shrank"),
                _ => error.into(),
            })?;
            offset += progress.bytes;
            self.outlet.count(progress.bytes);
            self.shared.traffic.sent(self.sender.method()).add(progress.bytes);
            if progress.stop == Stop::Done {
                return Ok(());
            }
            self.outlet.wait_for_room()?;
        }
    }

    fn send(&mut self, chunk: &Chunk, buffer: &mut Vec<u8>) -> io::Result<Option<Receipt>> {
        let advance = |shared: &Shared| shared.track(|tracker| tracker.advance(chunk));
        let Body::Data(extent) = chunk.body() else { return Ok(advance(self.shared)) };
        let checked = match chunk.is_append_only && self.can_lend() {
            true => extent.stood_still().map(|still| still.then_some(None)),
            false => extent.read(buffer).map(|read| read.map(Some)),
        };
        let Ok(Some(copy)) = checked else {
            self.shared.track(|tracker| tracker.retry(chunk.source, checked.err()));
            return Ok(None);
        };
        if !chunk.ends_line() && extent.len() == MAX_LINE {
            say("a line is longer than 16 MiB, and is shipped in pieces");
        }
        if let Some(lines) = copy.filter(|_| !self.output.renderer.is_untouched()) {
            return self.send_records(chunk, lines);
        }
        let Some(receipt) = advance(self.shared) else { return Ok(None) };
        match copy {
            Some(bytes) => self.write(bytes)?,
            None => self.send_file(extent)?,
        }
        if !chunk.ends_line() {
            self.write(b"\n")?;
        }
        Ok(Some(receipt))
    }

    /// An unfinished record stays in its file, and so waits across a restart too.
    fn send_records(&mut self, chunk: &Chunk, lines: &[u8]) -> io::Result<Option<Receipt>> {
        let Output { renderer, host, .. } = self.output;
        let Some(path) = self.shared.track(|tracker| tracker.path(chunk.source)) else {
            return Ok(None);
        };
        let origin = Origin { host, file: path.as_os_str().as_bytes() };
        let mut records = std::mem::take(&mut self.rendered);
        records.clear();
        let len = renderer.render(origin, lines, chunk.is_last(renderer.patience), &mut records);
        let receipt =
            self.shared.track(|tracker| tracker.advance_by(chunk, len as u64, renderer.patience));
        if receipt.is_some() {
            self.write(&records)?;
        }
        if records.len() as u64 <= BY_REFERENCE {
            self.rendered = records;
        }
        Ok(receipt)
    }
}

impl Sink for StreamSink<'_> {
    fn describe(&self) -> String {
        let what = if self.output.renderer.is_untouched() { "whole lines" } else { "records" };
        format!("{what}{}, unconfirmed", if self.outlet.is_plain() { "" } else { " under TLS" })
    }

    fn rules(&self) -> Rules {
        let append_only_size = if self.can_lend() { BY_REFERENCE } else { COPIED };
        Rules { size: COPIED, append_only_size, lines: Lines::Whole }
    }

    fn ship(&mut self, chunk: &Chunk) -> Result<u64, Error> {
        let (before, mut buffer) = (self.outlet.written(), std::mem::take(&mut self.buffer));
        let result = self.send(chunk, &mut buffer).and_then(|receipt| {
            receipt.into_iter().for_each(|receipt| self.outlet.expect(receipt));
            self.outlet.tend(PollFlags::empty())
        });
        // The memory for a very long line is not kept.
        if buffer.len() as u64 <= COPIED {
            self.buffer = buffer;
        }
        self.settle(result).map(|()| self.outlet.written() - before)
    }

    fn wait(&mut self, until: Option<Instant>) -> Result<(), Error> {
        let until = until.into_iter().chain(self.outlet.deadline()).min();
        let result = self.outlet.tend(self.shared.wait(until, self.outlet.watched()));
        self.settle(result)
    }

    fn finish(&mut self) -> Result<(), Error> {
        let result = self.outlet.finish();
        self.settle(result)
    }
}
