//! Memory that is lent to a pipe by `vmsplice`, and so to a socket, without being copied.
//!
//! The kernel keeps a reference to a lent page until the peer has its bytes, and never says when
//! that is. So lent bytes are never written again, and never come from the heap, which would reuse
//! them: they live in mappings of their own, and unmapping one leaves its pages to the kernel.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::rc::Rc;

use pagepass::internal::Pipe;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

/// Pages that only the kernel reads. Had a mapped file shrunk, reading it here would raise SIGBUS,
/// where the kernel gets EFAULT.
pub struct Mapping {
    base: *mut u8,
    len: usize,
}

impl Mapping {
    /// The first `len` bytes of a file. Nothing is read until it is lent.
    pub fn of_file(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base = unsafe { mmap(null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0)? };
        Ok(Self { base: base.cast(), len })
    }

    /// A copy of `bytes`.
    pub fn of_bytes(bytes: &[u8]) -> io::Result<Self> {
        let mapping = Self::blank(bytes.len())?;
        // SAFETY: the mapping is new, writable, and as long as `bytes`.
        unsafe { mapping.base.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(mapping)
    }

    fn blank(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::POPULATE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base = unsafe { mmap_anonymous(null_mut(), len, access, flags)? };
        Ok(Self { base: base.cast(), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that was made for `self`, and nothing borrows from it.
        let _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}

/// The pieces of one `vmsplice`.
#[derive(Default)]
pub struct Loan {
    pieces: Vec<libc::iovec>,
    /// Keeps every piece mapped.
    lenders: Vec<Rc<Mapping>>,
    len: usize,
    /// Where short pieces such as frame headers are copied to, and how much of it is used. It is
    /// only appended to, and replaced when full.
    scroll: Option<(Rc<Mapping>, usize)>,
}

impl Loan {
    /// The headers of about 1,500 responses, for one mmap and one munmap.
    const SCROLL: usize = 256 << 10;

    /// The bytes in all pieces.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a range of a mapping.
    pub fn push(&mut self, mapping: &Rc<Mapping>, range: Range<usize>) {
        assert!(range.start <= range.end && range.end <= mapping.len, "outside the mapping");
        let start: *mut c_void = mapping.base.wrapping_add(range.start).cast();
        self.pieces.push(libc::iovec { iov_base: start, iov_len: range.len() });
        self.lenders.push(Rc::clone(mapping));
        self.len += range.len();
    }

    /// Adds a copy of `bytes`.
    pub fn push_copy(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (scroll, used) = match self.scroll.take() {
                Some((scroll, used)) if used < scroll.len => (scroll, used),
                _ => (Rc::new(Mapping::blank(Self::SCROLL)?), 0),
            };
            let len = bytes.len().min(scroll.len - used);
            // SAFETY: the `len` bytes from `used` lie in a writable mapping, and no reference to
            // them exists.
            unsafe { scroll.base.add(used).copy_from_nonoverlapping(bytes.as_ptr(), len) };
            self.push(&scroll, used..used + len);
            (self.scroll, bytes) = (Some((scroll, used + len)), &bytes[len..]);
        }
        Ok(())
    }

    /// Puts as much into `pipe` as fits, forgets the rest, and returns how much that was.
    pub fn lend(&mut self, pipe: &mut Pipe) -> io::Result<usize> {
        let (fd, pieces) = (pipe.writer().as_raw_fd(), &self.pieces);
        let lent = match pieces.len() {
            0 => 0,
            // SAFETY: `lenders` keeps the pieces mapped, and given a pipe's writing end, vmsplice
            // only reads them.
            count => unsafe { libc::vmsplice(fd, pieces.as_ptr(), count, libc::SPLICE_F_NONBLOCK) },
        };
        let lent = usize::try_from(lent).map_err(|_| io::Error::last_os_error());
        self.clear();
        lent.inspect(|&len| pipe.filled(len))
    }

    pub fn clear(&mut self) {
        self.pieces.clear();
        self.lenders.clear();
        self.len = 0;
    }
}
