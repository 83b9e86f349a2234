//! How a sync ended: rsync's exit codes, `--stats` and `--json`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use indicatif::HumanCount;
use serde_json::{Map, Value};

use super::args::{Args, Info};
use crate::base::failure::{Failure, print, printable, say};
use crate::base::units::Size;
use crate::fs::transfer::report::{Count, Report};

/// That of one destination.
pub struct Outcome {
    destination: PathBuf,
    report: Arc<Report>,
    extra: Map<String, Value>,
    failure: Option<Failure>,
}

impl Outcome {
    pub fn new(
        destination: PathBuf,
        report: Arc<Report>,
        result: Result<Map<String, Value>, Failure>,
    ) -> Self {
        let partial = [
            (Count::Errors, 23, "the sync is incomplete; errors"),
            (Count::Undeleted, 25, "deletions that --max-delete held back"),
            (Count::Vanished, 24, "source files that vanished before they were read"),
        ];
        let partial = partial.into_iter().find_map(|(count, code, what)| {
            let count = report.counts.get(count);
            (count > 0).then(|| Failure::new(format_args!("{what}: {count}")).with_code(code))
        });
        let (extra, failure) =
            result.map_or_else(|failure| (Map::new(), Some(failure)), |extra| (extra, partial));
        Self { destination, report, extra, failure }
    }

    fn json(&self, elapsed: Duration) -> String {
        let mut totals = self.report.summary();
        totals.extend(self.extra.clone());
        let rest = [
            ("destination", self.destination.to_string_lossy().into()),
            ("exit_code", self.failure.as_ref().map_or(0, Failure::code).into()),
            ("error", self.failure.as_ref().map(Failure::to_string).into()),
            ("seconds", elapsed.as_secs_f64().into()),
        ];
        totals.extend(rest.map(|(name, value): (&str, Value)| (name.to_owned(), value)));
        format!("{}\n", Value::from(totals))
    }

    /// With the names of rsync's lines, where it has them.
    fn stats(&self, has_units: bool) -> String {
        let counts = &self.report.counts;
        let number = |count| HumanCount(counts.get(count)).to_string();
        let size = |bytes| {
            if has_units { Size(bytes).to_string() } else { format!("{} bytes", HumanCount(bytes)) }
        };
        let rows = [
            ("Number of files", number(Count::Listed)),
            ("Number of deleted files", number(Count::Deleted)),
            ("Number of regular files transferred", number(Count::Files)),
            ("Number of files with attributes repaired", number(Count::Repaired)),
            ("Total file size", size(counts.get(Count::ListedBytes))),
            ("Literal data", size(counts.bytes_moved())),
            ("Matched data", size(counts.get(Count::MatchedBytes))),
            ("File data on the network", size(counts.get(Count::WireBytes))),
        ];
        rows.map(|(name, value)| format!("{name}: {value}\n")).concat()
    }
}

pub fn conclude(args: &Args, mut outcomes: Vec<Outcome>, elapsed: Duration) -> Result<(), Failure> {
    let all = outcomes.len();
    for outcome in &outcomes {
        let destination = printable(outcome.destination.display());
        if args.json {
            print(outcome.json(elapsed))?;
        } else if !args.quiet && (args.stats || args.info.contains(&Info::Stats)) {
            let title =
                if all > 1 { format!("Destination: {destination}\n") } else { String::new() };
            print(format!("\n{title}{}", outcome.stats(args.human_readable)))?;
        }
        match &outcome.failure {
            Some(failure) if all > 1 => say(format_args!("{destination}: {failure}")),
            None if all > 1 && !args.quiet => say(format_args!("{destination}: done")),
            _ => {}
        }
    }
    let mut failures: Vec<_> =
        outcomes.iter_mut().filter_map(|outcome| outcome.failure.take()).collect();
    // The lower the code, the worse.
    match failures.iter().map(Failure::code).min() {
        Some(code) if all > 1 => {
            let message = format_args!("{} of {all} destinations are not complete", failures.len());
            Err(Failure::new(message).with_code(code))
        }
        _ => failures.pop().map_or(Ok(()), Err),
    }
}
