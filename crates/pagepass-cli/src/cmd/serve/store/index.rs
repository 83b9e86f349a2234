//! Which objects there are, how large, and which goes next. It knows no URL and touches no disk.
//!
//! Eviction is S3-FIFO. A new object waits in a queue that may shrink to a tenth of the store, and
//! moves to the main queue only if it is asked for again. So a scan displaces only other new objects.

use std::collections::{BTreeMap, VecDeque};

/// Sizes are counted in whole blocks of this size, as the disk does.
const BLOCK: u64 = 4096;
/// How many evicted objects are remembered, to go straight to the main queue if they come back.
const GHOSTS: usize = 1 << 18;
/// How many rounds of the main queue an object can earn.
const MOST_USES: u8 = 3;
const NEW: usize = 0;
const MAIN: usize = 1;

/// Hashes, in an order that keeps a URL's objects together. A record holds the text behind them, so
/// a collision costs only a miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// The site and the target.
    pub url: u64,
    /// The scheme and the host.
    pub host: u32,
    /// 0 without `Vary`. Otherwise its top byte stands for the names, and the rest for the values.
    pub variant: u32,
}

/// Tells a key's body files apart. 0 means that the body is in the record.
pub type BodyId = u32;

struct Node {
    blocks: u32,
    body: BodyId,
    /// A place in a queue with another stamp was left by an earlier object.
    stamp: u32,
    uses: u8,
    queue: u8,
}

pub struct Index {
    nodes: BTreeMap<Key, Node>,
    queues: [VecDeque<(Key, u32)>; 2],
    bytes: [u64; 2],
    ghosts: Vec<u32>,
    stamp: u32,
}

impl Key {
    pub fn base(self) -> Self {
        Self { variant: 0, ..self }
    }

    fn ghost(self) -> (usize, u32) {
        (self.url as usize % GHOSTS, ((self.url >> 32) as u32 ^ self.host ^ self.variant) | 1)
    }
}

/// The room that a file of `len` bytes takes.
pub fn on_disk(len: u64) -> u64 {
    len.next_multiple_of(BLOCK)
}

impl Index {
    pub fn new() -> Self {
        let (nodes, queues, bytes, stamp) = Default::default();
        Self { nodes, queues, bytes, ghosts: vec![0; GHOSTS], stamp }
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes[NEW] + self.bytes[MAIN]
    }

    pub fn body(&self, key: Key) -> Option<BodyId> {
        self.nodes.get(&key).map(|node| node.body)
    }

    /// The keys from `first` on, in order.
    pub fn keys_from(&self, first: Key) -> impl Iterator<Item = Key> {
        self.nodes.range(first..).map(|(key, _)| *key)
    }

    /// Adds an object, or puts one in the place of another. One that `is_proven` skips the trial.
    pub fn put(&mut self, key: Key, body: BodyId, bytes: u64, is_proven: bool) {
        let (slot, mark) = key.ghost();
        let node = self.nodes.entry(key).or_insert_with(|| {
            let queue = if is_proven || self.ghosts[slot] == mark { MAIN } else { NEW };
            self.stamp = self.stamp.wrapping_add(1);
            self.queues[queue].push_back((key, self.stamp));
            Node { blocks: 0, body, stamp: self.stamp, uses: 0, queue: queue as u8 }
        });
        let total = &mut self.bytes[usize::from(node.queue)];
        *total -= node.bytes();
        (node.body, node.blocks) = (body, bytes.div_ceil(BLOCK).try_into().unwrap_or(u32::MAX));
        *total += node.bytes();
    }

    pub fn touch(&mut self, key: Key) {
        self.nodes.entry(key).and_modify(|node| node.uses = MOST_USES.min(node.uses + 1));
    }

    pub fn remove(&mut self, key: Key) -> Option<BodyId> {
        let node = self.nodes.remove(&key)?;
        self.bytes[usize::from(node.queue)] -= node.bytes();
        if self.queues[NEW].len() + self.queues[MAIN].len() > 2 * self.nodes.len() + 1024 {
            let is_live = |(key, stamp): &(Key, u32)| {
                self.nodes.get(key).is_some_and(|node| node.stamp == *stamp)
            };
            self.queues.iter_mut().for_each(|queue| queue.retain(is_live));
        }
        Some(node.body)
    }

    /// The object to evict from a store of `size` bytes. The caller must remove it.
    pub fn victim(&mut self, size: u64, is_busy: impl Fn(Key) -> bool) -> Option<Key> {
        let mut busy = [0, 0];
        loop {
            let queue = match [NEW, MAIN].map(|queue| self.queues[queue].len() > busy[queue]) {
                [true, has_main] if !has_main || self.bytes[NEW] > size / 10 => NEW,
                [_, true] => MAIN,
                _ => return None,
            };
            let (key, stamp) = self.queues[queue].pop_front()?;
            let Some(node) = self.nodes.get_mut(&key).filter(|node| node.stamp == stamp) else {
                continue;
            };
            if is_busy(key) {
                busy[queue] += 1;
                self.queues[queue].push_back((key, stamp));
            } else if node.uses > 0 {
                self.bytes[queue] -= node.bytes();
                self.bytes[MAIN] += node.bytes();
                (node.uses, node.queue) = (node.uses - 1, MAIN as u8);
                self.queues[MAIN].push_back((key, stamp));
            } else {
                let (slot, mark) = key.ghost();
                self.ghosts[slot] = mark;
                return Some(key);
            }
        }
    }
}

impl Node {
    fn bytes(&self) -> u64 {
        u64::from(self.blocks) * BLOCK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(url: u64) -> Key {
        Key { url, ..Key::default() }
    }

    fn add(index: &mut Index, url: u64) {
        index.put(key(url), 0, BLOCK, false);
        while index.len() > 100 {
            let victim = index.victim(100 * BLOCK, |_| false).unwrap();
            index.remove(victim);
        }
    }

    #[test]
    fn a_scan_spares_what_was_used_and_a_new_favourite_still_gets_in() {
        let mut index = Index::new();
        for url in 0..85 {
            add(&mut index, url);
            index.touch(key(url));
        }
        (1000..9000).for_each(|url| add(&mut index, url));
        assert!((0..85).all(|url| index.body(key(url)).is_some()));
        add(&mut index, 1000);
        (9000..9500).for_each(|url| add(&mut index, url));
        assert!(index.body(key(1000)).is_some());
        assert_eq!(index.bytes(), 100 * BLOCK);
    }

    #[test]
    fn removed_objects_leave_no_growing_queue_and_busy_ones_stay() {
        let mut index = Index::new();
        for _ in 0..10_000 {
            add(&mut index, 1);
            index.remove(key(1));
        }
        assert!(index.queues[NEW].len() < 1100);
        add(&mut index, 1);
        assert_eq!(index.victim(0, |_| true), None);
        assert_eq!(index.victim(0, |_| false), Some(key(1)));
    }
}
