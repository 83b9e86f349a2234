//! Trials on the file system, with files that have no name and so leave nothing behind.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use pagepass::Method;
use pagepass::copy::{Copier, Span};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{AtFlags, OFlags, StatxAttributes, StatxFlags, statx};
use rustix::io::Errno;

use super::finding::{Finding, Status, sysctl_command};
use crate::base::failure::{Failure, reason};
use crate::fs::direct::{self, ALIGNMENT, Aligned};
use crate::fs::kind::{Class, FileSystem};
use crate::fs::scratch::scratch_file;
use crate::net::loopback;

/// A whole block of any file system, as a reflink needs.
const SAMPLE: usize = 64 << 10;
/// How many of a directory's entries are looked at for a file to read.
const MOST_ENTRIES: usize = 1000;

pub struct Place {
    directory: PathBuf,
    pub file_system: FileSystem,
    /// A new file, or failing that one that was there; with its first bytes.
    sample: Option<(File, Vec<u8>)>,
    /// Why no file can be made here.
    unwritable: Option<String>,
}

impl Place {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let cannot = |error| {
            Failure::cannot(format_args!("examine {}", path.display()), error)
                .remedy("name a directory or file on the file system to try")
        };
        let path = &path.canonicalize().map_err(cannot)?;
        let file_system = FileSystem::at(path).ok_or_else(|| cannot(Errno::IO.into()))?;
        let directory = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let mut bytes = vec![0; SAMPLE];
        fastrand::fill(&mut bytes);
        let made =
            scratch_file(directory).and_then(|file| file.write_all_at(&bytes, 0).map(|()| file));
        let (sample, unwritable) = match made {
            Ok(file) => (Some((file, bytes)), None),
            Err(error) => {
                let why = format!("no file can be made here: {}", reason(&error));
                // Reading one of the kernel's controls can have effects.
                (existing_sample(path).filter(|_| file_system.class() != Class::Control), Some(why))
            }
        };
        Ok(Self { directory: directory.to_owned(), file_system, sample, unwritable })
    }

    pub fn try_all(&self) -> Vec<Finding> {
        let to_file = |method: Method, detail| {
            self.writing(method.name(), |file, bytes| {
                self.to_file(file, bytes, method).map(|()| detail)
            })
        };
        let to_socket = |method: Method, detail| {
            self.reading(method.name(), |file, bytes| {
                to_socket(file, bytes, method).map(|()| detail)
            })
        };
        vec![
            to_file(Method::Reflink, "files here can share their blocks"),
            to_file(Method::CopyFileRange, "the kernel copies from file to file"),
            to_socket(Method::Sendfile, "from a file to a TCP socket"),
            self.writing("splice", |_, bytes| self.splice_into_file(bytes)),
            to_socket(Method::Mmap, "from a mapped file to a TCP socket"),
            self.reading("o-direct", |file, bytes| self.read_directly(file, bytes)),
            self.inotify(),
            self.reading("dax", |file, _| dax(file)),
        ]
    }

    fn reading(&self, name: &str, trial: impl FnOnce(&File, &[u8]) -> Outcome) -> Finding {
        match &self.sample {
            Some((file, bytes)) => Finding::tried(name, trial(file, bytes)),
            None => Finding::new(
                name,
                Status::Unknown,
                "there is no file to read, and none can be made",
            ),
        }
    }

    fn writing(&self, name: &str, trial: impl FnOnce(&File, &[u8]) -> Outcome) -> Finding {
        match &self.unwritable {
            Some(why) => Finding::new(name, Status::Unknown, why),
            None => self.reading(name, trial),
        }
    }

    fn to_file(&self, file: &File, bytes: &[u8], method: Method) -> io::Result<()> {
        let sink = scratch_file(&self.directory)?;
        copy_by(method, file, &sink, whole(bytes))?;
        holds(&sink, bytes)
    }

    fn splice_into_file(&self, bytes: &[u8]) -> Outcome {
        let (sink, (mut near, far)) = (scratch_file(&self.directory)?, loopback()?);
        std::thread::scope(|scope| {
            scope.spawn(move || near.write_all(bytes));
            copy_by(Method::Splice, far, &sink, Span::exactly(bytes.len() as u64))
        })?;
        holds(&sink, bytes).map(|()| "from a TCP socket to a file")
    }

    fn read_directly(&self, file: &File, bytes: &[u8]) -> Outcome {
        if !direct::enable(file.as_fd()) {
            return Err(io::Error::other("the file system does not support it"));
        }
        let mut block = Aligned::new(ALIGNMENT);
        let read = file.read_at(&mut block, 0);
        rustix::fs::fcntl_setfl(file, OFlags::empty())?;
        same(&block[..read?], &bytes[..bytes.len().min(ALIGNMENT)])?;
        Ok(match self.file_system.class() {
            Class::Memory => "it is accepted, but these files are only in memory anyway",
            _ => "reads can go around the page cache",
        })
    }

    /// Waits for no event: the kernel queues it before the call that causes it returns.
    fn inotify(&self) -> Finding {
        let mut limit = None;
        let finding = self.reading("inotify", |file, bytes| {
            let mut note = |errno| {
                limit = match errno {
                    Errno::MFILE => Some(sysctl_command("fs.inotify.max_user_instances", 1024)),
                    Errno::NOSPC => Some(sysctl_command("fs.inotify.max_user_watches", 1 << 20)),
                    _ => None,
                };
                errno
            };
            let events =
                inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(&mut note)?;
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            inotify::add_watch(&events, path, WatchFlags::MODIFY | WatchFlags::ACCESS)
                .map_err(note)?;
            match self.unwritable {
                None => file.write_all_at(&bytes[..1], 0)?,
                Some(_) => holds(file, bytes)?,
            }
            match inotify::Reader::new(&events, &mut [MaybeUninit::uninit(); 512]).next() {
                Ok(_) => Ok("changes are reported at once"),
                Err(_) => Err(io::Error::other("the file system raised no event")),
            }
        });
        if finding.status == Status::Ok && self.file_system.is_remote() {
            return Finding::new(
                "inotify",
                Status::Warning,
                "it misses changes that are made elsewhere",
            );
        }
        finding.or_run(limit)
    }
}

type Outcome = io::Result<&'static str>;

/// `path`, or a file in it, that can be read and is not empty.
fn existing_sample(path: &Path) -> Option<(File, Vec<u8>)> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten().take(MOST_ENTRIES);
    let mut paths = std::iter::once(path.to_owned()).chain(entries.map(|entry| entry.path()));
    paths.find_map(|path| {
        path.symlink_metadata().ok().filter(|status| status.is_file() && status.len() > 0)?;
        let open =
            |flags| File::options().read(true).custom_flags(libc::O_NONBLOCK | flags).open(&path);
        let (file, mut bytes) = (open(libc::O_NOATIME).or_else(|_| open(0)).ok()?, Vec::new());
        (&file).take(SAMPLE as u64).read_to_end(&mut bytes).ok().filter(|&len| len > 0)?;
        Some((file, bytes))
    })
}

fn whole(bytes: &[u8]) -> Span {
    Span::exactly(bytes.len() as u64).source_offset(0)
}

/// Fails with the kernel's reason if `method` does not apply.
fn copy_by(method: Method, source: impl AsFd, sink: impl AsFd, span: Span) -> io::Result<()> {
    let copied =
        Copier::new().immutable().starting_at(method).copy(source.as_fd(), sink.as_fd(), span)?;
    match copied.skipped().find(|(skipped, _)| *skipped == method) {
        Some((_, why)) => Err(io::Error::other(why.to_string())),
        None if copied.method() == Some(method) => Ok(()),
        None => Err(io::Error::other("it moved nothing")),
    }
}

fn to_socket(file: &File, bytes: &[u8], method: Method) -> io::Result<()> {
    let ((near, mut far), mut received) = (loopback()?, Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| far.read_to_end(&mut received));
        let sent = copy_by(method, file, &near, whole(bytes));
        near.shutdown(Shutdown::Both).and(sent)
    })?;
    same(&received, bytes)
}

fn dax(file: &File) -> Outcome {
    let status = statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
    match status.stx_attributes.contains(StatxAttributes::DAX) {
        true => Ok("files here are persistent memory, with no page cache in between"),
        false => Err(io::Error::other("it needs persistent memory, mounted with -o dax")),
    }
}

fn holds(file: &File, bytes: &[u8]) -> io::Result<()> {
    let mut found = vec![0; bytes.len()];
    file.read_exact_at(&mut found, 0)?;
    same(&found, bytes)
}

fn same(found: &[u8], expected: &[u8]) -> io::Result<()> {
    if found == expected { Ok(()) } else { Err(io::Error::other("it delivered WRONG BYTES")) }
}
