//! `--backup`: what is about to be replaced or deleted gets a second name first.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};

use pagepass::copy::{Copier, Span};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::{from_landing, open_below};
use crate::base::failure::Failure;
use crate::fs::transfer::entry::{Entry, FileId, Meta, Name, c_string, path};
use crate::fs::transfer::fault::{Blame, Result};
use crate::fs::transfer::landing::{Landing, open_directory};
use crate::fs::transfer::mirror::Backup;
use crate::fs::transfer::names::part_name;
use crate::fs::transfer::options::Preserve;
use crate::fs::transfer::target::attributes::Attributes;
use crate::fs::transfer::target::dir::{Dir, State};
use crate::fs::transfer::target::{Target, stage};
use crate::fs::transfer::xattr::{Holder, path_through};

pub struct Backups {
    suffix: CString,
    /// `--backup-dir`: a directory, and the names below it, which are made when they are needed. No
    /// link is followed among those, since a sender could have planted it.
    directory: Option<(OwnedFd, Vec<CString>)>,
}

impl Backups {
    pub fn new(backup: &Backup, landing: &Landing) -> std::result::Result<Self, Failure> {
        // A destination that does not exist yet has nothing to back up.
        let Some(typed) = backup.directory.as_ref().and_then(|typed| from_landing(landing, typed))
        else {
            return Ok(Self { suffix: backup.suffix.clone(), directory: None });
        };
        let is_inside =
            typed.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let open = |start: &Path| {
            open_directory(&landing.dir, &c_string(Path::new(".").join(start)), OFlags::PATH)
        };
        let mut starts =
            typed.ancestors().filter(|start| !is_inside || start.as_os_str().is_empty());
        let directory = starts.find_map(|start| {
            let names = typed.strip_prefix(start).ok()?.iter().map(c_string).collect();
            Some((open(start).ok()?, names))
        });
        let missing = || Failure::new(format_args!("cannot reach --backup-dir {typed:?}"));
        Ok(Self { suffix: backup.suffix.clone(), directory: Some(directory.ok_or_else(missing)?) })
    }

    /// Whether backups stay in the directory of their originals.
    pub fn stay_beside(&self) -> bool {
        self.directory.is_none()
    }

    /// The ids of `--backup-dir`, and of the directories on the way there.
    pub fn ids(&self) -> Vec<FileId> {
        let Some((start, names)) = &self.directory else { return Vec::new() };
        let mut names = names.iter();
        let dirs = std::iter::successors(start.try_clone().ok(), |dir| {
            open_below(dir, names.next()?).ok()
        });
        dirs.filter_map(|dir| Some(Meta::of(dir).ok()?.id)).collect()
    }

    /// Makes and opens the directory for the backups of what is in `prefix`.
    fn open(&self, dir: BorrowedFd<'_>, prefix: &[u8]) -> std::io::Result<OwnedFd> {
        let Some((start, names)) = &self.directory else { return dir.try_clone_to_owned() };
        let below = prefix.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let below = below.map(|name| CString::new(name).expect("names hold no NUL"));
        let own = names.iter().cloned().map(|name| (name, false));
        own.chain(below.map(|name| (name, true))).try_fold(
            start.try_clone()?,
            |dir, (name, is_backup)| {
                match open_below(&dir, &name) {
                    Err(Errno::NOENT) => {}
                    // The backup of a file that has since become a directory.
                    Err(Errno::NOTDIR | Errno::LOOP) if is_backup => {
                        _ = fs::unlinkat(&dir, &name, AtFlags::empty())
                    }
                    opened => return Ok(opened?),
                }
                match fs::mkdirat(&dir, &name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => Ok(open_below(&dir, &name)?),
                    Err(errno) => Err(errno.into()),
                }
            },
        )
    }
}

impl Target {
    /// Gives `name`, which is no directory, a backup if that is asked for. `prefix` is the path of `dir`.
    pub(super) fn back_up(&self, dir: BorrowedFd<'_>, prefix: &[u8], name: &CStr) -> Result<()> {
        let Some(backups) = &self.shared().backups else { return Ok(()) };
        let to = backups.open(dir, prefix).or_sink("make the backup directory for")?;
        let copy =
            CString::new([name.to_bytes(), backups.suffix.to_bytes()].concat()).expect("no NUL");
        let part = part_name(&copy);
        stage::remove(to.as_fd(), &part).or_sink("back up")?;
        let made = match fs::linkat(dir, name, &to, &part, AtFlags::empty()) {
            Ok(()) => Ok(()),
            Err(_) => self.duplicate((dir, name), (to.as_fd(), &part)),
        };
        let rename = || fs::renameat(&to, &part, &to, &copy);
        let result = made.and_then(|()| {
            match rename() {
                // The backup of a directory that has since become a file.
                Err(Errno::ISDIR) if !backups.stay_beside() => {
                    std::fs::remove_dir_all(path_through(to.as_fd(), &copy)).or_sink("back up")?;
                    rename()
                }
                renamed => renamed,
            }
            .or_sink("back up")
        });
        let _ = fs::unlinkat(&to, &part, AtFlags::empty());
        result
    }

    /// For another file system, or one that has no hard links.
    fn duplicate(
        &self,
        (dir, name): (BorrowedFd<'_>, &CStr),
        (to, copy): (BorrowedFd<'_>, &CStr),
    ) -> Result<()> {
        let meta = Meta::at(dir, name, false).or_sink("back up")?;
        let open = |dir, name, flags| {
            fs::openat(dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
        };
        let private = Mode::RUSR | Mode::WUSR;
        match meta.kind().is_symlink() {
            true => fs::readlinkat(dir, name, Vec::new())
                .and_then(|text| fs::symlinkat(path(&text), to, copy)),
            false => fs::mknodat(to, copy, meta.kind(), private, meta.device),
        }
        .or_sink("back up")?;
        let is_file = meta.kind().is_file();
        let made = open(to, copy, if is_file { OFlags::WRONLY } else { OFlags::PATH })
            .or_sink("back up")?;
        if is_file {
            let old = open(dir, name, OFlags::NONBLOCK).or_sink("back up")?;
            Copier::new().immutable().copy(&old, &made, Span::all()).or_sink("back up")?;
        }
        let xattrs = Holder::Link(&path_through(dir, name)).read(|_| true).unwrap_or_default();
        let entry = Entry { name: Name::new(copy.into()), meta, xattrs };
        let all = Preserve { mode: true, owner: true, times: true, ..Preserve::default() };
        // The bytes are what counts, and the other file system may have no modes or owners.
        let applied = Attributes::of(&entry, all).apply(made.as_fd(), is_file, &self.report);
        applied.or_else(|fault| if fault.is_refusal() { Ok(()) } else { Err(fault) })
    }
}

impl Dir {
    /// In a sync, removes what has the name that a new directory is to get.
    pub(in crate::fs::transfer::target) fn displace(&self, name: &CStr) -> Result<()> {
        if self.target.mirror.is_none() || self.look_up(name)?.is_none_or(|old| old.kind().is_dir())
        {
            return Ok(());
        }
        self.back_up(name)?;
        fs::unlinkat(self.fd(), name, AtFlags::empty()).or_sink("replace")
    }

    /// Call it before something else takes `name`.
    pub(in crate::fs::transfer::target) fn back_up(&self, name: &CStr) -> Result<()> {
        let is_asked = self.target.mirror.as_ref().is_some_and(|shared| shared.backups.is_some());
        if !is_asked
            || self.state != State::Existing
            || self.look_up(name)?.is_none_or(|old| old.kind().is_dir())
        {
            return Ok(());
        }
        self.target.back_up(self.fd(), &self.place.prefix(), name)
    }
}
