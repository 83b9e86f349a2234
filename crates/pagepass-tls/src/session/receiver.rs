use std::io;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::net::RecvFlags;
use rustls::AlertDescription;

use super::buffers::{Held, cut_short, receive, with_scratch};
use super::schedule::{Place, Schedule};
use crate::error::invalid;
use crate::record::{ALERT, DATA, HANDSHAKE, HEADER, MAX_SEALED, ReceiveKeys, record_len};
use crate::sys::{self, Direction};
use crate::{Version, kernel};

/// Handshake message types.
const HELLO_REQUEST: u8 = 0;
const NEW_SESSION_TICKET: u8 = 4;
pub(super) const KEY_UPDATE: u8 = 24;

/// The longest message after the handshake; a ticket is the only long one.
const MAX_MESSAGE: usize = 1 << 16;

/// How many records in a row may bring no data, so that a peer cannot keep a call busy for free.
const MAX_EMPTY_RECORDS: u8 = 64;

/// The receiving half of a [`Session`](crate::Session).
pub struct Receiver {
    keys: ReceiveKeys,
    schedule: Arc<Schedule>,
    place: Place,
    /// Received and not opened yet. It starts at a record boundary.
    sealed: Held,
    /// Opened and not read yet.
    plain: Held,
    /// The start of an alert or handshake message, and its content type.
    message: (u8, Vec<u8>),
    empty_records: u8,
    state: State,
    /// What to tell the peer about its fault.
    pub(super) alert: Option<AlertDescription>,
}

enum State {
    Open,
    /// The peer sent close_notify.
    Closed,
    /// The error waits here until the data that came before it has been read.
    Failed(io::Error),
}

/// Whether a read should go on asking the socket.
#[derive(PartialEq)]
enum Socket {
    Drained,
    MayHaveMore,
}

impl Receiver {
    pub(super) fn new(keys: ReceiveKeys, schedule: Arc<Schedule>, sealed: Held) -> Self {
        Self {
            keys,
            schedule,
            place: Place::User,
            sealed,
            plain: Held::default(),
            message: (DATA, Vec::new()),
            empty_records: 0,
            state: State::Open,
            alert: None,
        }
    }

    pub(super) fn offload(&mut self) {
        if self.place == Place::User
            && (self.keys.version == Version::Tls12 || kernel::takes_key_updates())
        {
            self.place = Place::KernelSoon;
        }
    }

    /// Reads plaintext. As on a plain socket, a read that does not fill `buffer` has taken all
    /// the data that had arrived.
    ///
    /// Returns 0 once the peer has sent close_notify. If it hung up without, the error is
    /// `UnexpectedEof`.
    pub fn read(&mut self, socket: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = self.plain.take_into(buffer);
        while filled < buffer.len() && matches!(self.state, State::Open) {
            match self.fill(socket.as_fd(), buffer, &mut filled) {
                Ok(Socket::Drained) if filled > 0 => break,
                Ok(_) => {}
                Err(error) => match error.kind() {
                    io::ErrorKind::Interrupted => {}
                    io::ErrorKind::WouldBlock if filled > 0 => break,
                    io::ErrorKind::WouldBlock => return Err(error),
                    _ => self.state = State::Failed(error),
                },
            }
        }
        match &mut self.state {
            State::Failed(error) if filled == 0 => {
                let again = io::Error::new(error.kind(), "the TLS session has failed");
                Err(mem::replace(error, again))
            }
            _ => Ok(filled),
        }
    }

    /// Whether [`read`](Self::read) has something to say that the socket will not signal: data
    /// that is here already, the end, or an error.
    pub fn has_input(&self) -> bool {
        !self.plain.is_empty() || self.holds_record() || !matches!(self.state, State::Open)
    }

    /// Whether the next plaintext can be spliced straight from the socket.
    ///
    /// At a record that is not data, splice fails with `EINVAL`: then [`read`](Self::read) once.
    pub fn is_spliceable(&self) -> bool {
        self.place == Place::Kernel && !self.has_input()
    }

    fn holds_record(&self) -> bool {
        record_len(self.sealed.get()).is_some_and(|len| len <= self.sealed.get().len())
    }

    /// Adds to `buffer[..filled]` with at most one system call, which waits only if it is empty.
    fn fill(
        &mut self,
        socket: BorrowedFd<'_>,
        buffer: &mut [u8],
        filled: &mut usize,
    ) -> io::Result<Socket> {
        if self.holds_record() {
            let mut sealed = mem::take(&mut self.sealed);
            let opened = self.open_records(socket, sealed.get_mut(), buffer, filled)?;
            sealed.consume(opened);
            self.sealed = sealed;
            return Ok(Socket::MayHaveMore);
        }
        if self.place == Place::KernelSoon && self.sealed.is_empty() {
            let given = sys::attach(socket).and_then(|()| self.give_key(socket));
            self.place = if given.is_ok() { Place::Kernel } else { Place::User };
        }
        let flags = if *filled == 0 { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        if self.place == Place::Kernel {
            let received = sys::receive_record(socket, &mut buffer[*filled..], flags);
            match received.map_err(|error| self.explain(socket, error))? {
                (DATA, 0) => return Err(cut_short()),
                (kind, len) => *filled += self.accept(socket, kind, &buffer[*filled..][..len])?,
            }
            return Ok(Socket::MayHaveMore);
        }

        with_scratch(|scratch| {
            let start = self.sealed.get().len();
            let announced = record_len(self.sealed.get());
            if announced > Some(MAX_SEALED) {
                return Err(self.refuse(AlertDescription::RecordOverflow));
            }
            let end = match self.place {
                // Stop at the boundary, so that the kernel can take over there.
                Place::KernelSoon => announced.unwrap_or(HEADER),
                _ => (buffer.len() - *filled).clamp(2 * MAX_SEALED, scratch.len()),
            };
            let len = start + receive(socket, &mut scratch[start..end], flags)?;
            self.sealed.take_into(&mut scratch[..start]);
            let opened = self.open_records(socket, &mut scratch[..len], buffer, filled)?;
            self.sealed.push(&scratch[opened..len]);
            Ok(if len < end { Socket::Drained } else { Socket::MayHaveMore })
        })
    }

    /// Opens whole records until `buffer` is full. Returns how much of `sealed` they took up.
    fn open_records(
        &mut self,
        socket: BorrowedFd<'_>,
        sealed: &mut [u8],
        buffer: &mut [u8],
        filled: &mut usize,
    ) -> io::Result<usize> {
        let (total, mut rest) = (sealed.len(), sealed);
        while *filled < buffer.len() && matches!(self.state, State::Open) {
            let Some(len) = record_len(rest) else { break };
            if len > MAX_SEALED {
                return Err(self.refuse(AlertDescription::RecordOverflow));
            }
            let Some(record) = rest.split_off_mut(..len) else { break };
            let (kind, plain) = self.keys.open(record).map_err(|alert| self.refuse(alert))?;
            let (data, room) =
                (&plain[..self.accept(socket, kind, plain)?], &mut buffer[*filled..]);
            let (fits, over) = data.split_at(data.len().min(room.len()));
            room[..fits.len()].copy_from_slice(fits);
            self.plain.push(over);
            *filled += fits.len();
        }
        Ok(total - rest.len())
    }

    /// Acts on a record's plaintext. Returns its length if it is application data.
    fn accept(&mut self, socket: BorrowedFd<'_>, kind: u8, plain: &[u8]) -> io::Result<usize> {
        let (begun_kind, begun) = &self.message;
        if !begun.is_empty() && kind != *begun_kind || self.empty_records >= MAX_EMPTY_RECORDS {
            return Err(self.refuse(AlertDescription::UnexpectedMessage));
        }
        if kind == DATA && !plain.is_empty() {
            self.empty_records = 0;
            return Ok(plain.len());
        }
        // The kernel hands a record over in as many pieces as the reader's buffer makes it.
        self.empty_records += u8::from(begun.is_empty());
        let mut message = mem::take(&mut self.message.1);
        message.extend_from_slice(plain);
        let is_tls13 = self.keys.version == Version::Tls13;
        let rest = match kind {
            DATA => &[],
            ALERT => self.on_alert(&message)?,
            HANDSHAKE if (is_tls13 || self.schedule.is_client()) && !plain.is_empty() => {
                self.on_handshake(socket, &message)?
            }
            // That includes a client's renegotiation in TLS 1.2.
            _ => return Err(self.refuse(AlertDescription::UnexpectedMessage)),
        };
        if !rest.is_empty() {
            message.drain(..message.len() - rest.len());
            self.message = (kind, message);
        }
        Ok(0)
    }

    /// Returns the bytes that are not a whole alert yet.
    fn on_alert<'a>(&mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        const WARNING: u8 = 1;
        let (level, description) = match *bytes {
            [_] => return Ok(bytes),
            [level, description] => (level, AlertDescription::from(description)),
            _ => return Err(self.refuse(AlertDescription::DecodeError)),
        };
        match description {
            AlertDescription::CloseNotify => self.state = State::Closed,
            AlertDescription::UserCanceled => {}
            _ if level == WARNING && self.keys.version == Version::Tls12 => {}
            _ => return Err(invalid(rustls::Error::AlertReceived(description))),
        }
        Ok(&[])
    }

    /// Returns the bytes that are not a whole message yet.
    fn on_handshake<'a>(
        &mut self,
        socket: BorrowedFd<'_>,
        mut bytes: &'a [u8],
    ) -> io::Result<&'a [u8]> {
        while let &[kind, high, middle, low, ref rest @ ..] = bytes {
            let len = u32::from_be_bytes([0, high, middle, low]) as usize;
            if len > MAX_MESSAGE {
                return Err(self.refuse(AlertDescription::DecodeError));
            }
            let Some((body, rest)) = rest.split_at_checked(len) else { break };
            match (kind, body) {
                // A client that will not renegotiate may ignore it (RFC 5246, section 7.4.1.1).
                (HELLO_REQUEST, []) if self.keys.version == Version::Tls12 => {}
                _ if self.keys.version == Version::Tls12 => {
                    return Err(self.refuse(AlertDescription::UnexpectedMessage));
                }
                // Nothing may follow it under the old key (RFC 8446, section 5.1).
                (KEY_UPDATE, &[requested @ (0 | 1)]) if rest.is_empty() => {
                    self.keys = self.schedule.next_receive_keys()?;
                    if self.place == Place::Kernel {
                        self.give_key(socket)?;
                    }
                    self.schedule.update_requested.fetch_or(requested == 1, Ordering::Relaxed);
                }
                (NEW_SESSION_TICKET, _) if self.schedule.store_ticket(body) => {}
                _ => return Err(self.refuse(AlertDescription::UnexpectedMessage)),
            }
            bytes = rest;
        }
        Ok(bytes)
    }

    fn give_key(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        sys::set_key(socket, Direction::Receive, &self.keys.material())
    }

    /// The kernel reports a bad record as an errno.
    fn explain(&mut self, socket: BorrowedFd<'_>, error: io::Error) -> io::Error {
        let alert = match error.raw_os_error() {
            Some(libc::EBADMSG) => AlertDescription::BadRecordMac,
            Some(libc::EMSGSIZE) => AlertDescription::RecordOverflow,
            _ => return error,
        };
        // It also leaves the error on the socket, where it would fail the sending of the alert.
        let _ = rustix::net::sockopt::socket_error(socket);
        self.refuse(alert)
    }

    fn refuse(&mut self, alert: AlertDescription) -> io::Error {
        self.alert = Some(alert);
        invalid(match alert {
            AlertDescription::BadRecordMac => "a TLS record was damaged on its way",
            AlertDescription::RecordOverflow => "the peer sent a TLS record over 16 KiB",
            _ => "the peer sent a TLS message that is not allowed here",
        })
    }
}
