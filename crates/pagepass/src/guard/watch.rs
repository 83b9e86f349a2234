//! Telling a write from `touch`, `chmod` or a new link, which move a file's times just the same.
//!
//! The process has one inotify instance, since a user may have only 128 and closing one takes
//! milliseconds. Nobody waits on it: whoever wants to know takes in the events for all.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::version::Events;

/// The kernel's default for the length of the queue. It bounds one catching up.
const MOST_EVENTS: usize = 16_384;

static INSTANCE: Mutex<Option<Instance>> = Mutex::new(None);

struct Instance {
    inotify: OwnedFd,
    /// A forked child would take its parent's events, so it leaves the instance alone.
    process: u32,
    files: HashMap<i32, Watched>,
}

struct Watched {
    users: usize,
    counts: Counts,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    writes: u64,
    touches: u64,
    /// The times that events were lost.
    gaps: u64,
}

/// Reports what has happened to one file since the watch began.
#[derive(Debug)]
pub struct Watch {
    descriptor: i32,
    start: Counts,
}

impl Watch {
    /// `None` without `/proc`, or if the user has no instance or watch left.
    pub fn new(file: impl AsFd) -> Option<Self> {
        let mut instance = lock();
        if instance.is_none() {
            let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok()?;
            *instance =
                Some(Instance { inotify, process: std::process::id(), files: HashMap::new() });
        }
        let instance = own(&mut instance)?;
        let path = format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd());
        let events = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let descriptor =
            inotify::add_watch(&instance.inotify, path, events | WatchFlags::MASK_ADD).ok()?;
        instance.catch_up();
        let watched = instance
            .files
            .entry(descriptor)
            .or_insert(Watched { users: 0, counts: Counts::default() });
        watched.users += 1;
        Some(Self { descriptor, start: watched.counts })
    }

    pub(super) fn events(&self) -> Events {
        self.counts().since(self.start)
    }

    /// What has happened, after which the watch begins anew.
    pub fn take_events(&mut self) -> Events {
        let now = self.counts();
        now.since(std::mem::replace(&mut self.start, now))
    }

    fn counts(&self) -> Counts {
        let mut instance = lock();
        let Some(instance) = own(&mut instance) else { return self.start };
        instance.catch_up();
        instance.files[&self.descriptor].counts
    }
}

impl Counts {
    fn since(self, start: Self) -> Events {
        Events {
            written: self.writes > start.writes,
            // Among lost events there may have been a write, so nothing is explained then.
            touched: self.touches > start.touches && self.gaps == start.gaps,
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut instance = lock();
        let Some(instance) = own(&mut instance) else { return };
        match instance.files.get_mut(&self.descriptor) {
            Some(Watched { users: users @ 2.., .. }) => *users -= 1,
            _ => {
                instance.files.remove(&self.descriptor);
                // EINVAL if the file is gone, and the watch with it.
                let _ = inotify::remove_watch(&instance.inotify, self.descriptor);
            }
        }
    }
}

impl Instance {
    fn catch_up(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4 << 10];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        for count in 1.. {
            let Ok(event) = events.next() else { return };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.files.values_mut().for_each(|watched| watched.counts.gaps += 1);
            } else if let Some(Watched { counts, .. }) = self.files.get_mut(&event.wd()) {
                let is_write = event.events().contains(ReadFlags::MODIFY);
                *(if is_write { &mut counts.writes } else { &mut counts.touches }) += 1;
            }
            if count > MOST_EVENTS && events.is_buffer_empty() {
                return;
            }
        }
    }
}

fn lock() -> MutexGuard<'static, Option<Instance>> {
    INSTANCE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn own(instance: &mut Option<Instance>) -> Option<&mut Instance> {
    instance.as_mut().filter(|instance| instance.process == std::process::id())
}
