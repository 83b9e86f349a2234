//! What a copy tells: counts, errors, the list of files and their hashes.

mod console;
mod counts;
mod manifest;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pagepass::{Method, Side};
use rustix::io::Errno;
use serde_json::{Map, Value, json};

pub use console::Console;
pub use counts::{Count, Counts, Way};

use super::entry::{Name, Place};
use super::fault::Fault;
use super::options::Options;
use crate::base::failure::Failure;

/// Something to tell the user, who may be at the other end of a connection.
pub enum Event {
    /// An error or a notice.
    Message(String),
    /// A line of a sync's list.
    Line(String),
    Copied {
        source: PathBuf,
        destination: PathBuf,
    },
    Hashed {
        path: PathBuf,
        hash: blake3::Hash,
    },
}

pub trait Voice: Send + Sync {
    fn tell(&self, event: Event);
}

pub struct Report {
    pub counts: Counts,
    /// At the sending end of a connection, the source bytes that need no more work.
    pub sent: AtomicU64,
    is_mirror: bool,
    voice: Arc<dyn Voice>,
    verbose: bool,
    manifest: bool,
    tolerates_vanishing: bool,
    /// The first reason why each method was passed over.
    fallbacks: Mutex<BTreeMap<String, String>>,
    noticed: Mutex<HashSet<String>>,
}

impl Report {
    pub fn new(options: &Options, voice: Arc<dyn Voice>) -> Arc<Self> {
        Arc::new(Self {
            counts: Counts::default(),
            sent: 0.into(),
            is_mirror: options.mirror.is_some(),
            voice,
            verbose: options.verbose,
            manifest: options.manifest,
            tolerates_vanishing: options.allow_changing || options.mirror.is_some(),
            fallbacks: Mutex::default(),
            noticed: Mutex::default(),
        })
    }

    /// One entry failed. The rest goes on, and the exit code remembers.
    pub fn fault(&self, place: &Place, name: &Name, fault: Fault) {
        let vanished = fault.side == Side::Source && fault.is(Errno::NOENT);
        if vanished && self.tolerates_vanishing && name.operand.is_none() {
            if self.is_mirror {
                self.notice(format!("file has vanished: {:?}", place.source(name)));
            }
            return self.counts.add(Count::Vanished, 1);
        }
        self.counts.add(Count::SourceErrors, (fault.side == Side::Source).into());
        let path = match fault.side {
            Side::Source => place.source(name),
            Side::Sink => place.destination(name),
        };
        self.error(&fault.at(&path));
    }

    pub fn error(&self, failure: &Failure) {
        self.counts.add(Count::Errors, 1);
        self.voice.tell(Event::Message(failure.to_string()));
    }

    /// Says something that is no error, once.
    pub fn notice(&self, message: String) {
        if self.noticed.lock().unwrap().insert(message.clone()) {
            self.voice.tell(Event::Message(message));
        }
    }

    pub fn copied(&self, what: Count, place: &Place, name: &Name) {
        self.counts.add(what, 1);
        if self.verbose {
            let (source, destination) = (place.source(name), place.destination(name));
            self.voice.tell(Event::Copied { source, destination });
        }
    }

    pub fn line(&self, line: String) {
        self.voice.tell(Event::Line(line));
    }

    /// The source bytes that need no more work, at whichever end this is.
    pub fn position(&self) -> u64 {
        match self.sent.load(Relaxed) {
            0 => self.counts.position(),
            sent => sent,
        }
    }

    pub fn skipped(&self, size: u64) {
        self.counts.add(Count::Skipped, 1);
        self.counts.add(Count::SkippedBytes, size);
    }

    pub fn hashed(&self, place: &Place, name: &Name, hash: Option<blake3::Hash>) {
        if let Some(hash) = hash.filter(|_| self.manifest) {
            self.voice.tell(Event::Hashed { path: place.destination(name), hash });
        }
    }

    pub fn fell_back(&self, method: Method, reason: &dyn ToString) {
        let mut fallbacks = self.fallbacks.lock().unwrap();
        fallbacks.entry(method.name().to_owned()).or_insert_with(|| reason.to_string());
    }

    /// The totals, as `--json` prints them.
    pub fn summary(&self) -> Map<String, Value> {
        let counts = &self.counts;
        let used = Way::all().filter(|&way| counts.bytes_by(way) > 0);
        let of = |way| json!({ "bytes": counts.bytes_by(way), "files": counts.files_by(way) });
        let methods: Map<_, _> = used.map(|way| (way.name().to_owned(), of(way))).collect();
        let shown = Count::ALL
            .into_iter()
            .take_while(|(count, _)| self.is_mirror || *count != Count::Listed);
        let totals = shown.map(|(count, name)| (name, counts.get(count).into()));
        let rest = [
            ("bytes", counts.bytes_moved().into()),
            ("methods", methods.into()),
            ("fallbacks", json!(*self.fallbacks.lock().unwrap())),
        ];
        totals.chain(rest).map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
