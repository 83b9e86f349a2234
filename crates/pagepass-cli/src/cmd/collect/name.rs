//! Where a host's source is kept, and how to get there without leaving the directory.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, fsync, mkdirat, openat, unlinkat};
use rustix::io::Errno;

/// `PATH_MAX`: no file can be opened by a longer name.
const MAX_PATH: usize = 4096;
/// A name has room for 255 bytes, and must leave some for a segment's number.
const MAX_FILE_NAME: usize = 230;
const SEGMENT_DIGITS: usize = 6;

/// Logs can hold secrets, so the owner's group may read them and nobody else.
pub const DIRECTORY_MODE: u32 = 0o750;
pub const FILE_MODE: u32 = 0o640;

/// `HOST/the/source's/path`. No component is empty, `.` or `..`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Vec<u8>);

impl Name {
    /// `host` has passed `check_host`. Different sources get different names, and none gets the
    /// name of another's segment.
    pub fn new(host: &str, source: &[u8]) -> Result<Self, &'static str> {
        let relative = source.strip_prefix(b"/").ok_or("its path is not absolute")?;
        let is_plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
        if source.len() > MAX_PATH {
            return Err("its path is longer than 4096 bytes");
        } else if !relative.split(|&byte| byte == b'/').all(is_plain) {
            return Err("its path has an empty component, a dot, two dots or a NUL");
        }
        let mut name = Self([host.as_bytes(), source].concat());
        let file = name.file().as_bytes().to_vec();
        if file.len() >= MAX_FILE_NAME {
            let digest = &blake3::hash(&file).to_hex()[..32];
            name.0.truncate(name.0.len() - file.len() + MAX_FILE_NAME - 1 - digest.len());
            name.0.extend([b"~", digest.as_bytes()].concat());
        } else if looks_like_segment(&file) {
            name.0.push(b'_');
        }
        Ok(name)
    }

    /// A name that [`as_bytes`](Self::as_bytes) gave.
    pub fn stored(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn file(&self) -> &OsStr {
        self.path().file_name().unwrap_or_default()
    }

    pub fn parent(&self) -> &Path {
        self.path().parent().unwrap_or(Path::new(""))
    }

    /// The file name of a rotated segment.
    pub fn segment(&self, number: u64) -> Vec<u8> {
        [self.file().as_bytes(), format!(".{number:0SEGMENT_DIGITS$}").as_bytes()].concat()
    }

    /// Opens the file's directory a component at a time, following no link.
    pub fn open_parent(&self, root: impl AsFd, missing: Missing) -> io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut directory = openat(root, ".", flags, Mode::empty())?;
        for part in self.parent() {
            directory = match openat(&directory, part, flags, Mode::empty()) {
                Err(Errno::NOENT) if missing == Missing::Create => {
                    mkdirat(&directory, part, Mode::from(DIRECTORY_MODE))?;
                    fsync(&directory)?;
                    openat(&directory, part, flags, Mode::empty())?
                }
                opened => opened?,
            };
        }
        Ok(directory)
    }

    /// The file's directory, unless that is gone.
    pub fn find_parent(&self, root: impl AsFd) -> io::Result<Option<OwnedFd>> {
        match self.open_parent(root, Missing::Fail) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    fn file_or(&self, segment: Option<u64>) -> Vec<u8> {
        segment.map_or_else(|| self.file().as_bytes().to_vec(), |number| self.segment(number))
    }

    /// Opens a segment or the current file for reading, if it is a regular file and no link.
    pub fn read(&self, directory: impl AsFd, segment: Option<u64>) -> io::Result<Option<File>> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match openat(directory, self.file_or(segment), flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::LOOP) => return Ok(None),
            opened => File::from(opened?),
        };
        Ok(file.metadata()?.is_file().then_some(file))
    }

    /// Deletes a segment or the current file, and the directories that this leaves empty.
    pub fn delete(&self, root: impl AsFd, segment: Option<u64>) -> io::Result<()> {
        unlinkat(self.open_parent(&root, Missing::Fail)?, self.file_or(segment), AtFlags::empty())?;
        for path in self.parent().ancestors().filter(|path| !path.as_os_str().is_empty()) {
            let inner = Self::stored(path.as_os_str().as_bytes());
            let outer = inner.open_parent(&root, Missing::Fail)?;
            if unlinkat(outer, inner.file(), AtFlags::REMOVEDIR).is_err() {
                break;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Create,
    Fail,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().display().fmt(f)
    }
}

/// Whether a name ends in a dot, a segment's digits, and any underscores.
fn looks_like_segment(mut name: &[u8]) -> bool {
    while let Some(shorter) = name.strip_suffix(b"_") {
        name = shorter;
    }
    let digits = name.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    digits >= SEGMENT_DIGITS && name[..name.len() - digits].ends_with(b".")
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;

    fn name(source: &str) -> Result<String, &'static str> {
        Name::new("web", source.as_bytes()).map(|name| name.to_string())
    }

    #[test]
    fn a_source_keeps_its_path_unless_that_could_clash() {
        assert_eq!(name("/var/log/a.log").unwrap(), "web/var/log/a.log");
        assert_eq!(name("/a.log.000001").unwrap(), "web/a.log.000001_");
        assert_eq!(name("/a.log.000001_").unwrap(), "web/a.log.000001__");
        let long = |end| name(&format!("/{}{end}", "x".repeat(254))).unwrap();
        assert_eq!(long('a').len(), "web/".len() + MAX_FILE_NAME);
        assert_ne!(long('a'), long('b'));
    }

    proptest! {
        #![proptest_config(pagepass_testkit::seeded(2000))]

        #[test]
        fn whatever_is_accepted_stays_below_its_host(source in r"(/|/|\.|\.\.|a|\x00){0,8}") {
            if let Ok(name) = Name::new("web", source.as_bytes()) {
                let parts: Vec<_> = name.path().components().collect();
                prop_assert!(parts.len() > 1 && parts[0].as_os_str() == "web");
                prop_assert!(parts.iter().all(|part| matches!(part, Component::Normal(_))));
                prop_assert_eq!(name.to_string(), format!("web{source}"));
            }
        }
    }
}
