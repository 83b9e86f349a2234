//! The destination of a sync: what is up to date, what is in the way, and what is extraneous.

mod backup;
mod compare;
mod delete;
mod directory;
mod file;

use std::borrow::Cow;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use nix::unistd::{Group, User};
use rustix::fs::OFlags;

use self::backup::Backups;
use self::delete::Extraneous;
use super::Target;
use super::attributes::ANYONE;
use super::stage::ME;
use crate::base::failure::Failure;
use crate::fs::transfer::entry::{Entry, FileId, c_string, path};
use crate::fs::transfer::landing::{Landing, open_directory};
use crate::fs::transfer::mirror::change::{Change, Update, escaped};
use crate::fs::transfer::mirror::filter::Filter;
use crate::fs::transfer::mirror::{Deletion, Mirror, Verbosity, chmod};
use crate::fs::transfer::report::{Count, Report};
use crate::fs::transfer::xattr::is_acl;

/// What all the directories of one sync share.
pub struct Shared {
    rules: Mirror,
    filter: Filter,
    /// The new name of the top directory, or of the only file.
    rename: CString,
    renames_file: bool,
    chown: [Option<u32>; 2],
    /// The groups that this process may give a file to. `None` for root, who may give any.
    groups: Option<Vec<u32>>,
    link_dest: Vec<OwnedFd>,
    backups: Option<Backups>,
    extraneous: Mutex<Vec<Extraneous>>,
    /// What is never deleted, though it lies in the destination: the sources and the backups.
    spared: Mutex<Vec<FileId>>,
    deletions: AtomicU64,
    source_has_failed: AtomicBool,
    source_is_empty: AtomicBool,
    /// For `--remove-source-files`: the digests of the paths that hold their source's bytes.
    held: Mutex<Vec<u128>>,
    /// A directory could not be finished, so what is in it may not be where it belongs.
    is_unsettled: AtomicBool,
}

impl Shared {
    pub fn new(rules: &Mirror, landing: &Landing, report: &Report) -> Result<Self, Failure> {
        let [user, group] = &rules.chown;
        let user = id_of(user, "user", |name| Some(User::from_name(name).ok()??.uid.as_raw()))?;
        let group = id_of(group, "group", |name| Some(Group::from_name(name).ok()??.gid.as_raw()))?;
        let groups = rustix::process::getgroups().unwrap_or_default();
        let groups = groups.into_iter().map(|group| group.as_raw()).chain([ME.1]);
        let open_basis = |typed: &CString| {
            let open = |from: Cow<'_, Path>| {
                open_directory(&landing.dir, &c_string(&*from), OFlags::PATH).ok()
            };
            let opened = from_landing(landing, typed).and_then(open);
            if opened.is_none() {
                report.notice(format!(
                    "--link-dest {typed:?} is no directory, seen from the destination"
                ));
            }
            opened
        };
        Ok(Self {
            filter: Filter::new(&rules.rules, rules.deletes_excluded).map_err(Failure::usage)?,
            rename: landing.rename.clone().unwrap_or_else(|| c".".into()),
            renames_file: landing.renames_file,
            chown: [user, group],
            groups: (ME.0 != 0).then(|| groups.collect()),
            link_dest: rules.link_dest.iter().filter_map(open_basis).collect(),
            backups: rules
                .backup
                .as_ref()
                .map(|backup| Backups::new(backup, landing))
                .transpose()?,
            rules: rules.clone(),
            extraneous: Mutex::default(),
            spared: Mutex::default(),
            deletions: 0.into(),
            source_has_failed: false.into(),
            source_is_empty: false.into(),
            held: Mutex::default(),
            is_unsettled: false.into(),
        })
    }
}

fn id_of(
    name: &Option<String>,
    what: &str,
    find: fn(&str) -> Option<u32>,
) -> Result<Option<u32>, Failure> {
    let id = |name: &String| {
        let id = find(name).or_else(|| name.parse().ok());
        id.ok_or_else(|| Failure::new(format_args!("--chown: there is no {what} {name:?}")))
    };
    name.as_ref().map(id).transpose()
}

/// Turns a path that is relative to the destination, which need not exist yet, into one that is
/// relative to the landing's directory.
fn from_landing<'a>(landing: &Landing, typed: &'a CStr) -> Option<Cow<'a, Path>> {
    let typed = path(typed);
    if typed.is_absolute() || landing.renames_file || landing.rename.as_deref() == Some(c".") {
        return Some(typed.into());
    }
    Some(Path::new(".").join(typed.strip_prefix("..").ok()?).into())
}

impl Target {
    fn shared(&self) -> &Shared {
        self.mirror.as_ref().expect("this is a sync")
    }

    /// Turns the description of a source into that of its copy. An owner that is not to be set
    /// becomes [`ANYONE`].
    pub fn adapt(&self, entry: &mut Entry) {
        let Some(Shared { rules, chown, groups, rename, renames_file, .. }) = &self.mirror else {
            return;
        };
        let (is_directory, meta) = (entry.meta.kind().is_dir(), &mut entry.meta);
        if !meta.kind().is_symlink() {
            meta.mode = chmod::apply(&rules.chmod, meta.mode, is_directory);
        }
        let (user, group) = (chown[0].unwrap_or(meta.owner.0), chown[1].unwrap_or(meta.owner.1));
        let sets_user = rules.owner && groups.is_none();
        let sets_group = rules.group && groups.as_ref().is_none_or(|own| own.contains(&group));
        // A set-id bit was meant for the source's owner, not for whoever runs this.
        for (bit, is_kept) in
            [(0o4000, sets_user || user == ME.0), (0o2000, sets_group || group == ME.1)]
        {
            if !is_kept && !is_directory {
                meta.mode &= !bit;
            }
        }
        meta.owner =
            (if sets_user { user } else { ANYONE }, if sets_group { group } else { ANYONE });
        if groups.is_some() {
            entry.xattrs.retain(|(name, _)| is_acl(name) || name.to_bytes().starts_with(b"user."));
        }
        let is_renamed =
            if *renames_file { !is_directory } else { entry.name.to.as_c_str() == c"." };
        if is_renamed {
            let own = std::mem::replace(&mut entry.name.to, rename.clone());
            entry.name.operand.get_or_insert(own);
        }
    }

    /// Notes what the source's end has run into. Either rules out deleting.
    pub fn hear_of_source(&self, has_failed: bool, is_empty: bool) {
        if let Some(shared) = &self.mirror {
            shared.source_has_failed.fetch_or(has_failed, Relaxed);
            shared.source_is_empty.fetch_or(is_empty, Relaxed);
        }
    }

    fn source_has_failed(&self) -> bool {
        self.shared().source_has_failed.load(Relaxed)
            || self.report.counts.get(Count::SourceErrors) > 0
    }

    pub(super) fn unsettle(&self) {
        self.mirror.iter().for_each(|shared| shared.is_unsettled.store(true, Relaxed));
    }

    /// Keeps these from being deleted.
    pub fn spare(&self, ids: impl IntoIterator<Item = FileId>) {
        self.shared().spared.lock().unwrap().extend(ids);
    }

    /// After [`finish`](Self::finish): the digests of the paths whose sources may be removed.
    pub fn take_held(&self) -> Vec<u128> {
        let shared = self.shared();
        if shared.is_unsettled.load(Relaxed) || self.is_interrupted() {
            return Vec::new();
        }
        std::mem::take(&mut shared.held.lock().unwrap())
    }

    /// Lists a change, as far as `-v` or `-i` ask. `path` is called only then.
    fn list(&self, entry: &Entry, change: Change, update: Update, path: impl FnOnce() -> String) {
        let (rules, kind) = (&self.shared().rules, entry.meta.kind());
        let slash = if kind.is_dir() { "/" } else { "" };
        match rules.verbosity {
            _ if matches!(rules.deletion, Deletion::Only { .. }) => {}
            Verbosity::Itemized => {
                let code = change.code(update, kind, self.options.preserve.times);
                self.report.line(format!("{code} {}{slash}", path()));
            }
            Verbosity::Names if update != Update::Repaired || kind.is_dir() => {
                self.report.line(format!("{}{slash}", path()));
            }
            _ => {}
        }
    }

    fn list_deletion(&self, path: &[u8], is_directory: bool) {
        let word = match self.shared().rules.verbosity {
            Verbosity::Silent => return,
            Verbosity::Names => "deleting",
            Verbosity::Itemized => "*deleting  ",
        };
        self.report.line(format!(
            "{word} {}{}",
            escaped(path),
            if is_directory { "/" } else { "" }
        ));
    }
}

fn open_below(dir: impl AsFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    open_directory(dir, name, OFlags::NOFOLLOW)
}

/// Calls `each` with the names in a directory.
fn for_names(dir: BorrowedFd<'_>, mut each: impl FnMut(&CStr)) -> rustix::io::Result<()> {
    for entry in rustix::fs::Dir::new(open_below(dir, c".")?)? {
        let entry = entry?;
        if ![c".", c".."].contains(&entry.file_name()) {
            each(entry.file_name());
        }
    }
    Ok(())
}
