//! Flow-control windows (RFC 9113, section 6.9). A stream and the connection each have a pair.

use super::limits::RECEIVE_WINDOW;

/// Where every window starts, unless a setting says otherwise.
pub(super) const INITIAL_WINDOW: i32 = 65_535;

/// What we may still send. A smaller `SETTINGS_INITIAL_WINDOW_SIZE` can push it below zero.
#[derive(Debug, Clone, Copy)]
pub(super) struct SendWindow(pub i32);

impl SendWindow {
    pub(super) fn available(self) -> usize {
        self.0.max(0) as usize
    }

    /// `None` if the window would pass its maximum.
    pub(super) fn adjust(&mut self, by: i32) -> Option<()> {
        self.0 = self.0.checked_add(by)?;
        Some(())
    }

    /// `len` is at most [`available`](Self::available).
    pub(super) fn spend(&mut self, len: usize) {
        self.0 -= len as i32;
    }
}

/// What the client may still send. It stays at the protocol's small default until bytes are
/// released, so a body that nobody reads costs little.
#[derive(Debug, Clone, Copy)]
pub(super) struct ReceiveWindow {
    /// `open + held` never exceeds [`RECEIVE_WINDOW`].
    pub open: u32,
    /// Received, and not yet released.
    pub held: u32,
}

impl ReceiveWindow {
    pub(super) const INITIAL: Self = Self { open: INITIAL_WINDOW as u32, held: 0 };

    /// `None` if the client overran the window.
    pub(super) fn admit(&mut self, len: u32) -> Option<()> {
        self.open = self.open.checked_sub(len)?;
        self.held += len;
        Some(())
    }

    /// Returns the increment to announce, once it would at least double what is open.
    pub(super) fn release(&mut self, len: u32) -> Option<u32> {
        self.held -= len;
        let increment = RECEIVE_WINDOW - self.held - self.open;
        (len > 0 && increment >= self.open).then(|| {
            self.open += increment;
            increment
        })
    }
}
