//! Ships to `pagepass collect`, exactly once.
//!
//! A small chunk is read, checked, and then sent. A large one leaves by sendfile as an offer, which
//! a truncation can still change; once the collector holds a copy, the file is checked, and the
//! offer is committed only if the file stood still.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use pagepass::Method;
use rustix::event::PollFlags;

use super::shared::Shared;
use super::shipper::Sink;
use super::track::{Body, Chunk, Extent, Lines, Receipt, Rules, SourceId};
use crate::daemon::lines::dial;
use crate::net::Endpoint;
use crate::net::wire::logs::{MAX_CHUNK, MAX_CURSOR, MAX_LIST, Reply, Request};
use crate::net::wire::{self, Connection, Decoder, Encoder, Error, Writer};

/// The size of an offer. Each costs a round trip, and other files wait for their turn meanwhile.
const OFFER: u64 = 4 << 20;
/// The most that is not worth an offer's round trip.
const NOT_OFFERED: u64 = 256 << 10;
/// How long an unfinished line waits for its end, so that files are rotated between lines.
const LINE_PATIENCE: Duration = Duration::from_millis(200);
/// How long TCP may get nowhere. Connecting again costs nothing here, and the default is 15 minutes.
const STALL_MILLIS: u32 = 60_000;
/// More unacknowledged chunks than this, and the follower waits for the collector's disk.
const MAX_IN_FLIGHT: usize = 50_000;

/// Where a collector is, and what to tell it.
pub struct Collector {
    pub endpoint: Endpoint,
    pub settings: wire::Settings,
    pub host: String,
    /// Whether nobody waits for unfinished lines.
    pub is_once: bool,
}

pub struct CollectorSink<'a> {
    shared: &'a Shared,
    connection: Connection,
    rules: Rules,
    /// A chunk of up to this size is read, and a larger one is offered.
    copied: u64,
    buffer: Vec<u8>,
    in_flight: VecDeque<Receipt>,
    /// How many receipts have left `in_flight`.
    synced: u64,
}

impl Collector {
    pub fn connect<'a>(&self, shared: &'a Shared) -> Result<CollectorSink<'a>, Error> {
        let channel = dial(&self.endpoint)?;
        let _ = rustix::net::sockopt::set_tcp_user_timeout(&channel, STALL_MILLIS);
        let mut connection = self.settings.connect(channel)?;
        let follower = shared.track(|tracker| tracker.follower);
        Request::Hello { follower, host: self.host.as_bytes() }
            .send(&mut connection.writer, &[])?;
        connection.writer.flush()?;
        let Reply::Welcome { file_size } = Reply::parse(&connection.reader.frame()?)? else {
            return Err(Error::Malformed);
        };
        let (size, copied) = if self.offers(&connection.writer) {
            (OFFER, NOT_OFFERED)
        } else {
            (MAX_CHUNK, MAX_CHUNK)
        };
        let size = size.min(file_size.max(1));
        let patience = if self.is_once { Duration::ZERO } else { LINE_PATIENCE };
        let rules = Rules { size, append_only_size: size, lines: Lines::Preferred(patience) };
        let (buffer, in_flight) = Default::default();
        Ok(CollectorSink { shared, connection, rules, copied, buffer, in_flight, synced: 0 })
    }

    /// Bytes that have to pass through this process anyway can be checked before they leave.
    fn offers(&self, writer: &Writer) -> bool {
        writer.is_zero_copy() || self.settings.method == Some(Method::Mmap)
    }
}

impl CollectorSink<'_> {
    /// Reads one reply, and acts on it if it is an acknowledgement.
    fn reply(&mut self) -> Result<Reply, Error> {
        let reply = Reply::parse(&self.connection.reader.frame()?)?;
        if let Reply::Synced { count } = reply {
            let more = count.checked_sub(self.synced).ok_or(Error::Malformed)? as usize;
            if more > self.in_flight.len() {
                return Err(Error::Malformed);
            }
            self.shared.track(|tracker| tracker.deliver(self.in_flight.drain(..more)));
            self.synced = count;
        }
        Ok(reply)
    }

    fn expect(&mut self, expected: Reply) -> Result<(), Error> {
        self.connection.writer.flush()?;
        loop {
            match self.reply()? {
                reply if reply == expected => return Ok(()),
                Reply::Synced { .. } => {}
                _ => return Err(Error::Malformed),
            }
        }
    }

    fn take_replies(&mut self) -> Result<(), Error> {
        while self.connection.reader.wait(Some(Duration::ZERO))? {
            let Reply::Synced { .. } = self.reply()? else { return Err(Error::Malformed) };
        }
        Ok(())
    }

    /// Makes a chunk count, with the frame that `request` builds from the new cursor. `len` bytes
    /// of the buffer are its payload.
    fn commit(
        &mut self,
        chunk: &Chunk,
        len: usize,
        request: impl for<'c> FnOnce(&'c [u8]) -> Request<'c>,
    ) -> Result<(), Error> {
        let advanced = self.shared.track(|t| Some((t.advance(chunk)?, t.cursor(chunk.source))));
        let Some((receipt, cursor)) = advanced else { return Ok(()) };
        self.in_flight.push_back(receipt);
        request(&cursor).send(&mut self.connection.writer, &self.buffer[..len])?;
        self.shared.traffic.sent(Method::ReadWrite).add(len as u64);
        // A checkpoint of what is delivered takes generations out of the cursor.
        if cursor.len() > MAX_CURSOR / 8 || self.in_flight.len() > MAX_IN_FLIGHT {
            self.finish()?;
            self.shared.try_checkpoint();
        }
        Ok(())
    }

    fn offer(&mut self, chunk: &Chunk, extent: &Extent) -> Result<(), Error> {
        let (writer, traffic) = (&mut self.connection.writer, &self.shared.traffic);
        let (kind, head) = Request::Offer { source: chunk.source }.encode();
        let before = Writer::METHODS.map(|method| writer.sent_by(method));
        let sent =
            writer.send_file(kind, &head, &extent.log.file, extent.range.start, extent.len());
        for (method, before) in Writer::METHODS.into_iter().zip(before) {
            traffic.sent(method).add(writer.sent_by(method) - before);
        }
        let sent = match sent {
            Err(Error::File(error)) => Err(error),
            other => Ok(other?),
        };
        self.expect(Reply::Held)?;
        match sent.and_then(|()| extent.stood_still()) {
            Ok(true) => self.commit(chunk, 0, |cursor| Request::Commit { cursor }),
            changed => {
                traffic.withdrawn.add(1);
                self.shared.track(|tracker| tracker.retry(chunk.source, changed.err()));
                Ok(())
            }
        }
    }

    fn send(&mut self, chunk: &Chunk) -> Result<u64, Error> {
        let source = chunk.source;
        let extent = match chunk.body() {
            Body::Data(extent) => extent,
            Body::Gap(gap) => {
                let len = gap.len();
                return self
                    .commit(chunk, 0, |cursor| Request::Gap { source, len, cursor })
                    .map(|()| 0);
            }
        };
        if extent.len() > self.copied {
            self.offer(chunk, extent)?;
        } else {
            match extent.read(&mut self.buffer).map(|read| read.map(<[u8]>::len)) {
                Ok(Some(len)) => {
                    self.commit(chunk, len, |cursor| Request::Chunk { source, cursor })?
                }
                changed => self.shared.track(|tracker| tracker.retry(source, changed.err())),
            }
        }
        Ok(extent.len())
    }
}

impl Sink for CollectorSink<'_> {
    fn describe(&self) -> String {
        let writer = &self.connection.writer;
        let path = if writer.is_zero_copy() { "zero-copy" } else { "copying" };
        format!("{}, {path}", writer.protection())
    }

    fn rules(&self) -> Rules {
        self.rules
    }

    fn open(&mut self, sources: &[(SourceId, PathBuf)]) -> Result<(), Error> {
        let mut list = Encoder::new();
        for (id, path) in sources {
            list.u64(*id).bytes(path.as_os_str().as_bytes());
        }
        Request::Open.send(&mut self.connection.writer, &list)?;
        self.expect(Reply::Opened)?;
        let mut answers = Decoder::new(self.connection.reader.payload(MAX_LIST)?);
        for &(id, _) in sources {
            let (is_open, text) = (answers.u8()? == 1, answers.bytes()?);
            self.shared.track(|tracker| {
                if !is_open {
                    tracker.refuse(id, String::from_utf8_lossy(text).into_owned());
                } else if tracker.resume(id, text).is_err() {
                    tracker.refuse(id, "it was last shipped by another version of pagepass".into());
                }
            });
        }
        Ok(())
    }

    fn close(&mut self, sources: &[SourceId]) -> Result<(), Error> {
        let writer = &mut self.connection.writer;
        sources.iter().try_for_each(|&source| Request::Close { source }.send(writer, &[]))
    }

    fn ship(&mut self, chunk: &Chunk) -> Result<u64, Error> {
        match self.send(chunk) {
            Ok(len) => self.take_replies().map(|()| len),
            // A collector that hung up on us may have said why.
            Err(error @ (Error::Io(_) | Error::Closed)) => match self.take_replies() {
                Err(reason @ Error::Aborted(_)) => Err(reason),
                _ => Err(error),
            },
            Err(error) => Err(error),
        }
    }

    fn wait(&mut self, until: Option<Instant>) -> Result<(), Error> {
        self.connection.writer.flush()?;
        let reader = &self.connection.reader;
        let has_input = reader.has_input()
            || !self.shared.wait(until, Some((reader.as_fd(), PollFlags::IN))).is_empty();
        if has_input { self.take_replies() } else { Ok(()) }
    }

    fn finish(&mut self) -> Result<(), Error> {
        if self.in_flight.is_empty() {
            return Ok(());
        }
        Request::Sync.send(&mut self.connection.writer, &[])?;
        self.expect(Reply::Synced { count: self.synced + self.in_flight.len() as u64 })
    }
}
