//! Log lines, as text or JSON, that never make a loop wait.
//!
//! Each worker fills a batch through its own [`Writer`], with no lock and no allocation, and one
//! thread writes the batches. When the disk falls behind, lines are dropped, counted and reported.

mod backlog;
pub mod errors;
mod record;
mod time;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::batch::{BatchWriter, Output};
use crate::base::failure::{Failure, reason, say};
pub use backlog::Backlog;
pub use record::{Record, escape_text};
pub use time::Clock;

/// A batch leaves once it is this long: one wake-up and one write for some 500 lines.
const BATCH: usize = 64 << 10;
/// The most that may wait for the disk: over a second of lines at 100,000 a second.
const BACKLOG: u64 = 16 << 20;
/// What a pipe takes in one piece. With no larger writes, the count of unwritten lines is exact.
const PIPE_BUF: usize = 4096;

/// How a [`Record`] is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// key=value pairs
    #[default]
    Text,
    /// One JSON object a line
    Json,
}

/// A handle to one destination. Its thread ends with the last handle and [`Writer`].
#[derive(Clone)]
pub struct Log {
    batches: BatchWriter,
    backlog: Arc<Backlog>,
    format: Format,
}

impl Log {
    /// Appends to `path`. `None` and `-` mean stderr.
    pub fn open(
        path: Option<&Path>,
        format: Format,
        backlog: &Arc<Backlog>,
    ) -> Result<Self, Failure> {
        let path = path.filter(|path| *path != Path::new("-")).map(Path::to_owned);
        let file = open(path.as_deref())?;
        let output = LogFile { path, file, backlog: Arc::clone(backlog), failing: false };
        let batches = BatchWriter::start("log", Arc::clone(&backlog.bytes), output)?;
        Ok(Self { batches, backlog: Arc::clone(backlog), format })
    }

    /// Fails where [`open`](Self::open) would, but creates nothing.
    pub fn check(path: &Path) -> Result<(), Failure> {
        let tried = match rustix::fs::access(path, rustix::fs::Access::WRITE_OK) {
            _ if path == Path::new("-") => Ok(()),
            _ if path.is_dir() => Err(Errno::ISDIR),
            Err(Errno::NOENT) => crate::base::machine::may_create(path),
            tried => tried,
        };
        tried.map_err(|errno| cannot_open(path, errno.into()))
    }

    /// A writer for one worker.
    pub fn writer(&self) -> Writer {
        Writer { log: self.clone(), batch: Vec::new(), lines: 0, clock: Clock::default() }
    }

    /// Opens the path again, after a rotation. If that fails, the old file stays in use.
    pub fn reopen(&self) {
        self.batches.reopen();
    }
}

/// One worker's batch. Call [`flush`](Self::flush) on a timer; dropping flushes too.
pub struct Writer {
    log: Log,
    batch: Vec<u8>,
    lines: u64,
    clock: Clock,
}

impl Writer {
    /// Adds a line with the time and the fields that `fill` gives it.
    pub fn record(&mut self, fill: impl FnOnce(&mut Record<'_>)) {
        let format = self.log.format;
        self.line(|line, clock| {
            let mut record = Record::start(line, format, clock);
            fill(&mut record);
            record.end();
        });
    }

    /// Adds a line of any other shape. `fill` appends it without the newline, and passes a peer's
    /// text through [`escape_text`].
    pub fn line(&mut self, fill: impl FnOnce(&mut Vec<u8>, &mut Clock)) {
        fill(&mut self.batch, &mut self.clock);
        self.batch.push(b'\n');
        self.lines += 1;
        if self.batch.len() >= BATCH {
            self.flush();
        }
    }

    /// Whether lines wait for a flush.
    pub fn is_pending(&self) -> bool {
        self.lines > 0
    }

    /// Hands the batch to the log's thread.
    pub fn flush(&mut self) {
        if !self.is_pending() {
            return;
        }
        let (Log { batches, backlog, .. }, lines) = (&self.log, std::mem::take(&mut self.lines));
        if batches.waiting() >= BACKLOG {
            self.batch.clear();
            return backlog.drop_lines(lines);
        }
        backlog.lines.fetch_add(lines, Relaxed);
        batches.send(&mut self.batch);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.flush();
    }
}

fn open(path: Option<&Path>) -> Result<File, Failure> {
    let Some(path) = path else {
        let stderr = io::stderr().as_fd().try_clone_to_owned();
        return stderr.map(File::from).map_err(|error| Failure::cannot("log to stderr", error));
    };
    let file = File::options().append(true).create(true).mode(0o640).open(path);
    file.map_err(|error| cannot_open(path, error))
}

fn cannot_open(path: &Path, error: io::Error) -> Failure {
    Failure::cannot(format_args!("open the log {}", path.display()), error)
        .remedy("name a file in a folder that exists and is writable")
}

/// The log thread's state.
struct LogFile {
    path: Option<PathBuf>,
    file: File,
    backlog: Arc<Backlog>,
    /// The last write failed, and that has been said.
    failing: bool,
}

impl Output for LogFile {
    fn reopen(&mut self) {
        match open(self.path.as_deref()) {
            Ok(file) => self.file = file,
            Err(failure) => say(format_args!("{failure}; the old file stays in use")),
        }
    }

    fn write(&mut self, mut rest: &[u8]) {
        let is_file = self.file.metadata().is_ok_and(|found| found.is_file());
        while !rest.is_empty() {
            let most = if is_file { rest.len() } else { rest.len().min(PIPE_BUF) };
            let end = memchr::memrchr(b'\n', &rest[..most]).or_else(|| memchr::memchr(b'\n', rest));
            let lines;
            (lines, rest) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
            self.write_lines(lines);
        }
    }
}

impl LogFile {
    fn write_lines(&mut self, lines: &[u8]) {
        let count = memchr::memchr_iter(b'\n', lines).count() as u64;
        // A failed write may have left half a line, which must not swallow the next.
        let fresh_line = if self.failing { self.file.write_all(b"\n") } else { Ok(()) };
        match fresh_line.and_then(|()| self.file.write_all(lines)) {
            Ok(()) => self.failing = false,
            Err(error) => {
                if !std::mem::replace(&mut self.failing, true) {
                    say(format_args!("cannot write the log: {}; lines are lost", reason(&error)));
                }
                self.backlog.drop_lines(count);
            }
        }
        self.backlog.lines.fetch_sub(count, Relaxed);
    }
}

#[cfg(test)]
mod tests;
