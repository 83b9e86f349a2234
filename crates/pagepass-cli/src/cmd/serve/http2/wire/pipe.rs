//! Gathering frames in a pipe by reference, to hand them to the socket in one call.
//!
//! Headers and [hot](super::hot) bodies go in by one `vmsplice`, and other file ranges by a
//! `splice` each. What the socket does not take is thrown away and gathered again later, so no
//! connection holds a pipe, and the queue remains the only record of what is unsent.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use pagepass::internal::{PieceRef, Pipe, QueuedFile};
use rustix::pipe::{SpliceFlags, splice};

use super::hot::Hot;
use super::{Queued, Round, WORTH_LENDING};
use crate::cmd::serve::body::{OpenFile, Queue};
use crate::sys::loan::Loan;

thread_local! {
    static LENDER: RefCell<(Hot, Loan)> = RefCell::default();
}

/// Takes what the socket did not. Without it the pipe is closed instead, which only costs more.
static NULL: LazyLock<Option<File>> =
    LazyLock::new(|| File::options().write(true).open("/dev/null").ok());

/// Lets go of this worker's mappings that are no longer used.
pub fn sweep(now: Instant) {
    LENDER.with_borrow_mut(|(hot, _)| hot.sweep(now));
}

/// Counts a use of a body in memory, and says whether it can be lent.
pub(super) fn is_hot(memory: &Arc<[u8]>, len: usize) -> bool {
    LENDER.with_borrow_mut(|(hot, _)| hot.memory(memory, len).is_some())
}

/// Sends a pipeful from the front of `queue`, or nothing if it cannot be gathered.
pub(super) fn send(socket: BorrowedFd<'_>, queue: &Queue, budget: u64) -> io::Result<Round> {
    let Some(mut pipe) = Pipe::take() else { return Ok(Round::default()) };
    LENDER.with_borrow_mut(|(hot, loan)| {
        let slots = pipe.capacity() / rustix::param::page_size();
        let mut batch = Batch { pipe: &mut pipe, hot, loan, slots, room: budget, checked: None };
        // Whatever stops the gathering, the pipe holds the queue's first bytes.
        if queue.pieces().try_for_each(|piece| batch.add(piece)) != Err(End::Broken) {
            let _ = batch.lend();
        }
        loan.clear();
    });
    if pipe.is_empty() {
        return Ok(Round::default());
    }
    let round = Round::of(pipe.len(), drain(&mut pipe, socket))?;
    if let Some(null) = NULL.as_ref().filter(|_| round.is_short) {
        let _ = drain(&mut pipe, std::os::fd::AsFd::as_fd(null));
    }
    Ok(round)
}

fn drain(pipe: &mut Pipe, sink: BorrowedFd<'_>) -> rustix::io::Result<usize> {
    let moved = splice(pipe.reader(), None, sink, None, pipe.len(), SpliceFlags::NONBLOCK)?;
    pipe.drained(moved);
    Ok(moved)
}

struct Batch<'a> {
    pipe: &'a mut Pipe,
    hot: &'a mut Hot,
    /// What follows the pipe's contents.
    loan: &'a mut Loan,
    /// The pipe's free slots, once the loan is in. Each holds part of one page.
    slots: usize,
    room: u64,
    /// The file that was last found to be as long as its mapping.
    checked: Option<*const OpenFile>,
}

/// Why nothing more may be added.
#[derive(PartialEq)]
enum End {
    Full,
    /// Something went in only in part, so nothing may follow it.
    Broken,
}

impl Batch<'_> {
    fn add(&mut self, piece: Queued<'_>) -> Result<(), End> {
        let (whole, mut len) = (piece.len(), piece.len().min(self.room));
        if let PieceRef::File(file, offset, _) = piece {
            len = file.available(offset, len).unwrap_or(0);
        }
        let offset = match piece {
            PieceRef::File(_, offset, _) => offset,
            PieceRef::Shared(_, ref range) => range.start as u64,
            _ => 0,
        };
        let len = self.claim_slots(offset, len)?;
        let range = offset as usize..offset as usize + len;
        match piece {
            PieceRef::Copied(bytes) => self.copy(&bytes[range])?,
            PieceRef::Shared(memory, _) => match self.hot.memory(memory, len) {
                Some(mapping) if len as u64 >= WORTH_LENDING => self.loan.push(mapping, range),
                _ => self.copy(&memory[range])?,
            },
            PieceRef::File(file, ..) => self.add_file(file, offset, len)?,
            _ => return Err(End::Full),
        }
        self.room -= len as u64;
        if len as u64 == whole { Ok(()) } else { Err(End::Full) }
    }

    /// Shortens a piece to the pages that the pipe has slots for. A frame that is cut costs a slot
    /// and a partial packet more, so one that is not the first waits for the next round.
    fn claim_slots(&mut self, offset: u64, len: u64) -> Result<usize, End> {
        let page = rustix::param::page_size() as u64;
        let (lead, free) = (offset % page, self.slots as u64 * page);
        if len == 0
            || free == 0
            || (lead + len > free && len <= super::LONG_FRAME && self.has_begun())
        {
            return Err(End::Full);
        }
        let len = len.min(free - lead);
        self.slots -= (lead + len).div_ceil(page) as usize;
        Ok(len as usize)
    }

    fn has_begun(&self) -> bool {
        (self.pipe.len() + self.loan.len()) as u64 >= super::LONG_FRAME
    }

    fn copy(&mut self, bytes: &[u8]) -> Result<(), End> {
        self.loan.push_copy(bytes).map_err(|_| End::Full)
    }

    fn add_file(&mut self, file: &Arc<OpenFile>, offset: u64, len: usize) -> Result<(), End> {
        let end = offset + len as u64;
        if let Some(mapping) = self.hot.file(file, len).filter(|it| end <= it.len() as u64) {
            // A mapping shows zeros from the end of a shrunken file to the end of its page.
            let is_whole = self.checked == Some(Arc::as_ptr(file))
                || super::size_of_file(file).is_some_and(|size| size >= mapping.len() as u64);
            if is_whole {
                self.checked = Some(Arc::as_ptr(file));
                self.loan.push(mapping, offset as usize..end as usize);
                return Ok(());
            }
        }
        self.lend()?;
        let flags = SpliceFlags::NONBLOCK;
        let moved = splice(file, Some(&mut { offset }), self.pipe.writer(), None, len, flags);
        self.pipe.filled(moved.unwrap_or(0));
        if moved == Ok(len) { Ok(()) } else { Err(End::Broken) }
    }

    fn lend(&mut self) -> Result<(), End> {
        let len = self.loan.len();
        if self.loan.lend(self.pipe).is_ok_and(|lent| lent == len) {
            Ok(())
        } else {
            Err(End::Broken)
        }
    }
}
