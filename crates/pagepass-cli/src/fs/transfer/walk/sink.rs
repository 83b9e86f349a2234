//! What the walk asks of whoever makes the copies.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::Folder;
use crate::fs::transfer::entry::Entry;
use crate::fs::transfer::fault::Result;
use crate::fs::transfer::ledger::Ledger;
use crate::fs::transfer::mirror::Listing;

pub trait Sink: Sync {
    /// Its side of a directory. It is dropped once all that is inside has been handed over.
    type Dir: Send + Sync;
    /// What it keeps for each thread.
    type State: Default;
    /// Whether [`file`](Self::file) will read at once, so that opening first saves a `stat`.
    const READS: bool;

    fn directory(&self, at: &Folder<Self::Dir>, entry: &Entry) -> Result<Self::Dir>;

    /// Something whose bytes are to be copied.
    fn file(
        &self,
        state: &mut Self::State,
        at: &Arc<Folder<Self::Dir>>,
        entry: &Entry,
        opened: Option<OwnedFd>,
    ) -> Result<()>;

    /// A symbolic link with its text, or a FIFO, socket or device to be made anew.
    fn node(&self, at: &Folder<Self::Dir>, entry: &Entry, text: &CStr) -> Result<()>;

    /// In a sync, turns the description of a source into that of its copy.
    fn adapt(&self, _: &mut Entry) {}

    /// In a sync, whether this directory is to be [sifted](Self::sift).
    fn sifts(&self, _: &Self::Dir) -> bool {
        false
    }

    /// Says of each item whether to hand it over. A sink that sees to them itself says nothing.
    fn sift(&self, _: &Arc<Folder<Self::Dir>>, _: Listing) -> Result<Vec<bool>> {
        Ok(Vec::new())
    }

    /// Where to note the sources, if they are to be removed.
    fn ledger(&self) -> Option<&Ledger> {
        None
    }

    /// Returns once all that was handed over has been made.
    fn end_round(&self) {}

    /// Ends the walk early.
    fn is_closed(&self) -> bool {
        false
    }
}
