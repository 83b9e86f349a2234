//! Counts what passes, shows it, and finds the slow side.
//!
//! The slow side is found by sampling from the drawing thread, so the bytes' own path has no
//! clock and no extra syscall in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pagepass::Method;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::json;

use super::Args;
use super::outputs::Output;
use crate::base::progress::{Bar, while_ticking};

const SAMPLE_EVERY: Duration = Duration::from_millis(50);

pub struct Meter<'a> {
    args: &'a Args,
    size: Option<u64>,
    outputs: &'a [Output],
    bar: Option<Bar>,
    start: Instant,
    /// Bytes, or lines.
    count: AtomicU64,
    bytes: [AtomicU64; Method::ALL.len()],
    input: Mutex<Option<Arc<File>>>,
    is_throttled: AtomicBool,
    /// How often each side was found holding the others up.
    blame: Mutex<BTreeMap<&'a str, u32>>,
}

impl<'a> Meter<'a> {
    pub fn new(args: &'a Args, size: Option<u64>, outputs: &'a [Output]) -> Self {
        let draws = !args.quiet && !args.numeric && (args.force || io::stderr().is_terminal());
        Self {
            args,
            size,
            outputs,
            bar: draws.then(|| Bar::new(args.layout())),
            start: Instant::now(),
            count: AtomicU64::default(),
            bytes: Default::default(),
            input: Mutex::default(),
            is_throttled: AtomicBool::default(),
            blame: Mutex::default(),
        }
    }

    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub fn add_count(&self, count: u64) {
        self.count.fetch_add(count, Relaxed);
    }

    /// Counts bytes that stdout took.
    pub fn add_bytes(&self, method: Method, bytes: u64) {
        self.bytes[method as usize].fetch_add(bytes, Relaxed);
    }

    pub fn set_input(&self, input: Option<Arc<File>>) {
        *self.input.lock().unwrap() = input;
    }

    pub fn throttled(&self, sleep: impl FnOnce()) {
        self.is_throttled.store(true, Relaxed);
        sleep();
        self.is_throttled.store(false, Relaxed);
    }

    pub fn suspend(&self, print: impl FnOnce()) {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    /// Runs `work` under whatever display was asked for.
    pub fn watch(&self, work: impl FnOnce()) {
        if self.bar.is_none() && !self.args.numeric && !self.args.json {
            return work();
        }
        let interval = self.args.interval.0.max(SAMPLE_EVERY);
        let mut next = interval;
        let tick = || {
            if let Some(side) = self.waiting_for() {
                *self.blame.lock().unwrap().entry(side).or_default() += 1;
            }
            if self.start.elapsed() >= next {
                next = (next + interval).max(self.start.elapsed());
                self.show();
            }
        };
        while_ticking(SAMPLE_EVERY, tick, work);
        self.show();
        self.bar.iter().for_each(Bar::finish);
        if self.args.json {
            print_line(&self.summary());
        }
    }

    fn waiting_for(&self) -> Option<&'a str> {
        let is_ready = |file: &File, events| {
            poll(&mut [PollFd::new(file, events)], Some(&Timespec::default())) != Ok(0)
        };
        if self.is_throttled.load(Relaxed) {
            return Some("rate limit");
        }
        if let Some(full) =
            self.outputs.iter().find(|output| !is_ready(&output.file, PollFlags::OUT))
        {
            return Some(&full.name);
        }
        // Files are always ready. If one end is a file and the other has nothing to wait for,
        // it is the file.
        let input = self.input.lock().unwrap().clone()?;
        let file = self.outputs.iter().find(|output| output.id.is_some());
        match (is_ready(&input, PollFlags::IN), file) {
            (true, Some(_)) if input.metadata().is_ok_and(|meta| meta.is_file()) => None,
            (true, Some(file)) => Some(&file.name),
            _ => Some("input"),
        }
    }

    fn slow_side(&self) -> Option<&'a str> {
        self.blame
            .lock()
            .unwrap()
            .iter()
            .max_by_key(|(_, samples)| **samples)
            .map(|(side, _)| *side)
    }

    fn show(&self) {
        let (args, count, elapsed) = (self.args, self.count(), self.start.elapsed());
        let is_early = args.delay_start.is_some_and(|delay| elapsed < delay.0);
        if args.quiet || is_early || (args.wait && count == 0) {
            return;
        }
        if let Some(bar) = &self.bar {
            let side = self.slow_side().map(|side| side.replace(char::is_control, "?"));
            bar.show(
                count,
                self.size,
                &side.map(|side| format!("slowest: {side}")).unwrap_or_default(),
            );
        } else if args.numeric {
            let number = match self.size.filter(|_| !args.bytes) {
                Some(0) => 100,
                Some(size) => u128::from(count) * 100 / u128::from(size),
                None => count.into(),
            };
            let seconds = args.timer.then(|| format!("{:.4} ", elapsed.as_secs_f64()));
            print_line(&format!("{}{number}", seconds.unwrap_or_default()));
        }
    }

    fn summary(&self) -> String {
        let moved = Method::ALL.iter().map(|&m| (m.name(), self.bytes[m as usize].load(Relaxed)));
        let used = moved.clone().filter(|(_, bytes)| *bytes > 0);
        let methods: BTreeMap<_, _> = used.map(|(name, n)| (name, json!({ "bytes": n }))).collect();
        let summary = json!({
            "bytes": moved.map(|(_, bytes)| bytes).sum::<u64>(),
            "lines": self.args.counts_lines().then(|| self.count()),
            "methods": methods,
            "seconds": self.start.elapsed().as_secs_f64(),
            "slowest": self.slow_side(),
        });
        summary.to_string()
    }
}

fn print_line(line: &str) {
    // With stderr gone there is nobody left to tell.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
