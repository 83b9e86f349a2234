use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, retry_on_intr};

use crate::sys::map::Window;
use crate::{Buffer, Error, Method, Progress, Side, Stop};

/// The most that one `sendfile` moves.
const SENDFILE_MAX: u64 = 0x7fff_f000;
/// What is mapped at a time. Pages that a full sink does not take were mapped for nothing.
const WINDOW: u64 = 1 << 20;

/// Sends ranges of one file by `sendfile`, by mmap and write, or by read and write: the first that
/// the kernel supports for the two ends. A refusal is remembered. Linux only.
///
/// It lends the file's pages and checks nothing. For a file that may change, send what a
/// [`Guard`](crate::guard::Guard) says.
///
/// ```
/// use std::{fs::File, io::Read, os::unix::net::UnixStream};
/// use pagepass::{FileSender, Method, Stop};
///
/// let (socket, mut peer) = UnixStream::pair()?;
/// let mut sender = FileSender::new();
/// let progress = sender.send(File::open("Cargo.toml")?, &socket, 0, 9)?;
/// assert_eq!((progress.bytes, progress.stop), (9, Stop::Done));
/// assert_eq!(sender.method(), Method::Sendfile);
/// peer.read_exact(&mut [0; 9])?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct FileSender {
    method: Method,
    refusal: Option<Errno>,
}

/// How one syscall of a rung ended.
enum Step {
    Sent(usize),
    SinkFull,
    /// Nothing was consumed, so the next rung starts at the same byte.
    Unsupported(Errno),
}

impl FileSender {
    /// The methods that send a file range, cheapest first.
    pub const METHODS: &'static [Method] = &[Method::Sendfile, Method::Mmap, Method::ReadWrite];

    /// Starts with `sendfile`.
    pub const fn new() -> Self {
        Self { method: Method::Sendfile, refusal: None }
    }

    /// Starts with `method`, or if that is not one of [`METHODS`](Self::METHODS), with the next
    /// that is.
    pub fn starting_at(method: Method) -> Self {
        let method = Self::METHODS.iter().copied().find(|&rung| rung >= method);
        Self { method: method.unwrap_or(Method::ReadWrite), refusal: None }
    }

    /// The method in use.
    pub fn method(&self) -> Method {
        self.method
    }

    /// Why the rung above [`method`](Self::method) was given up, if one was.
    pub fn refusal(&self) -> Option<io::Error> {
        self.refusal.map(io::Error::from)
    }

    /// Sends `len` bytes of `source` from `offset`, leaving the file's position alone. Stops at
    /// [`Stop::Done`] or, with a non-blocking sink, [`Stop::SinkFull`]. It waits for the disk if
    /// the range is not cached, even with a non-blocking sink. A closed peer raises `SIGPIPE`,
    /// which Rust programs ignore by default.
    ///
    /// # Errors
    ///
    /// A file that ends early is an error of the source; it is never padded.
    pub fn send(
        &mut self,
        source: impl AsFd,
        sink: impl AsFd,
        offset: u64,
        len: u64,
    ) -> Result<Progress, Error> {
        let (source, sink) = (source.as_fd(), sink.as_fd());
        let mut sent = 0;
        // A short count can mean a full sink or a shrunken file. Only the next call tells which,
        // and an edge-triggered caller would wait for ever on the second.
        while sent < len {
            let (rung, next): (fn(_, _, _, _) -> _, _) = match self.method {
                Method::Sendfile => (by_sendfile, Method::Mmap),
                Method::Mmap => (by_mmap, Method::ReadWrite),
                _ => (by_read_write, Method::ReadWrite),
            };
            let step = rung(source, sink, offset.saturating_add(sent), len - sent);
            match step.map_err(|error: Error| error.after(sent))? {
                Step::Sent(0) => return Err(Error::shrank().after(sent)),
                Step::Sent(count) => sent += count as u64,
                Step::SinkFull => return Ok(Progress::new(sent, Stop::SinkFull)),
                Step::Unsupported(errno) => *self = Self { method: next, refusal: Some(errno) },
            }
        }
        Ok(Progress::new(sent, Stop::Done))
    }
}

impl Default for FileSender {
    fn default() -> Self {
        Self::new()
    }
}

fn by_sendfile(
    source: BorrowedFd,
    sink: BorrowedFd,
    mut offset: u64,
    len: u64,
) -> Result<Step, Error> {
    let len = len.min(SENDFILE_MAX) as usize;
    match retry_on_intr(|| rustix::fs::sendfile(sink, source, Some(&mut offset), len)) {
        Ok(count) => Ok(Step::Sent(count)),
        Err(Errno::AGAIN) => Ok(Step::SinkFull),
        // EINVAL: a source without splice support, or a sink opened for append. The others come
        // from seccomp filters and unusual file systems.
        Err(errno @ (Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP | Errno::PERM)) => {
            Ok(Step::Unsupported(errno))
        }
        Err(errno) => Err(Error::of_either(errno)),
    }
}

fn by_mmap(source: BorrowedFd, sink: BorrowedFd, offset: u64, len: u64) -> Result<Step, Error> {
    // A mapping shows zeros between the end of the file and the end of its page, so the size must
    // bound the window. Sizes in /proc lie, so a read decides whether the file really ended.
    let status = rustix::fs::fstat(source).map_err(|errno| Error::new(Side::Source, errno))?;
    let len = len.min(WINDOW).min((status.st_size as u64).saturating_sub(offset));
    let window = match len {
        0 => Err(Errno::NXIO),
        _ => Window::map(source, offset, len as usize),
    };
    match window {
        Ok(window) => written(retry_on_intr(|| window.write(0, sink))),
        Err(errno) => Ok(Step::Unsupported(errno)),
    }
}

/// What a full sink leaves is read again next time, so no buffer is held between calls.
fn by_read_write(
    source: BorrowedFd,
    sink: BorrowedFd,
    offset: u64,
    len: u64,
) -> Result<Step, Error> {
    let mut buffer = Buffer::take();
    let len = len.min(Buffer::SIZE as u64) as usize;
    let len = read_at(source, &mut buffer[..len], offset)?;
    written(retry_on_intr(|| rustix::io::write(sink, &buffer[..len])))
}

/// Reads at least one byte of a range that was promised to exist.
pub(crate) fn read_at(source: BorrowedFd, buffer: &mut [u8], offset: u64) -> Result<usize, Error> {
    match retry_on_intr(|| rustix::io::pread(source, &mut *buffer, offset)) {
        Ok(0) => Err(Error::shrank()),
        Ok(count) => Ok(count),
        Err(errno) => Err(Error::new(Side::Source, errno)),
    }
}

fn written(result: Result<usize, Errno>) -> Result<Step, Error> {
    match result {
        Ok(count) => Ok(Step::Sent(count)),
        Err(Errno::AGAIN) => Ok(Step::SinkFull),
        // A mapped page that is no longer part of the file.
        Err(Errno::FAULT) => Err(Error::shrank()),
        Err(errno) => Err(Error::new(Side::Sink, errno)),
    }
}
