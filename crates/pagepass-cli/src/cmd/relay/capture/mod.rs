//! `--capture`: both directions of every connection as pcapng.
//!
//! Workers fill batches and one thread writes them. When the disk is slow or full, packets are
//! dropped and counted; traffic never waits.

mod files;
mod packets;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pagepass::relay::Chunk;

use super::End;
use crate::base::failure::{Failure, reason, say};
use crate::daemon::batch::{BatchWriter, Output};
use files::Files;
pub use files::Rotation;
pub use packets::Flow;
use packets::{ACK, FIN, MAX_SEGMENT, PSH, RST, SYN, block_lengths};

/// A file must have room for its header and the largest packet.
pub const MIN_SIZE: u64 = 64 << 10;
const BATCH: usize = 256 << 10;
/// The most that may wait for the disk.
const BACKLOG: u64 = 32 << 20;
/// How long an exit waits for a disk or a reader that has stopped.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Counts {
    written: AtomicU64,
    dropped: AtomicU64,
}

/// A handle to the capture's thread.
#[derive(Clone)]
pub struct Capture {
    batches: BatchWriter,
    counts: Arc<Counts>,
}

impl Capture {
    pub fn start(rotation: Rotation) -> Result<Self, Failure> {
        let name = rotation.path.display().to_string();
        let files = Files::open(rotation).map_err(|error| {
            Failure::cannot(format_args!("capture to {name}"), error)
                .remedy("name a file in a writable folder that has space")
        })?;
        let counts = Arc::default();
        let output = CaptureFiles { files, name, counts: Arc::clone(&counts), has_failed: false };
        Ok(Self { batches: BatchWriter::start("capture", Arc::default(), output)?, counts })
    }

    pub fn recorder(&self) -> Recorder {
        Recorder { capture: self.clone(), batch: Vec::new() }
    }

    /// The packets written, and those dropped.
    pub fn packets(&self) -> (u64, u64) {
        (self.counts.written.load(Relaxed), self.counts.dropped.load(Relaxed))
    }

    /// Waits until what the recorders have flushed is written.
    pub fn finish(&self) {
        self.batches.finish(PATIENCE);
    }
}

struct CaptureFiles {
    files: Files,
    name: String,
    counts: Arc<Counts>,
    has_failed: bool,
}

impl Output for CaptureFiles {
    fn write(&mut self, batch: &[u8]) {
        let mut rest = batch;
        if let Err(error) = self.files.write(&mut rest)
            && !std::mem::replace(&mut self.has_failed, true)
        {
            say(format_args!("cannot write {}: {}; packets are lost", self.name, reason(&error)));
        }
        let dropped = block_lengths(rest).count() as u64;
        self.counts.dropped.fetch_add(dropped, Relaxed);
        self.counts.written.fetch_add(block_lengths(batch).count() as u64 - dropped, Relaxed);
    }
}

/// One worker's batch. Call [`flush`](Self::flush) on a timer; dropping flushes too.
pub struct Recorder {
    capture: Capture,
    batch: Vec<u8>,
}

impl Recorder {
    pub fn open(&mut self, flow: &mut Flow) {
        self.control(flow, End::Client, SYN);
        self.control(flow, End::Backend, SYN | ACK);
        self.control(flow, End::Client, ACK);
    }

    pub fn data(&mut self, flow: &mut Flow, from: End, chunk: &mut Chunk<'_>) {
        let len = chunk.len();
        // When there is no room, spliced bytes are not even copied out.
        let Some(Ok(bytes)) = self.has_room().then(|| chunk.bytes()) else {
            flow.skip(from, len);
            self.capture.counts.dropped.fetch_add(len.div_ceil(MAX_SEGMENT) as u64, Relaxed);
            return;
        };
        for segment in bytes.chunks(MAX_SEGMENT) {
            flow.packet(&mut self.batch, from, PSH | ACK, segment);
        }
        if self.batch.len() >= BATCH {
            self.flush();
        }
    }

    pub fn finish(&mut self, flow: &mut Flow, from: End) {
        self.control(flow, from, FIN | ACK);
    }

    pub fn reset(&mut self, flow: &mut Flow, from: End) {
        self.control(flow, from, RST | ACK);
    }

    pub fn is_pending(&self) -> bool {
        !self.batch.is_empty()
    }

    pub fn flush(&mut self) {
        if self.is_pending() {
            self.capture.batches.send(&mut self.batch);
        }
    }

    fn control(&mut self, flow: &mut Flow, from: End, flags: u8) {
        let len = self.batch.len();
        flow.packet(&mut self.batch, from, flags, &[]);
        if !self.has_room() {
            self.batch.truncate(len);
            self.capture.counts.dropped.fetch_add(1, Relaxed);
        }
    }

    fn has_room(&self) -> bool {
        self.capture.batches.waiting() < BACKLOG
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.flush();
    }
}
