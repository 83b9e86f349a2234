use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use super::CHUNK;
use super::storage::{Patience, Storage};
#[cfg(zero_copy)]
use super::watch::Watch;
use crate::copy::Descriptor;
use crate::sys::borrowed::as_file;
use crate::{Error, Side};

/// For this long after its last change, a file may be changing still: the call that moved its time
/// may not have returned, and a second write may leave that time as it is. FAT's times are this coarse.
pub(super) const SETTLING: Duration = Duration::from_secs(2);
/// A file that was written over a long time, as a log is, may pause for as long again, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// One state of a regular file, by which a [`Guard`](super::Guard) tells whether it was written.
/// Any number of transfers can share one.
///
/// ```
/// use std::io::Write;
///
/// let mut file = tempfile::tempfile()?;
/// let version = pagepass::guard::Version::of(&file)?;
/// assert!(version.is_current(&file)?);
/// file.write_all(b"more")?;
/// assert!(!version.is_current(&file)?);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Version {
    metadata: Metadata,
    /// Set by the first guard's first step.
    setting: OnceLock<Setting>,
}

#[derive(Debug)]
struct Setting {
    storage: Storage,
    /// Tells `touch` from a write. `None` for a small or remote file, and when inotify has run out.
    watch: Option<Watch>,
}

/// How a file that is not known to have been written compares with its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Same,
    /// Its attributes or names were changed.
    Touched,
    /// Its times have moved, and nothing else accounts for that.
    Unexplained,
}

/// What a watch has reported.
#[derive(Clone, Copy, Debug, Default)]
pub struct Events {
    /// The file's bytes or size were changed.
    pub written: bool,
    /// Its attributes or names were, and no event was lost.
    pub touched: bool,
}

#[cfg(not(zero_copy))]
#[derive(Debug)]
enum Watch {}

#[cfg(not(zero_copy))]
impl Watch {
    fn new(_: &File) -> Option<Self> {
        None
    }

    fn events(&self) -> Events {
        match *self {}
    }
}

impl Version {
    /// The file as it is now. Blocks on a remote file system.
    pub fn of(file: impl Descriptor) -> io::Result<Self> {
        Ok(as_file(file.handle())?.metadata()?.into())
    }

    /// The size and the times that the file had.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Whether the file has that size and those times still. Blocks on a remote file system.
    pub fn is_current(&self, file: impl Descriptor) -> io::Result<bool> {
        Ok(self.matches(&as_file(file.handle())?.metadata()?))
    }

    /// Whether the file has bytes that its size and times describe. A pipe or a device has not,
    /// nor has a file in `/proc` or `/sys`. Blocks on a remote file system.
    pub fn describes_contents(&self, file: impl Descriptor) -> bool {
        let storage = || self.prepare(&*as_file(file.handle()).ok()?, Patience::Wait).ok();
        self.metadata.is_file() && self.metadata.len() > 0 && storage() != Some(Storage::Virtual)
    }

    /// Whether the file was written so lately that more may follow, and a guard would copy it all.
    pub fn is_live(&self) -> bool {
        let Ok(modified) = self.metadata.modified() else { return true };
        let span = self.metadata.created().ok().and_then(|born| modified.duration_since(born).ok());
        match SystemTime::now().duration_since(modified) {
            Ok(age) => age < span.unwrap_or_default().clamp(SETTLING, LONGEST_PAUSE),
            // A file server's clock may be a little ahead. A time far ahead was set, not earned.
            Err(ahead) => ahead.duration() < LONGEST_PAUSE,
        }
    }

    /// As [`Guard::glance`](super::Guard::glance), once a guard has lent from this version.
    pub fn glance(&self, file: impl Descriptor) -> Result<(), Error> {
        match self.setting.get().map(|setting| setting.storage) {
            Some(Storage::Memory | Storage::Disk) => self
                .verdict(&*as_file(file.handle()).map_err(of_source)?, Patience::Never)
                .map(drop),
            _ => Ok(()),
        }
    }

    /// Learns where the file is, and begins to watch it.
    pub(super) fn prepare(&self, file: &File, patience: Patience) -> Result<Storage, Error> {
        if let Some(setting) = self.setting.get() {
            return Ok(setting.storage);
        }
        let storage = Storage::of(file, &self.metadata, patience).map_err(of_source)?;
        // A small file is read and checked within microseconds.
        let wanted = matches!(storage, Storage::Memory | Storage::Disk)
            && self.metadata.len() > CHUNK as u64;
        // A watch that began after a change could not vouch for the file.
        let watch = wanted.then(|| Watch::new(file)).flatten();
        let watch = watch.filter(|_| self.is_current(file).unwrap_or(false));
        Ok(self.setting.get_or_init(|| Setting { storage, watch }).storage)
    }

    pub(super) fn is_watched(&self) -> bool {
        self.setting.get().is_some_and(|setting| setting.watch.is_some())
    }

    pub(super) fn is_same(&self, file: &File, patience: Patience) -> Result<bool, Error> {
        Ok(self.matches(&self.refresh(file, patience)?) && !self.events().written)
    }

    /// Fails if the file is known to have been written.
    pub(super) fn verdict(&self, file: &File, patience: Patience) -> Result<Verdict, Error> {
        // In this order, since an event follows the change that it reports.
        let (now, then) = (self.refresh(file, patience)?, &self.metadata);
        let events = self.events();
        if now.len() < then.len() {
            Err(Error::shrank())
        } else if now.len() > then.len() || events.written {
            Err(Error::changed())
        } else if self.matches(&now) {
            Ok(Verdict::Same)
        } else if events.touched
            || (now.modified().ok() == then.modified().ok() && attributes(&now) != attributes(then))
        {
            Ok(Verdict::Touched)
        } else {
            Ok(Verdict::Unexplained)
        }
    }

    /// Fails if the file was written without growing, which no append does.
    pub(super) fn refuse_overwritten(&self, file: &File) -> Result<(), Error> {
        // Only a local file has events, so this does not wait.
        match self.events().written
            && file.metadata().map_err(of_source)?.len() <= self.metadata.len()
        {
            true => Err(Error::changed()),
            false => Ok(()),
        }
    }

    /// NFS reads zeros where another machine has cut a file, until it next asks for the size.
    pub(super) fn refuse_remote_shrink(&self, file: &File) -> Result<(), Error> {
        // The read before this one waited for the same server.
        match self.is_remote() && self.refresh(file, Patience::Wait)?.len() < self.metadata.len() {
            true => Err(Error::shrank()),
            false => Ok(()),
        }
    }

    fn is_remote(&self) -> bool {
        self.setting.get().is_none_or(|setting| setting.storage == Storage::Remote)
    }

    fn events(&self) -> Events {
        let watch = self.setting.get().and_then(|setting| setting.watch.as_ref());
        watch.map(Watch::events).unwrap_or_default()
    }

    /// The file's metadata, and for a remote file not from this machine's cache.
    fn refresh(&self, file: &File, patience: Patience) -> Result<Metadata, Error> {
        if self.is_remote() && patience == Patience::Never {
            return Err(of_source(ErrorKind::WouldBlock.into()));
        }
        #[cfg(zero_copy)]
        if self.is_remote() {
            use rustix::fs::{AtFlags, StatxFlags, statx};
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
            // A real fault shows again below.
            let _ = statx(file, c"", flags, StatxFlags::BASIC_STATS);
        }
        file.metadata().map_err(of_source)
    }

    fn matches(&self, now: &Metadata) -> bool {
        let stamp =
            |metadata: &Metadata| (metadata.len(), metadata.modified().ok(), changed(metadata));
        stamp(now) == stamp(&self.metadata)
    }
}

impl From<Metadata> for Version {
    /// The version that `metadata`, read from the open file, describes.
    fn from(metadata: Metadata) -> Self {
        Self { metadata, setting: OnceLock::new() }
    }
}

fn of_source(error: io::Error) -> Error {
    Error::new(Side::Source, error)
}

/// The ctime, which no program can set.
#[cfg(unix)]
fn changed(metadata: &Metadata) -> impl PartialEq + use<> {
    use std::os::unix::fs::MetadataExt;
    (metadata.ctime(), metadata.ctime_nsec())
}

/// What moves the ctime of a file that is not written.
#[cfg(unix)]
fn attributes(metadata: &Metadata) -> impl PartialEq + use<> {
    use std::os::unix::fs::MetadataExt;
    (metadata.mode(), metadata.uid(), metadata.gid(), metadata.nlink())
}

#[cfg(not(unix))]
fn changed(_: &Metadata) -> impl PartialEq + use<> {}

#[cfg(not(unix))]
use changed as attributes;
