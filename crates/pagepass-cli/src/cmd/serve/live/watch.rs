//! A file that another program writes, as all its followers see it.
//!
//! Nothing says that it is only appended to. So its pages are never lent, and a copy is used only
//! if a look *after* the read finds that the file has done nothing but grow.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use pagepass::internal::EventWatch;
use quick_cache::sync::Cache;
use rustix::fs::{AtFlags, SeekFrom, StatxFlags, seek, statx};

use super::feeds::inode_of;
use super::mark::Mark;
use super::{COPY, Extent, Source, copy, lock};
use crate::cmd::serve::body::{OpenFile, Queue, enqueue_memory};
use crate::cmd::serve::files::is_absence;
use crate::cmd::serve::root::{Patience, Root, Storage};
use crate::fs::growing::Growing;

/// The newest appends stay in memory, up to these limits, so that readers who keep up share a read.
const RECENT_BYTES: u64 = 256 << 10;
const RECENT_APPENDS: usize = 256;
/// How often a file whose time has moved is asked again for its size, and at what interval.
const SECOND_LOOKS: u32 = 20;
const SECOND_LOOK: Duration = Duration::from_millis(5);
/// For how many rounds a file is followed that has lost its name and is still being written.
const ROUNDS_WITHOUT_NAME: u32 = 10;

/// The last mark of recent watches, which knows more than the one in a reader's tag. `None` for a
/// file that was seen to change.
static LAST_MARKS: LazyLock<Cache<u64, Option<Mark>>> = LazyLock::new(|| Cache::new(10_000));

pub struct Watch {
    id: u64,
    pub(super) file: OpenFile,
    storage: Storage,
    inode: (u64, u64),
    /// The name by which it is followed.
    name: (Root, Vec<u8>),
    progress: Arc<Growing<()>>,
    /// Held for a whole look, so a loop must not take it.
    seen: Mutex<Seen>,
    /// Each with its offset. They are contiguous.
    recent: Mutex<VecDeque<(u64, Arc<[u8]>)>>,
    /// A job is about to look at it, or to do its round.
    pub(super) is_due: [AtomicBool; 2],
}

struct Seen {
    mark: Mark,
    modified: (i64, u32),
    /// What has happened to it since before it had that time.
    events: Option<EventWatch>,
    /// Its length at the last round, and for how many rounds its name has been gone.
    len_at_round: u64,
    nameless: u32,
}

impl Watch {
    /// Blocks.
    pub fn new(
        (file, storage): (OwnedFd, Storage),
        inode: (u64, u64),
        name: (Root, Vec<u8>),
    ) -> io::Result<Arc<Self>> {
        let file = OpenFile::growing(file)?;
        let events = storage.is_local().then(|| EventWatch::new(&file)).flatten();
        let (len, modified) = status(&file)?;
        let mark = Mark::take(file.as_fd(), inode.1, len)?;
        let progress = Growing::new(());
        progress.publish(0..len);
        Ok(Arc::new(Self {
            id: fastrand::u64(..),
            file,
            storage,
            inode,
            name,
            progress,
            seen: Mutex::new(Seen { mark, modified, events, len_at_round: len, nameless: 0 }),
            recent: Mutex::default(),
            is_due: Default::default(),
        }))
    }

    /// Publishes what was appended, or fails the readers if anything else happened. Blocks.
    pub fn look(&self) -> io::Result<()> {
        let mut seen = lock(&self.seen);
        // A file may be put back as it was, and a copy from meanwhile must not pass for good.
        if self.progress.held() < seen.mark.len {
            return Err(io::Error::other("a followed file was truncated or rewritten"));
        }
        self.take_in(&mut seen).inspect_err(|error| {
            if error.raw_os_error().is_none() {
                LAST_MARKS.insert(self.id, None);
            }
            self.progress.revoke(&error.to_string());
        })
    }

    fn take_in(&self, seen: &mut Seen) -> io::Result<()> {
        let (old, file) = (seen.mark, self.file.as_fd());
        let (len, modified) = self.settled_status(seen)?;
        if len < old.len {
            return Err(io::Error::other("a followed file was truncated"));
        }
        let grows = len > old.len && !self.progress.has_ended();
        let mark = if len > old.len { Mark::take(file, self.inode.1, len)? } else { old };
        let is_short = grows && len - old.len <= RECENT_BYTES;
        let appended = is_short.then(|| copy(file, old.len..len)).transpose()?;
        // Last, so that it vouches for the reads above. The copy of a first append has only the new
        // mark before it.
        let witness = if old.len == 0 { mark } else { old };
        if Mark::take(file, self.inode.1, witness.len)? != witness {
            return Err(rewritten());
        }
        if grows {
            (seen.mark, seen.modified) = (mark, modified);
            LAST_MARKS.insert(self.id, Some(mark));
            self.remember(old.len, appended);
            self.progress.publish(old.len..len);
        }
        Ok(())
    }

    /// Fails if the file was written and did not grow. An append that is half done looks the same,
    /// since it sets the time first.
    fn settled_status(&self, seen: &mut Seen) -> io::Result<(u64, (i64, u32))> {
        let mut take = || seen.events.as_mut().map(EventWatch::take_events).unwrap_or_default();
        let before = take();
        for attempt in 0..SECOND_LOOKS {
            let (len, modified) = status(&self.file)?;
            // An empty file has nothing to rewrite, and a remote one's time moves again when its
            // pages reach the server.
            let is_excused = len == 0 || !self.storage.is_local();
            if len != seen.mark.len || modified == seen.modified || is_excused {
                return Ok((len, modified));
            } else if attempt > 0 {
                std::thread::sleep(SECOND_LOOK);
            }
            // On ext4, btrfs and tmpfs this waits for a write that is under way.
            let _ = seek(&self.file, SeekFrom::Data(0));
        }
        // Only now, since an event follows the change that it reports.
        let (now, since) = (status(&self.file)?, take());
        if before.written || since.written || !(before.touched || since.touched) {
            return Err(rewritten());
        }
        seen.modified = now.1;
        Ok(now)
    }

    fn remember(&self, offset: u64, appended: Option<Vec<u8>>) {
        let mut recent = lock(&self.recent);
        let Some(bytes) = appended else { return recent.clear() };
        let end = offset + bytes.len() as u64;
        recent.push_back((offset, bytes.into()));
        while recent.len() > RECENT_APPENDS || end - recent[0].0 > RECENT_BYTES {
            recent.pop_front();
        }
    }

    /// Once a second: a look, and the end of a file that has lost its name and come to rest. Its
    /// writer may go on for a moment after a rotation. Blocks.
    pub fn round(&self) {
        let (root, name) = &self.name;
        let has_name = match root.open(Patience::Wait).and_then(|root| root.status(name)) {
            Ok(status) => inode_of(&status) == self.inode,
            Err(errno) => !is_absence(errno),
        };
        if self.look().is_err() {
            return;
        }
        let mut seen = lock(&self.seen);
        let len = seen.mark.len;
        let is_quiet = std::mem::replace(&mut seen.len_at_round, len) == len;
        seen.nameless = if has_name { 0 } else { seen.nameless + 1 };
        if is_quiet {
            *lock(&self.recent) = VecDeque::new();
        }
        if is_quiet && seen.nameless > 1 {
            self.progress.finish(len);
        } else if seen.nameless > ROUNDS_WITHOUT_NAME {
            // Its new name may be under other rules.
            self.progress.fail("a followed file lost its name, and is still being written");
        }
    }

    /// Queues what memory has of the start of `range`, and returns its length.
    fn read_recent(&self, range: &Range<u64>, out: &mut Queue) -> u64 {
        let (recent, mut offset) = (lock(&self.recent), range.start);
        let after = recent.partition_point(|(start, _)| *start <= offset);
        for (start, bytes) in recent.range(after.checked_sub(1).unwrap_or(recent.len())..) {
            let end = range.end.min(start + bytes.len() as u64);
            if end <= offset {
                break;
            }
            enqueue_memory(out, bytes, (offset - start) as usize..(end - start) as usize);
            offset = end;
        }
        offset - range.start
    }
}

impl Source for Watch {
    fn progress(&self) -> &Arc<Growing<()>> {
        &self.progress
    }

    fn read(&self, range: Range<u64>, out: &mut Queue, how: Patience) -> io::Result<Option<u64>> {
        if let len @ 1.. = self.read_recent(&range, out) {
            return Ok(Some(len));
        } else if how != Patience::Wait {
            return Ok(None);
        }
        let bytes = copy(&self.file, range.start..range.end.min(range.start + COPY));
        self.look()?;
        let bytes = bytes?;
        let len = bytes.len();
        out.push_shared(bytes.into(), 0..len);
        Ok(Some(len as u64))
    }

    fn extent(&self) -> Extent {
        Extent { oldest: 0, start: 0, end: self.progress.held() }
    }

    fn tag(&self) -> String {
        lock(&self.seen).mark.tag(self.id)
    }

    fn continues(&self, tag: &[u8], offset: u64) -> bool {
        let Some((id, mark)) = Mark::of_tag(tag) else { return false };
        let holds = |mark: Mark| {
            // The mark of an empty file says nothing about the bytes that came later.
            (mark.len > 0 || offset == 0)
                && Mark::take(self.file.as_fd(), self.inode.1, mark.len).is_ok_and(|it| it == mark)
        };
        id == self.id || LAST_MARKS.get(&id).unwrap_or(Some(mark)).is_some_and(holds)
    }
}

/// The size and the mtime. A remote server is asked, or its truncation would read as zeros.
fn status(file: &OpenFile) -> io::Result<(u64, (i64, u32))> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
    let status = statx(file, c"", flags, StatxFlags::SIZE | StatxFlags::MTIME)?;
    Ok((status.stx_size, (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec)))
}

fn rewritten() -> io::Error {
    io::Error::other("a followed file was rewritten")
}
