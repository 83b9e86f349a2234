//! Sending ranges of one version of a file, as the library's guard directs.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use pagepass::guard::{CHUNK, Guard, Next, Tail};

use super::{OpenFile, Producer, Queue, Then, enqueue_memory};
use crate::cmd::serve::root::Patience;

/// Text to send, and then a range of the file. Either may be empty.
pub type Segment = (Vec<u8>, Range<u64>);

pub struct Transfer {
    file: Arc<OpenFile>,
    guard: Guard,
    /// What the guard has asked for, and is not queued yet.
    pending: Option<Next>,
    /// What is not queued yet.
    segments: VecDeque<Segment>,
    /// The URL path, for the notice of a cut.
    path: Box<[u8]>,
    /// If set, it takes in the bytes that are copied. With [`Tail::ALL`], those are all.
    pub checksum: Option<flate2::Crc>,
}

impl Transfer {
    /// With no `tail`, the file is promised never to change.
    pub fn new(
        file: Arc<OpenFile>,
        segments: Vec<Segment>,
        tail: Option<Tail>,
        path: &[u8],
    ) -> io::Result<Self> {
        let ranges = segments.iter().map(|(_, range)| range.clone());
        let guard = match tail {
            Some(tail) => Guard::new(file.version()?, ranges, tail),
            None => Guard::immutable(ranges, Tail::None),
        };
        Ok(Self {
            file,
            guard,
            pending: None,
            segments: segments.into(),
            path: path.into(),
            checksum: None,
        })
    }

    /// Does what comes before the first byte, while a change can still be met by opening the file
    /// again. False if that would have to wait, or if `is_wanted` turns false.
    ///
    /// Unless `may_grow`, a file that has grown since it was opened counts as changed. It may be a
    /// log, but it may also be another file that was copied over this one.
    pub fn begin(
        &mut self,
        patience: Patience,
        may_grow: bool,
        is_wanted: impl Fn() -> bool,
    ) -> io::Result<bool> {
        for step in 0.. {
            let Some(next) = self.next(patience)? else { break };
            if step == 0 && !may_grow && !self.file.is_unchanged_if_live()? {
                return Err(io::Error::other("it changed as it was opened"));
            }
            match next {
                Next::Sleep(time) if patience == Patience::Wait && is_wanted() => {
                    std::thread::sleep(time)
                }
                Next::Sleep(_) => break,
                next => {
                    self.pending = Some(next);
                    break;
                }
            }
        }
        Ok(self.pending.is_some())
    }

    /// The bytes of a transfer that [`begin`](Self::begin) has read whole.
    pub fn as_memory(&self) -> Option<Arc<[u8]>> {
        match (&self.pending, self.segments.front()) {
            (Some(Next::Write(bytes)), Some((text, _)))
                if text.is_empty() && self.guard.remaining() == 0 =>
            {
                Some(Arc::clone(bytes))
            }
            _ => None,
        }
    }

    fn next(&mut self, patience: Patience) -> Result<Option<Next>, pagepass::Error> {
        match patience {
            _ if self.pending.is_some() => Ok(self.pending.take()),
            Patience::Wait => self.guard.next(&*self.file).map(Some),
            _ => self.guard.try_next(&*self.file),
        }
    }

    /// Counts `len` bytes of the file as queued, and queues the text that follows them.
    fn advance(&mut self, len: u64, out: &mut Queue) {
        self.segments.iter_mut().take(1).for_each(|(_, range)| range.start += len);
        while let Some((text, range)) = self.segments.front_mut() {
            out.push_bytes(&std::mem::take(text));
            if !range.is_empty() {
                break;
            }
            self.segments.pop_front();
        }
    }
}

impl Producer for Transfer {
    fn len(&self) -> Option<u64> {
        Some(
            self.segments
                .iter()
                .map(|(text, range)| text.len() as u64 + (range.end - range.start))
                .sum(),
        )
    }

    fn produce(&mut self, out: &mut Queue, patience: Patience) -> io::Result<Option<Then>> {
        self.advance(0, out);
        while !self.segments.is_empty() {
            if out.len() >= CHUNK as u64 {
                return Ok(Some(Then::More));
            }
            let next = self.next(patience).map_err(|error| {
                io::Error::other(format!(
                    "{}: {}",
                    String::from_utf8_lossy(&self.path),
                    error.cause()
                ))
            })?;
            match next {
                None => return Ok((!out.is_empty()).then_some(Then::More)),
                Some(Next::Lend { offset, len }) => {
                    out.push_file(Arc::clone(&self.file), offset, len);
                    self.advance(len, out);
                }
                Some(Next::Write(bytes)) => {
                    self.checksum.iter_mut().for_each(|checksum| checksum.update(&bytes));
                    enqueue_memory(out, &bytes, 0..bytes.len());
                    self.advance(bytes.len() as u64, out);
                }
                Some(Next::Drain(slack)) => return Ok(Some(Then::Drain(slack))),
                Some(Next::Sleep(time)) => return Ok(Some(Then::Sleep(time))),
                Some(Next::Done) => unreachable!("the guard has the same ranges as the segments"),
            }
        }
        Ok(Some(Then::End))
    }
}
