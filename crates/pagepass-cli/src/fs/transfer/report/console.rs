//! The user's end of a report: messages, the list, the progress bar and the manifest.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};

use super::manifest::Manifest;
use super::{Count, Counts, Event, Report, Voice};
use crate::base::failure::{Failure, say};
use crate::base::progress::{Bar, Layout, while_ticking};

/// A copy that is over sooner never shows a bar.
const REDRAW: Duration = Duration::from_millis(200);

pub struct Console {
    bar: Option<Bar>,
    /// The sources' bytes, or `u64::MAX` until someone has added them up.
    total: AtomicU64,
    json: bool,
    manifest: Option<Mutex<Manifest>>,
    /// Why the list could not be printed.
    unlisted: OnceLock<Failure>,
    start: Instant,
}

impl Console {
    pub fn new(manifest: Option<&Path>, quiet: bool, json: bool) -> Result<Self, Failure> {
        let manifest = manifest.map(Manifest::create).transpose()?;
        let watched = io::stderr().is_terminal() && !quiet;
        Ok(Self {
            bar: watched.then(|| Bar::new(Layout::standard())),
            total: u64::MAX.into(),
            json,
            manifest: manifest.map(Mutex::new),
            unlisted: OnceLock::new(),
            start: Instant::now(),
        })
    }

    /// Whether there is a progress bar, which is the only use for a total.
    pub fn is_watched(&self) -> bool {
        self.bar.is_some()
    }

    pub fn set_total(&self, bytes: u64) {
        self.total.store(bytes, Relaxed);
    }

    /// Runs `work` under the progress bar, which shows `position`. The rate is that of the bytes
    /// that `counts` has seen move, since the position also leaps over what needs no copying.
    pub fn watch<T>(
        &self,
        counts: &Counts,
        position: impl Fn() -> u64 + Sync,
        work: impl FnOnce() -> T,
    ) -> T {
        let Some(bar) = &self.bar else { return work() };
        let total = || Some(self.total.load(Relaxed)).filter(|&total| total != u64::MAX);
        let draw = || bar.show_moved(position(), counts.bytes_moved(), total(), "");
        let result = while_ticking(REDRAW, draw, work);
        if bar.is_shown() {
            draw();
        }
        bar.finish();
        result
    }

    /// Empties the manifest, for another walk over the same sources.
    pub fn restart(&self) {
        self.manifest.iter().for_each(|manifest| manifest.lock().unwrap().clear());
    }

    /// Stores the manifest, prints the totals with `extra`, and decides the exit code.
    pub fn conclude(&self, report: &Report, extra: Map<String, Value>) -> Result<(), Failure> {
        if let Some(Err(failure)) = self.manifest.as_ref().map(|m| m.lock().unwrap().publish()) {
            report.error(&failure);
        }
        if let Some(failure) = self.unlisted.get() {
            report.error(failure);
        }
        if self.json {
            let mut summary = report.summary();
            summary.insert("seconds".into(), self.start.elapsed().as_secs_f64().into());
            summary.extend(extra);
            let printed = writeln!(io::stdout(), "{}", Value::from(summary));
            printed.map_err(|error| Failure::cannot("print the totals", error))?;
        }
        match report.counts.get(Count::Errors) {
            0 => Ok(()),
            1 => Err(Failure::new("the copy is incomplete: 1 error")),
            errors => Err(Failure::new(format_args!("the copy is incomplete: {errors} errors"))),
        }
    }

    fn print(&self, print: impl FnOnce()) {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    /// With `--json`, stdout holds nothing else.
    fn list(&self, line: &str) {
        let mut out: Box<dyn Write> =
            if self.json { Box::new(io::stderr()) } else { Box::new(io::stdout()) };
        match out.write_all(line.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                self.unlisted.get_or_init(|| Failure::cannot("print the list", error));
            }
            _ => {}
        }
    }
}

impl Voice for Console {
    fn tell(&self, event: Event) {
        match event {
            Event::Message(message) => self.print(|| say(message)),
            Event::Copied { source, destination } => {
                let line = format!("{} -> {}\n", quoted(&source), quoted(&destination));
                self.print(|| self.list(&line));
            }
            Event::Hashed { path, hash } => {
                if let Some(manifest) = &self.manifest {
                    manifest.lock().unwrap().add(&path, &hash);
                }
            }
        }
    }
}

/// A path in quotes, with all that could end them or drive a terminal escaped.
fn quoted(path: &Path) -> String {
    let mut text = String::from("'");
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\'' | '\\' => text.extend(c.escape_default()),
                c if c.is_control() => text.extend(c.escape_default()),
                c => text.push(c),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text + "'"
}
