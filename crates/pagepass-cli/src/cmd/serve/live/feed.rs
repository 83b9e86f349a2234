//! An upload as its readers see it.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};

use pagepass::internal::QueuedFile;
use rustix::fs::{AtFlags, Stat, StatxFlags, statx};

use super::{COPY, Extent, Source, copy, lock};
use crate::cmd::serve::body::{Identity, OpenFile, Queue};
use crate::cmd::serve::root::Patience;
use crate::fs::growing::Growing;

/// The most that is lent in one part, after which a reader looks again at how the upload stands.
const LEND: u64 = 1 << 20;
/// Up to this size a part is copied, and leaves with its framing in one call. Lending takes six.
const COPY_UP_TO: u64 = 16 << 10;
/// A window is this many files. The oldest goes whole, since a hole would turn queued bytes to zeros.
const WINDOW_FILES: usize = 8;

/// How an upload is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// By one request, to a file that nobody else can reach. Its pages are lent.
    Whole,
    /// By several requests, any of which may cut the file back. Readers get copies.
    Parts,
    /// Without an end, to files that hold at most this many bytes together.
    Window(u64),
}

pub struct Feed {
    pub(super) id: u64,
    pub form: Form,
    progress: Arc<Growing<()>>,
    /// Each with the offset of its first byte. Never empty.
    files: Mutex<VecDeque<(u64, Arc<OpenFile>)>>,
    /// The size and mtime with which it got its name. From then on others can write to it.
    sealed: OnceLock<(u64, (i64, u32))>,
}

impl Form {
    /// The size of each file of a window.
    pub fn file_size(self) -> Option<u64> {
        if let Self::Window(size) = self { Some(size / WINDOW_FILES as u64) } else { None }
    }
}

impl Feed {
    /// Blocks.
    pub(super) fn new(id: u64, form: Form, file: OwnedFd) -> io::Result<Arc<Self>> {
        let files = Mutex::new([(0, Arc::new(OpenFile::growing(file)?))].into());
        Ok(Arc::new(Self { id, form, progress: Growing::new(()), files, sealed: OnceLock::new() }))
    }

    /// For a reader that comes after the upload has ended. Blocks.
    pub(super) fn finished(id: u64, file: OwnedFd, status: &Stat) -> io::Result<Arc<Self>> {
        let feed = Self::new(id, Form::Whole, file)?;
        feed.seal(Identity::of(status));
        Ok(feed)
    }

    pub(super) fn seal(&self, stored: Identity) {
        self.sealed.get_or_init(|| (stored.size, stored.modified));
        self.progress.publish(0..stored.size);
        self.progress.finish(stored.size);
    }

    /// Goes on in `file` from `offset`, and lets go of what that pushes out of the window. Blocks.
    pub(super) fn roll(&self, offset: u64, file: OwnedFd) -> io::Result<()> {
        let file = Arc::new(OpenFile::growing(file)?);
        let mut files = lock(&self.files);
        files.push_back((offset, file));
        let dropped = (files.len() > WINDOW_FILES).then(|| files.pop_front()).flatten();
        drop(files);
        dropped.iter().for_each(|(_, file)| file.withdraw());
        Ok(())
    }

    /// The file that holds the byte at `offset`, and the range of the upload that it is for.
    fn file_at(&self, offset: u64) -> io::Result<(Arc<OpenFile>, Range<u64>)> {
        let files = lock(&self.files);
        let next = files.partition_point(|(start, _)| *start <= offset);
        let (start, file) = &files[next.checked_sub(1).ok_or_else(OpenFile::withdrawn)?];
        Ok((Arc::clone(file), *start..files.get(next).map_or(u64::MAX, |(end, _)| *end)))
    }
}

impl Source for Feed {
    fn progress(&self) -> &Arc<Growing<()>> {
        &self.progress
    }

    fn read(&self, range: Range<u64>, out: &mut Queue, how: Patience) -> io::Result<Option<u64>> {
        let (file, span) = self.file_at(range.start)?;
        let len = range.end.min(span.end) - range.start;
        if self.form != Form::Parts && self.sealed.get().is_none() {
            let (offset, len) = (range.start - span.start, len.min(LEND));
            if len <= COPY_UP_TO && file.available(offset, len)? == len {
                out.push_bytes(&copy(&file, offset..offset + len)?);
            } else {
                out.push_file(file, offset, len);
            }
            return Ok(Some(len));
        } else if how != Patience::Wait {
            return Ok(None);
        }
        let bytes = copy(&file, range.start..range.start + len.min(COPY));
        // A feed is revoked before its file is cut, so this vouches for the copy.
        if self.progress.held() < range.end {
            return Err(io::Error::other("a part of the upload was rewritten"));
        }
        self.confirm()?;
        let bytes = bytes?;
        let len = bytes.len();
        out.push_shared(bytes.into(), 0..len);
        Ok(Some(len as u64))
    }

    fn confirm(&self) -> io::Result<()> {
        let Some(sealed) = self.sealed.get() else { return Ok(()) };
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let now = statx(self.file_at(0)?.0.as_fd(), c"", flags, StatxFlags::BASIC_STATS)?;
        match (now.stx_size, (now.stx_mtime.tv_sec, now.stx_mtime.tv_nsec)) == *sealed {
            true => Ok(()),
            false => Err(io::Error::other("an upload was changed after it was stored")),
        }
    }

    fn extent(&self) -> Extent {
        let files = lock(&self.files);
        let start = files[usize::from(files.len() == WINDOW_FILES)].0;
        Extent { oldest: files[0].0, start, end: self.progress.held().max(start) }
    }

    fn tag(&self) -> String {
        format!("\"upload-{:016x}\"", self.id)
    }

    fn continues(&self, tag: &[u8], _: u64) -> bool {
        tag == self.tag().as_bytes()
    }
}
