//! Cloning a file range, and memory that can be lent to a pipe.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::ioctl::{Setter, ioctl, opcode};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use rustix::pipe::{IoSliceRaw, SpliceFlags, vmsplice};

/// `FICLONERANGE`: makes `sink` share `len` bytes of `source`'s blocks.
pub(crate) fn clone_range(
    source: BorrowedFd<'_>,
    source_offset: u64,
    sink: BorrowedFd<'_>,
    sink_offset: u64,
    len: u64,
) -> Result<()> {
    type Range = libc::file_clone_range;
    // To the kernel, 0 means "to the end of the file".
    if len == 0 {
        return Err(Errno::INVAL);
    }
    let range = Range {
        src_fd: source.as_raw_fd().into(),
        src_offset: source_offset,
        src_length: len,
        dest_offset: sink_offset,
    };
    // SAFETY: this is FICLONERANGE's opcode and argument type, and the kernel only reads it.
    unsafe { ioctl(sink, Setter::<{ opcode::write::<Range>(0x94, 13) }, Range>::new(range)) }
}

/// An anonymous mapping of its own, so that freeing it never lets its pages be written again.
#[derive(Debug)]
pub(crate) struct Memory {
    base: *mut u8,
    mapped: usize,
    /// At most `mapped`.
    len: usize,
}

// SAFETY: the mapping is owned like a `Box<[u8]>`, and any thread may unmap it.
unsafe impl Send for Memory {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Memory {}

impl Memory {
    pub(crate) fn map(len: usize) -> Result<Self> {
        let (mapped, access) = (len.max(1), ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::PRIVATE | MapFlags::POPULATE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base = unsafe { mmap_anonymous(std::ptr::null_mut(), mapped, access, flags)? };
        Ok(Self { base: base.cast(), mapped, len })
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: `len` bytes from `base` are mapped and initialised for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`. The borrow is exclusive, and the pages are writable, because
        // `ReadOnlyMemory` never gives out its `Memory`.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len) }
    }

    pub(crate) fn protect(self) -> Result<ReadOnlyMemory> {
        // SAFETY: this is our own mapping, and taking `self` ends every mutable borrow of it.
        unsafe { mprotect(self.base.cast(), self.mapped, MprotectFlags::READ)? };
        Ok(ReadOnlyMemory(self))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it. A pipe holds
        // its own references to the pages.
        let _ = unsafe { munmap(self.base.cast(), self.mapped) };
    }
}

/// A [`Memory`] that neither this process nor the kernel can write to.
#[derive(Debug)]
pub(crate) struct ReadOnlyMemory(Memory);

impl ReadOnlyMemory {
    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// Puts references to the bytes from `from` on into `pipe`.
    pub(crate) fn lend(&self, from: usize, pipe: BorrowedFd<'_>) -> Result<usize> {
        let slices = [IoSliceRaw::from_slice(&self.bytes()[from..])];
        // SAFETY: the bytes never change again. Given a pipe's reading end, vmsplice would write
        // to them, but the pages are protected, so it gets EFAULT.
        unsafe { vmsplice(pipe, &slices, SpliceFlags::empty()) }
    }
}
