//! What the connections of one download share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use pagepass::Method;

use super::Args;
use super::remote::Remote;
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::entry::Name;
use crate::fs::transfer::options::Options;
use crate::fs::transfer::report::{Report, Way};
use crate::fs::transfer::target::Dir;
use crate::net::retry;

pub struct Transfer<'a> {
    pub remote: Remote<'a>,
    pub dir: &'a Arc<Dir>,
    pub name: &'a Name,
    pub args: &'a Args,
    pub retry: &'a retry::Args,
    pub options: &'a Options,
    pub report: &'a Report,
    pub engine: &'a Engine,
    /// Is told how many bytes are still to come.
    pub announce: &'a (dyn Fn(u64) + Sync),
    /// The bytes that the sink has taken: copied, and spliced.
    pub moved: [AtomicU64; 2],
    /// Only the checksum can tell whether the bytes so far are of one file.
    pub may_be_mixed: AtomicBool,
}

impl Transfer<'_> {
    /// Sleeps as long as the rate limit asks.
    pub fn count(&self, method: Method, bytes: u64) {
        self.moved[usize::from(method == Method::Splice)].fetch_add(bytes, Relaxed);
        self.engine.moved(Way::By(method), bytes);
    }

    pub fn moved(&self) -> [u64; 2] {
        self.moved.each_ref().map(|moved| moved.load(Relaxed))
    }

    pub fn notice(&self, what: &str) {
        self.report.notice(format!("{}: {what}", self.remote.url));
    }
}
