use std::cell::RefCell;
use std::fmt;
use std::ops::{Deref, DerefMut};

/// Spare buffers kept per thread: 2 MiB at most. More are freed as they come back.
const SPARES: usize = 16;

thread_local! {
    static POOL: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

/// [`Buffer::SIZE`] bytes borrowed from this thread's pool, and returned to it on drop.
///
/// The contents are whatever the last borrower left: send only what you put there.
///
/// ```
/// let mut buffer = pagepass::internal::Buffer::take();
/// buffer[..2].copy_from_slice(b"hi");
/// assert_eq!(buffer.len(), pagepass::internal::Buffer::SIZE);
/// ```
pub struct Buffer(Box<[u8]>);

impl Buffer {
    /// Large enough that the syscall is a small part of a copy, small enough for the L2 cache.
    pub const SIZE: usize = 128 << 10;

    /// Takes the buffer used last, which is the likeliest to be in the CPU's cache.
    pub fn take() -> Self {
        let spare = POOL.try_with(|pool| pool.borrow_mut().pop()).ok().flatten();
        Self(spare.unwrap_or_else(|| vec![0; Self::SIZE].into_boxed_slice()))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // The pool is gone if the thread is ending; the bytes are then simply freed.
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.len() < SPARES {
                pool.push(std::mem::take(&mut self.0));
            }
        });
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_reused_and_the_pool_is_capped() {
        let address = Buffer::take().as_ptr();
        assert_eq!(Buffer::take().as_ptr(), address);
        drop((0..SPARES * 2).map(|_| Buffer::take()).collect::<Vec<_>>());
        assert_eq!(POOL.with_borrow(Vec::len), SPARES);
    }
}
