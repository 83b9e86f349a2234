//! A body that follows a growing file, on any worker.

use std::io;
use std::sync::Arc;

use super::{OpenFile, Producer, Queue, Then};
use crate::cmd::serve::root::Patience;
use crate::fs::growing::{Ahead, Cursor, Growing, Waker};

/// Its handle comes from [`OpenFile::growing`].
pub type GrowingFile = Growing<Arc<OpenFile>>;

pub struct Follow {
    cursor: Cursor<Arc<OpenFile>>,
    /// Without one, the body ends with the file.
    end: Option<u64>,
}

impl Follow {
    pub fn new(file: Arc<GrowingFile>, offset: u64, end: Option<u64>) -> Self {
        Self { cursor: Cursor::new(file, offset), end }
    }

    /// The next byte to be queued.
    pub fn offset(&self) -> u64 {
        self.cursor.offset
    }

    /// Passes over bytes that the caller has queued from elsewhere.
    pub fn skip(&mut self, len: u64) {
        self.cursor.offset += len;
    }
}

impl Producer for Follow {
    fn len(&self) -> Option<u64> {
        self.end.map(|end| end - self.cursor.offset)
    }

    fn produce(&mut self, out: &mut Queue, _: Patience) -> io::Result<Option<Then>> {
        while self.len() != Some(0) {
            let why = match self.cursor.look() {
                Ahead::Bytes(len) => {
                    let len = len.min(self.len().unwrap_or(len));
                    out.push_file(Arc::clone(self.cursor.file()), self.cursor.offset, len);
                    self.skip(len);
                    continue;
                }
                Ahead::Pending => return Ok(Some(Then::Await)),
                Ahead::End if self.end.is_none() => break,
                Ahead::End => "the file ended early".into(),
                Ahead::Failed(why) => why,
            };
            // What came before the fault leaves first.
            return if out.is_empty() {
                Err(io::Error::other(&*why))
            } else {
                Ok(Some(Then::More))
            };
        }
        Ok(Some(Then::End))
    }

    fn has_news(&mut self, waker: &dyn Fn() -> Waker) -> bool {
        self.cursor.has_news(waker)
    }
}
