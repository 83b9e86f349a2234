//! Hard links: a file's first name is copied, and the others are linked to that copy.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::ffi::CString;
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, linkat};

use super::dir::Dir;
use super::slot::Slot;
use crate::copy::entry::{FileId, Meta, Place};
use crate::copy::fault::{Blame, Fault, Result};
use crate::copy::report::Count;

/// By source file. A file is forgotten once all its names have been seen.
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

    pub fn made(&self, first: &Slot, hash: Option<blake3::Hash>) {
        let (place, name) = (Arc::clone(&first.dir.place), first.name().to_owned());
        let copy = Arc::new(Made { place, name, hash: hash.map(Box::new) });
        let mut links = self.0.lock().unwrap();
        let Some(Link::Copying(waiting)) = links.remove(&first.entry.meta.id) else { return };
        if let unseen @ 1.. = first.entry.meta.links.saturating_sub(1 + waiting.len() as u64) {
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
    fn link(&self, slot: Slot) {
        match self.link_to(&slot) {
            Ok(made) => {
                slot.dir.target.report.counts.add(Count::SkippedBytes, slot.entry.meta.size);
                slot.conclude(Some(Count::HardLinks), made, self.hash.as_deref().copied());
            }
            Err(fault) => slot.fail(fault),
        }
    }

    /// Returns the file's new state, since a link moves its ctime.
    fn link_to(&self, slot: &Slot) -> Result<Option<Meta>> {
        let (from, to) = (Dir::reopen(&self.place)?, slot.dir.fd());
        let state = || Meta::at(&from, &self.name, false).ok();
        if slot.old.is_none_or(|old| state().is_none_or(|copy| copy.id != old.id)) {
            slot.dir.put(slot.name(), |name| {
                linkat(&from, &self.name, to, name, AtFlags::empty()).or_sink("link")
            })?;
        }
        Ok(state())
    }
}
