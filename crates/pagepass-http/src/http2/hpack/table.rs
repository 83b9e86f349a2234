//! The static table, and the dynamic one that a client fills (RFC 7541, section 2.3).

use std::collections::VecDeque;

use super::{FIELD_OVERHEAD, TABLE_SIZE};

/// Indices 1 to 61.
#[rustfmt::skip]
pub(super) const STATIC: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"),
    (":path", "/index.html"), (":scheme", "http"), (":scheme", "https"), (":status", "200"),
    (":status", "204"), (":status", "206"), (":status", "304"), (":status", "400"),
    (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""),
    ("accept", ""), ("access-control-allow-origin", ""), ("age", ""), ("allow", ""),
    ("authorization", ""), ("cache-control", ""), ("content-disposition", ""),
    ("content-encoding", ""), ("content-language", ""), ("content-length", ""),
    ("content-location", ""), ("content-range", ""), ("content-type", ""), ("cookie", ""),
    ("date", ""), ("etag", ""), ("expect", ""), ("expires", ""), ("from", ""), ("host", ""),
    ("if-match", ""), ("if-modified-since", ""), ("if-none-match", ""), ("if-range", ""),
    ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""), ("location", ""),
    ("max-forwards", ""), ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""),
    ("referer", ""), ("refresh", ""), ("retry-after", ""), ("server", ""), ("set-cookie", ""),
    ("strict-transport-security", ""), ("transfer-encoding", ""), ("user-agent", ""), ("vary", ""),
    ("via", ""), ("www-authenticate", ""),
];

/// Both tables under one index. The dynamic one is most of what an idle connection holds, so it is
/// packed tightly, and grows only as the client fills it.
#[derive(Debug)]
pub(super) struct Table {
    /// Names and values, oldest first, with nothing between them.
    bytes: Vec<u8>,
    /// Newest first.
    entries: VecDeque<Entry>,
    /// How many bytes have been evicted, wrapping like `Entry::start`.
    evicted: u16,
    limit: usize,
}

#[derive(Debug, Clone, Copy)]
struct Entry {
    /// How many bytes were inserted before this entry, wrapping.
    start: u16,
    name_len: u16,
    value_len: u16,
}

impl Default for Table {
    fn default() -> Self {
        Self { bytes: Vec::new(), entries: VecDeque::new(), evicted: 0, limit: TABLE_SIZE }
    }
}

impl Table {
    /// The name and value at `index`, which counts from 1.
    pub(super) fn get(&self, index: usize) -> Option<(&[u8], &[u8])> {
        let index = index.checked_sub(1)?;
        if let Some((name, value)) = STATIC.get(index) {
            return Some((name.as_bytes(), value.as_bytes()));
        }
        let entry = self.entries.get(index - STATIC.len())?;
        let field = &self.bytes[usize::from(entry.start.wrapping_sub(self.evicted))..];
        let (name, rest) = field.split_at(entry.name_len.into());
        Some((name, &rest[..entry.value_len.into()]))
    }

    /// Adds a field. One that is larger than the table empties it, and is not added.
    pub(super) fn insert(&mut self, name: &[u8], value: &[u8]) {
        let len = name.len() + value.len();
        let room = self.limit.checked_sub(len + FIELD_OVERHEAD);
        self.evict_down_to(room.unwrap_or(0));
        if room.is_none() {
            return;
        }
        let used = self.bytes.len();
        self.entries.push_front(Entry {
            start: self.evicted.wrapping_add(used as u16),
            name_len: name.len() as u16,
            value_len: value.len() as u16,
        });
        self.bytes.reserve_exact((used + len).next_multiple_of(128) - used);
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(value);
    }

    /// `limit` is at most [`TABLE_SIZE`].
    pub(super) fn resize(&mut self, limit: usize) {
        self.limit = limit;
        self.evict_down_to(limit);
    }

    fn evict_down_to(&mut self, size: usize) {
        let mut freed = 0;
        while self.bytes.len() - freed + self.entries.len() * FIELD_OVERHEAD > size {
            let Some(oldest) = self.entries.pop_back() else { break };
            freed += usize::from(oldest.name_len + oldest.value_len);
        }
        self.bytes.drain(..freed);
        self.evicted = self.evicted.wrapping_add(freed as u16);
    }
}
