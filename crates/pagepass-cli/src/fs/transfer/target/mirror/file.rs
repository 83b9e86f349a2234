//! rsync's rules for one name that is not to be a directory.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Mode, OFlags};

use super::compare::Content;
use crate::fs::transfer::entry::{Entry, Meta};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::mirror::Test;
use crate::fs::transfer::mirror::change::{Change, Update, escaped};
use crate::fs::transfer::names::digest;
use crate::fs::transfer::report::Count;
use crate::fs::transfer::target::attributes::Attributes;
use crate::fs::transfer::target::dir::Dir;
use crate::fs::transfer::target::slot::Slot;

impl Dir {
    /// Does all that needs no bytes. `text` is a symbolic link's.
    pub(in crate::fs::transfer::target) fn mirror_name(
        self: &Arc<Self>,
        entry: &Entry,
        text: Option<&CStr>,
    ) -> Result<Option<Slot>> {
        let (target, new) = (&self.target, &entry.meta);
        let mut slot = Slot::new(self, entry)?;
        let old = self.visible(slot.old);
        if self.view.is_passed_over
            || !target.shared().rules.takes(new.kind())
            || target.skips(entry, old.as_ref())
        {
            target.report.skipped(new.size);
            return Ok(None);
        }
        // Two machines may see one file, under different device numbers.
        let is_source =
            |old: Meta| (old.id.1, old.size, old.changed) == (new.id.1, new.size, new.changed);
        if target.shared().rules.removes_sources && old.is_some_and(is_source) {
            return Err(Fault::source("move", "it is the same file as its destination"));
        }
        if old.is_some_and(|old| old.kind().is_dir()) {
            self.clear_away(&entry.name)?;
            slot.old = None;
        }
        slot.verdict.text = text.map(CStr::to_owned);
        let content = slot.judge();
        let slot =
            if target.options.may_link(entry) { target.links.join(slot) } else { Some(slot) };
        match slot {
            Some(slot) if content == Content::Same => Ok(slot.keep_current()),
            slot => Ok(slot),
        }
    }
}

impl Slot {
    /// Fills in the verdict, and says how the bytes of the old file or the basis compare.
    fn judge(&mut self) -> Content {
        let (dir, entry) = (&self.dir, &self.entry);
        let (target, name, new) = (&dir.target, entry.name.to.as_c_str(), &entry.meta);
        let rules = &target.shared().rules;
        let compare = |fd, old: Meta| {
            let found = (fd, name, &old);
            let (content, mut change) = (
                target.content(entry, self.verdict.text.as_deref(), found),
                target.differences(entry, found),
            );
            let is_exact = content != Content::Different && change.is_empty();
            change.size = new.kind().is_file() && old.size != new.size;
            change.content =
                content != Content::Same && (rules.test == Test::Checksum || !new.kind().is_file());
            (is_exact, content, change)
        };
        let is_kin = |old: &Meta| old.kind() == new.kind();
        let old = dir.visible(self.old).filter(is_kin);
        let own = old.map(|old| compare(dir.fd(), old));
        // Of the bases, the first that is exact is best, and then the first with the right bytes.
        let bases = dir.view.bases.iter().enumerate().filter(|_| !own.is_some_and(|own| own.0));
        let bases = bases.filter_map(|(index, base)| {
            let meta = Meta::at(base, name, false).ok().filter(is_kin)?;
            Some(((index, meta), compare(base.as_fd(), meta)))
        });
        let best = bases
            .min_by_key(|(_, (is_exact, content, _))| (!is_exact, *content == Content::Different));
        let (basis, compared) = match best {
            Some((basis, compared)) if own.is_none() || compared.0 => (Some(basis), Some(compared)),
            _ => (None, own),
        };
        let (is_exact, content, change) =
            compared.unwrap_or((false, Content::Different, Change::new()));
        let is_shared = basis.is_some()
            || (!rules.link_dest.is_empty() && old.is_some_and(|old| old.links > 1));
        let verdict = &mut self.verdict;
        verdict.needs_own_file = is_shared && !is_exact;
        (verdict.change, verdict.basis, verdict.is_doubtful) =
            (change, basis, content == Content::Doubtful);
        verdict.spares_old = is_shared || rules.backup.is_some();
        content
    }

    /// Whether to compare the bytes before any are sent.
    pub fn is_doubtful(&self) -> bool {
        self.verdict.is_doubtful
    }

    /// The size of the regular file that the new one may have blocks in common with.
    pub fn basis_len(&self) -> Option<u64> {
        let old = self.verdict.basis.map(|(_, meta)| meta).or(self.dir.visible(self.old));
        old.filter(|old| old.kind().is_file()).map(|old| old.size)
    }

    pub(in crate::fs::transfer::target) fn open_basis(&self) -> Option<Result<OwnedFd>> {
        let (index, meta) = self.verdict.basis?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let opened = fs::openat(&self.dir.view.bases[index], self.name(), flags, Mode::empty());
        Some(opened.or_sink("read the --link-dest file of").and_then(|file| {
            let is_same = Meta::of(&file).is_ok_and(|now| now.id == meta.id);
            is_same.then_some(file).ok_or_else(|| Fault::sink("open", "it was replaced meanwhile"))
        }))
    }

    /// The old file or the basis has the source's bytes: repairs the first, or links to the second.
    /// Gives the slot back if neither will do.
    pub fn keep_current(mut self) -> Option<Self> {
        let (dir, is_dry) = (Arc::clone(&self.dir), self.dir.target.options.dry_run);
        let (target, change) = (&dir.target, Change { content: false, ..self.verdict.change });
        let copy_anyway = |mut slot: Self| {
            (slot.verdict.change, slot.verdict.is_clone, slot.verdict.is_doubtful) =
                (change, true, false);
            Some(slot)
        };
        if self.verdict.needs_own_file {
            return copy_anyway(self);
        } else if let Some((index, _)) = self.verdict.basis {
            let base = &dir.view.bases[index];
            let link = |name: &CStr| {
                fs::linkat(base, self.name(), dir.fd(), name, AtFlags::empty()).or_sink("link")
            };
            // The basis may be on another file system, or have all the links that it can have.
            if !is_dry && dir.put(self.name(), link).is_err() {
                target
                    .report
                    .notice("some files cannot be linked to --link-dest, and are copied".into());
                return copy_anyway(self);
            }
            target.report.counts.add(Count::HardLinks, 1);
            target.report.counts.add(Count::SkippedBytes, self.entry.meta.size);
            if self.is_first_link {
                target.links.made(&self, true, None);
                self.is_first_link = false;
            }
        } else {
            if !change.is_empty() {
                let mut attributes = Attributes::of(&self.entry, target.options.preserve);
                attributes.present_owner = self.old.map(|old| old.owner);
                if !is_dry && let Err(fault) = self.dress_node(self.name(), attributes) {
                    self.fail(fault);
                    return None;
                }
                target.report.counts.add(Count::Repaired, 1);
                target.list(&self.entry, change, Update::Repaired, || self.shown());
            }
            target.report.skipped(self.entry.meta.size);
        }
        self.conclude(None, None, None);
        None
    }

    /// Lists what was made, if anything, and notes that the source is no longer the only copy.
    pub(in crate::fs::transfer::target) fn account(&self, what: Option<Count>) {
        let (target, verdict) = (&self.dir.target, &self.verdict);
        let Some(shared) = &target.mirror else { return };
        if shared.rules.removes_sources && !target.options.dry_run {
            shared.held.lock().unwrap().push(digest(&[&self.dir.place.relative(&self.entry.name)]));
        }
        let update = match what {
            None => return,
            Some(Count::HardLinks) => Update::Linked,
            Some(Count::Files) if verdict.is_clone => Update::Made,
            Some(Count::Files) if shared.rules.is_push => Update::Sent,
            Some(Count::Files) => Update::Received,
            Some(_) => Update::Made,
        };
        target.list(&self.entry, verdict.change, update, || self.shown());
    }

    fn shown(&self) -> String {
        let path = escaped(&self.dir.place.relative(&self.entry.name));
        match (&self.verdict.first_name, &self.verdict.text) {
            (Some(first), _) => format!("{path} => {}", escaped(first)),
            (None, Some(text)) => format!("{path} -> {}", escaped(text.to_bytes())),
            (None, None) => path,
        }
    }
}
