//! An origin of files that honours ranges and conditions, and keeps count.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::gateway::upstream::{Seen, Upstream};

pub struct Origin {
    pub upstream: Upstream,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// By path: the body, the fields as lines, and the tag.
    files: HashMap<String, (Vec<u8>, String, usize)>,
    versions: usize,
    pub requests: usize,
    /// The bytes of the bodies that were asked for.
    pub sent: usize,
    /// With one, half of the responses are cut.
    pub cuts: Option<fastrand::Rng>,
    pub is_down: bool,
}

impl Origin {
    pub fn new() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        let upstream =
            Upstream::new().closing_after(move |seen, _| shared.lock().unwrap().answer(seen));
        Self { upstream, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A new version, which is fresh for an hour.
    pub fn put(&self, path: &str, body: &[u8]) {
        self.put_with(path, body, "Cache-Control: max-age=3600\r\n");
    }

    pub fn put_with(&self, path: &str, body: &[u8], lines: &str) {
        let state = &mut *self.state();
        state.versions += 1;
        state.files.insert(path.into(), (body.into(), lines.into(), state.versions));
    }
}

impl State {
    /// With whether to close the connection afterwards.
    fn answer(&mut self, seen: &Seen) -> (Vec<u8>, bool) {
        self.requests += 1;
        let path = seen.line.split(' ').nth(1).unwrap();
        let (body, lines, version) = match self.files.get(path) {
            _ if self.is_down => return (Vec::new(), true),
            None => return (b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n".into(), false),
            Some(file) => file,
        };
        let etag = format!("\"{version}\"");
        let lines = format!("{lines}ETag: {etag}\r\nAccept-Ranges: bytes\r\n");
        if seen.field("if-none-match") == Some(&etag) {
            return (format!("HTTP/1.1 304 Not Modified\r\n{lines}\r\n").into(), false);
        }
        let range =
            seen.field("range").filter(|_| seen.field("if-range").is_none_or(|it| it == etag));
        let (status, part) = match range.and_then(|range| range[6..].split_once('-')) {
            None => ("200 OK".into(), &body[..]),
            Some((first, last)) => {
                let (first, last) = (first.parse().unwrap(), last.parse().unwrap_or(usize::MAX));
                let (last, size) = (last.min(body.len() - 1), body.len());
                (
                    format!("206 Part\r\nContent-Range: bytes {first}-{last}/{size}"),
                    &body[first..=last],
                )
            }
        };
        let head = format!("HTTP/1.1 {status}\r\n{lines}Content-Length: {}\r\n\r\n", part.len());
        let cut = self.cuts.as_mut().and_then(|rng| rng.bool().then(|| rng.usize(..=part.len())));
        let len = if seen.line.starts_with("HEAD") { 0 } else { cut.unwrap_or(part.len()) };
        self.sent += len;
        ([head.as_bytes(), &part[..len]].concat(), cut.is_some())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.upstream.fmt(f)
    }
}
