//! Single syscalls on a source or a sink whose kind is not known in advance.

use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::pipe::{SpliceFlags, splice};

use crate::Pipe;
use crate::sys::sigpipe::NoSigpipe;

/// Whether `splice` refused the descriptor and moved nothing: a sink opened for append, a driver
/// without support, or a seccomp filter.
pub fn is_unsupported(errno: Errno) -> bool {
    matches!(errno, Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP | Errno::PERM)
}

/// What has been learnt about a source. It is taken for a socket until the kernel objects.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    not_socket: bool,
}

impl Source {
    pub fn read(&mut self, fd: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<usize> {
        if !self.not_socket {
            match retry_on_intr(|| recv(fd, &mut *buffer, RecvFlags::empty())) {
                Err(Errno::NOTSOCK) => self.not_socket = true,
                result => return result.map(|(len, _)| len),
            }
        }
        retry_on_intr(|| rustix::io::read(fd, &mut *buffer))
    }

    /// Whether a socket has bytes to read. Unlike `splice`, this sees past an urgent mark.
    pub fn has_bytes(&mut self, fd: BorrowedFd<'_>) -> Result<bool> {
        if self.not_socket {
            return Ok(false);
        }
        match recv(fd, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Err(errno @ (Errno::NOTSOCK | Errno::AGAIN)) => {
                self.not_socket = errno == Errno::NOTSOCK;
                Ok(false)
            }
            result => result.map(|(len, _)| len > 0),
        }
    }
}

/// What has been learnt about a sink, and where in it the next byte goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sink {
    /// `None` writes at the sink's own position.
    offset: Option<u64>,
    /// The host may not ignore `SIGPIPE`.
    pub guards_signal: bool,
    not_socket: bool,
}

impl Sink {
    pub fn at(offset: u64) -> Self {
        Self { offset: Some(offset), ..Self::default() }
    }

    /// Writes until `bytes` are gone or the sink is full, cutting what it takes off their front.
    pub fn write(&mut self, fd: BorrowedFd<'_>, bytes: &mut &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            match retry_on_intr(|| self.write_once(fd, bytes)) {
                Ok(0) => return Err(Errno::NOSPC),
                Ok(len) => *bytes = &bytes[len..],
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }

    fn write_once(&mut self, fd: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize> {
        if let Some(offset) = &mut self.offset {
            return rustix::io::pwrite(fd, bytes, *offset).inspect(|&len| *offset += len as u64);
        }
        if !self.not_socket {
            match send(fd, bytes, SendFlags::NOSIGNAL) {
                Err(Errno::NOTSOCK) => self.not_socket = true,
                result => return result,
            }
        }
        rustix::io::write(fd, bytes)
    }

    /// Splices until `pipe` is empty, and adds what the sink took to `count`. The pipe holds
    /// bytes, so `EAGAIN` can only mean a full sink.
    pub fn drain(&mut self, fd: BorrowedFd<'_>, pipe: &mut Pipe, count: &mut u64) -> Result<()> {
        let _quiet = self.guards_signal.then(NoSigpipe::new);
        while !pipe.is_empty() {
            let (reader, len, flags) = (pipe.reader(), pipe.len(), SpliceFlags::NONBLOCK);
            match retry_on_intr(|| splice(reader, None, fd, self.offset.as_mut(), len, flags))? {
                // A plain write will name the reason.
                0 => return Err(Errno::INVAL),
                len => {
                    pipe.drained(len);
                    *count += len as u64;
                }
            }
        }
        Ok(())
    }
}

/// Splices up to `len` bytes into an empty pipe. Being empty, it cannot be the cause of `EAGAIN`.
pub fn fill(fd: BorrowedFd<'_>, pipe: &mut Pipe, len: usize) -> Result<usize> {
    debug_assert!(pipe.is_empty());
    let len = retry_on_intr(|| splice(fd, None, pipe.writer(), None, len, SpliceFlags::NONBLOCK))?;
    pipe.filled(len);
    Ok(len)
}
