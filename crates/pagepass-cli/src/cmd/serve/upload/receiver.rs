//! Request bodies: passing over one, and receiving one into an upload.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use pagepass::Stop;
use pagepass_http::Status;
use pagepass_http::chunked::{Decoder, Next};
use pagepass_http::http1::{Framing, Refusal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::Upload;
use crate::cmd::serve::response::Response;
use crate::cmd::serve::stats::Stats;
use crate::cmd::serve::transport::Transport;

/// How long one job may keep its thread while others wait for one.
const STINT: Duration = Duration::from_millis(100);
/// How long a job waits for more bytes before it gives the connection back to the loop.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
/// Bytes spliced between looks at the clock.
const STRIDE: u64 = 4 << 20;
/// Bytes read to find the next chunk's size. What they hold of its data is copied.
const FRAMING_READ: usize = 64;

/// Where a request's body stands.
pub struct BodyReader {
    /// Data before the end, or before the next chunk's framing.
    remaining: u64,
    /// `None` once no framing is left.
    chunks: Option<Decoder>,
    consumed: u64,
}

impl BodyReader {
    pub fn new(framing: Framing) -> Self {
        match framing {
            Framing::Length(remaining) => Self { remaining, chunks: None, consumed: 0 },
            Framing::Chunked => {
                Self { remaining: 0, chunks: Some(Decoder::default()), consumed: 0 }
            }
        }
    }

    /// The least that the body's size on the wire can turn out to be.
    pub fn at_least(&self) -> u64 {
        self.consumed.saturating_add(self.remaining)
    }

    /// Consumes what `input` has of the body. True once it has ended.
    pub fn skip(&mut self, input: &mut &[u8]) -> Result<bool, Refusal> {
        while !self.next(input)?.is_empty() {}
        Ok(self.is_whole())
    }

    fn is_whole(&self) -> bool {
        self.remaining == 0 && self.chunks.is_none()
    }

    /// The next data in `input`; empty at its end or the body's.
    fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<&'a [u8], Refusal> {
        let before = input.len();
        if let Some(decoder) = self.chunks.as_mut().filter(|_| self.remaining == 0) {
            match decoder.decode(input)? {
                Next::NeedMore => {}
                Next::Data(len) => self.remaining = len,
                Next::End => self.chunks = None,
            }
        }
        let data;
        (data, *input) = input.split_at(self.remaining.min(input.len() as u64) as usize);
        self.remaining -= data.len() as u64;
        self.consumed += (before - input.len()) as u64;
        Ok(data)
    }
}

/// An upload and its body. It goes back and forth between the loop, which waits for bytes, and a
/// thread that writes them, since a write can wait for the disk.
pub struct Receiver {
    /// Bytes of the connection that are read and not yet used.
    pub input: Vec<u8>,
    /// The answer, once the upload has succeeded or failed.
    pub response: Option<Response>,
    upload: Option<Box<Upload>>,
    body: BodyReader,
    /// A duplicate, if the job may splice from it. Otherwise the loop reads, and fills `input`.
    socket: Option<OwnedFd>,
    drained: bool,
    /// Spliced and copied bytes not yet counted.
    moved: (u64, u64),
}

impl Receiver {
    pub fn new(upload: Box<Upload>, body: BodyReader, transport: &Transport) -> Self {
        let socket =
            transport.is_plain().then(|| transport.as_fd().try_clone_to_owned().ok()).flatten();
        Self {
            input: Vec::new(),
            response: None,
            upload: Some(upload),
            body,
            socket,
            drained: false,
            moved: (0, 0),
        }
    }

    pub fn reads_socket(&self) -> bool {
        self.socket.is_some()
    }

    /// Whether the last job stopped reading before EAGAIN, so that no edge may come.
    pub fn socket_may_hold_more(&self) -> bool {
        self.reads_socket() && !self.drained
    }

    pub fn is_whole(&self) -> bool {
        self.body.is_whole()
    }

    pub fn count(&mut self, stats: &Stats) {
        let (spliced, copied) = std::mem::take(&mut self.moved);
        stats.received_spliced.add(spliced);
        stats.received_copied.add(copied);
    }

    /// Writes what has arrived, and finishes the upload if that was all. Blocks.
    pub fn advance(&mut self) {
        let Some(mut upload) = self.upload.take() else { return };
        let result = self.pump(&mut upload);
        self.moved = upload.take_moved();
        match result {
            // The part is written and unlocked before the reply, so that it can be resumed at once.
            Err(response) => (upload.staging, self.response) = (None, Some(response)),
            Ok(()) if self.is_whole() => self.response = Some(upload.finish()),
            Ok(()) => self.upload = Some(upload),
        }
    }

    fn pump(&mut self, upload: &mut Upload) -> Result<(), Response> {
        let start = Instant::now();
        self.drained = false;
        loop {
            self.write_input(upload)?;
            let Some(socket) =
                self.socket.as_ref().filter(|_| !self.body.is_whole() && start.elapsed() < STINT)
            else {
                return Ok(());
            };
            let is_empty = if self.body.remaining > 0 {
                let progress = upload.receive(socket.as_fd(), self.body.remaining.min(STRIDE))?;
                self.body.remaining -= progress.bytes;
                progress.stop == Stop::SourceEmpty
            } else {
                let mut framing = [0; FRAMING_READ];
                match recv(socket, &mut framing, RecvFlags::empty()) {
                    Ok((count @ 1.., _)) => self.input.extend_from_slice(&framing[..count]),
                    Err(Errno::AGAIN) => {}
                    _ => {
                        return Err(Response::explained(
                            Status::BAD_REQUEST,
                            "the body was cut short",
                        ));
                    }
                }
                self.input.is_empty()
            };
            if is_empty && poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&PATIENCE)) == Ok(0)
            {
                self.drained = true;
                return Ok(());
            }
        }
    }

    fn write_input(&mut self, upload: &mut Upload) -> Result<(), Response> {
        let mut rest = &self.input[..];
        loop {
            match self
                .body
                .next(&mut rest)
                .map_err(|refusal| Response::explained(refusal.status, refusal.why))?
            {
                [] => break,
                data => upload.write(data)?,
            }
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(())
    }
}
