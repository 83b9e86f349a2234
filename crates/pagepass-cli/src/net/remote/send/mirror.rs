//! The sender of a sync. It lists directories without waiting, and offers what the answers ask for.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex};

use super::{FarDir, Sender};
use crate::fs::transfer::entry::Entry;
use crate::fs::transfer::fault::{self, Fault};
use crate::fs::transfer::mirror::{Item, Listing};
use crate::fs::transfer::walk::{Folder, Sink};
use crate::net::remote::frames::{self, MAX_FIELDS};
use crate::net::remote::listing::{self, Owners};
use crate::net::wire::{Encoder, Error};

/// The items that may be listed and not answered: 7 MiB here, and enough to fill a long link.
const WINDOW: usize = 32 << 10;
/// A listing counts as at least this many, since both ends hold its directory open.
const LIGHTEST: usize = 128;
/// Listings are passed on once they hold this many items.
const BATCH: usize = 512;
/// A listing is cut at this many bytes, which only large extended attributes reach.
const LONGEST: usize = 1 << 20;

/// Only the walk's thread uses it.
pub struct Listings {
    unanswered: VecDeque<(Arc<Folder<FarDir>>, Vec<Item>)>,
    weight: usize,
    unflushed: usize,
    /// One byte for each item, from the thread that reads.
    answers: Receiver<Vec<u8>>,
}

impl Listings {
    pub fn new(answers: Receiver<Vec<u8>>) -> Mutex<Self> {
        Mutex::new(Self { unanswered: VecDeque::new(), weight: 0, unflushed: 0, answers })
    }
}

/// The owners whose names have been sent.
#[derive(Default)]
pub struct Introduced {
    last: (u32, u32),
    all: HashSet<(u64, u32)>,
}

impl Sender<'_> {
    pub(super) fn introduce(&self, entry: &Entry) {
        let Some(rules) = self.engine.options.mirror.as_ref().filter(|rules| !rules.numeric_ids)
        else {
            return;
        };
        let (mut known, (user, group)) = (self.introduced.lock().unwrap(), entry.meta.owner);
        if std::mem::replace(&mut known.last, (user, group)) == (user, group) {
            return;
        }
        for (kind, id, is_kept) in [(0, user, rules.owner), (1, group, rules.group)] {
            if is_kept
                && known.all.insert((kind, id))
                && let Some(name) = Owners::name(kind, id)
            {
                self.session.check(self.session.send(
                    frames::OWNER,
                    [kind, id.into()],
                    name.as_bytes(),
                ));
            }
        }
    }

    pub(super) fn list(&self, at: &Arc<Folder<FarDir>>, listing: Listing) -> fault::Result<()> {
        let (mut listings, mut items) = (self.listings.lock().unwrap(), listing.items.into_iter());
        loop {
            let (mut fields, mut part, mut owner) =
                (Encoder::new(), Vec::with_capacity(items.len()), (0, 0));
            listing::put_filter_files(&mut fields, &listing.filter_files);
            for item in items.by_ref() {
                self.introduce(&item.entry);
                listing::put_item(&mut fields, &item, &mut owner);
                part.push(item);
                if fields.len() >= LONGEST {
                    break;
                }
            }
            if fields.len() as u64 > MAX_FIELDS {
                return Err(Fault::source("list", "a file's extended attributes are over 15 MiB"));
            }
            let completes = u64::from(listing.completes && items.len() == 0) * listing::COMPLETES;
            let flags = completes
                | (u64::from(listing.follows_error) * listing::FOLLOWS_ERROR)
                | (u64::from(listing.is_empty_source) * listing::IS_EMPTY_SOURCE);
            let sent = self
                .tell_left()
                .and_then(|()| self.session.send(frames::LISTING, [at.dir.id, flags], &fields));
            self.session.check(sent);
            listings.weight += part.len().max(LIGHTEST);
            listings.unflushed += part.len().max(LIGHTEST);
            listings.unanswered.push_back((Arc::clone(at), part));
            if listings.unflushed >= BATCH {
                listings.unflushed = 0;
                self.flush();
            }
            self.offer_answered(&mut listings, WINDOW.min(self.queue.window * LIGHTEST / 2));
            if items.len() == 0 {
                return Ok(());
            }
        }
    }

    /// Offers what the answers so far ask for, and waits for more until the weight is down to `most`.
    pub(super) fn offer_answered(&self, listings: &mut Listings, most: usize) {
        while !listings.unanswered.is_empty() {
            let answer = match listings.answers.try_recv() {
                Err(TryRecvError::Empty) if listings.weight <= most => return,
                Err(TryRecvError::Empty) => {
                    self.flush();
                    listings.answers.recv().ok()
                }
                answer => answer.ok(),
            };
            let (at, items) = listings.unanswered.pop_front().expect("it is not empty");
            listings.weight -= items.len().max(LIGHTEST);
            let Some(answer) = answer.filter(|answer| answer.len() == items.len()) else {
                self.session.check::<()>(Err(Error::Malformed));
                return listings.unanswered.clear();
            };
            let mut spared = 0;
            for (Item { entry, text }, is_needed) in items.iter().zip(answer) {
                let offered = match entry.meta.kind() {
                    _ if is_needed == 0 || entry.meta.mode == 0 => {
                        spared += entry.meta.size;
                        continue;
                    }
                    // A real run would fail on a file that cannot be read, and then not delete.
                    kind if kind.is_file() && self.engine.options.dry_run => at
                        .open(&entry.name, kind)
                        .and_then(|_| self.file(&mut (), &at, entry, None)),
                    kind if kind.is_file() => self.file(&mut (), &at, entry, None),
                    _ => self.node(&at, entry, text.as_deref().unwrap_or_default()),
                };
                offered.unwrap_or_else(|fault| {
                    self.engine.report.fault(&at.place, &entry.name, fault)
                });
            }
            self.engine.report.sent.fetch_add(spared, Relaxed);
        }
    }
}
