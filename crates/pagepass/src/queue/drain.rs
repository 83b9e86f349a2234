//! How bytes leave a [`SendQueue`]: to a descriptor, or into the caller's buffer.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendAncillaryBuffer, SendFlags};

use super::{FileRange, Piece, QueuedFile, SendQueue};
use crate::send::read_at;
use crate::{Error, Method, Progress, Side, Stop};

/// Memory pieces per call: a head and a body for each of 64 responses.
const SLICES: usize = 128;

impl<M: AsRef<[u8]>, F: QueuedFile> SendQueue<M, F> {
    /// Sends until the queue is empty, the sink is full, `budget` bytes have left, or a file has
    /// nothing [available](QueuedFile::available).
    ///
    /// # Errors
    ///
    /// A file that ends early is an error of the source. What follows it stays unsent, since the
    /// peer would take it for the rest of the file.
    pub fn send(&mut self, sink: impl AsFd, budget: u64) -> Result<Progress, Error> {
        let (sink, before) = (sink.as_fd(), self.len);
        loop {
            let left = budget - (before - self.len);
            let step = match self.pieces.front() {
                None => Ok(Some(Stop::Done)),
                Some(_) if left == 0 => Ok(Some(Stop::BudgetSpent)),
                Some(Piece::File(_)) => self.send_file(sink, left),
                Some(_) => self.send_memory(sink, left),
            };
            match step {
                Ok(None) => {}
                Ok(Some(stop)) => return Ok(Progress::new(before - self.len, stop)),
                Err(error) => {
                    let counted = error.moved();
                    return Err(error.after(before - self.len - counted));
                }
            }
        }
    }

    /// Moves bytes from the front of the queue into `buffer`, for a sink that must transform them,
    /// such as TLS in user space. A full buffer is [`Stop::SinkFull`].
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send); [`Error::moved`] bytes of the buffer are good.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<Progress, Error> {
        let mut filled = 0;
        let stop = loop {
            let Some(front) = self.pieces.front() else { break Stop::Done };
            let len = front.len().min((buffer.len() - filled) as u64) as usize;
            let into = &mut buffer[filled..filled + len];
            let count = match front {
                _ if len == 0 => break Stop::SinkFull,
                Piece::Copied(_) => copy(&self.copied[self.copied_start..], into),
                Piece::Shared(memory, range) => copy(&memory.as_ref()[range.start..], into),
                Piece::File(range) => {
                    range.read(into).map_err(|error| error.after(filled as u64))?
                }
            };
            match front {
                _ if count == 0 => break Stop::SourceEmpty,
                Piece::File(_) => self.tally.read_write += count as u64,
                _ => self.tally.memory += count as u64,
            }
            self.advance(count as u64);
            filled += count;
        };
        Ok(Progress::new(filled as u64, stop))
    }

    /// Sends from the file range at the front. `None` means carry on.
    fn send_file(&mut self, sink: BorrowedFd<'_>, budget: u64) -> Result<Option<Stop>, Error> {
        let Some(Piece::File(range)) = self.pieces.front_mut() else { return Ok(None) };
        let len = range.available(budget)?;
        if len == 0 {
            return Ok(Some(Stop::SourceEmpty));
        }
        let result = range.sender.send(&range.file, sink, range.offset, len);
        let sent = result.as_ref().map_or_else(Error::moved, |progress| progress.bytes);
        *match range.sender.method() {
            Method::Sendfile => &mut self.tally.sendfile,
            Method::Mmap => &mut self.tally.mmap,
            _ => &mut self.tally.read_write,
        } += sent;
        self.advance(sent);
        Ok(Some(result?.stop).filter(|&stop| stop != Stop::Done))
    }

    /// Sends the memory pieces at the front in one call. `None` means carry on.
    fn send_memory(&mut self, sink: BorrowedFd<'_>, budget: u64) -> Result<Option<Stop>, Error> {
        let mut slices = [IoSlice::new(&[]); SLICES];
        let (mut count, mut len, mut copied) = (0, 0, &self.copied[self.copied_start..]);
        let mut flags = SendFlags::NOSIGNAL;
        for piece in self.pieces.iter().take(SLICES) {
            let room = budget - len as u64;
            let bytes = match piece {
                _ if room == 0 => break,
                Piece::Copied(len) => copied.split_off(..*len).expect("copied holds its pieces"),
                Piece::Shared(memory, range) => &memory.as_ref()[range.clone()],
                Piece::File(range) => {
                    // Held back for bytes that do not come, a header would wait for 200 ms.
                    flags.set(SendFlags::MORE, range.available(room).is_ok_and(|len| len > 0));
                    break;
                }
            };
            slices[count] = IoSlice::new(&bytes[..room.min(bytes.len() as u64) as usize]);
            len += slices[count].len();
            count += 1;
        }
        let sent = match retry_on_intr(|| write(sink, &slices[..count], flags)) {
            Ok(sent) => sent,
            Err(Errno::AGAIN) => 0,
            Err(errno) => return Err(Error::new(Side::Sink, errno)),
        };
        self.tally.memory += sent as u64;
        self.advance(sent as u64);
        Ok((sent < len).then_some(Stop::SinkFull))
    }
}

impl<F: QueuedFile> FileRange<F> {
    fn available(&self, limit: u64) -> Result<u64, Error> {
        let len = self.len.min(limit);
        let available = self.file.available(self.offset, len);
        Ok(available.map_err(|cause| Error::new(Side::Source, cause))?.min(len))
    }

    /// 0 means that nothing is available.
    fn read(&self, buffer: &mut [u8]) -> Result<usize, Error> {
        match self.available(buffer.len() as u64)? as usize {
            0 => Ok(0),
            len => read_at(self.file.as_fd(), &mut buffer[..len], self.offset),
        }
    }
}

fn copy(source: &[u8], sink: &mut [u8]) -> usize {
    sink.copy_from_slice(&source[..sink.len()]);
    sink.len()
}

fn write(sink: BorrowedFd<'_>, slices: &[IoSlice<'_>], flags: SendFlags) -> Result<usize, Errno> {
    let sent = match slices {
        [one] => rustix::net::send(sink, one, flags),
        _ => rustix::net::sendmsg(sink, slices, &mut SendAncillaryBuffer::default(), flags),
    };
    match sent {
        Err(Errno::NOTSOCK) => rustix::io::writev(sink, slices),
        sent => sent,
    }
}
