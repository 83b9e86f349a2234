//! The thread that says when a followed file is worth a look. It runs only while there is one.

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::{Duration, Instant};

use pagepass_http::Status;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::Stat;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::feeds::inode_of;
use super::watch::Watch;
use super::{STOPPING, Source, lock};
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::root::Storage;
use crate::cmd::serve::site::Site;
use crate::daemon::log::errors;
use crate::daemon::reactor::Pool;

/// Each holds a descriptor and two inotify watches, however many readers it has.
const MOST_FILES: usize = 4096;
/// The period of [`Watch::round`], which also makes up for any event that was lost.
const ROUND: Duration = Duration::from_secs(1);
/// How often a file is looked at that inotify cannot watch.
const POLL: Duration = Duration::from_millis(100);
/// The rest after each batch of events, in which a busy writer's events merge.
const BREATH: Duration = Duration::from_millis(1);

static WATCHER: LazyLock<Mutex<Watcher>> = LazyLock::new(Mutex::default);
/// Looks block, and one slow disk must not hold up the files on others.
static LOOKS: LazyLock<Pool> = LazyLock::new(|| Pool::new("live", 16));

#[derive(Default)]
struct Watcher {
    files: HashMap<Key, Entry>,
    inotify: Option<Arc<OwnedFd>>,
    /// All that `inotify` has. Two names of one file share one.
    descriptors: HashSet<i32>,
    is_running: bool,
    is_draining: bool,
}

/// The device and inode, and the site and URL path.
type Key = ((u64, u64), String, Vec<u8>);

struct Entry {
    watch: Weak<Watch>,
    descriptor: Option<i32>,
}

/// The watch of a file that was just opened, brought up to date. Blocks.
pub fn join(
    site: &Site,
    path: &[u8],
    (file, storage): (OwnedFd, Storage),
    status: &Stat,
) -> Result<io::Result<Arc<Watch>>, Halt> {
    let key = (inode_of(status), site.name.clone(), path.to_vec());
    let known = lock(&WATCHER).find(&key);
    if let Some(watch) = known.filter(|watch| watch.look().is_ok()) {
        return Ok(Ok(watch));
    }
    let name = (site.root.clone(), site.inside(path).to_vec());
    let watch = match Watch::new((file, storage), key.0, name) {
        Ok(watch) => lock(&WATCHER).add(key, watch, storage)?,
        Err(error) => return Ok(Err(error)),
    };
    // For what was written before inotify knew of it.
    Ok(watch.look().map(|()| watch))
}

pub fn drain() {
    let mut watcher = lock(&WATCHER);
    watcher.is_draining = true;
    let watches = watcher.files.values().filter_map(|entry| entry.watch.upgrade());
    watches.for_each(|watch| watch.progress().fail(STOPPING));
}

impl Watcher {
    fn find(&self, key: &Key) -> Option<Arc<Watch>> {
        self.files.get(key)?.watch.upgrade().filter(|watch| !watch.progress().has_ended())
    }

    /// Returns another's watch of the same file, if that came first.
    fn add(&mut self, key: Key, watch: Arc<Watch>, storage: Storage) -> Result<Arc<Watch>, Halt> {
        let refuse = |why| Halt::Refuse(Status::SERVICE_UNAVAILABLE, why);
        if let Some(other) = self.find(&key) {
            return Ok(other);
        } else if self.is_draining {
            return Err(refuse(STOPPING));
        } else if self.files.len() >= MOST_FILES {
            return Err(refuse("4,096 files are being followed already; try again"));
        } else if !self.is_running {
            let thread = std::thread::Builder::new().name("watcher".into());
            thread.spawn(run).map_err(|_| refuse("no thread can be started; try again"))?;
            let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
            (self.is_running, self.inotify) = (true, inotify::init(flags).ok().map(Arc::new));
        }
        let own = format!("/proc/self/fd/{}", watch.file.as_fd().as_raw_fd());
        let inotify = self.inotify.as_ref().filter(|_| storage.is_local());
        let descriptor =
            inotify.and_then(|it| inotify::add_watch(it, own, WatchFlags::MODIFY).ok());
        if descriptor.is_none() {
            let notice = "inotify cannot watch a followed file, so it is polled every 100 ms";
            errors::report("file", notice, |line| _ = line.text("path", &key.2));
        }
        self.descriptors.extend(descriptor);
        self.files.insert(key, Entry { watch: Arc::downgrade(&watch), descriptor });
        Ok(watch)
    }

    /// Forgets the files that nobody follows any more.
    fn prune(&mut self) {
        self.files.retain(|_, entry| entry.watch.strong_count() > 0);
        let used: HashSet<_> = self.files.values().filter_map(|entry| entry.descriptor).collect();
        for &unused in self.descriptors.difference(&used) {
            self.inotify.iter().for_each(|inotify| _ = inotify::remove_watch(inotify, unused));
        }
        self.descriptors = used;
    }
}

fn run() {
    let inotify = lock(&WATCHER).inotify.clone();
    let (mut polled, mut rounded) = (Instant::now(), Instant::now());
    let mut has_blind = true;
    loop {
        let due = if has_blind { polled + POLL } else { rounded + ROUND };
        let written = wait(inotify.as_deref(), due.saturating_duration_since(Instant::now()));
        let now = Instant::now();
        let is_due =
            |last: &mut Instant, period| (now >= *last + period).then(|| *last = now).is_some();
        let (polls, is_round) = (is_due(&mut polled, POLL), is_due(&mut rounded, ROUND));
        let mut watcher = lock(&WATCHER);
        if is_round {
            watcher.prune();
        }
        if watcher.files.is_empty() {
            (watcher.is_running, watcher.inotify) = (false, None);
            return;
        }
        has_blind = watcher.files.values().any(|entry| entry.descriptor.is_none());
        let has_news = |entry: &&Entry| entry.descriptor.map_or(polls, |it| written.contains(&it));
        let due = watcher.files.values().filter(|entry| is_round || has_news(entry));
        let due: Vec<_> = due.filter_map(|entry| entry.watch.upgrade()).collect();
        drop(watcher);
        due.into_iter().for_each(|watch| schedule(watch, is_round));
        std::thread::sleep(BREATH);
    }
}

/// Waits for events, and returns the descriptors that had any.
fn wait(inotify: Option<&OwnedFd>, timeout: Duration) -> HashSet<i32> {
    let mut sources: Vec<_> = inotify.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    let _ = poll(&mut sources, timeout.try_into().ok().as_ref());
    let Some(inotify) = inotify else { return HashSet::new() };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    let mut written = HashSet::new();
    // One read, so that busy writers cannot keep it here.
    while let Ok(event) = events.next() {
        written.insert(event.wd());
        if events.is_buffer_empty() {
            break;
        }
    }
    written
}

/// At most one job of each kind waits for a watch.
fn schedule(watch: Arc<Watch>, is_round: bool) {
    let kind = usize::from(is_round);
    if watch.progress().has_ended() || watch.is_due[kind].swap(true, SeqCst) {
        return;
    }
    LOOKS.run(move || {
        watch.is_due[kind].store(false, SeqCst);
        // A look that fails has told the readers.
        if is_round { watch.round() } else { _ = watch.look() }
    });
}
