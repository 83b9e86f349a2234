//! `pagepass doctor`: what this kernel and one file system can do, found by trying.

mod cards;
mod files;
mod finding;
mod kernel;
mod limits;
mod link;
mod methods;
mod report;

use std::path::PathBuf;

use self::files::Place;
use self::link::{Bandwidth, Link};
use self::report::Report;
use crate::base::failure::{Failure, print};
use crate::base::machine;
use crate::base::units::Time;

#[derive(clap::Args)]
pub struct Args {
    /// A directory or file on the file system to try
    #[arg(default_value = ".")]
    path: PathBuf,
    /// The speed of a link to size the socket buffers for: 10Gbit, or bytes as in 100M
    #[arg(long, value_name = "RATE", requires = "rtt")]
    bandwidth: Option<Bandwidth>,
    /// That link's round-trip time, as ping gives it: 80ms
    #[arg(long, value_name = "TIME", requires = "bandwidth", value_parser = link::parse_rtt)]
    rtt: Option<Time>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let place = Place::open(&args.path)?;
    let mut mechanisms = place.try_all();
    mechanisms.extend(kernel::try_all());
    let link = args.bandwidth.zip(args.rtt).map(|(bandwidth, rtt)| Link::new(bandwidth, rtt.0));
    let report = Report {
        version: 1,
        pagepass: env!("CARGO_PKG_VERSION"),
        kernel: machine::kernel(),
        path: args.path.to_string_lossy().into_owned(),
        file_system: place.file_system.to_string(),
        commands: methods::choose(&mechanisms, place.file_system),
        mechanisms,
        cards: cards::survey(),
        limits: limits::read(),
        link,
    };
    print(if args.json { report.json() } else { report.text() })
}
