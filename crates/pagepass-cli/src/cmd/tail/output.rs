//! Turns each log's bytes into whole lines or records at the receiver.
//!
//! It lasts as long as the receiver's connection, and so across those to the collector: a lost
//! collector neither repeats a line nor splits a record.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::time::Instant;

use super::places::{Bookmark, Name, Receipt};
use crate::base::failure::say;
use crate::daemon::lines::{MAX_LINE, Origin, Outlet, Renderer};
use crate::net::wire::tail::{MAX_DATA, Place};

#[derive(Default)]
pub struct Log {
    /// After the last byte received.
    pub at: Bookmark,
    /// The unfinished line or record before that.
    held: Vec<u8>,
    /// When the lines in `held` count as a finished record.
    due: Option<Instant>,
}

pub struct Output<'a> {
    pub outlet: Outlet<Receipt>,
    renderer: &'a Renderer,
    pub logs: HashMap<Name, Log>,
    due: BTreeSet<(Instant, Name)>,
    /// The log whose line a lost collector left unfinished at the receiver.
    pub cut: Option<Name>,
    rendered: Vec<u8>,
}

impl<'a> Output<'a> {
    pub fn new(
        outlet: Outlet<Receipt>,
        renderer: &'a Renderer,
        bookmarks: impl Iterator<Item = (Name, Bookmark)>,
    ) -> Self {
        let logs = bookmarks.map(|(name, at)| (name, Log { at, ..Log::default() })).collect();
        Self { outlet, renderer, logs, due: BTreeSet::new(), cut: None, rendered: Vec::new() }
    }

    fn log(&mut self, name: &Name) -> &mut Log {
        self.logs.entry(name.clone()).or_default()
    }

    /// Whether a frame of whole lines of this log may go straight to the outlet.
    pub fn takes_as_is(&self, name: &Name) -> bool {
        self.renderer.is_untouched()
            && self.outlet.is_plain()
            && self.cut.is_none()
            && self.logs.get(name).is_some_and(|log| log.held.is_empty())
    }

    /// Notes that `len` bytes of such a frame went there.
    pub fn passed(&mut self, name: &Name, len: u64, is_whole: bool) {
        self.advance(name, len);
        if is_whole {
            self.expect(name);
        } else if len > 0 {
            self.cut = Some(name.clone());
        }
    }

    pub fn take(&mut self, name: &Name, bytes: &[u8]) -> io::Result<()> {
        self.advance(name, bytes.len() as u64);
        let mut held = std::mem::take(&mut self.log(name).held);
        let is_joined = !held.is_empty();
        if is_joined {
            held.extend_from_slice(bytes);
        }
        let all = if is_joined { &held } else { bytes };
        let mut lines = whole_lines(all);
        let is_endless = (all.len() - lines.len()) as u64 >= MAX_LINE;
        if is_endless {
            say("a line is longer than 16 MiB, and is passed on in pieces");
            lines = all;
        }
        let len = self.write(name, lines, is_endless)?;
        let due = (len < lines.len()).then(|| Instant::now() + self.renderer.patience);
        let rest = if is_joined && len == 0 { held } else { all[len..].to_vec() };
        self.hold(name, rest, due);
        Ok(())
    }

    /// Ends the log's line and record, and goes on from `at`.
    pub fn jump(&mut self, name: &Name, at: Bookmark) -> io::Result<()> {
        let held = std::mem::take(&mut self.log(name).held);
        self.write(name, &held, true)?;
        if self.cut.take_if(|cut| cut == name).is_some() {
            self.outlet.write(b"\n")?;
        }
        self.log(name).at = at;
        self.hold(name, Vec::new(), None);
        Ok(())
    }

    pub fn forget(&mut self, name: &Name) -> io::Result<()> {
        if let Some(log) = self.logs.get(name) {
            self.jump(name, log.at)?;
            self.logs.remove(name);
            self.outlet.expect((name.clone(), None));
        }
        Ok(())
    }

    /// While the collector was away, no log was known to be quiet.
    pub fn wait_afresh(&mut self) {
        let due = Instant::now() + self.renderer.patience;
        for (_, name) in std::mem::take(&mut self.due) {
            self.log(&name).due = Some(due);
            self.due.insert((due, name));
        }
    }

    /// When the next record counts as finished.
    pub fn deadline(&self) -> Option<Instant> {
        self.due.first().map(|(due, _)| *due)
    }

    /// Sends the records that count as finished by then. An unfinished line stays.
    pub fn release(&mut self, until: Instant) -> io::Result<()> {
        while let Some((_, name)) = self.due.first().filter(|(due, _)| *due <= until).cloned() {
            let held = std::mem::take(&mut self.log(&name).held);
            let len = self.write(&name, whole_lines(&held), true)?;
            self.hold(&name, held[len..].to_vec(), None);
        }
        Ok(())
    }

    fn advance(&mut self, name: &Name, len: u64) {
        let at = &mut self.log(name).at;
        (at.place.position, at.is_emptied) = (at.place.position.saturating_add(len), false);
    }

    fn hold(&mut self, name: &Name, held: Vec<u8>, due: Option<Instant>) {
        let log = self.log(name);
        log.held = held;
        if let Some(old) = std::mem::replace(&mut log.due, due) {
            self.due.remove(&(old, name.clone()));
        }
        self.due.extend(due.map(|due| (due, name.clone())));
        self.expect(name);
    }

    /// A stored place is always between two records.
    fn expect(&mut self, name: &Name) {
        if self.cut.as_ref() != Some(name) {
            let Log { at, held, .. } = self.log(name);
            let place = Place { position: at.place.position - held.len() as u64, ..at.place };
            let bookmark = Bookmark { place, ..*at };
            self.outlet.expect((name.clone(), Some(bookmark)));
        }
    }

    /// Returns how many bytes of `lines` were used.
    fn write(&mut self, name: &Name, lines: &[u8], is_over: bool) -> io::Result<usize> {
        if lines.is_empty() {
            return Ok(0);
        } else if self.renderer.is_untouched() {
            if self.cut.take().is_some_and(|cut| cut != *name) {
                self.outlet.write(b"\n")?;
            }
            self.outlet.write(lines)?;
            self.outlet.write(if lines.ends_with(b"\n") { b"" } else { b"\n" })?;
            return Ok(lines.len());
        }
        let (host, file) = name.split_at(memchr::memchr(b'/', name).unwrap_or(0));
        let origin = Origin { host: &String::from_utf8_lossy(host), file };
        let len = self.renderer.render(origin, lines, is_over, &mut self.rendered);
        self.outlet.write(&self.rendered)?;
        self.rendered.clear();
        self.rendered.shrink_to(MAX_DATA as usize);
        Ok(len)
    }
}

fn whole_lines(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1)]
}
