//! Giving a file or a folder another name, without taking anything out from under a rule.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use pagepass_http::{Request, Status};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::target::{Target, check_preconditions, lock_names};
use crate::cmd::serve::files::with_descriptors;
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::options::mount::is_within;
use crate::fs::publish::{self, sync_directory};

/// What is looked through before a folder is renamed under rules by path. Other changes wait
/// meanwhile, and each level holds a descriptor.
const MOST_ENTRIES: usize = 100_000;
const MOST_LEVELS: usize = 64;

/// Never replaces anything. `check` is given the old and the new path of all that moves.
pub fn rename(
    request: &Request<'_>,
    (from, to): (&Target, &Target),
    check: impl Fn(&[u8], &[u8]) -> Result<(), Halt>,
) -> Result<(), Halt> {
    if from.name().is_empty() || to.name().is_empty() {
        return Err(Halt::Refuse(Status::FORBIDDEN, "the root cannot be renamed or replaced"));
    }
    check(&from.path, &to.path)?;
    let missing = |errno| if errno == Errno::NOTDIR { Errno::NOENT } else { errno };
    let source = from.directory().map_err(missing)?;
    let sink = to.directory().map_err(|errno| match errno {
        Errno::NOENT => Halt::Refuse(Status::CONFLICT, "the folder of the new name does not exist"),
        errno => errno.into(),
    })?;
    if from.holds_a_site() || to.holds_a_site() {
        return Err(Halt::Refuse(Status::FORBIDDEN, "the folder holds another site"));
    }
    let lock = lock_names();
    check_preconditions(request, Some(&from.current()?.ok_or(Errno::NOENT)?))?;
    if from.site.has_rules_by_path() {
        let check =
            |below: &[u8]| check(&[from.stem(), below].concat(), &[to.stem(), below].concat());
        let mut survey = Survey { check, below: Vec::new(), budget: MOST_ENTRIES };
        survey.enter(&source, from.name(), MOST_LEVELS)?;
    }
    publish::rename((&source, from.name()), (&sink, to.name()), false).map_err(
        |errno| match errno {
            Errno::EXIST => Halt::Refuse(Status::PRECONDITION_FAILED, "the new name is taken"),
            Errno::INVAL => Halt::Refuse(Status::CONFLICT, "a folder cannot be moved into itself"),
            Errno::XDEV => Halt::Refuse(Status::CONFLICT, "the new name is on another file system"),
            errno => errno.into(),
        },
    )?;
    drop(lock);
    Ok(sync_directory(&sink).and(sync_directory(&source))?)
}

impl Target {
    /// The URL path without a final slash.
    fn stem(&self) -> &[u8] {
        self.path.strip_suffix(b"/").unwrap_or(&self.path)
    }

    /// Whether another site is mounted below it, or has its root at or below it.
    fn holds_a_site(&self) -> bool {
        let site = &self.site;
        let named = site.root.path.join(OsStr::from_bytes(site.inside(self.stem())));
        let real = named.canonicalize().unwrap_or_else(|_| named.clone());
        let mut roots = site
            .other_roots
            .iter()
            .flat_map(|root| [Some(root.clone()), root.canonicalize().ok()])
            .flatten();
        site.nested.iter().any(|prefix| is_within(prefix, self.stem()))
            || roots.any(|root| root.starts_with(&named) || root.starts_with(&real))
    }
}

/// Goes through every name in a tree, hidden ones too, and follows no link.
struct Survey<F> {
    check: F,
    /// The path so far, from the top of the tree.
    below: Vec<u8>,
    budget: usize,
}

impl<F: Fn(&[u8]) -> Result<(), Halt>> Survey<F> {
    fn enter(&mut self, parent: &OwnedFd, name: &[u8], levels: usize) -> Result<(), Halt> {
        const TOO_MUCH: Halt = Halt::Refuse(
            Status::FORBIDDEN,
            "the rules cannot be checked for over 100,000 entries or 64 levels; move it in parts",
        );
        let status = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if !FileType::from_raw_mode(status.st_mode).is_dir() {
            return Ok(());
        }
        let levels = levels.checked_sub(1).ok_or(TOO_MUCH)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = with_descriptors(|| fs::openat(parent, name, flags, Mode::empty()))?;
        let len = self.below.len();
        for entry in with_descriptors(|| Dir::read_from(&folder))? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if matches!(name, b"." | b"..") {
                continue;
            }
            self.budget = self.budget.checked_sub(1).ok_or(TOO_MUCH)?;
            self.below.truncate(len);
            self.below.extend(b"/".iter().chain(name));
            (self.check)(&self.below)?;
            if matches!(entry.file_type(), FileType::Directory | FileType::Unknown) {
                self.enter(&folder, name, levels)?;
            }
        }
        Ok(())
    }
}
