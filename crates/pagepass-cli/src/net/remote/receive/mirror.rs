//! What the receiver of a sync does beyond that of a copy: it vets other names, and sifts listings.

use std::collections::HashSet;
use std::path::PathBuf;

use serde_json::Value;

use super::{Receiver, Tree, is_name};
use crate::fs::transfer::entry::{Entry, Name};
use crate::fs::transfer::landing::Landing;
use crate::fs::transfer::mirror::selection::Operand;
use crate::fs::transfer::mirror::{Listing, Mirror};
use crate::net::remote::frames::{self, MAX_FIELDS};
use crate::net::remote::listing;
use crate::net::remote::session::totals;
use crate::net::wire::{Decoder, Error, Frame, Malformed, Reader};

/// What the command can have led to directly in the destination.
pub struct Top {
    /// `None` is any name, since a directory's contents were asked for.
    names: Option<HashSet<Vec<u8>>>,
    /// The destination is one file, so its directory is not the sender's to touch.
    is_one_file: bool,
}

impl Top {
    pub fn new(sources: &[PathBuf], rules: &Mirror, landing: &Landing) -> Self {
        let first = |operand: Operand| operand.names().next().map(<[u8]>::to_vec);
        // The list of --files-from stays with a sender that is the user's own end.
        let names =
            (!rules.is_push).then(|| Operand::all(sources, rules).map(first).collect()).flatten();
        Self { names, is_one_file: landing.renames_file }
    }

    fn is_open(&self) -> bool {
        self.names.is_none() && !self.is_one_file
    }

    /// `depth` is that of the entry's parent. The top directory is alone at 0.
    pub fn vet(&self, entry: &Entry, depth: usize) -> Result<(), Malformed> {
        let (name, is_directory) = (&entry.name.to, entry.meta.kind().is_dir());
        let is_fine = match depth {
            0 => {
                name.as_c_str() == c"."
                    && is_directory
                    && (self.is_open() || entry.is_placeholder())
            }
            1 if self.is_one_file && is_directory => false,
            1 => {
                is_name(name)
                    && self.names.as_ref().is_none_or(|names| names.contains(name.to_bytes()))
            }
            _ => is_name(name),
        };
        is_fine.then_some(()).ok_or(Malformed)
    }
}

impl Receiver<'_> {
    pub(super) fn sift(
        &self,
        frame: &Frame,
        reader: &mut Reader,
        tree: &Tree,
    ) -> Result<(), Error> {
        let (mut head, mut fields) =
            (Decoder::new(&frame.head), Decoder::new(reader.payload(MAX_FIELDS)?));
        let (dir, flags) = (tree.dirs.get(&head.u64()?).ok_or(Malformed)?, head.u64()?);
        let (top, depth) =
            (self.top.as_ref().ok_or(Malformed)?, dir.as_ref().map_or(2, |dir| dir.1));
        let mut listing = Listing {
            items: Vec::new(),
            filter_files: listing::get_filter_files(&mut fields)?,
            completes: flags & listing::COMPLETES != 0,
            is_empty_source: flags & listing::IS_EMPTY_SOURCE != 0,
            follows_error: flags & listing::FOLLOWS_ERROR != 0,
        };
        if depth == 0 || (depth == 1 && listing.completes && !top.is_open()) {
            return Err(Error::Malformed);
        }
        let mut owner = (0, 0);
        while !fields.is_empty() {
            let mut item = listing::get_item(&mut fields, &mut owner)?;
            top.vet(&item.entry, depth)?;
            if item.entry.meta.mode != 0 {
                self.adapt(&mut item.entry, tree);
            }
            listing.items.push(item);
        }
        let needed = dir.as_ref().and_then(|(dir, _)| {
            let fail = |fault| self.engine.report.fault(&dir.place, &Name::new(c".".into()), fault);
            dir.sift(&listing).map_err(fail).ok()
        });
        let mut answer: Vec<_> = needed.into_iter().flatten().map(u8::from).collect();
        answer.resize(listing.items.len(), 0);
        self.session.send(frames::NEEDED, [], &answer)
    }

    pub(super) fn adapt(&self, entry: &mut Entry, tree: &Tree) {
        entry.meta.owner = tree.owners.translate(entry.meta.owner);
        entry.xattrs.retain(|(name, _)| self.engine.options.preserve.keeps(name));
        self.root.target.adapt(entry);
    }

    /// Tells the sender which sources it may remove.
    pub(super) fn release_sources(&self) -> Result<(), Error> {
        let held: Vec<_> =
            self.root.target.take_held().into_iter().map(u128::to_be_bytes).collect();
        held.chunks(4096)
            .try_for_each(|part| self.session.send(frames::HELD, [], part.as_flattened()))
    }

    /// The sender's totals once it has removed them.
    pub(super) fn await_removal(&self, reader: &mut Reader) -> Result<Value, Error> {
        loop {
            match reader.frame()? {
                frame if frame.kind == frames::FINISH => return totals(reader),
                frame => self.session.relay(&frame, reader)?,
            }
        }
    }
}
