//! `pagepass bench`: what zero-copy gains on this machine, by the library's own methods.
//!
//! The methods of a comparison take short turns, so that a machine whose speed drifts treats them
//! alike. Every byte that is moved is checked, by another thread or after the clock has stopped.

mod copy;
mod html;
mod meter;
mod pattern;
mod race;
mod relay;
mod report;
mod send;
mod sink;
mod table;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::race::Track;
use self::report::{Job, Report};
use self::sink::Sink;
use crate::base::failure::{Failure, print, say};
use crate::base::machine;
use crate::base::units::{Size, Time};
use crate::net::{Address, Endpoint};

const SIZES: [u64; 5] = [4 << 10, 64 << 10, 1 << 20, 64 << 20, 1 << 30];
/// Far more than the CPU's caches hold, and little enough that the kernel does not start writing.
const COPY_SIZE: u64 = 256 << 20;
/// The turns of a full run, and the making and checking of its files, in rows' worth of time.
const SHARES: u32 = 36;

#[derive(clap::Args)]
pub struct Args {
    /// Where to put the test files, which have no names and vanish with the command
    #[arg(value_name = "DIR", default_value = ".")]
    directory: PathBuf,
    /// Run only these [default: all, or send with --to]
    #[arg(long, value_name = "JOBS", value_delimiter = ',', ignore_case = true)]
    only: Vec<Job>,
    /// About how long a full run takes
    #[arg(long, value_name = "TIME", default_value = "60s")]
    time: Time,
    /// Leave out larger files
    #[arg(long, value_name = "SIZE", default_value = "1G")]
    largest: Size,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write a report with plots, as one HTML file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
    /// Send to the `pagepass bench --listen` there
    #[arg(long, value_name = "ADDR")]
    to: Option<Endpoint>,
    /// Receive and check what another machine's `pagepass bench --to` sends, until stopped
    #[arg(long, value_name = "ADDR", exclusive = true)]
    listen: Option<Address>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if let Some(address) = &args.listen {
        return sink::listen(address);
    }
    let jobs = args.jobs();
    let sink = args.to.as_ref().map_or(Ok(Sink::Local), Sink::reach)?;
    // Before the minute is spent, and without emptying an earlier report.
    let open =
        |path| File::options().append(true).create(true).open(path).map_err(unwritable(path));
    let page = args.html.as_deref().map(open).transpose()?;

    let largest = args.largest()?;
    let sizes: Vec<_> = SIZES.into_iter().filter(|&size| size <= largest).collect();
    let copy_size = sizes.iter().fold(0, |most, &size| size.min(COPY_SIZE).max(most));
    let needs = |job| match job {
        Job::Send => (sizes.len() * send::METHODS.len(), sizes[sizes.len() - 1]),
        Job::Copy => (copy::WAYS.len(), copy_size),
        Job::Relay => (relay::SIZES.len() * relay::METHODS.len(), 0),
    };
    let rows = jobs.iter().map(|&job| needs(job).0).sum();
    let mut track =
        Track::new(rows, args.time.0.max(Duration::from_millis(100)) / SHARES, args.quiet);
    let len = jobs.iter().map(|&job| needs(job).1).max().unwrap_or(0);
    let file = (len > 0).then(|| pattern::file(&args.directory, len, &track));
    let file = file.transpose().map_err(unwritable(&args.directory))?;

    for (job, file) in jobs.iter().map(|job| (job, file.as_ref())) {
        match (job, file) {
            (Job::Send, Some(file)) => {
                sizes.iter().try_for_each(|&size| send::race(&mut track, file, size, &sink))?;
            }
            (Job::Copy, Some(file)) => copy::race(&mut track, file, copy_size, &args.directory)?,
            _ => relay::SIZES.into_iter().try_for_each(|size| relay::race(&mut track, size))?,
        }
    }
    let report = Report::new(track.finish(), &args.directory, args.to.as_ref());
    if let Some((mut page, path)) = page.zip(args.html.as_deref()) {
        // A pipe or terminal cannot be emptied, and need not be.
        let _ = page.set_len(0);
        page.write_all(html::render(&report).as_bytes()).map_err(unwritable(path))?;
    }
    print(if args.json { report.json() } else { table::render(&report) })
}

fn unwritable(path: &Path) -> impl Fn(std::io::Error) -> Failure {
    move |error| {
        Failure::cannot(format_args!("write to {}", path.display()), error)
            .remedy("name a place that you can write to")
    }
}

impl Args {
    fn jobs(&self) -> Vec<Job> {
        let is_asked = |job: &Job| match &self.only[..] {
            [] => self.to.is_none() || *job == Job::Send,
            only => only.contains(job),
        };
        Job::ALL.into_iter().filter(is_asked).collect()
    }

    /// The largest file that was asked for and that the page cache and the disk have room for.
    fn largest(&self) -> Result<u64, Failure> {
        if self.largest.0 < SIZES[0] {
            return Err(Failure::usage("--largest leaves no file").remedy("give 4K or more"));
        }
        let disk = rustix::fs::statvfs(&self.directory)
            .map_err(|errno| unwritable(&self.directory)(errno.into()))?;
        let disk = (disk.f_blocks > 0).then(|| disk.f_bavail * disk.f_frsize);
        let room = (machine::available_memory().into_iter().chain(disk).min().unwrap_or(u64::MAX)
            / 3)
        .max(SIZES[0]);
        if let Some(size) = SIZES.into_iter().find(|&size| size > room && size <= self.largest.0) {
            say(format_args!(
                "leaving out {} and more, for lack of memory or disk space",
                Size(size)
            ));
        }
        Ok(self.largest.0.min(room))
    }
}
