use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};

/// The size asked for. A user's processes share 64 MiB of pipes (`pipe-user-pages-soft`).
/// Relaying 64 KiB replies took 7% less CPU time than with pipes of 64 KiB.
const SIZE: usize = 256 << 10;
/// Pipes open at once in the process: half of that allowance.
const LIMIT: usize = 128;
/// Empty pipes kept per thread.
const SPARES: usize = 4;
/// Past the allowance, new pipes silently get two slots, and copying is cheaper than those.
const SMALLEST: usize = 64 << 10;

static OPEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static POOL: RefCell<Vec<Ends>> = const { RefCell::new(Vec::new()) };
}

/// A non-blocking pipe borrowed from this thread's pool.
///
/// Tell it what you put in and take out. On drop an empty pipe goes back to the pool; one that
/// still holds bytes is closed, so they can never reach another transfer.
#[derive(Debug)]
pub struct Pipe {
    /// `None` only while dropping.
    ends: Option<Ends>,
    len: usize,
}

#[derive(Debug)]
struct Ends {
    reader: OwnedFd,
    writer: OwnedFd,
    capacity: usize,
}

impl Pipe {
    /// An empty pipe. `None` is a normal answer, at the cap or out of descriptors: copy instead.
    pub fn take() -> Option<Self> {
        let spare = POOL.try_with(|pool| pool.borrow_mut().pop()).ok().flatten();
        Some(Self { ends: Some(spare.or_else(Ends::open)?), len: 0 })
    }

    /// Closes this thread's spare pipes, to free descriptors. Returns whether there were any.
    pub fn shed() -> bool {
        !POOL.take().is_empty()
    }

    /// The end that bytes come out of.
    pub fn reader(&self) -> BorrowedFd<'_> {
        self.ends().reader.as_fd()
    }

    /// The end that bytes go into.
    pub fn writer(&self) -> BorrowedFd<'_> {
        self.ends().writer.as_fd()
    }

    /// The size that the kernel granted. It counts slots of a page, so small pieces fill it sooner.
    pub fn capacity(&self) -> usize {
        self.ends().capacity
    }

    /// The bytes inside.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no bytes are inside.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Records that `len` bytes went in.
    pub fn filled(&mut self, len: usize) {
        self.len += len;
    }

    /// Records that `len` bytes came out.
    pub fn drained(&mut self, len: usize) {
        self.len -= len;
    }

    fn ends(&self) -> &Ends {
        self.ends.as_ref().expect("present until drop")
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if self.len == 0 && pool.len() < SPARES {
                pool.extend(self.ends.take());
            }
        });
    }
}

impl Ends {
    fn open() -> Option<Self> {
        if OPEN.load(Relaxed) >= LIMIT {
            return None;
        }
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC).ok()?;
        let granted = fcntl_setpipe_size(&writer, SIZE).or_else(|_| fcntl_getpipe_size(&writer));
        let capacity = granted.ok().filter(|&capacity| capacity >= SMALLEST)?;
        OPEN.fetch_add(1, Relaxed);
        Some(Self { reader, writer, capacity })
    }
}

impl Drop for Ends {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}
