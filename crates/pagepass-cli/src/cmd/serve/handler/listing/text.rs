//! A listing's bytes, which are written a part at a time so that only the entries are held.

use std::borrow::Cow;
use std::io;

use pagepass::guard::CHUNK;
use serde::Serialize;

use super::page;
use crate::cmd::serve::admission::budget::Permit;
use crate::cmd::serve::body::{Producer, Queue, Then};
use crate::cmd::serve::files::directory::{Entries, Named};
use crate::cmd::serve::root::Patience;

pub struct Text {
    is_json: bool,
    /// What comes before the first entry, until it is written.
    head: Vec<u8>,
    entries: Entries,
    next: usize,
    /// Follows each entry's URL.
    query: String,
    pub permit: Option<Permit>,
}

#[derive(Serialize)]
struct JsonEntry<'a> {
    /// For people: bytes that are not UTF-8 are replaced.
    name: Cow<'a, str>,
    /// Exact, and relative to the listing.
    url: Cow<'a, str>,
    #[serde(rename = "type")]
    kind: &'static str,
    size: Option<u64>,
    modified: u64,
}

impl Text {
    pub fn page(head: Vec<u8>, entries: Entries, query: String) -> Self {
        Self { is_json: false, head, entries, next: 0, query, permit: None }
    }

    pub fn json(path: &[u8], entries: Entries, query: String) -> Self {
        let path = serde_json::Value::from(String::from_utf8_lossy(path));
        let head = format!("{{\"path\":{path},\"entries\":[").into_bytes();
        Self { is_json: true, ..Self::page(head, entries, query) }
    }

    /// About `len` more bytes, and whether they are the last.
    pub fn part(&mut self, len: usize) -> (Vec<u8>, bool) {
        let (mut out, mut url) = (std::mem::take(&mut self.head), Vec::new());
        while let Some(named @ (name, entry)) = self.entries.get(self.next) {
            if out.len() >= len {
                return (out, false);
            }
            url.clear();
            pagepass_http::path::encode_segment(name, &mut url);
            url.extend(entry.size.is_none().then_some(b'/'));
            url.extend(self.query.as_bytes());
            match self.is_json {
                true => push_json(&mut out, self.next, named, &url),
                false => page::push_row(&mut out, self.next, named, &url),
            }
            self.next += 1;
        }
        match self.is_json {
            true => out.extend(b"]}"),
            false => page::push_end(&mut out, self.next),
        }
        (out, true)
    }
}

impl Producer for Text {
    fn produce(&mut self, out: &mut Queue, _: Patience) -> io::Result<Option<Then>> {
        let (bytes, is_last) = self.part(CHUNK);
        let len = bytes.len();
        out.push_shared(bytes.into(), 0..len);
        Ok(Some(if is_last { Then::End } else { Then::More }))
    }
}

fn push_json(out: &mut Vec<u8>, index: usize, (name, entry): Named<'_>, url: &[u8]) {
    out.extend((index > 0).then_some(b','));
    let entry = JsonEntry {
        name: String::from_utf8_lossy(name),
        url: String::from_utf8_lossy(url),
        kind: if entry.size.is_some() { "file" } else { "directory" },
        size: entry.size,
        modified: entry.modified,
    };
    serde_json::to_writer(out, &entry).expect("strings and numbers serialize");
}
