//! A directory as a page, as JSON, or as a tar stream.

mod page;

use pagepass::guard::CHUNK;
use pagepass_http::{Known, Status, path};
use rustix::io::Errno;
use serde::Serialize;

use super::Exchange;
use super::archive::Archive;
use super::file::push_disposition;
use crate::cmd::serve::admission::budget::Permit;
use crate::cmd::serve::body::{Body, Producer, Queue, Then};
use crate::cmd::serve::files::directory::{self, Entry};
use crate::cmd::serve::files::{status_of, with_descriptors};
use crate::cmd::serve::halt::{Halt, Lane};
use crate::cmd::serve::root::Patience;

/// A listing of up to this many entries is about as large as one part of any body, and needs no permit.
const FREE_ENTRIES: usize = 1000;

/// Hands a listing out in parts, and holds its permit until the last.
struct LargeListing {
    bytes: Vec<u8>,
    sent: usize,
    _permit: Permit,
}

impl Producer for LargeListing {
    fn len(&self) -> Option<u64> {
        Some(self.bytes.len() as u64)
    }

    fn produce(&mut self, out: &mut Queue, _: Patience) -> std::io::Result<Option<Then>> {
        let end = self.bytes.len().min(self.sent + CHUNK);
        out.push_shared(self.bytes[self.sent..end].into(), 0..end - self.sent);
        self.sent = end;
        Ok(Some(if end < self.bytes.len() { Then::More } else { Then::End }))
    }
}

#[derive(Serialize)]
struct JsonListing<'a> {
    path: std::borrow::Cow<'a, str>,
    entries: Vec<JsonEntry<'a>>,
}

#[derive(Serialize)]
struct JsonEntry<'a> {
    /// For people: bytes that are not UTF-8 are replaced.
    name: std::borrow::Cow<'a, str>,
    /// Exact, and relative to the listing.
    url: String,
    #[serde(rename = "type")]
    kind: &'static str,
    size: Option<u64>,
    modified: u64,
}

impl Exchange<'_> {
    pub(super) fn list(&mut self) -> Result<(), Halt> {
        let asks_for = |name| path::parameter(self.request.query(), name).is_some();
        if asks_for("tar") {
            let permit = self.requester.permit.take().ok_or(Halt::WouldBlock(Lane::Budget))?;
            let archive =
                Archive::new(self.site, self.path, self.tail(), permit).map_err(refusal)?;
            self.response.field("Content-Type", "application/x-tar");
            push_disposition(&mut self.response.extra, &archive.file_name());
            self.response.body = Body::Stream(Box::new(archive));
        } else {
            self.files.need(Lane::Compute)?;
            let entries = match self.entries() {
                Err(Errno::TOOBIG) if self.requester.permit.is_none() => {
                    return Err(Halt::WouldBlock(Lane::Budget));
                }
                entries => entries.map_err(refusal)?,
            };
            let first_choice = self.request.list(Known::Accept).next().unwrap_or_default();
            if asks_for("json") || first_choice.starts_with(b"application/json") {
                self.set_listing("application/json", json(self.path, &entries));
            } else {
                self.response.field("Content-Security-Policy", &*page::POLICY);
                self.set_listing(
                    "text/html; charset=utf-8",
                    page::render(self.path, &entries, self.site.upload.is_some()),
                );
            }
            self.response.field("Vary", "Accept");
        }
        self.response.field("Cache-Control", "no-cache");
        self.site.headers.push_matching(self.path, Status::OK, &mut self.response.extra);
        Ok(())
    }

    fn set_listing(&mut self, content_type: &str, mut bytes: Vec<u8>) {
        let Some(mut permit) = self.requester.permit.take() else {
            return self.response.content(content_type, bytes);
        };
        bytes.shrink_to_fit();
        permit.resize(bytes.len() as u64);
        self.response.field("Content-Type", content_type);
        self.response.body =
            Body::Stream(Box::new(LargeListing { bytes, sent: 0, _permit: permit }));
    }

    /// Directories first, with the sites that are mounted here among them.
    fn entries(&self) -> Result<Vec<Entry>, Errno> {
        let root = with_descriptors(|| self.site.root.open(Patience::Wait))?;
        let most =
            if self.requester.permit.is_some() { directory::MOST_ENTRIES } else { FREE_ENTRIES };
        let mut entries = directory::entries(&root, self.site, self.path, most)?;
        let mounts = self.site.nested.iter().filter_map(|prefix| prefix.strip_prefix(self.path));
        let mounts = mounts.filter(|name| !name.contains(&b'/') && !self.site.hides(name));
        entries.extend(mounts.map(|name| Entry {
            name: name.into(),
            size: None,
            modified: 0,
            mode: 0,
            id: (0, 0),
        }));
        entries.sort_by(|a, b| (a.size.is_some(), &a.name).cmp(&(b.size.is_some(), &b.name)));
        Ok(entries)
    }
}

fn refusal(errno: Errno) -> Halt {
    match errno {
        Errno::TOOBIG => {
            Halt::Refuse(Status::FORBIDDEN, "the directory has over 1,000,000 entries")
        }
        errno => Halt::Refuse(status_of(errno), ""),
    }
}

/// Appends the entry's link, relative to its directory.
fn push_url(out: &mut Vec<u8>, entry: &Entry) {
    path::encode_segment(&entry.name, out);
    if entry.size.is_none() {
        out.push(b'/');
    }
}

fn json(path: &[u8], entries: &[Entry]) -> Vec<u8> {
    let entries = entries.iter().map(|entry| {
        let mut url = Vec::new();
        push_url(&mut url, entry);
        JsonEntry {
            name: String::from_utf8_lossy(&entry.name),
            url: url.into_iter().map(char::from).collect(),
            kind: if entry.size.is_some() { "file" } else { "directory" },
            size: entry.size,
            modified: entry.modified,
        }
    });
    let listing = JsonListing { path: String::from_utf8_lossy(path), entries: entries.collect() };
    serde_json::to_vec(&listing).expect("strings and numbers serialize")
}
