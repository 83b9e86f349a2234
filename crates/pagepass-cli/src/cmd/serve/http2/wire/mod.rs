//! How a queue of frames reaches the socket.
//!
//! Most clients allow only 16 KiB a frame, so a body is many short ranges with nine bytes of memory
//! between them. Sending each by itself costs two calls on the socket a frame, so they are gathered:
//! by reference in a pipe, or failing that under `TCP_CORK`. See docs/http2.md for the measurements.

mod hot;
mod pipe;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use pagepass::internal::{Buffer, PieceRef, QueuedFile};
use pagepass::{Error, Method, Progress, Side, Stop};
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::net::{SendFlags, sockopt};

use crate::cmd::serve::body::{OpenFile, Queue};
use crate::cmd::serve::context::Local;
use crate::cmd::serve::transport::Transport;
use crate::sys::socket::set_option;
pub use pipe::sweep;

/// From this length on, a frame by `sendfile` costs no more than one through the pipe.
const LONG_FRAME: u64 = 64 << 10;
/// Below this length, copying a piece of memory costs less than lending its pages.
const WORTH_LENDING: u64 = 8 << 10;
/// The most unsent bytes in the socket. They cannot be overtaken, so few is good; but a packet is
/// 64 KiB, and one that is held back for more bytes must never be what fills the socket.
const UNSENT: i32 = 128 << 10;

/// Prepares the socket of a new connection.
pub fn tune(socket: impl AsFd) {
    // Fails on a Unix socket, which has no such backlog.
    let _ = set_option(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, UNSENT);
}

/// As [`Transport::send`].
pub fn send(
    transport: &mut Transport,
    queue: &mut Queue,
    budget: u64,
    local: &Local,
) -> Result<Progress, Error> {
    if !transport.is_plain() {
        return transport.send(queue, budget);
    }
    let before = queue.len();
    let left = |queue: &Queue| budget - (before - queue.len());
    let (method, stats) = (local.settings.method, &local.stats);
    // A round that makes no headway leaves it to the queue to say why: a cold range, a spent
    // budget, a file that shrank.
    while left(queue) > 0 && is_fragmented(queue) {
        let (socket, budget) = (transport.as_fd(), left(queue));
        let (round, counter) = match method {
            _ if !local.settings.method_is_forced => {
                (pipe::send(socket, queue, budget), stats.sent_by(Method::Splice))
            }
            Method::ReadWrite => (write(socket, queue, budget), stats.sent_by(Method::ReadWrite)),
            _ => break,
        };
        let Round { sent, is_short } = round.map_err(|cause| Error::new(Side::Sink, cause))?;
        counter.add(sent as u64);
        queue.skip(sent as u64);
        if is_short {
            return Ok(Progress::new(before - queue.len(), Stop::SinkFull));
        } else if sent == 0 {
            break;
        }
    }
    let has_short_ranges = queue.pieces().filter(is_short_range).nth(1).is_some();
    let is_corked = has_short_ranges && sockopt::set_tcp_cork(&*transport, true).is_ok();
    let result = transport.send(queue, left(queue));
    if is_corked {
        sockopt::set_tcp_cork(&*transport, false).map_err(|errno| Error::new(Side::Sink, errno))?;
    }
    Ok(Progress::new(before - queue.len(), result?.stop))
}

/// What became of one gathered batch.
#[derive(Default)]
struct Round {
    sent: usize,
    /// The socket is full.
    is_short: bool,
}

impl Round {
    fn of(offered: usize, result: rustix::io::Result<usize>) -> io::Result<Self> {
        let sent = match result.map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            result => result?,
        };
        Ok(Self { sent, is_short: sent < offered })
    }
}

type Queued<'a> = PieceRef<'a, std::sync::Arc<[u8]>, std::sync::Arc<OpenFile>>;

fn is_short_range(piece: &Queued<'_>) -> bool {
    matches!(piece, PieceRef::File(_, _, ..LONG_FRAME))
}

/// Whether the queue holds several pieces that are worth gathering.
fn is_fragmented(queue: &Queue) -> bool {
    let is_worth_it = |piece: &Queued<'_>| match piece {
        PieceRef::Shared(memory, range) => {
            range.len() as u64 >= WORTH_LENDING && pipe::is_hot(memory, range.len())
        }
        piece => is_short_range(piece),
    };
    queue.pieces().filter(is_worth_it).nth(1).is_some()
}

/// Reads a batch of frames into a buffer, and sends it in one call.
fn write(socket: BorrowedFd<'_>, queue: &Queue, budget: u64) -> io::Result<Round> {
    let (mut buffer, mut filled) = (Buffer::take(), 0);
    let room = budget.min(Buffer::SIZE as u64) as usize;
    for piece in queue.pieces() {
        let into = &mut buffer[filled..][..piece.len().min((room - filled) as u64) as usize];
        let count = match piece {
            PieceRef::Copied(bytes) => copy(bytes, into),
            PieceRef::Shared(memory, ref range) => copy(&memory[range.start..], into),
            PieceRef::File(file, offset, _) => {
                let ready = file.available(offset, into.len() as u64).unwrap_or(0) as usize;
                rustix::io::pread(file, &mut into[..ready], offset).unwrap_or(0)
            }
            _ => 0,
        };
        filled += count;
        if (count as u64) < piece.len() {
            break;
        }
    }
    Round::of(filled, rustix::net::send(socket, &buffer[..filled], SendFlags::NOSIGNAL))
}

fn copy(source: &[u8], sink: &mut [u8]) -> usize {
    sink.copy_from_slice(&source[..sink.len()]);
    sink.len()
}

/// The size as the kernel knows it now, without asking a remote server.
pub fn size_of_file(file: &OpenFile) -> Option<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    statx(file, c"", flags, StatxFlags::SIZE).ok().map(|status| status.stx_size)
}
