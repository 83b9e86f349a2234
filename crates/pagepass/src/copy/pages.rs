//! Writing memory to a pipe without copying it.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;

use rustix::io::{Errno, write};

use super::ends::wait_for;
use crate::sys::copy::{Memory, ReadOnlyMemory};
use crate::{Error, Side};

/// Zeroed memory to fill, [`seal`](Self::seal), and give to a [`PipeWriter`].
///
/// ```
/// let mut pages = pagepass::copy::Pages::new(4096)?;
/// pages[..2].copy_from_slice(b"hi");
/// pages.truncate(2);
/// assert_eq!(&*pages, b"hi");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Pages(Memory);

/// Memory that can never change again, so a pipe may keep references to it.
///
/// Dropping it is safe at any time: the pages leave this process, and the kernel frees them once
/// the last reader is done. They never return to an allocator that could hand them out again.
///
/// ```
/// let zeros = pagepass::copy::Pages::new(3)?.seal()?;
/// assert_eq!(*zeros, [0; 3]);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct SealedPages(ReadOnlyMemory);

impl Pages {
    /// Maps `len` bytes of fresh pages.
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self(Memory::map(len)?))
    }

    /// Keeps only the first `len` bytes, if there are more.
    pub fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    /// Gives up the right to change the bytes.
    ///
    /// ```compile_fail,E0594
    /// let mut sealed = pagepass::copy::Pages::new(1)?.seal()?;
    /// sealed[0] = 1;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn seal(self) -> io::Result<SealedPages> {
        Ok(SealedPages(self.0.protect()?))
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}

impl Deref for SealedPages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// Writes to a pipe by `vmsplice`, which lends pages instead of copying them.
///
/// A reader may splice those pages onward, so no moment ever comes at which the writer knows that
/// they are free. That is why only [`SealedPages`] can be written. Fresh pages cost about as much
/// as a copy; the gain is in pages that are written many times, or to many pipes.
///
/// ```
/// use std::io::Read;
/// use pagepass::copy::{Pages, PipeWriter};
///
/// let mut pages = Pages::new(2)?;
/// pages.copy_from_slice(b"y\n");
/// let pages = pages.seal()?;
///
/// let (mut reader, writer) = std::io::pipe()?;
/// let mut writer = PipeWriter::new(writer);
/// writer.write_all(&pages)?;
/// writer.write_all(&pages)?;
/// drop((pages, writer));
///
/// let mut text = String::new();
/// reader.read_to_string(&mut text)?;
/// assert_eq!(text, "y\ny\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct PipeWriter<F> {
    sink: F,
    lends: bool,
}

impl<F: AsFd> PipeWriter<F> {
    /// Wraps `sink`. Anything but a pipe gets plain writes.
    pub fn new(sink: F) -> Self {
        let lends = rustix::pipe::fcntl_getpipe_size(&sink).is_ok();
        Self { sink, lends }
    }

    /// Whether pages are lent, rather than copied.
    pub fn is_zero_copy(&self) -> bool {
        self.lends
    }

    /// Writes all of `pages`. Blocks, also on a non-blocking descriptor.
    pub fn write_all(&mut self, pages: &SealedPages) -> Result<(), Error> {
        let (sink, mut done) = (self.sink.as_fd(), 0);
        while done < pages.len() {
            let failed = |errno: Errno| Error::new(Side::Sink, errno).after(done as u64);
            match if self.lends { pages.0.lend(done, sink) } else { write(sink, &pages[done..]) } {
                Ok(count @ 1..) => done += count,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => drop(wait_for(sink, Side::Sink).map_err(failed)?),
                Err(errno @ Errno::PIPE) => return Err(failed(errno)),
                // Denied by a sandbox, or a fault that the plain write will name.
                Ok(0) | Err(_) if self.lends => self.lends = false,
                Ok(0) => return Err(failed(Errno::NOSPC)),
                Err(errno) => return Err(failed(errno)),
            }
        }
        Ok(())
    }

    /// Gives the descriptor back.
    pub fn into_inner(self) -> F {
        self.sink
    }
}
