//! The user's end of a report: messages, the list, the progress bar and the manifest.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};

use super::manifest::Manifest;
use super::{Count, Counts, Event, Report, Voice};
use crate::base::failure::{Failure, printable, say};
use crate::base::progress::{Bar, Layout, while_ticking};
use crate::base::units::Size;

/// A copy that is over sooner never shows a bar.
const REDRAW: Duration = Duration::from_millis(200);
const LOG_EVERY: Duration = Duration::from_secs(5);

pub struct Console {
    bar: Option<Bar>,
    /// The sources' bytes, or `u64::MAX` until someone has added them up.
    total: AtomicU64,
    json: bool,
    manifest: Option<Mutex<Manifest>>,
    /// Why the list could not be printed.
    unlisted: OnceLock<Failure>,
    start: Instant,
    /// Progress is told in whole lines.
    logs_progress: bool,
    /// What each line starts with, where several destinations share the output.
    label: String,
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
            logs_progress: false,
            label: String::new(),
        })
    }

    /// Shows progress only if asked, but then in a log too. `label` tells destinations apart.
    pub fn for_mirror(progress: bool, json: bool, label: Option<&Path>) -> Result<Self, Failure> {
        let console = Self::new(None, !progress || label.is_some(), json)?;
        let label = label.map(|label| format!("{}: ", label.display())).unwrap_or_default();
        Ok(Self { logs_progress: progress && console.bar.is_none(), label, ..console })
    }

    /// Why the list could not be printed.
    pub fn unlisted(&self) -> Option<&Failure> {
        self.unlisted.get()
    }

    fn log_progress(&self, position: u64, moved: u64, total: Option<u64>) {
        let rate = Size((moved as f64 / self.start.elapsed().as_secs_f64()) as u64);
        let share = total.map(|total| total.max(position)).map_or(String::new(), |total| {
            let percent = (u128::from(position) * 100).checked_div(total.into()).unwrap_or(100);
            format!(" of {} ({percent}%)", Size(total))
        });
        say(format_args!("{}done {}{share}, {rate}/s", self.label, Size(position)));
    }

    /// Whether progress is shown, which is the only use for a total.
    pub fn is_watched(&self) -> bool {
        self.bar.is_some() || self.logs_progress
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
        let total = || Some(self.total.load(Relaxed)).filter(|&total| total != u64::MAX);
        if self.logs_progress {
            let log = || self.log_progress(position(), counts.bytes_moved(), total());
            let result = while_ticking(LOG_EVERY, log, work);
            log();
            return result;
        }
        let Some(bar) = &self.bar else { return work() };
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
            Event::Message(message) => self.print(|| say(format_args!("{}{message}", self.label))),
            Event::Line(line) => {
                let line = printable(format_args!("{}{line}", self.label)) + "\n";
                self.print(|| self.list(&line));
            }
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
