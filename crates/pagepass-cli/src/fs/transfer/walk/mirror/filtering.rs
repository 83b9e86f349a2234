//! Which names of a source directory the filters and `-m` leave in.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{FileType, Mode, OFlags, openat};

use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::mirror::filter::{End, Scope};
use crate::fs::transfer::names::is_work_name;
use crate::fs::transfer::options::Follow;
use crate::fs::transfer::walk::{Listed, MAX_DEPTH, Sink, Walk, read_batch};

/// The most bytes in one directory's filter file.
const MAX_FILTER_FILE: u64 = 1 << 20;

/// The text of the filter file `name`, if `dir` has one.
pub fn read_filter_file(dir: BorrowedFd<'_>, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
    if !Meta::at(dir, &CString::new(name)?, true).is_ok_and(|meta| meta.kind().is_file()) {
        return Ok(None);
    }
    let file = File::from(openat(dir, name, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
    let mut text = Vec::new();
    if file.take(MAX_FILTER_FILE + 1).read_to_end(&mut text)? as u64 > MAX_FILTER_FILE {
        return Err(io::Error::other("the file is over 1 MiB"));
    }
    let is_wide = text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff");
    match is_wide {
        true => Ok(Some(
            crate::base::text::decode(&text).map_err(io::Error::other)?.0.as_bytes().into(),
        )),
        false => Ok(Some(text)),
    }
}

impl<S: Sink> Walk<'_, S> {
    pub(super) fn read_scope(
        &self,
        dir: BorrowedFd<'_>,
        above: &Scope,
        base: impl FnOnce() -> usize,
    ) -> Result<(Scope, Vec<Option<Vec<u8>>>)> {
        let filter = self.rules().1;
        let texts = filter.file_names().map(|name| read_filter_file(dir, name));
        let texts = texts.collect::<io::Result<Vec<_>>>().or_source("read the filter rules in")?;
        let base = if texts.iter().any(Option::is_some) { base() } else { 0 };
        let scope =
            filter.enter(above, base, &texts).map_err(|why| Fault::source("filter", why))?;
        Ok((scope, texts))
    }

    /// Applies the filters and `-m`, and settles the kind. `path` is that of `dir`, and is left so.
    pub(super) fn is_included(
        &self,
        dir: BorrowedFd<'_>,
        scope: &Scope,
        path: &mut Vec<u8>,
        listed: &mut Listed,
        depth: usize,
    ) -> bool {
        let ((rules, filter), follows) = (self.rules(), self.options.follow == Follow::Always);
        if listed.kind == FileType::Unknown || (listed.kind.is_symlink() && follows) {
            listed.kind = Meta::at(dir, listed.name.from(), follows)
                .map_or(FileType::Unknown, |meta| meta.kind());
        }
        if is_work_name(&listed.name.to) {
            self.report
                .notice(format!("left out {:?}: part of an unfinished copy", listed.name.to));
            return false;
        }
        let (outside, is_directory) = (path.len(), listed.kind.is_dir());
        path.extend(listed.name.to.to_bytes());
        let is_implied = listed.selection.as_ref().is_some_and(|selection| selection.is_implied());
        let mut is_included =
            is_implied || !filter.excludes(End::Source, scope, path, is_directory);
        if is_included && is_directory && rules.prunes_empty {
            path.push(b'/');
            is_included = match &listed.selection {
                Some(selection) if !selection.is_plain() => true,
                _ => self.has_content(dir, scope, path, listed.name.from(), depth) != Some(false),
            };
        }
        path.truncate(outside);
        is_included
    }

    /// Whether anything but directories would be sent from below `name`. `None` if it cannot be
    /// read, which the walk will then report.
    fn has_content(
        &self,
        at: BorrowedFd<'_>,
        above: &Scope,
        path: &mut Vec<u8>,
        name: &CStr,
        depth: usize,
    ) -> Option<bool> {
        let dir = openat(at, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .ok()
            .filter(|_| depth < MAX_DEPTH)?;
        let scope = self.read_scope(dir.as_fd(), above, || path.len()).ok()?.0;
        loop {
            let mut batch = Vec::new();
            let has_more = read_batch(dir.as_fd(), &mut batch).ok()?;
            batch.sort_unstable_by_key(|listed| listed.kind.is_dir());
            if batch
                .iter_mut()
                .any(|listed| self.is_included(dir.as_fd(), &scope, path, listed, depth + 1))
            {
                return Some(true);
            } else if !has_more {
                return Some(false);
            }
        }
    }
}
