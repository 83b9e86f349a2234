//! An unnamed file for the part of one body that its reader is not ready for.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pagepass::internal::Pipe;
use rustix::pipe::{SpliceFlags, splice};

use super::Host;
use super::job::Job;
use crate::base::failure::Failure;
use crate::cmd::serve::body::{Identity, OpenFile, Queue};
use crate::cmd::serve::root::Storage;
use crate::daemon::log::errors;
use crate::daemon::reactor::Token;
use crate::fs::scratch::scratch_file;

/// What all spools hold.
static SPOOLED: AtomicU64 = AtomicU64::new(0);

pub fn spooled_bytes() -> u64 {
    SPOOLED.load(Relaxed)
}

pub struct SpoolSettings {
    pub folder: PathBuf,
    /// For all bodies together.
    pub budget: u64,
}

impl SpoolSettings {
    /// What one body may take, so that a few large ones leave room for the rest.
    pub fn share(&self) -> u64 {
        self.budget / 4
    }
}

pub struct Spool {
    settings: Arc<SpoolSettings>,
    /// Made by the first write.
    file: Option<Arc<OpenFile>>,
    /// Counted in [`SPOOLED`].
    len: u64,
    job: Option<Job<Written>>,
    /// It is full, or has failed.
    is_closed: bool,
}

/// Bytes in memory, then those in a pipe.
pub type Load = (Vec<u8>, Option<Pipe>);

struct Written {
    file: Option<Arc<OpenFile>>,
    offset: u64,
    len: u64,
    /// What the file did not take. An empty pipe comes back too, for the worker's pool.
    rest: Load,
}

impl Spool {
    pub fn new(settings: Arc<SpoolSettings>) -> Self {
        Self { settings, file: None, len: 0, job: None, is_closed: false }
    }

    pub fn is_writing(&self) -> bool {
        self.job.is_some()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether it takes no more, and all that it took has been sent.
    pub fn is_spent(&self) -> bool {
        self.is_closed && self.file.as_ref().is_none_or(|file| Arc::strong_count(file) == 1)
    }

    /// Starts to write `load`, or closes and leaves it if the budget is spent.
    pub fn write(&mut self, load: &mut Load, owner: Token, host: &mut impl Host) {
        let len = (load.0.len() + load.1.as_ref().map_or(0, Pipe::len)) as u64;
        let (budget, share) = (self.settings.budget, self.settings.share());
        let fits = |all: u64| (all + len <= budget && self.len + len <= share).then_some(all + len);
        if SPOOLED.fetch_update(Relaxed, Relaxed, fits).is_err() {
            return self.is_closed = true;
        }
        let (offset, mut rest) = (self.len, std::mem::take(load));
        let (mut file, settings) = (self.file.clone(), Arc::clone(&self.settings));
        self.len += len;
        host.pool().stats.spooled.add(len);
        self.job = Some(Job::start(host, owner, move || {
            let mut end = offset;
            let opened = file.take().map_or_else(|| create(&settings.folder, share), Ok);
            let written = opened.and_then(|it| append(file.insert(it), &mut rest, &mut end));
            if let Err(error) = written {
                let action = format!("spool a body in {}", settings.folder.display());
                let remedy = "its sender waits instead; check spool-dir";
                errors::report("spool", Failure::cannot(action, error).remedy(remedy), |_| {});
            }
            Written { file, offset, len: end - offset, rest }
        }));
    }

    /// Once a write has ended, appends its bytes to `ready`: as a range of the file, or else from
    /// memory.
    pub fn collect(&mut self, ready: &mut Queue) -> io::Result<()> {
        let Some(Written { file, offset, len, rest }) = self.job.as_ref().and_then(Job::take)
        else {
            return Ok(());
        };
        file.iter().for_each(|file| ready.push_file(Arc::clone(file), offset, len));
        (self.file, self.job) = (file, None);
        self.is_closed |= offset + len < self.len;
        let (mut bytes, pipe) = rest;
        pipe.map(|mut pipe| spill(&mut pipe, &mut bytes)).transpose()?;
        ready.push_bytes(&bytes);
        Ok(())
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        SPOOLED.fetch_sub(self.len, Relaxed);
    }
}

/// The file has its full `size` from the start, as a hole, since a sender takes a file whose size
/// changes for one that was rewritten.
fn create(folder: &Path, size: u64) -> io::Result<Arc<OpenFile>> {
    let file = scratch_file(folder)?;
    file.set_len(size)?;
    let (storage, identity) = (Storage::learn(&file), Identity::from(&file.metadata()?));
    Ok(Arc::new(OpenFile::new(file.into(), storage, identity)))
}

/// Moves `load` to the file at `end`. After a failure, what is left of it is still in order.
fn append(file: &OpenFile, (bytes, pipe): &mut Load, end: &mut u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let len = rustix::io::pwrite(file, bytes, *end)?;
        bytes.drain(..len);
        *end += len as u64;
    }
    while let Some(pipe) = pipe.as_mut().filter(|pipe| !pipe.is_empty()) {
        match splice(
            pipe.reader(),
            None,
            file.as_fd(),
            Some(end),
            pipe.len(),
            SpliceFlags::empty(),
        )? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            len => pipe.drained(len),
        }
    }
    Ok(())
}

/// Empties `pipe` onto the end of `bytes`.
pub fn spill(pipe: &mut Pipe, bytes: &mut Vec<u8>) -> io::Result<()> {
    struct Reader<'a>(&'a Pipe);
    impl Read for Reader<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            Ok(rustix::io::read(self.0.reader(), buffer)?)
        }
    }
    let len = Reader(pipe).take(pipe.len() as u64).read_to_end(bytes)?;
    pipe.drained(len);
    Ok(())
}
