//! How far each log has been delivered, and the journal that keeps that.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::failure::Failure;
use crate::net::wire::tail::Place;
use crate::net::wire::{Decoder, Encoder, Journal, Malformed};

const VERSION: u32 = 1;
/// The key that says that the first start is over. No log has this name.
const STARTED: &[u8] = b".started";
/// The most time between a delivery and its checkpoint.
const SAVE_AFTER: Duration = Duration::from_secs(1);

/// `HOST/PATH`.
pub type Name = Arc<[u8]>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bookmark {
    pub place: Place,
    /// Whether the collector had nothing left of the log, so that it may well forget it.
    pub is_emptied: bool,
}

/// A log's new bookmark, or `None` for one that is forgotten.
pub type Receipt = (Name, Option<Bookmark>);

#[derive(Default)]
pub struct Places {
    journal: Option<Journal>,
    pub bookmarks: BTreeMap<Name, Bookmark>,
    /// Whether the logs of the first start have their places. Any other log is new.
    pub has_started: bool,
    unsaved: BTreeSet<Name>,
    pub save_at: Option<Instant>,
}

impl Places {
    pub fn open(directory: &Path) -> Result<Self, Failure> {
        let (journal, mut places) = (Journal::open(directory, "tail", VERSION)?, Self::default());
        for (name, value) in journal.entries().filter(|(name, _)| *name != STARTED) {
            let damaged = |_| Failure::new(format_args!("{} is damaged", journal.path().display()));
            places.bookmarks.insert(name.into(), decode(value).map_err(damaged)?);
        }
        Ok(Self { has_started: journal.get(STARTED).is_some(), journal: Some(journal), ..places })
    }

    pub fn deliver(&mut self, receipts: impl Iterator<Item = Receipt>) {
        for (name, bookmark) in receipts {
            let before = match bookmark {
                Some(bookmark) => self.bookmarks.insert(name.clone(), bookmark),
                None => self.bookmarks.remove(&name),
            };
            if before != bookmark && self.journal.is_some() {
                self.unsaved.insert(name);
                self.save_at.get_or_insert_with(|| Instant::now() + SAVE_AFTER);
            }
        }
    }

    pub fn save(&mut self) -> Result<(), Failure> {
        let Some(journal) = self.journal.as_mut().filter(|_| self.has_started) else {
            return Ok(());
        };
        let change = |name: &Name| {
            let mut value = Encoder::new();
            if let Some(Bookmark { place, is_emptied }) = self.bookmarks.get(name) {
                value.u64(place.log).u64(place.position).u8((*is_emptied).into());
            }
            (name.to_vec(), value.into_vec())
        };
        let mut changes: Vec<_> = self.unsaved.iter().map(change).collect();
        changes.extend(journal.get(STARTED).is_none().then(|| (STARTED.to_vec(), vec![1])));
        if let Err(error) = journal.commit(&changes) {
            self.save_at = Some(Instant::now() + SAVE_AFTER);
            return Err(Failure::cannot(format_args!("write {}", journal.path().display()), error));
        }
        (self.unsaved, self.save_at) = Default::default();
        Ok(())
    }
}

fn decode(value: &[u8]) -> Result<Bookmark, Malformed> {
    let mut fields = Decoder::new(value);
    let place = Place { log: fields.u64()?, position: fields.u64()? };
    Ok(Bookmark { place, is_emptied: fields.u8()? != 0 })
}
