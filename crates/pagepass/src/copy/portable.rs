//! The ends and the one rung of a copy on systems other than Linux: read, then write.

use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::time::Duration;

use super::outcome::Halt;
use super::{Handle, Reason, Span};
use crate::positioned::{read_at, write_at};
use crate::sys::borrowed::{self, as_file};
use crate::{Error, Method, Side};

const BUFFER: usize = 128 << 10;
/// Between tries of a non-blocking end. The standard library has no way to wait for one.
const PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Ends<'a> {
    pub(super) source: Handle<'a>,
    pub(super) sink: Handle<'a>,
    span: Span,
    moved: u64,
    buffer: Vec<u8>,
}

impl<'a> Ends<'a> {
    pub(super) fn new(source: Handle<'a>, sink: Handle<'a>, span: Span) -> Self {
        Self { source, sink, span, moved: 0, buffer: vec![0; span.len.min(BUFFER as u64) as usize] }
    }

    pub(super) fn moved(&self) -> u64 {
        self.moved
    }

    pub(super) fn remaining(&self) -> u64 {
        self.span.len - self.moved
    }

    /// Lets `len` more bytes move.
    pub(super) fn limit(&mut self, len: u64) {
        self.span.len = self.moved + len;
    }

    /// Where the source's next byte is read.
    pub(super) fn position(&self, _: Side) -> io::Result<u64> {
        match self.span.source_offset {
            Some(offset) => Ok(offset.saturating_add(self.moved)),
            None => (&*as_file(self.source)?).stream_position(),
        }
    }

    /// Moves a source that is used at its own position.
    pub(super) fn reposition(&self, side: Side, position: u64) -> Result<(), Error> {
        if self.span.source_offset.is_none() {
            let moved =
                as_file(self.source).and_then(|file| (&*file).seek(SeekFrom::Start(position)));
            moved.map_err(|error| Error::new(side, error))?;
        }
        Ok(())
    }

    /// Waits a short while. The ends are never known to be ready.
    pub(super) fn wait(&self) -> Result<bool, Error> {
        pause(self.source).map(|()| false).map_err(|error| Error::new(Side::Source, error))
    }

    // Both matter only to the kernel's methods.
    pub(super) fn is_terminal(&self) -> bool {
        false
    }

    pub(super) fn has_urgent_mark(&self) -> bool {
        false
    }

    fn read(&mut self, len: usize) -> io::Result<usize> {
        let buffer = &mut self.buffer[..len];
        match self.span.source_offset.map(|offset| offset.saturating_add(self.moved)) {
            Some(offset) => read_at(&*as_file(self.source)?, buffer, offset),
            None => borrowed::read(self.source, buffer),
        }
    }

    pub(super) fn write_all(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.write(bytes).map_err(|error| Error::new(Side::Sink, error))
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let written =
                match self.span.sink_offset.map(|offset| offset.saturating_add(self.moved)) {
                    Some(offset) => write_at(&*as_file(self.sink)?, bytes, offset),
                    None => borrowed::write(self.sink, bytes),
                };
            match written {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(len) => (bytes, self.moved) = (&bytes[len..], self.moved + len as u64),
                Err(error) if error.kind() == ErrorKind::WouldBlock => pause(self.sink)?,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn pause(end: Handle<'_>) -> io::Result<()> {
    if borrowed::is_blocking(end) {
        return Err(ErrorKind::TimedOut.into());
    }
    std::thread::sleep(PAUSE);
    Ok(())
}

/// Moves up to `budget` bytes by `method`.
pub(super) fn step(
    method: Method,
    ends: &mut Ends<'_>,
    budget: usize,
    _: &mut bool,
) -> Result<(), Halt> {
    if method != Method::ReadWrite {
        return Err(Halt::Unsupported(Reason::NotLinux));
    }
    match ends.read(ends.remaining().min(budget.min(BUFFER) as u64) as usize) {
        Ok(0) => Err(Halt::End),
        Ok(len) => {
            let buffer = std::mem::take(&mut ends.buffer);
            let written = ends.write_all(&buffer[..len]);
            ends.buffer = buffer;
            Ok(written?)
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(Halt::NotReady),
        Err(error) if error.kind() == ErrorKind::Interrupted => Err(Halt::Interrupted),
        Err(error) => Err(Error::new(Side::Source, error).into()),
    }
}
