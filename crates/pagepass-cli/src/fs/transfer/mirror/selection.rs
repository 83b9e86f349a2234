//! The operands of a sync as one tree of names, by rsync's rules for the trailing slash, `-R` and
//! `--files-from`. Where several operands bring a directory of the same name, they merge.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::CWD;

use super::Mirror;
use super::filter::{End, Filter, Scope};
use crate::fs::transfer::entry::{self, Meta, c_string};
use crate::fs::transfer::fault::{Blame, Fault, Result};

/// One name at the destination, and the source paths that land on it.
#[derive(Default)]
pub struct Selection {
    origins: Vec<Origin>,
    children: BTreeMap<CString, Selection>,
}

struct Origin {
    path: CString,
    /// The index of its operand. Of several files, the first wins.
    rank: usize,
    is_directory: bool,
    /// All that it holds is wanted too.
    is_listed: bool,
    /// It was typed, and is listed but empty, as a mount point is while its mount is missing.
    is_empty_source: bool,
}

/// What there is to say about an operand that is left out.
pub enum Complaint {
    Fault(CString, Fault),
    Notice(String),
}

/// An operand, or a line of `--files-from`, taken apart.
pub struct Operand {
    pub path: Vec<u8>,
    /// Where each name that it brings to the destination starts and ends in `path`.
    names: Vec<(usize, usize)>,
    /// It ends in a slash or a dot.
    pub means_contents: bool,
}

impl Operand {
    pub fn all<'a>(sources: &'a [PathBuf], mirror: &'a Mirror) -> impl Iterator<Item = Self> + 'a {
        let typed = sources.iter().map(|source| source.as_os_str().as_bytes());
        let listed = mirror.files.iter().flat_map(|files| files.iter()).map(|line| {
            let base = sources.first().map_or(&b"."[..], |source| source.as_os_str().as_bytes());
            Self::new([base, b"/", line.to_bytes()].concat(), base.len() + 1, mirror.relative)
        });
        let typed = typed.filter(|_| mirror.files.is_none());
        typed.map(|path| Self::new(path.to_vec(), 0, mirror.relative)).chain(listed)
    }

    fn new(path: Vec<u8>, mut at: usize, is_relative: bool) -> Self {
        let marker = path[at..].windows(3).position(|window| window == b"/./");
        at += marker.filter(|_| is_relative).map_or(0, |marker| marker + 3);
        let mut names = Vec::new();
        for name in path[at..].split(|&byte| byte == b'/') {
            names.extend((!matches!(name, b"" | b".")).then_some((at, at + name.len())));
            at += name.len() + 1;
        }
        let last = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let means_contents = matches!(last, b"" | b"." | b"..");
        if !is_relative {
            names = names.pop().filter(|_| !means_contents).into_iter().collect();
        }
        Self { path, names, means_contents }
    }

    /// The names that lead to it at the destination.
    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.names.iter().map(|&(start, end)| &self.path[start..end])
    }
}

fn owned(bytes: &[u8]) -> CString {
    c_string(OsStr::from_bytes(bytes))
}

impl Selection {
    pub fn new(
        sources: &[PathBuf],
        mirror: &Mirror,
        filter: &Filter,
        follows: bool,
        mut complain: impl FnMut(Complaint),
    ) -> Self {
        let mut top = Self::default();
        for (rank, operand) in Operand::all(sources, mirror).enumerate() {
            let (path, names) = (owned(&operand.path), operand.names().collect::<Vec<_>>());
            let found = match names.contains(&&b".."[..]) {
                true => Err(Fault::source("send", "its '..' would lead out of the destination")
                    .remedy("put /./ after the last '..'")),
                false => Meta::at(CWD, &path, follows).or_source("read"),
            };
            let is_directory = match found {
                Ok(meta) => meta.kind().is_dir(),
                Err(fault) => {
                    complain(Complaint::Fault(path, fault));
                    continue;
                }
            };
            if is_directory && !mirror.directories {
                complain(Complaint::Notice(format!("skipping directory {path:?} (use -r or -a)")));
            } else if names.is_empty()
                || !filter.excludes(
                    End::Source,
                    &Scope::default(),
                    &names.join(&b'/'),
                    is_directory,
                )
            {
                let is_listed = is_directory && (mirror.recursive || operand.means_contents);
                let is_typed = mirror.files.is_none() || names.is_empty();
                let is_empty =
                    || entry::path(&path).read_dir().is_ok_and(|mut all| all.next().is_none());
                let is_empty_source = is_listed && is_typed && is_empty();
                top.insert(
                    &operand,
                    Origin { path, rank, is_directory, is_listed, is_empty_source },
                );
            }
        }
        top
    }

    fn insert(&mut self, operand: &Operand, origin: Origin) {
        let mut node = self;
        for (depth, &(start, end)) in operand.names.iter().enumerate() {
            // The directories on the way are implied. Their slash makes a link to one count as one.
            if depth > 0 && !node.origins.iter().any(|origin| origin.is_directory) {
                let path = owned(&operand.path[..start]);
                node.origins.push(Origin {
                    path,
                    rank: origin.rank,
                    is_directory: true,
                    is_listed: false,
                    is_empty_source: false,
                });
            }
            node = node.children.entry(owned(&operand.path[start..end])).or_default();
        }
        node.origins.push(origin);
    }

    /// The path that stands for this name, and whether it is a directory. A directory beats a file.
    pub fn source(&self) -> Option<(&CStr, bool)> {
        let best = self.origins.iter().min_by_key(|o| (!o.is_directory, !o.is_listed, o.rank))?;
        Some((&best.path, best.is_directory))
    }

    pub fn is_empty(&self) -> bool {
        self.origins.is_empty() && self.children.is_empty()
    }

    /// The directories whose whole contents land here.
    pub fn listed(&self) -> impl Iterator<Item = &CStr> {
        self.origins.iter().filter(|origin| origin.is_listed).map(|origin| &*origin.path)
    }

    /// Whether it is there only because it leads to what an operand names.
    pub fn is_implied(&self) -> bool {
        !self.children.is_empty()
    }

    pub fn has_empty_source(&self) -> bool {
        self.origins.iter().any(|origin| origin.is_empty_source)
    }

    /// Whether this is one directory and all that it holds.
    pub fn is_plain(&self) -> bool {
        self.children.is_empty() && self.listed().count() == 1
    }

    /// What lands in this directory. `enters` is given a listed directory and one that is found in
    /// it, and says whether that is listed too.
    pub fn into_children(
        self,
        follows: bool,
        enters: impl Fn(&Meta, &Meta) -> bool,
    ) -> Result<BTreeMap<CString, Self>> {
        let mut children = self.children;
        for Origin { path: parent, rank, .. } in self.origins.into_iter().filter(|o| o.is_listed) {
            let above = Meta::at(CWD, &parent, true).or_source("list")?;
            for entry in std::fs::read_dir(entry::path(&parent)).or_source("list")? {
                let entry = entry.or_source("list")?;
                let path = c_string(entry.path());
                let meta = Meta::at(CWD, &path, follows).ok().filter(|meta| meta.kind().is_dir());
                let is_listed = meta.is_some_and(|meta| enters(&above, &meta));
                let origin = Origin {
                    path,
                    rank,
                    is_directory: meta.is_some(),
                    is_listed,
                    is_empty_source: false,
                };
                children.entry(c_string(entry.file_name())).or_default().origins.push(origin);
            }
        }
        Ok(children)
    }
}
