//! The uploads that are arriving, by name, and the writer's end of one.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;
use rustix::fs::{Stat, fstat};

use super::{Feed, Form, STOPPING, Source, lock};
use crate::cmd::serve::body::Identity;
use crate::cmd::serve::site::Site;

/// How many stored uploads are remembered, so that a reader who comes late is told of their end.
const REMEMBERED: usize = 10_000;

static FEEDS: LazyLock<Mutex<Feeds>> = LazyLock::new(Mutex::default);
static FINISHED: LazyLock<Cache<Identity, u64>> = LazyLock::new(|| Cache::new(REMEMBERED));

#[derive(Default)]
struct Feeds {
    /// Under both of its [`names`].
    named: HashMap<Vec<u8>, Arc<Feed>>,
    /// Uploads in parts, which outlive their requests, by the device and inode of their files.
    gathering: HashMap<(u64, u64), Gathering>,
    is_draining: bool,
}

struct Gathering {
    feed: Arc<Feed>,
    /// The requests that hold it. One that was cut may not have let go when the next begins.
    writers: usize,
    /// When the last of them ended.
    since: Instant,
}

/// One request's hold on a feed. Dropping it fails the feed, unless another part may follow.
pub struct Broadcast {
    feed: Arc<Feed>,
    names: [Vec<u8>; 2],
    inode: (u64, u64),
}

/// A feed is found by its URL in the site that takes it, and by its real path from any site. A path
/// through another site's symlink finds nothing, since rules go by names.
fn names(site: &Site, path: &[u8], real: &Path) -> [Vec<u8>; 2] {
    [
        [b"\0", site.name.as_bytes(), b"\0", path].concat(),
        real.to_owned().into_os_string().into_vec(),
    ]
}

/// Where `path` is once its folders are made. Its last name is replaced, not followed. Blocks.
fn real(path: &Path) -> PathBuf {
    let resolve =
        |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().skip(1).find_map(resolve).unwrap_or_else(|| path.into())
}

// The fields' types differ between architectures.
#[allow(clippy::unnecessary_cast)]
pub(super) fn inode_of(status: &Stat) -> (u64, u64) {
    (status.st_dev as u64, status.st_ino as u64)
}

/// The upload that is to be stored at this URL path.
pub fn arriving(site: &Site, path: &[u8]) -> Option<Arc<Feed>> {
    let real = site.live.as_ref()?.real_root.join(OsStr::from_bytes(site.inside(path)));
    let (names, feeds) = (names(site, path, &real), lock(&FEEDS));
    names.iter().find_map(|name| feeds.named.get(name)).cloned()
}

/// The id that this version of a file had as an upload.
pub(super) fn finished_as(status: &Stat) -> Option<u64> {
    FINISHED.get(&Identity::of(status))
}

/// Call it before a file of parts is cut back to `len`. Its readers fail, if that loses a byte.
pub fn cut_back(status: &Stat, len: u64) {
    let mut feeds = lock(&FEEDS);
    let found = feeds.gathering.get(&inode_of(status)).map(|it| Arc::clone(&it.feed));
    if let Some(feed) = found.filter(|feed| len < feed.progress().held()) {
        feed.progress().revoke("a part of the upload was rewritten");
        feeds.forget_ended();
    }
}

/// Fails the uploads whose next part has not come within `patience`.
pub fn sweep(patience: Duration) {
    lock(&FEEDS).fail_paused(patience, "the next part of an upload did not come");
}

pub(super) fn drain() {
    let mut feeds = lock(&FEEDS);
    feeds.is_draining = true;
    let endless = feeds.named.values().filter(|feed| matches!(feed.form, Form::Window(_)));
    endless.for_each(|feed| feed.progress().fail(STOPPING));
    feeds.fail_paused(Duration::ZERO, STOPPING);
}

impl Feeds {
    fn fail_paused(&mut self, patience: Duration, why: &str) {
        let patience = if self.is_draining { Duration::ZERO } else { patience };
        let paused = self.gathering.values().filter(|it| it.writers == 0);
        let overdue = paused.filter(|it| it.since.elapsed() >= patience);
        if overdue.map(|it| it.feed.progress().fail(why)).count() > 0 {
            self.forget_ended();
        }
    }

    fn forget_ended(&mut self) {
        self.named.retain(|_, feed| !feed.progress().has_ended());
        self.gathering.retain(|_, it| !it.feed.progress().has_ended());
    }
}

impl Broadcast {
    /// Lets clients read the upload that goes to `file`, which holds `len` bytes of it already. It
    /// takes the name from an earlier one, unless `only_adds`. Blocks.
    pub fn begin(
        (site, path): (&Site, &[u8]),
        form: Form,
        (file, len): (&File, u64),
        only_adds: bool,
    ) -> io::Result<Self> {
        let real = real(&site.root.path.join(OsStr::from_bytes(site.inside(path))));
        let (names, inode) = (names(site, path, &real), inode_of(&fstat(file)?));
        let mut feed = Feed::new(fastrand::u64(..), form, file.try_clone()?.into())?;
        let mut feeds = lock(&FEEDS);
        if form == Form::Parts {
            let first = Gathering { feed, writers: 0, since: Instant::now() };
            let gathering = feeds.gathering.entry(inode).or_insert(first);
            gathering.writers += 1;
            feed = Arc::clone(&gathering.feed);
        } else if form != Form::Whole && feeds.is_draining {
            feed.progress().fail(STOPPING);
        }
        feed.progress().publish(0..len);
        if !(only_adds && names.iter().any(|name| feeds.named.contains_key(name))) {
            for name in &names {
                // An encoder that reconnects must not wait for its dead connection to time out.
                let former = feeds.named.insert(name.clone(), Arc::clone(&feed));
                if let Some(former) = former.filter(|it| matches!(it.form, Form::Window(_))) {
                    former.progress().fail("another upload took the stream's place");
                }
            }
        }
        Ok(Self { feed, names, inode })
    }

    pub fn form(&self) -> Form {
        self.feed.form
    }

    /// Lets readers have everything before `end`.
    pub fn publish(&self, end: u64) {
        self.feed.progress().publish(0..end);
    }

    /// Has a window go on in `file` from `offset`. Blocks.
    pub fn roll(&self, offset: u64, file: &File) -> io::Result<()> {
        self.feed.roll(offset, file.try_clone()?.into())
    }

    /// Whether it is a stream that has been replaced, or stopped by a drain.
    pub fn is_dismissed(&self) -> bool {
        matches!(self.feed.form, Form::Window(_)) && self.feed.progress().has_failed()
    }

    /// The stream has ended, at `len`.
    pub fn finish(&self, len: u64) {
        self.feed.progress().finish(len);
    }

    /// The upload has its name, as `file`. Blocks.
    pub fn seal(&self, file: &File) -> io::Result<()> {
        let stored = Identity::of(&fstat(file)?);
        FINISHED.insert(stored, self.feed.id);
        self.feed.seal(stored);
        Ok(())
    }

    /// The bytes so far are not to be believed, so readers get no more of them.
    pub fn revoke(&self) {
        self.feed.progress().revoke("the upload was refused");
    }
}

impl Drop for Broadcast {
    fn drop(&mut self) {
        let mut feeds = lock(&FEEDS);
        let gathering = feeds.gathering.get_mut(&self.inode);
        if let Some(gathering) = gathering.filter(|it| Arc::ptr_eq(&it.feed, &self.feed)) {
            (gathering.writers, gathering.since) = (gathering.writers - 1, Instant::now());
            if self.feed.progress().has_ended() {
                feeds.forget_ended();
            }
            return;
        }
        self.feed.progress().fail("the upload was cut short");
        for name in &self.names {
            if feeds.named.get(name).is_some_and(|feed| Arc::ptr_eq(feed, &self.feed)) {
                feeds.named.remove(name);
            }
        }
    }
}
