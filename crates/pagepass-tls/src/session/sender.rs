use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pagepass::internal::{QueuedFile, SendQueue};
use pagepass::{Error, Progress, Side, Stop};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustls::AlertDescription;
use rustls::crypto::cipher::OutboundChunks;

use super::buffers::{Held, MAX_BATCH, MAX_PREFIX, send, with_scratch};
use super::receiver::KEY_UPDATE;
use super::schedule::{Place, Schedule};
use crate::record::{ALERT, HANDSHAKE, MAX_PLAIN, SendKeys};
use crate::sys::{self, Direction};
use crate::{Version, kernel, record};

/// The fewest bytes sent between two questions to the kernel about its record count.
const KERNEL_STRIDE: u64 = 1 << 16;

/// The sending half of a [`Session`](crate::Session).
pub struct Sender {
    keys: SendKeys,
    schedule: Arc<Schedule>,
    place: Place,
    /// Sealed, and not taken by the socket yet.
    unsent: Held,
    /// How many records to seal at once. It shrinks for a slow reader, for whom what the socket
    /// does not take would have to be held.
    batch: usize,
    /// After this many records, the key must change.
    record_limit: u64,
    /// The bytes that the kernel can seal without reaching the limit, even one to a record.
    kernel_allowance: u64,
    closed: bool,
}

impl Sender {
    pub(super) fn new(keys: SendKeys, schedule: Arc<Schedule>, unsent: Held, limit: u64) -> Self {
        Self {
            keys,
            schedule,
            place: Place::User,
            unsent,
            batch: MAX_BATCH / 2,
            // The limit is looked at between sends, so leave room for the longest.
            record_limit: limit - 2 * KERNEL_STRIDE,
            kernel_allowance: 0,
            closed: false,
        }
    }

    pub(super) fn offload(&mut self) {
        if self.place == Place::User && kernel::kernel_support().is_ok() {
            self.place = Place::KernelSoon;
        }
    }

    pub(super) fn limit_records(&mut self, records: u64) {
        (self.record_limit, self.kernel_allowance) = (self.record_limit.min(records), 0);
    }

    /// Whether the kernel seals the records, so that [`flush`](Self::flush) uses sendfile. The
    /// keys are handed over by the first send.
    pub fn is_in_kernel(&self) -> bool {
        self.place == Place::Kernel
    }

    /// Whether sealed bytes wait for the socket. Any send passes them on, as does
    /// [`drain`](Self::drain).
    pub fn wants_write(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends the sealed bytes that wait, or ends with `WouldBlock`.
    pub fn drain(&mut self, socket: impl AsFd) -> io::Result<()> {
        self.unsent.send(socket.as_fd())
    }

    /// Takes some of `bytes`, or ends with `WouldBlock`. On a non-blocking socket, what it took
    /// may still [wait](Self::wants_write).
    pub fn write(&mut self, socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
        let socket = socket.as_fd();
        let len = bytes.len().min(self.prepare(socket)?.try_into().unwrap_or(usize::MAX));
        if self.place != Place::Kernel {
            self.seal_and_send(socket, &[&bytes[..len]])?;
            return Ok(len);
        }
        match send(socket, &[IoSlice::new(&bytes[..len])])? {
            0 if len > 0 => Err(io::ErrorKind::WouldBlock.into()),
            sent => {
                self.kernel_allowance -= sent as u64;
                Ok(sent)
            }
        }
    }

    /// Sends all of `bytes` on a blocking socket.
    pub fn write_all(&mut self, socket: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(&socket, bytes)?..];
        }
        self.drain(socket)
    }

    /// [`SendQueue::send`] under TLS. The bytes counted are those taken from the queue, and
    /// [`Stop::Done`] means that the socket has them all.
    ///
    /// After [`Stop::SinkFull`], call again even if the queue is empty.
    pub fn flush<M: AsRef<[u8]>, F: QueuedFile>(
        &mut self,
        socket: impl AsFd,
        queue: &mut SendQueue<M, F>,
        budget: u64,
    ) -> Result<Progress, Error> {
        let (socket, before) = (socket.as_fd(), queue.len());
        loop {
            let step = self.flush_some(socket, queue, budget - (before - queue.len()));
            let taken = before - queue.len();
            match step {
                Ok(None) => {}
                Ok(Some(stop)) => return Ok(Progress::new(taken, stop)),
                Err(error) if error.cause().kind() == io::ErrorKind::WouldBlock => {
                    return Ok(Progress::new(taken, Stop::SinkFull));
                }
                Err(error) => {
                    let counted = error.moved();
                    return Err(error.after(taken - counted));
                }
            }
        }
    }

    /// `None` means carry on.
    fn flush_some<M: AsRef<[u8]>, F: QueuedFile>(
        &mut self,
        socket: BorrowedFd<'_>,
        queue: &mut SendQueue<M, F>,
        budget: u64,
    ) -> Result<Option<Stop>, Error> {
        let of_sink = |error| Error::new(Side::Sink, error);
        if queue.is_empty() || budget == 0 {
            self.drain(socket).map_err(of_sink)?;
            return Ok(Some(if queue.is_empty() { Stop::Done } else { Stop::BudgetSpent }));
        }
        let len = budget.min(self.prepare(socket).map_err(of_sink)?);
        if self.place == Place::Kernel {
            let progress = queue.send(socket, len)?;
            self.kernel_allowance -= progress.bytes;
            return Ok(Some(progress.stop).filter(|&stop| stop != Stop::BudgetSpent));
        }
        if let Some(sent) = queue.take_memory(len, |plain| self.seal_and_send(socket, plain)) {
            sent.map_err(of_sink)?;
            return Ok(self.wants_write().then_some(Stop::SinkFull));
        }
        with_scratch(|scratch| {
            let read = queue.read(&mut scratch[..len as usize]);
            // Even if a file failed: what came before it may be whole responses.
            let filled = read.as_ref().map_or_else(Error::moved, |progress| progress.bytes);
            self.seal_and_send(socket, &[&scratch[..filled as usize]]).map_err(of_sink)?;
            Ok(match read?.stop {
                _ if self.wants_write() => Some(Stop::SinkFull),
                Stop::SourceEmpty => Some(Stop::SourceEmpty),
                _ => None,
            })
        })
    }

    /// Sends close_notify, by which the peer knows that nothing was cut off. After `WouldBlock`,
    /// call again. Then the socket may be shut down.
    pub fn close(&mut self, socket: impl AsFd) -> io::Result<()> {
        let socket = socket.as_fd();
        if !self.closed {
            if self.place == Place::Kernel {
                make_room(socket)?;
            }
            self.send_control(socket, ALERT, &[1, AlertDescription::CloseNotify.into()])?;
            self.closed = true;
        }
        self.drain(socket)
    }

    /// Tells the peer why the session ends, if the socket has room.
    pub(super) fn abort(&mut self, socket: BorrowedFd<'_>, alert: AlertDescription) {
        if !std::mem::replace(&mut self.closed, true) {
            let _ = self.send_control(socket, ALERT, &[2, alert.into()]);
            let _ = self.drain(socket);
        }
    }

    /// Does what must come before more data. Returns how many bytes may follow, at least one.
    fn prepare(&mut self, socket: BorrowedFd<'_>) -> io::Result<u64> {
        if self.closed {
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, "the TLS session is closed"));
        }
        if self.unsent.get().len() > MAX_PREFIX || self.place == Place::KernelSoon {
            self.drain(socket)?;
        }
        if self.place == Place::KernelSoon {
            self.place = if self.hand_over(socket).is_ok() { Place::Kernel } else { Place::User };
        }
        if self.place == Place::Kernel && self.kernel_allowance == 0 {
            self.keys.sequence = sys::send_sequence(socket, self.keys.material().key.len())?;
        }

        let worn_out = self.keys.sequence >= self.record_limit;
        if worn_out || self.schedule.update_requested.load(Ordering::Relaxed) {
            self.update_key(socket, worn_out)?;
        }
        if self.place != Place::Kernel {
            return Ok((self.batch * MAX_PLAIN) as u64);
        }
        if self.kernel_allowance == 0 {
            self.kernel_allowance = (self.record_limit - self.keys.sequence).max(KERNEL_STRIDE);
        }
        Ok(self.kernel_allowance)
    }

    fn update_key(&mut self, socket: BorrowedFd<'_>, worn_out: bool) -> io::Result<()> {
        let in_kernel = self.place == Place::Kernel;
        if self.keys.version == Version::Tls13 && (!in_kernel || kernel::takes_key_updates()) {
            self.send_control(socket, HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 0])?;
            // The old key is announced as finished: if the new one fails, nothing may follow.
            self.closed = true;
            (self.keys, self.kernel_allowance) = (self.schedule.next_send_keys()?, 0);
            if in_kernel {
                self.give_key(socket)?;
            }
            self.closed = false;
            // So that updates cannot pile up behind a full socket.
            self.schedule.update_requested.store(false, Ordering::Relaxed);
            return self.drain(socket);
        }
        if worn_out {
            return Err(io::Error::other(
                "the TLS key has sealed as many records as is safe, and cannot be changed \
                 (connect again)",
            ));
        }
        // Only the peer asked, and this kernel cannot. The peer keeps our old key until we announce
        // a new one, so carrying on is sound, where closing would cut its download short.
        self.schedule.update_requested.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// In user space the record only joins `unsent`, which cannot fail.
    fn send_control(&mut self, socket: BorrowedFd<'_>, kind: u8, payload: &[u8]) -> io::Result<()> {
        if self.place == Place::Kernel {
            return loop {
                match sys::send_record(socket, kind, payload) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    result => break result,
                }
            };
        }
        self.unsent.push(&self.keys.seal(kind, payload.into()));
        Ok(())
    }

    /// Follows [`prepare`](Self::prepare), which keeps `plain` within a batch.
    fn seal_and_send(&mut self, socket: BorrowedFd<'_>, plain: &[&[u8]]) -> io::Result<()> {
        let mut plain = OutboundChunks::new(plain);
        let is_full = plain.len() == self.batch * MAX_PLAIN;
        let (unsent, mut records) =
            (std::mem::take(&mut self.unsent), [const { Vec::new() }; MAX_BATCH]);
        let (mut pieces, mut count) = ([IoSlice::new(unsent.get()); MAX_BATCH + 1], 1);
        for record in records.iter_mut().take(plain.len().div_ceil(MAX_PLAIN)) {
            let fragment;
            (fragment, plain) = plain.split_at(MAX_PLAIN);
            *record = self.keys.seal(record::DATA, fragment);
            (pieces[count], count) = (IoSlice::new(record), count + 1);
        }
        let mut rest = &mut pieces[usize::from(unsent.is_empty())..count];
        let sent = if rest.is_empty() { 0 } else { send(socket, rest)? };
        IoSlice::advance_slices(&mut rest, sent);
        if !rest.is_empty() {
            rest.iter().for_each(|piece| self.unsent.push(piece));
            self.batch = (self.batch / 2).max(1);
            // A signal can cut a blocking send short, and only EAGAIN is a full socket for certain.
            match self.drain(socket) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        } else if is_full {
            self.batch = (self.batch * 2).min(MAX_BATCH);
        }
        Ok(())
    }

    fn hand_over(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        sys::attach(socket)?;
        // During a sendfile, Linux 6.1 holds a record back to fill a segment. Under a small
        // `TCP_NOTSENT_LOWAT` that one record makes the socket full, and nothing ever sends it.
        sys::lift_unsent_limit(socket)?;
        self.give_key(socket)
    }

    fn give_key(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        sys::set_key(socket, Direction::Send, &self.keys.material())
    }
}

/// Ends with `WouldBlock` until a non-blocking socket has room for what the kernel's TLS holds.
///
/// The kernel counts a record as sent once it is sealed, even if TCP took only part of it, and
/// drops the rest on shutdown. The next send pushes it on, so the last send must find room.
fn make_room(socket: BorrowedFd<'_>) -> io::Result<()> {
    if !fcntl_getfl(socket)?.contains(OFlags::NONBLOCK) {
        return Ok(());
    }
    sys::lift_unsent_limit(socket)?;
    let mut polled = [PollFd::new(&socket, PollFlags::OUT)];
    match rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())))? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}
