//! The body of a response that follows a source.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::Source;
use crate::cmd::serve::body::{Producer, Queue, Then};
use crate::cmd::serve::root::Patience;
use crate::fs::growing::{Ahead, Cursor, Waker};

pub struct Reader {
    source: Arc<dyn Source>,
    cursor: Cursor<()>,
    end: u64,
    /// All its bytes were there when it began, so the response can state its length.
    is_bounded: bool,
    /// How long it rests once it has caught up, so that many small writes leave as one.
    delay: Duration,
}

impl Reader {
    /// It ends with `range` or with the source, whichever is first.
    pub fn new(source: Arc<dyn Source>, range: Range<u64>, delay: Duration) -> Self {
        let cursor = Cursor::new(Arc::clone(source.progress()), range.start);
        let is_bounded = range.end <= source.progress().held();
        Self { source, cursor, end: range.end, is_bounded, delay }
    }
}

impl Producer for Reader {
    fn len(&self) -> Option<u64> {
        self.is_bounded.then(|| self.end - self.cursor.offset)
    }

    fn produce(&mut self, out: &mut Queue, patience: Patience) -> io::Result<Option<Then>> {
        let offset = self.cursor.offset;
        let ready = match self.cursor.look() {
            Ahead::Bytes(len) => offset..self.end.min(offset + len),
            Ahead::Pending => return Ok(Some(Then::Await)),
            Ahead::End => return self.source.confirm().map(|()| Some(Then::End)),
            Ahead::Failed(why) => return Err(io::Error::other(&*why)),
        };
        let Some(len) = self.source.read(ready.clone(), out, patience)? else { return Ok(None) };
        self.cursor.offset += len;
        Ok(Some(match self.cursor.offset {
            offset if offset == self.end => Then::End,
            offset if offset < ready.end || self.source.progress().has_ended() => Then::More,
            _ if self.delay.is_zero() => Then::Await,
            _ => Then::Sleep(self.delay),
        }))
    }

    fn has_news(&mut self, waker: &dyn Fn() -> Waker) -> bool {
        self.cursor.has_news(waker)
    }

    fn is_live(&self) -> bool {
        true
    }
}
