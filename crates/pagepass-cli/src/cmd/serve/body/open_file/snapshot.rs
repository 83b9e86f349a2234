//! Copies of the files that are asked for most. Nothing can change a copy, so it is sent with no
//! check, no copied tail and no wait.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pagepass::internal::page_cache;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{OpenFile, joined};
use crate::cmd::serve::body::Content;
use crate::cmd::serve::root::Storage;
use crate::daemon::reactor::Pool;
use crate::sys::file::{HUGE_PAGE, move_to_huge_pages};

/// The largest file that is copied, and the most that all copies hold.
const LARGEST: u64 = 8 << 20;
const BUDGET: u64 = 128 << 20;
/// Copies that hold a descriptor, or two with a head joined.
const MOST_FILES: usize = 64;
/// Up to this size, sending from memory costs no more than sendfile.
const IN_MEMORY_UP_TO: u64 = 12 << 10;
/// From this size a copy is put in huge pages, from which 1 MiB is sent for a sixth less.
const HUGE_FROM: u64 = 512 << 10;
/// A file is copied once its size has been asked for this many times within a period.
const USES: u64 = 8;
/// A copy is good for this long, since stores through a mapping raise no event. It is renewed a
/// little earlier.
const PERIOD: Duration = Duration::from_secs(1);
const RENEWAL: Duration = Duration::from_millis(750);

static MAKER: LazyLock<Pool> = LazyLock::new(|| Pool::new("snapshot", 1));
/// Every copy that may still be in use, by a cached file or by a slow client.
static COPIES: Mutex<Vec<Content>> = Mutex::new(Vec::new());

/// How much one open file is asked for, and its copy.
#[derive(Default)]
pub(super) struct Demand(Mutex<State>);

#[derive(Default)]
struct State {
    since: Option<Instant>,
    asked: u64,
    is_making: bool,
    copy: Option<Snapshot>,
}

struct Snapshot {
    content: Content,
    taken: Instant,
    /// On a local disk, and no page was dirty. So any store since then has moved the file's time.
    was_clean: bool,
}

impl OpenFile {
    /// Counts a request for `len` bytes, and returns the file's copy if it has earned one.
    pub fn snapshot(self: &Arc<Self>, len: u64, is_secure: bool, now: Instant) -> Option<Content> {
        if self.size() > LARGEST {
            return None;
        }
        let mut state = lock(&self.demand.0);
        if state.since.is_none_or(|since| now - since >= PERIOD) {
            (state.since, state.asked) = (Some(now), 0);
        }
        state.asked += len;
        let is_due = |copy: &&mut Snapshot| copy.was_clean && now - copy.taken >= RENEWAL;
        if let Some(copy) = state.copy.as_mut().filter(is_due) {
            copy.was_clean = self.is_unchanged().unwrap_or(false);
            copy.taken = if copy.was_clean { now } else { copy.taken };
        }
        let age = state.copy.as_ref().map_or(PERIOD, |copy| now - copy.taken);
        if age >= RENEWAL && state.asked >= USES * self.size() && !state.is_making {
            (state.is_making, state.asked) = (true, 0);
            let file = Arc::clone(self);
            MAKER.run(move || {
                let copy = Snapshot::take(&file, is_secure).ok();
                let mut state = lock(&file.demand.0);
                (state.copy, state.is_making) = (copy, false);
            });
        }
        state.copy.as_ref().filter(|_| age < PERIOD).map(|copy| copy.content.clone())
    }
}

impl Snapshot {
    fn take(file: &OpenFile, is_secure: bool) -> io::Result<Self> {
        let taken = Instant::now();
        let was_clean = file.storage == Storage::Disk && page_cache::is_clean(file);
        let (held, files) = sweep_snapshots();
        if held + footprint(file) > BUDGET {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let bytes = file.read_whole()?;
        // TLS has to read the bytes anyway.
        let content = if is_secure || file.size() <= IN_MEMORY_UP_TO || files >= MOST_FILES {
            Content::Memory(bytes.into())
        } else {
            let mut copy = File::from(memfd_create(c"pagepass-snapshot", MemfdFlags::CLOEXEC)?);
            copy.write_all(&bytes)?;
            if file.size() >= HUGE_FROM {
                copy.set_len(footprint(file))?;
                move_to_huge_pages(copy.as_fd(), footprint(file) as usize);
            }
            let mut copy = OpenFile::new(copy.into(), Storage::Memory, file.identity);
            copy.joined = (file.size() <= joined::LARGEST).then(Box::default);
            Content::File(Arc::new(copy))
        };
        lock(&COPIES).push(content.clone());
        Ok(Self { content, taken, was_clean })
    }
}

/// The memory that a copy of `file` may take.
fn footprint(file: &OpenFile) -> u64 {
    match file.size() {
        size @ ..=joined::LARGEST => 2 * size,
        size @ HUGE_FROM.. => size.next_multiple_of(HUGE_PAGE as u64),
        size => size,
    }
}

/// Frees the copies that nobody uses. Returns the bytes of the others, and how many are files.
pub fn sweep_snapshots() -> (u64, usize) {
    let (mut copies, mut held, mut files) = (lock(&COPIES), 0, 0);
    copies.retain(|copy| {
        let (users, size, is_file) = match copy {
            Content::Memory(bytes) => (Arc::strong_count(bytes), bytes.len() as u64, false),
            Content::File(file) => (Arc::strong_count(file), footprint(file), true),
        };
        if users > 1 {
            (held, files) = (held + size, files + usize::from(is_file));
        }
        users > 1
    });
    (held, files)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
