//! cp's rules for where the operands land, and under which names.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::entry::{Meta, Name, c_string};
use super::fault::{Blame, Fault};
use super::options::Options;
use crate::base::failure::Failure;

/// What the destination operand is meant as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Aim {
    /// A directory to copy into.
    Into,
    /// The copy itself.
    Onto,
    /// The first if it is a directory, else the second.
    Either,
}

/// The directory that the operands land in.
pub struct Landing {
    pub dir: OwnedFd,
    /// As typed; empty for the current directory.
    pub path: PathBuf,
    /// The one source's new name. `.` merges it into `dir`.
    pub rename: Option<CString>,
    /// The destination ends in a slash, so the source must be a directory.
    pub wants_directory: bool,
    /// In a sync, `rename` is for the one file, not for the top directory.
    pub renames_file: bool,
}

impl Landing {
    pub fn find(destination: &Path, aim: Aim) -> Result<Self, Failure> {
        let refusal = |fault: Fault| fault.at(destination);
        match open_directory(CWD, &c_string(destination), OFlags::empty()) {
            Ok(dir) => {
                let rename = (aim == Aim::Onto).then(|| c".".to_owned());
                let path = destination.to_owned();
                Ok(Self { dir, path, rename, wants_directory: false, renames_file: false })
            }
            Err(Errno::NOENT | Errno::NOTDIR) if aim != Aim::Into => {
                let (parent, name) = split(destination);
                let dir = open_directory(CWD, &c_string(or_dot(parent)), OFlags::empty());
                let dir = dir.and_then(|dir| if name == "." { Err(Errno::NOENT) } else { Ok(dir) });
                Ok(Self {
                    dir: dir.or_sink("create").map_err(refusal)?,
                    path: parent.to_owned(),
                    rename: Some(c_string(name)),
                    wants_directory: destination.as_os_str().as_bytes().ends_with(b"/"),
                    renames_file: false,
                })
            }
            Err(errno) => Err(errno).or_sink("copy into").map_err(|fault| {
                let remedy = "with several sources or -t, it must be a directory";
                refusal(fault.remedy_for(&[Errno::NOENT, Errno::NOTDIR], remedy))
            }),
        }
    }

    /// rsync's rules: the destination is a directory, unless it can be the new name of one file.
    pub fn for_mirror(
        destination: &Path,
        is_one_file: bool,
        options: &Options,
    ) -> Result<Self, Failure> {
        let parent = or_dot(split(destination).0);
        let mut destination = destination;
        if options.mirror.as_ref().is_some_and(|rules| rules.makes_path) && !parent.exists() {
            if options.dry_run {
                let missing = parent.ancestors().take_while(|path| !or_dot(path).exists());
                destination = missing.last().unwrap_or(parent);
            } else {
                std::fs::create_dir_all(parent)
                    .or_sink("create")
                    .map_err(|fault| fault.at(parent))?;
            }
        }
        let found = Self::find(destination, Aim::Onto);
        let found =
            found.map_err(|f| if parent.exists() { f } else { f.remedy("use --mkpath") })?;
        let name = found.rename.as_deref().filter(|&name| name != c".");
        let renames_file = is_one_file && name.is_some() && !found.wants_directory;
        if !renames_file && name.is_some_and(|name| Meta::at(&found.dir, name, false).is_ok()) {
            let fault = Fault::sink("sync into", "it is not a directory");
            return Err(fault.at(destination));
        }
        Ok(Self { wants_directory: false, renames_file, ..found })
    }
}

/// Opens a directory for reading if that is allowed, and else just to name things in it.
pub fn open_directory(at: impl AsFd, path: &CStr, flags: OFlags) -> Result<OwnedFd, Errno> {
    let open = |how| openat(&at, path, OFlags::DIRECTORY | OFlags::CLOEXEC | how, Mode::empty());
    match open(flags) {
        Err(Errno::ACCESS) => open(flags | OFlags::PATH),
        result => result,
    }
}

/// A path's directory, which may be empty, and its last name. That is `.` where the path has no
/// name of its own, as in `a/.`, `..` and `/`.
pub fn split(path: &Path) -> (&Path, &OsStr) {
    let bytes = path.as_os_str().as_bytes();
    let end = bytes.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
    let start = bytes[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    let name = match &bytes[start..end] {
        b"" | b".." => b".",
        name => name,
    };
    (Path::new(OsStr::from_bytes(&bytes[..start])), OsStr::from_bytes(name))
}

pub fn or_dot(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}

/// What to say if a source ends in a slash, which means more to rsync than to cp. `directory` and
/// `rename` are those of the [`Landing`].
pub fn slash_notice(
    sources: &[PathBuf],
    directory: &Path,
    rename: Option<&CStr>,
) -> Option<String> {
    let has_slash = |path: &&PathBuf| path.as_os_str().as_bytes().ends_with(b"/");
    let source = sources.iter().filter(has_slash).find(|path| split(path).1 != ".")?;
    let (copy, source) = (directory.join(split(source).1), source.display());
    rename.is_none().then(|| {
        format!(
            "'{source}' becomes '{}', as in cp; rsync would copy only its contents (for that, write \
             '{source}.'; without the slash there is no notice)",
            copy.display()
        )
    })
}

/// The operands' names, in rounds that must run one after the other. No two in a round can land
/// on the same path.
pub fn rounds(sources: &[PathBuf], rename: Option<&CStr>) -> Vec<Vec<Name>> {
    let mut rounds: Vec<Vec<Name>> = Vec::new();
    let mut last_round = HashMap::new();
    // A source that merges into the destination may hold any name, so it has a round to itself.
    let mut first_open = 0;
    for source in sources {
        let to = rename.map_or_else(|| c_string(split(source).1), CStr::to_owned);
        let mut round = last_round.get(&to).map_or(0, |last| last + 1).max(first_open);
        if to.as_c_str() == c"." {
            round = rounds.len();
            first_open = round + 1;
        }
        last_round.insert(to.clone(), round);
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        rounds[round].push(Name { to, operand: Some(c_string(source)) });
    }
    rounds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_split_as_cp_reads_them() {
        let cases = [
            ("a", "", "a"),
            ("a/b//", "a/", "b"),
            ("/a", "/", "a"),
            ("a/.", "a/", "."),
            ("..", "", "."),
        ];
        for (path, parent, name) in cases {
            assert_eq!(split(Path::new(path)), (Path::new(parent), OsStr::new(name)), "{path}");
        }
    }

    #[test]
    fn operands_that_could_collide_get_separate_rounds() {
        let sources = ["a/x", "y", "b/x", "c/.", "z"].map(PathBuf::from);
        let sizes: Vec<_> = rounds(&sources, None).iter().map(Vec::len).collect();
        assert_eq!(sizes, [2, 1, 1, 1]);
    }
}
