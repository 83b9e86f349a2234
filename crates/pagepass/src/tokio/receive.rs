//! A socket into a file: read on the runtime, written on the blocking pool.

use std::fs::File;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use ::tokio::task::spawn_blocking;

use super::Socket;
use super::socket::poll_receive;
use super::transfer::Counts;
use crate::copy::Copied;
use crate::positioned::write_at;
use crate::{Error, Method, Side};

/// Read and written at a time. Each costs a trip to the pool.
const CHUNK: u64 = 256 << 10;

/// The file's side. It goes to the pool with each chunk, so a chunk is written even if the call
/// has been cancelled.
pub(super) struct Writer {
    file: Arc<File>,
    offset: u64,
    copied: Copied,
    counts: Arc<Counts>,
    buffer: Vec<u8>,
    /// The chunk, if it is not in `pipe`.
    buffered: usize,
    #[cfg(zero_copy)]
    splices: bool,
    #[cfg(zero_copy)]
    pipe: Option<crate::Pipe>,
}

pub(super) async fn run(
    source: &impl Socket,
    mut writer: Writer,
    len: Option<u64>,
) -> Result<Copied, Error> {
    loop {
        let moved = writer.copied.bytes();
        let failed = |side, error| Error::new(side, error).after(moved);
        let wanted = len.map_or(CHUNK, |len| (len - moved).min(CHUNK)) as usize;
        if wanted == 0 {
            return Ok(writer.copied);
        }
        match (writer.fill(source, wanted).await.map_err(|error| failed(Side::Source, error))?, len)
        {
            (0, None) => return Ok(writer.copied),
            (0, Some(_)) => return Err(Error::ended_early().after(moved)),
            _ => {}
        }
        let job = spawn_blocking(move || (writer.write(), writer));
        let written;
        (written, writer) = job.await.map_err(|error| failed(Side::Sink, error.into()))?;
        written.map_err(|error| Error::new(Side::Sink, error).after(writer.copied.bytes()))?;
    }
}

impl Writer {
    #[cfg_attr(not(zero_copy), expect(unused_variables))]
    pub fn new(file: Arc<File>, offset: u64, method: Option<Method>, counts: Arc<Counts>) -> Self {
        Self {
            file,
            offset,
            copied: Copied::default(),
            counts,
            buffer: Vec::new(),
            buffered: 0,
            #[cfg(zero_copy)]
            splices: method.is_none_or(|method| method <= Method::Splice),
            #[cfg(zero_copy)]
            pipe: None,
        }
    }

    /// Takes the next chunk from the socket. 0 is the end of the stream.
    async fn fill(&mut self, source: &impl Socket, len: usize) -> io::Result<usize> {
        #[cfg(zero_copy)]
        if let Some(len) = self.fill_pipe(source, len).await? {
            return Ok(len);
        }
        self.buffer.resize(self.buffer.len().max(len), 0);
        self.buffered =
            poll_fn(|context| poll_receive(context, source, &mut self.buffer[..len])).await?;
        Ok(self.buffered)
    }

    fn write(&mut self) -> io::Result<()> {
        #[cfg(zero_copy)]
        self.drain_pipe()?;
        let (mut start, end) = (0, std::mem::take(&mut self.buffered));
        while start < end {
            match write_at(&self.file, &self.buffer[start..end], self.offset) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(len) => {
                    start += len;
                    self.count(Method::ReadWrite, len as u64);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn count(&mut self, method: Method, len: u64) {
        self.offset += len;
        self.copied.add(method, len);
        self.counts.add(method, len);
    }
}

#[cfg(zero_copy)]
mod kernel {
    use std::os::fd::AsFd;

    use ::tokio::io::Interest;
    use rustix::io::Errno;

    use super::*;
    use crate::Pipe;
    use crate::relay::{ends, held};
    use crate::tokio::socket::would_block;

    impl Writer {
        /// `None` leaves this chunk to a plain read.
        pub(super) async fn fill_pipe(
            &mut self,
            source: &impl Socket,
            len: usize,
        ) -> io::Result<Option<usize>> {
            loop {
                // Back to this thread's pool, so that a silent peer holds no pipe.
                self.pipe = None;
                poll_fn(|context| source.poll_readable(context)).await?;
                let Some(pipe) = self.splices.then(Pipe::take).flatten() else { return Ok(None) };
                let pipe = self.pipe.insert(pipe);
                let filled = source.attempt(Interest::READABLE, || {
                    // Only a read is believed about the end, or steps over TCP's urgent mark.
                    match ends::fill(source.fd(), pipe, len) {
                        Ok(0) => Ok(None),
                        Err(Errno::AGAIN) if ends::Source::default().has_bytes(source.fd())? => {
                            Ok(ends::fill(source.fd(), pipe, len).ok().filter(|&len| len > 0))
                        }
                        Err(errno) if ends::is_unsupported(errno) => {
                            self.splices = false;
                            Ok(None)
                        }
                        filled => Ok(Some(filled?)),
                    }
                });
                if !would_block(&filled) {
                    return filled;
                }
            }
        }

        /// Splices the pipe into the file or, if the file refuses, empties it into the buffer.
        pub(super) fn drain_pipe(&mut self) -> io::Result<()> {
            let Some(pipe) = &mut self.pipe else { return Ok(()) };
            let (mut sink, mut spliced) = (ends::Sink::at(self.offset), 0);
            let result = match sink.drain(self.file.as_fd(), pipe, &mut spliced) {
                Err(errno) if ends::is_unsupported(errno) => held::empty(pipe).map(|bytes| {
                    (self.splices, self.buffered, self.buffer) = (false, bytes.len(), bytes);
                }),
                result => result.map_err(Into::into),
            };
            self.count(Method::Splice, spliced);
            result
        }
    }
}
