//! A directory of a sync, and the sifting of its source's listing.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags, mkdirat};

use super::compare::Content;
use crate::fs::transfer::entry::{Entry, Meta};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::landing::open_directory;
use crate::fs::transfer::mirror::change::{Change, Update, escaped};
use crate::fs::transfer::mirror::filter::Scope;
use crate::fs::transfer::mirror::{Deletion, Item, Listing};
use crate::fs::transfer::report::Count;
use crate::fs::transfer::target::dir::{Dir, State};
use crate::fs::transfer::walk::read_filter_file;

impl Dir {
    pub(in crate::fs::transfer::target) fn mirror_directory(
        self: &Arc<Self>,
        entry: &Entry,
    ) -> Result<Self> {
        let (target, name) = (&self.target, entry.name.to.as_c_str());
        let (shared, is_top) = (target.shared(), self.place.parent.is_none());
        let old = self.visible(self.look_up(name)?);
        let found = old.filter(|old| old.kind().is_dir());
        let only_deletes = matches!(shared.rules.deletion, Deletion::Only { .. });
        if self.view.is_passed_over
            || (!is_top && target.skips(entry, old.as_ref()))
            || (only_deletes && found.is_none())
        {
            return self.passed_over(entry);
        }
        if entry.is_placeholder() && old.is_none() && !target.options.dry_run {
            mkdirat(self.fd(), name, Mode::from_raw_mode(0o777)).or_sink("create")?;
        }
        let open = |base| {
            open_directory(base, if is_top { c"." } else { name }, OFlags::NOFOLLOW | OFlags::PATH)
                .ok()
        };
        let above = if is_top { &shared.link_dest } else { &self.view.bases };
        let bases: Vec<_> = above.iter().filter_map(open).collect();
        let like_basis = || {
            let base = bases.first()?.as_fd();
            Some(target.differences(entry, (base, c".", &Meta::of(base).ok()?)))
        };
        let (change, update) = match found {
            Some(old) => (target.differences(entry, (self.fd(), name, &old)), Update::Repaired),
            None => (like_basis().unwrap_or_else(Change::new), Update::Made),
        };
        let mut dir = self.child(entry)?;
        (dir.view.bases, dir.view.above) = (bases, self.scope());
        if !entry.is_placeholder() {
            let counted = if found.is_none() { Count::Directories } else { Count::Repaired };
            target.report.counts.add(counted, (found.is_none() || !change.is_empty()).into());
            if !change.is_empty() {
                target.list(entry, change, update, || escaped(&self.place.relative(&entry.name)));
            }
        }
        Ok(dir)
    }

    /// What users can see of `old`: nothing in a directory that has no name yet.
    pub(super) fn visible(&self, old: Option<Meta>) -> Option<Meta> {
        old.filter(|_| self.state == State::Existing)
    }

    pub(super) fn scope(&self) -> Scope {
        self.view.scope.get().unwrap_or(&self.view.above).clone()
    }

    /// Whether [`sift`](Self::sift) could strike anything out, or find anything to delete.
    pub fn sifts(&self) -> bool {
        self.state == State::Existing || self.view.is_passed_over
    }

    /// Says of each item, which has been [adapted](crate::fs::transfer::target::Target::adapt),
    /// whether there may be anything to do for it.
    pub fn sift(&self, listing: &Listing) -> Result<Vec<bool>> {
        let (target, items) = (&self.target, listing.items.iter());
        let rules = &target.shared().rules;
        target.hear_of_source(listing.follows_error, false);
        if self.state == State::Existing && rules.clears_directories {
            let scope =
                self.read_scope(listing).inspect_err(|_| target.hear_of_source(true, false))?;
            self.view.scope.get_or_init(|| scope);
        }
        if self.state == State::Existing && rules.deletion != Deletion::Never {
            self.note_wanted(items.clone().map(|item| item.entry.name.to.as_c_str()));
            self.view.is_listed.fetch_or(listing.completes, Relaxed);
            self.view.has_empty_source.fetch_or(listing.is_empty_source, Relaxed);
        }
        let is_idle = self.view.is_passed_over || matches!(rules.deletion, Deletion::Only { .. });
        let is_needed = |item: &Item| {
            let meta = &item.entry.meta;
            let is_wanted = !is_idle && rules.takes(meta.kind());
            let is_settled = is_wanted && self.is_settled(item);
            if is_settled {
                target.report.skipped(meta.size);
            }
            is_wanted && !is_settled
        };
        Ok(items.map(is_needed).collect())
    }

    /// The source's filter files count, and this directory's own where the source has none.
    fn read_scope(&self, listing: &Listing) -> Result<Scope> {
        let filter = &self.target.shared().filter;
        let mut texts = Vec::new();
        for (index, name) in filter.file_names().enumerate() {
            texts.push(match listing.filter_files.get(index) {
                Some(Some(text)) => Some(text.clone()),
                _ => read_filter_file(self.fd(), name).or_sink("read the filter rules in")?,
            });
        }
        let base = if texts.is_empty() { 0 } else { self.place.prefix().len() };
        filter.enter(&self.view.above, base, &texts).map_err(|why| Fault::sink("delete in", why))
    }

    fn is_settled(&self, Item { entry, text }: &Item) -> bool {
        let (target, name) = (&self.target, entry.name.to.as_c_str());
        let Ok(old) = self.look_up(name).map(|old| self.visible(old)) else { return false };
        let is_current = |old: Meta| {
            let found = (self.fd(), name, &old);
            old.kind() == entry.meta.kind()
                && !target.options.may_link(entry)
                && !target.shared().rules.removes_sources
                && target.content(entry, text.as_deref(), found) == Content::Same
                && target.differences(entry, found).is_empty()
        };
        target.skips(entry, old.as_ref()) || old.is_some_and(is_current)
    }

    /// Whether a new file here needs nothing but to be made and listed.
    pub(in crate::fs::transfer::target) fn is_plain(&self) -> bool {
        let is_plain =
            |shared: &super::Shared| !shared.rules.removes_sources && !shared.rules.skips_missing;
        self.view.bases.is_empty() && self.target.mirror.as_ref().is_none_or(is_plain)
    }

    pub(in crate::fs::transfer::target) fn list_new(&self, entry: &Entry) {
        if self.target.mirror.is_some() {
            let path = || escaped(&self.place.relative(&entry.name));
            self.target.list(entry, Change::new(), Update::Received, path);
        }
    }
}
