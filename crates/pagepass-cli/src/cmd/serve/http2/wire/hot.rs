//! Mappings of the bodies that a worker sends again and again.
//!
//! From a mapping, any number of frames enter a pipe in one call. Making one costs more than a
//! single use saves, so a body must first show that it is popular.

use std::any::Any;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::size_of_file;
use crate::cmd::serve::body::OpenFile;
use crate::sys::loan::Mapping;

/// How many times its size a body sends within one period before it is mapped.
const USES: usize = 8;
/// A body that is not sent for a whole period is forgotten.
const PERIOD: Duration = Duration::from_secs(1);
/// The largest body that is mapped, the most bytes mapped, and the most bodies counted.
const LARGEST: usize = 8 << 20;
const MAPPED: usize = 32 << 20;
const ENTRIES: usize = 1024;

#[derive(Default)]
pub struct Hot {
    /// By the address of the body's shared allocation.
    entries: HashMap<usize, Entry>,
    mapped: usize,
    swept: Option<Instant>,
}

struct Entry {
    /// A weak reference, which keeps the address from being given to another body.
    _body: Box<dyn Any>,
    size: usize,
    /// In this period.
    sent: usize,
    mapping: Option<Rc<Mapping>>,
}

impl Hot {
    /// Counts `len` bytes sent from `memory`, and returns its mapped copy if it has earned one.
    pub fn memory(&mut self, memory: &Arc<[u8]>, len: usize) -> Option<&Rc<Mapping>> {
        let describe = || (Box::new(Arc::downgrade(memory)) as _, memory.len());
        self.count(Arc::as_ptr(memory).addr(), len, describe, |_| Mapping::of_bytes(memory).ok())
    }

    /// Counts `len` bytes sent from `file`, and returns its mapping if it has earned one.
    pub fn file(&mut self, file: &Arc<OpenFile>, len: usize) -> Option<&Rc<Mapping>> {
        let size =
            || size_of_file(file).and_then(|size| size.try_into().ok()).unwrap_or(usize::MAX);
        let describe = || (Box::new(Arc::downgrade(file)) as _, size());
        self.count(Arc::as_ptr(file).addr(), len, describe, |size| {
            Mapping::of_file(file.as_fd(), size).ok()
        })
    }

    fn count(
        &mut self,
        address: usize,
        len: usize,
        describe: impl FnOnce() -> (Box<dyn Any>, usize),
        map: impl FnOnce(usize) -> Option<Mapping>,
    ) -> Option<&Rc<Mapping>> {
        if self.entries.len() >= ENTRIES && !self.entries.contains_key(&address) {
            return None;
        }
        let entry = self.entries.entry(address).or_insert_with(|| {
            let (_body, size) = describe();
            Entry { _body, size, sent: 0, mapping: None }
        });
        entry.sent = entry.sent.saturating_add(len);
        let is_due =
            entry.mapping.is_none() && entry.size <= LARGEST && entry.sent > USES * entry.size;
        if is_due && self.mapped + entry.size <= MAPPED {
            entry.mapping = map(entry.size).map(Rc::new);
            match entry.mapping {
                Some(_) => self.mapped += entry.size,
                // Not worth trying again.
                None => entry.size = usize::MAX,
            }
        }
        entry.mapping.as_ref()
    }

    pub fn sweep(&mut self, now: Instant) {
        if self.swept.is_some_and(|swept| now - swept < PERIOD) {
            return;
        }
        self.entries
            .retain(|_, entry| std::mem::take(&mut entry.sent) > 0 && entry.mapping.is_some());
        self.mapped = self.entries.values().map(|entry| entry.size).sum();
        self.swept = Some(now);
    }
}
