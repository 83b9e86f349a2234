//! The results, and what follows from them.

use std::path::Path;

use serde::Serialize;

use super::meter::Sample;
use crate::base::machine;
use crate::base::units::Size;
use crate::fs::kind::FileSystem;
use crate::net::Endpoint;

/// A smaller lead than this is within the noise of a short run.
const CLEAR_LEAD: f64 = 1.05;
const GIB: f64 = (1_u64 << 30) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    /// File to socket
    Send,
    /// File to file
    Copy,
    /// Socket to socket
    Relay,
}

impl Job {
    pub const ALL: [Self; 3] = [Self::Send, Self::Copy, Self::Relay];

    pub fn title(self) -> &'static str {
        match self {
            Self::Send => "File to socket",
            Self::Copy => "File to file",
            Self::Relay => "Socket to socket",
        }
    }
}

#[derive(Serialize)]
pub struct Row {
    pub job: Job,
    pub size: u64,
    pub method: &'static str,
    #[serde(flatten)]
    pub figures: Option<Figures>,
    /// Why there are none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unsupported: Option<String>,
}

/// Of the thread that moved the bytes.
#[derive(Serialize)]
pub struct Figures {
    pub bytes_checked: u64,
    pub bytes_per_second: f64,
    pub user_seconds_per_gib: f64,
    pub system_seconds_per_gib: f64,
    pub syscalls_per_gib: Option<f64>,
    pub context_switches_per_gib: f64,
    pub cache_misses_per_gib: Option<f64>,
    pub p99_seconds: Option<f64>,
}

impl Figures {
    pub fn new(mut timed: Sample, counted: &Sample) -> Self {
        let per_gib = |amount: f64| amount * GIB / timed.bytes as f64;
        timed.round_trips.sort_unstable();
        let p99 = timed.round_trips.get(timed.round_trips.len() * 99 / 100);
        Self {
            bytes_checked: timed.bytes,
            bytes_per_second: timed.bytes as f64 / timed.elapsed.as_secs_f64(),
            user_seconds_per_gib: per_gib(timed.user().as_secs_f64()),
            system_seconds_per_gib: per_gib(timed.cpu.saturating_sub(timed.user()).as_secs_f64()),
            syscalls_per_gib: counted
                .syscalls
                .map(|calls| calls as f64 * GIB / counted.bytes as f64),
            context_switches_per_gib: per_gib(timed.context_switches as f64),
            cache_misses_per_gib: timed.cache_misses.map(|misses| per_gib(misses as f64)),
            p99_seconds: p99.map(std::time::Duration::as_secs_f64),
        }
    }

    pub fn cpu_seconds_per_gib(&self) -> f64 {
        self.user_seconds_per_gib + self.system_seconds_per_gib
    }
}

/// How many times better than reading and writing.
#[derive(Clone, Copy)]
pub struct Gain {
    pub speed: f64,
    pub cpu: f64,
}

/// The smallest size from which sendfile is clearly ahead at every size that was tried.
#[derive(Default, Serialize)]
pub struct Crossover {
    pub speed: Option<u64>,
    pub cpu: Option<u64>,
}

#[derive(Serialize)]
pub struct Report {
    /// Of these fields.
    version: u32,
    pagepass: &'static str,
    kernel: String,
    cores: usize,
    directory: String,
    file_system: Option<String>,
    to: Option<String>,
    sendfile_wins_from: Crossover,
    results: Vec<Row>,
}

impl Report {
    pub fn new(results: Vec<Row>, directory: &Path, to: Option<&Endpoint>) -> Self {
        let mut report = Self {
            version: 1,
            pagepass: env!("CARGO_PKG_VERSION"),
            kernel: machine::kernel(),
            cores: machine::cores(),
            directory: directory.to_string_lossy().into_owned(),
            file_system: FileSystem::at(directory).map(|kind| kind.to_string()),
            to: to.map(Endpoint::to_string),
            sendfile_wins_from: Crossover::default(),
            results,
        };
        let (speed, cpu) = (report.crossover(|gain| gain.speed), report.crossover(|gain| gain.cpu));
        report.sendfile_wins_from = Crossover { speed, cpu };
        report
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only strings and numbers") + "\n"
    }

    /// The jobs that ran, each with its rows.
    pub fn jobs(&self) -> impl Iterator<Item = (Job, &[Row])> {
        self.results.chunk_by(|a, b| a.job == b.job).map(|rows| (rows[0].job, rows))
    }

    pub fn gain(&self, row: &Row) -> Option<Gain> {
        // Each comparison starts with reading and writing.
        let base = self.results.iter().find(|base| (base.job, base.size) == (row.job, row.size))?;
        let (base, own) = (base.figures.as_ref()?, row.figures.as_ref()?);
        Some(Gain {
            speed: own.bytes_per_second / base.bytes_per_second,
            cpu: base.cpu_seconds_per_gib() / own.cpu_seconds_per_gib(),
        })
    }

    fn crossover(&self, by: fn(Gain) -> f64) -> Option<u64> {
        let rows =
            self.results.iter().filter(|row| row.job == Job::Send && row.method == "sendfile");
        let wins = |row: &&Row| self.gain(row).is_some_and(|gain| by(gain) >= CLEAR_LEAD);
        rows.rev().take_while(wins).last().map(|row| row.size)
    }

    /// Where the run was made.
    pub fn setting(&self) -> String {
        let Self { pagepass, kernel, cores, directory, .. } = self;
        let file_system = self.file_system.as_deref().unwrap_or("an unknown file system");
        let to = self.to.as_deref().unwrap_or("loopback");
        format!(
            "pagepass {pagepass} on Linux {kernel} with {cores} cores; {directory} is on {file_system}; sending to {to}"
        )
    }

    /// Why a column is missing.
    pub fn gaps(&self) -> impl Iterator<Item = &'static str> {
        let lacks = |figure: fn(&Figures) -> Option<f64>| {
            self.results
                .iter()
                .flat_map(|row| &row.figures)
                .all(|figures| figure(figures).is_none())
        };
        let syscalls = "Syscalls were not counted: that needs Linux 5.8 and seccomp.";
        let misses = "Cache misses were not counted: that needs hardware counters, and kernel.perf_event_paranoid at 1 or less.";
        let gaps = [
            (lacks(|f| f.syscalls_per_gib), syscalls),
            (lacks(|f| f.cache_misses_per_gib), misses),
        ];
        gaps.into_iter().filter_map(|(is_missing, why)| is_missing.then_some(why))
    }

    /// Which method did a job best at its largest size, in words. CPU time decides, since a receiver
    /// on loopback can limit the speed.
    pub fn winner(&self, rows: &[Row]) -> String {
        let size = rows.iter().filter(|row| row.figures.is_some()).map(|row| row.size).max();
        let rivals = rows.iter().filter(|row| Some(row.size) == size);
        let mut rivals: Vec<_> =
            rivals.filter_map(|row| Some((row.method, self.gain(row)?))).collect();
        rivals.sort_by(|a, b| b.1.cpu.total_cmp(&a.1.cpu));
        let (Some(size), [(best, gain), (second, next), ..]) = (size.map(Size), &rivals[..]) else {
            return "No two methods could be compared.".into();
        };
        let mut text = match gain.cpu >= next.cpu * CLEAR_LEAD {
            true => format!("At {size}, {best} wins"),
            false => format!("At {size}, {best} and {second} tie"),
        };
        let fastest = rivals.iter().max_by(|a, b| a.1.speed.total_cmp(&b.1.speed));
        match fastest.filter(|it| it.1.speed >= gain.speed * CLEAR_LEAD) {
            Some((method, _)) => text += &format!(" on CPU, and {method} is the fastest."),
            None => text += ".",
        }
        if *best != "read-write" {
            let Gain { speed, cpu } = gain;
            text += &format!(
                " Against read-write, {best} does {cpu:.1} times the work per CPU second, at {speed:.1} times the speed."
            );
        }
        text
    }

    /// What to know about a job's rows.
    pub fn verdict(&self, job: Job) -> String {
        let from = |size: Option<u64>| {
            size.map_or("at no size".into(), |size| format!("from {} on", Size(size)))
        };
        match job {
            Job::Send => {
                let Crossover { speed, cpu } = self.sendfile_wins_from;
                format!(
                    "Against read-write, sendfile is faster {}, and takes less CPU {}.",
                    from(speed),
                    from(cpu)
                )
            }
            Job::Copy => {
                "Only direct waits for the disk. The others leave the copy in the page cache."
                    .into()
            }
            Job::Relay => "Four clients on loopback each wait for the echo of a message.".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn row(size: u64, method: &'static str, millis: u64, cpu_millis: u64) -> Row {
        let (elapsed, cpu) = (Duration::from_millis(millis), Duration::from_millis(cpu_millis));
        let timed = Sample { bytes: 1 << 30, elapsed, cpu, ..Sample::default() };
        let figures = Some(Figures::new(timed, &Sample::default()));
        Row { job: Job::Send, size, method, figures, unsupported: None }
    }

    #[test]
    fn the_winner_takes_clearly_the_least_cpu_at_the_largest_size() {
        let winner = |mmap, sendfile| {
            let small = [row(1, "read-write", 9, 9), row(1, "mmap", 1, 1)];
            let large = [
                row(2, "read-write", 90, 90),
                row(2, "mmap", 30, mmap),
                row(2, "sendfile", 45, sendfile),
            ];
            let report =
                Report::new(small.into_iter().chain(large).collect(), Path::new("."), None);
            report.winner(&report.results)
        };
        assert_eq!(
            winner(60, 30),
            "At 2 B, sendfile wins on CPU, and mmap is the fastest. Against read-write, sendfile does 3.0 times the work per CPU second, at 2.0 times the speed."
        );
        assert!(winner(30, 31).starts_with("At 2 B, mmap and sendfile tie."));
        assert_eq!(winner(200, 200), "At 2 B, read-write wins on CPU, and mmap is the fastest.");
    }

    #[test]
    fn sendfile_wins_from_the_size_after_its_last_loss() {
        let pairs = [(1, 50), (2, 99), (3, 80), (4, 50)];
        let rows = pairs.map(|(size, millis)| {
            [row(size, "read-write", 100, 100), row(size, "sendfile", millis, 100)]
        });
        let report = Report::new(rows.into_iter().flatten().collect(), Path::new("."), None);
        assert_eq!(
            (report.sendfile_wins_from.speed, report.sendfile_wins_from.cpu),
            (Some(3), None)
        );
    }
}
