//! Why a request stops short of its answer: it is refused, or must go on elsewhere.

use pagepass_http::Status;

/// Where the handler runs when it cannot on a loop. Each lane may do what those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// With other requests for files that are not in memory. Only that file may be waited for.
    Batch,
    /// A turn to have a secret checked. It may do nothing else.
    Login,
    /// One of many threads that mostly wait for disks.
    Disk,
    /// One of a few threads of low priority, for listings and compression.
    Compute,
    /// No thread, but the line for a permit to make a large listing or an archive.
    Budget,
}

/// The request must be handled again from the start, on this lane.
#[derive(Clone, Copy, Debug)]
pub struct WouldBlock(pub Lane);

/// Why the handler stops short of the answer that was wanted.
pub enum Halt {
    WouldBlock(Lane),
    /// An error's status, and its cause if that adds anything.
    Refuse(Status, &'static str),
}

impl From<WouldBlock> for Halt {
    fn from(WouldBlock(lane): WouldBlock) -> Self {
        Self::WouldBlock(lane)
    }
}
