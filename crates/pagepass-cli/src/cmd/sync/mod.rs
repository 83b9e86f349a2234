//! `pagepass sync`: rsync's command line over the engine of `copy`.
//!
//! The rules are in [`crate::fs::transfer::mirror`]. This runs them once for each destination.

mod args;
mod options;
mod refused;
mod rules;
mod summary;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

pub use args::Args;
use serde_json::{Map, Value};

use self::summary::Outcome;
use crate::base::failure::Failure;
use crate::daemon::reactor::raise_descriptor_limit;
use crate::fs::transfer::data::{Engine, Pace};
use crate::fs::transfer::landing::Aim;
use crate::fs::transfer::local;
use crate::fs::transfer::mirror::Deletion;
use crate::fs::transfer::operands::{Kind, Operands};
use crate::fs::transfer::options::Options;
use crate::fs::transfer::report::{Console, Count, Report};
use crate::fs::transfer::walk::{self, Exclude};
use crate::net::download;
use crate::net::remote::{self, Direction, Route};

/// The sync to one destination.
struct Job<'a> {
    args: &'a Args,
    operands: Operands,
    kind: Kind,
    options: Arc<Options>,
    console: Arc<Console>,
    report: Arc<Report>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    raise_descriptor_limit();
    let (sources, destinations) = args.operands()?;
    let (options, start) = (args.options()?, Instant::now());
    let is_alone = destinations.len() == 1;
    let job = |destination: &PathBuf| Job::new(&args, &options, &sources, destination, is_alone);
    let jobs = destinations.iter().map(job).collect::<Result<Vec<_>, _>>()?;
    let pace = (!is_alone).then(|| Arc::new(Pace::new(jobs.iter().map(|job| job.report.clone()))));
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = jobs
            .iter()
            .map(|job| walk::thread().spawn_scoped(scope, || job.run(pace.clone())))
            .collect();
        let outcome = |(job, thread): (&Job<'_>, std::io::Result<_>)| {
            let thread: Result<std::thread::ScopedJoinHandle<'_, _>, _> =
                thread.map_err(|error| Failure::cannot("start a thread", error));
            let result = thread.and_then(|thread| thread.join().expect("a sync does not panic"));
            Outcome::new(job.operands.destination.clone(), job.report.clone(), result)
        };
        jobs.iter().zip(threads).map(outcome).collect()
    });
    summary::conclude(&args, outcomes, start.elapsed())
}

impl<'a> Job<'a> {
    fn new(
        args: &'a Args,
        options: &Options,
        sources: &[PathBuf],
        destination: &Path,
        is_alone: bool,
    ) -> Result<Self, Failure> {
        let operands = Operands {
            sources: sources.to_vec(),
            destination: destination.to_owned(),
            aim: Aim::Onto,
        };
        let route = if operands.are_urls()? { None } else { Some(Route::of(&operands)?) };
        let (kind, is_push) = match route {
            None => (Kind::Download, false),
            Some(None) => (Kind::Local, false),
            Some(Some(route)) => (Kind::Remote, route.direction == Direction::Push),
        };
        if !is_alone && kind != Kind::Local && !is_push {
            return Err(Failure::usage("several destinations need sources on this machine"));
        }
        let options = Arc::new(args.adapt(options.clone(), &operands, kind, is_push)?);
        let label = (!is_alone).then_some(destination);
        let console = Arc::new(Console::for_mirror(args.shows_progress(), args.json, label)?);
        let report = Report::new(&options, console.clone());
        Ok(Self { args, operands, kind, options, console, report })
    }

    /// Returns what `--json` adds about the network.
    fn run(&self, pace: Option<Arc<Pace>>) -> Result<Map<String, Value>, Failure> {
        let (mut options, mut earlier) = (Options::clone(&self.options), None);
        if self.args.delete_before {
            let is_dry_run = options.dry_run;
            let mut first = Options { dry_run: true, ..options.clone() };
            first.mirror.iter_mut().for_each(|rules| {
                (rules.deletion, rules.removes_sources) = (Deletion::Only { is_dry_run }, false);
                // It is a dry run in all else, so it makes nothing.
                rules.link_dest.clear();
            });
            options.mirror.iter_mut().for_each(|rules| rules.deletion = Deletion::Never);
            let report = earlier.insert(Report::new(&first, self.console.clone()));
            self.pass(&Engine::new(Arc::new(first), report.clone()))?;
        }
        let mut engine = Engine::new(Arc::new(options), self.report.clone());
        engine.pace = pace;
        let extra = self.pass(&engine);
        for count in [Count::Deleted, Count::Undeleted, Count::Errors] {
            self.report
                .counts
                .add(count, earlier.as_ref().map_or(0, |report| report.counts.get(count)));
        }
        self.console.unlisted().inspect(|failure| self.report.error(failure));
        extra
    }

    fn pass(&self, engine: &Engine) -> Result<Map<String, Value>, Failure> {
        let Self { args, operands, console, .. } = self;
        let (exclude, retry) = (Exclude::new(&engine.options)?, args.retry());
        match self.kind {
            Kind::Local => local::copy(operands, engine, &exclude, console)?,
            Kind::Download => download::mirror(
                &args.download(),
                &retry,
                operands,
                engine,
                &exclude.filter,
                console,
            )?,
            Kind::Remote => {
                let route = Route::of(operands)?
                    .ok_or_else(|| Failure::new("a source has just appeared here"))?;
                return remote::run(&args.remote(), &retry, route, engine, &exclude, console);
            }
        }
        Ok(Map::new())
    }
}
