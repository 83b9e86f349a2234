//! What a site must know of the folders that other sites serve.

use std::path::{Path, PathBuf};

use super::Site;
use crate::cmd::serve::options::AccessRule;
use crate::cmd::serve::root::Fence;

impl Site {
    /// What a symlink of this site could lead into: the other sites' roots, and its own rules.
    pub(super) fn fences<'a>(&self, others: impl Iterator<Item = &'a Site>) -> Vec<Fence> {
        let own = real(&self.root.path);
        let reachable = others.filter(|other| {
            let theirs = real(&other.root.path);
            theirs != own && (self.root.open_ended || theirs.starts_with(&own))
        });
        let fences = reachable.map(|other| Fence {
            root: other.root.path.clone(),
            bars_reads: !self.admits_no_more_than(other),
            bars_writes: self.upload.is_some()
                && (other.upload.is_none()
                    || other.credentials != self.credentials
                    || other.link_keys != self.link_keys
                    || !(self.writers.is_empty() && other.writers.is_empty())
                    || !self.admits_no_more_than(other)),
            holds_uploads: other.upload.is_some() && !self.trusts_uploads,
            rules: None,
        });
        fences
            .filter(|fence| fence.bars_reads || fence.bars_writes || fence.holds_uploads)
            .chain(self.own_fence())
            .collect()
    }

    fn own_fence(&self) -> Option<Fence> {
        let globs =
            |rules: &[AccessRule]| rules.iter().filter_map(|rule| rule.paths.clone()).collect();
        self.rules().any(|rule| rule.paths.is_some()).then(|| Fence {
            root: self.root.path.clone(),
            bars_reads: false,
            bars_writes: false,
            holds_uploads: false,
            rules: Some((self.prefix.clone(), globs(&self.readers))),
        })
    }

    /// The folders beneath this site's root, as relative paths, that some site takes uploads in.
    pub(super) fn upload_folders<'a>(&self, all: impl Iterator<Item = &'a Site>) -> Vec<PathBuf> {
        let own = real(&self.root.path);
        let folders = all
            .filter(|site| site.upload.is_some() && !self.trusts_uploads)
            .map(|site| real(&site.root.path));
        let inside = |folder: PathBuf| match own.starts_with(&folder) {
            true => Some(PathBuf::new()),
            false => folder.strip_prefix(&own).ok().map(Into::into),
        };
        folders.filter_map(inside).collect()
    }

    /// Whether everyone who may read this site may read `other`.
    fn admits_no_more_than(&self, other: &Self) -> bool {
        let is_allowed = |network| other.allow.contains(network);
        let is_as_private = self.private
            && self.readers.is_empty()
            && (&self.credentials, &self.link_keys) == (&other.credentials, &other.link_keys);
        other.readers.is_empty()
            && (!other.private || is_as_private)
            && (other.allow.is_empty()
                || (!self.allow.is_empty() && self.allow.iter().all(is_allowed)))
            && other.deny.iter().all(|network| self.deny.contains(network))
    }
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}
