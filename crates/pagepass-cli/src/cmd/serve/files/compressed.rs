//! The cache of files that were compressed for a request.

use std::sync::Arc;

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, OptionsBuilder, Weighter};

use super::variant::Variant;

/// Compressed files by their plain form's fields. Those hold its ETag, so an entry cannot be
/// stale; one that nobody asks for any more ages out. `None` marks a file that does not shrink.
pub struct Compressed(pub Cache<Key, Option<Arc<Variant>>, BySize>);

#[derive(Clone, Hash, PartialEq, Eq)]
pub struct Key(pub usize, pub Box<[u8]>);

#[derive(Hash)]
pub struct KeyRef<'a>(pub usize, pub &'a [u8]);

impl Equivalent<Key> for KeyRef<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        self.0 == key.0 && *self.1 == *key.1
    }
}

#[derive(Clone)]
pub struct BySize;

impl Weighter<Key, Option<Arc<Variant>>> for BySize {
    fn weight(&self, key: &Key, variant: &Option<Arc<Variant>>) -> u64 {
        512 + 2 * key.1.len() as u64 + variant.as_ref().map_or(0, |variant| variant.size())
    }
}

impl Compressed {
    pub fn new(bytes: u64) -> Self {
        // One shard, so that any file up to nearly the whole size fits.
        let mut options = OptionsBuilder::new();
        options
            .shards(1)
            .weight_capacity(bytes)
            .estimated_items_capacity((bytes >> 14).clamp(1, 1 << 16) as usize);
        let options = options.build().expect("both capacities are set");
        Self(Cache::with_options(options, BySize, Default::default(), DefaultLifecycle::default()))
    }
}
