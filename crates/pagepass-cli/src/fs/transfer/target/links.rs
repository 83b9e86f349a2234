//! Hard links: a file's first name is copied, and the others are linked to that copy.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::ffi::CString;
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, linkat};

use super::dir::Dir;
use super::slot::Slot;
use crate::fs::transfer::entry::{FileId, Meta, Name, Place};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::options::Follow;
use crate::fs::transfer::report::Count;

/// By source file. A file is forgotten once all its names have been seen, which cannot be known
/// where symbolic links are followed.
#[derive(Default)]
pub struct Links(Mutex<HashMap<FileId, Link>>);

enum Link {
    /// Nobody blocks on the first name: whoever finishes it links these too.
    Copying(Vec<Slot>),
    Made {
        copy: Arc<Made>,
        unseen: u64,
    },
}

struct Made {
    place: Arc<Place>,
    name: CString,
    /// This run wrote it, or would have.
    is_new: bool,
    hash: Option<Box<blake3::Hash>>,
}

impl Links {
    /// Gives `slot` back if it is its file's first name. Otherwise it is linked, now or later.
    pub fn join(&self, mut slot: Slot) -> Option<Slot> {
        let mut links = self.0.lock().unwrap();
        let mut known = match links.entry(slot.entry.meta.id) {
            Occupied(known) => known,
            Vacant(vacant) => {
                vacant.insert(Link::Copying(Vec::new()));
                slot.is_first_link = true;
                return Some(slot);
            }
        };
        match known.get_mut() {
            Link::Copying(waiting) => waiting.push(slot),
            Link::Made { copy, unseen } => {
                let copy = Arc::clone(copy);
                *unseen -= 1;
                if *unseen == 0 {
                    known.remove();
                }
                drop(links);
                copy.link(slot);
            }
        }
        None
    }

    pub fn made(&self, first: &Slot, is_new: bool, hash: Option<blake3::Hash>) {
        let (place, name) = (Arc::clone(&first.dir.place), first.name().to_owned());
        let copy = Arc::new(Made { place, name, is_new, hash: hash.map(Box::new) });
        let mut links = self.0.lock().unwrap();
        let Some(Link::Copying(waiting)) = links.remove(&first.entry.meta.id) else { return };
        let follows = first.dir.target.options.follow != Follow::Never;
        let names = if follows { u64::MAX } else { first.entry.meta.links };
        if let unseen @ 1.. = names.saturating_sub(1 + waiting.len() as u64) {
            links.insert(first.entry.meta.id, Link::Made { copy: Arc::clone(&copy), unseen });
        }
        drop(links);
        waiting.into_iter().for_each(|slot| copy.link(slot));
    }

    /// The first name was not copied. The next one to be found takes its place.
    pub fn failed(&self, first: &Slot) {
        let link = self.0.lock().unwrap().remove(&first.entry.meta.id);
        if let Some(Link::Copying(waiting)) = link.filter(|_| !first.dir.target.is_interrupted()) {
            for slot in waiting {
                slot.fail(Fault::sink("link", "the file's other name was not copied"));
            }
        }
    }
}

impl Made {
    fn link(&self, mut slot: Slot) {
        let hash = self.hash.as_deref().copied();
        if self.is_linked(&slot) {
            return slot.keep_existing(hash);
        }
        match self.link_to(&slot) {
            Ok(made) => {
                slot.verdict.first_name = Some(self.place.relative(&Name::new(self.name.clone())));
                slot.dir.target.report.counts.add(Count::SkippedBytes, slot.entry.meta.size);
                slot.conclude(Some(Count::HardLinks), made, hash);
            }
            Err(fault) => slot.fail(fault),
        }
    }

    fn is_linked(&self, slot: &Slot) -> bool {
        let copy = || Meta::at(Dir::reopen(&self.place).ok()?, &self.name, false).ok();
        !self.is_new && slot.old.is_some_and(|old| copy().is_some_and(|copy| copy.id == old.id))
    }

    /// Returns the file's new state, since a link moves its ctime.
    fn link_to(&self, slot: &Slot) -> Result<Option<Meta>> {
        if slot.dir.target.options.dry_run {
            return Ok(None);
        }
        let (from, to) = (Dir::reopen(&self.place)?, slot.dir.fd());
        slot.dir.put(slot.name(), |name| {
            let linked = linkat(&from, &self.name, to, name, AtFlags::empty()).or_sink("link");
            let remedy = "with --no-preserve=links, each name gets a copy";
            linked.map_err(|fault| if fault.is_refusal() { fault.remedy(remedy) } else { fault })
        })?;
        Ok(Meta::at(&from, &self.name, false).ok())
    }
}
