//! `--remove-source-files`: the state of each source when it was found. A source is removed only
//! after the destination has synced its copy, and only if it is still in that state.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, CWD, unlinkat};

use super::entry::{Entry, FileId, Meta, Name, Place, Time, c_string};
use super::fault::{Blame, Fault, Result};
use super::names::digest;
use super::options::{Follow, Options};
use super::report::{Count, Report};

/// By the digest of the path from the top. So a destination can name nothing that it was not offered.
#[derive(Default)]
pub struct Ledger(Mutex<HashMap<u128, Source>>);

struct Source {
    place: Arc<Place>,
    name: Name,
    state: (FileId, u64, Time),
    changed: Time,
}

impl Ledger {
    pub fn add(&self, place: &Arc<Place>, Entry { name, meta, .. }: &Entry) {
        let state = (meta.id, meta.size, meta.modified);
        let source =
            Source { place: Arc::clone(place), name: name.clone(), state, changed: meta.changed };
        self.0.lock().unwrap().insert(digest(&[&place.relative(name)]), source);
    }

    /// Removes the sources whose copies the destination holds.
    pub fn remove(&self, held: &[u128], options: &Options, report: &Report) {
        let mut sources = self.0.lock().unwrap();
        // Removing one name of a file moves the ctime that its other names are checked against.
        let mut moved = HashSet::new();
        for source in held.iter().filter_map(|path| sources.remove(path)) {
            match source.remove(options.follow == Follow::Always, &mut moved) {
                Ok(()) => report.counts.add(Count::Removed, 1),
                Err(fault) => report.fault(&source.place, &source.name, fault),
            }
        }
    }
}

impl Source {
    fn remove(&self, follows: bool, moved: &mut HashSet<FileId>) -> Result<()> {
        let path = c_string(self.place.source(&self.name));
        let now = Meta::at(CWD, &path, follows).or_source("remove")?;
        if (now.id, now.size, now.modified) != self.state
            || (now.changed != self.changed && !moved.contains(&now.id))
        {
            return Err(Fault::source("remove", "it has changed since it was copied")
                .remedy("run this again"));
        }
        moved.extend((now.links > 1).then_some(now.id));
        unlinkat(CWD, &path, AtFlags::empty()).or_source("remove")
    }
}
