//! The command line of `tail`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pagepass::Method;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::base::failure::Failure;
use crate::base::units::Time;
use crate::daemon::lines::{Destination, Format, OutputArgs, Renderer, Target};
use crate::net::wire::tail::{Start, selection};
use crate::net::wire::{Job, Security, Settings, Token};
use crate::net::{Address, Endpoint};

#[derive(clap::Args)]
pub struct Args {
    /// The collector: HOST:PORT, or a Unix socket's path
    #[arg(value_name = "ADDR")]
    collector: Endpoint,
    /// The logs, as HOST/PATH in quotes, with *, ?, [a-z], {a,b} and **
    #[arg(value_name = "GLOB", default_value = "**")]
    globs: Vec<String>,
    /// A file with the token that the collector has as --read-token-file
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// Remember here how far each log was read, and go on from there; each consumer needs its own
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// Read what the collector has now, and exit once it is delivered
    #[arg(long)]
    once: bool,
    /// On the very first start, skip the lines that are there already
    #[arg(long, group = "start")]
    from_end: bool,
    /// On the very first start, begin with the last N lines of each log
    #[arg(short = 'n', long, value_name = "N", group = "start")]
    lines: Option<u64>,
    /// On the very first start, begin with what arrived since then: 15m, or 2026-03-01T09:00:00Z
    #[arg(long, value_name = "TIME", group = "start")]
    since: Option<Since>,
    /// What tail does anyway, for fingers that are used to it
    #[arg(short = 'f', long, short_alias = 'F', hide = true, conflicts_with = "once")]
    follow: bool,
    /// Where the lines go: HOST:PORT, a Unix socket's path, or - for stdout
    #[arg(long, value_name = "ADDR", default_value = "-")]
    to: Target,
    /// Do not encrypt what comes from the collector, which allows sendfile and splice
    #[arg(long)]
    plain: bool,
    /// The first method to try: splice or read-write
    #[arg(long, value_name = "METHOD")]
    method: Option<Method>,
    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<Address>,
    #[command(flatten)]
    output: OutputArgs,
}

/// What to read, and where to put it.
pub struct Plan {
    pub collector: Endpoint,
    pub settings: Settings,
    pub globs: Vec<String>,
    pub start: Start,
    pub is_once: bool,
    pub destination: Destination,
    pub renderer: Renderer,
}

#[derive(Clone, Copy)]
struct Since(SystemTime);

impl FromStr for Since {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ago =
            text.trim().trim_end_matches("ago").parse().map(|Time(ago)| SystemTime::now() - ago);
        let date = OffsetDateTime::parse(text.trim(), &Rfc3339).map(SystemTime::from);
        ago.ok().or(date.ok()).map(Self).ok_or_else(|| {
            format!(
                "{text:?} is not a time (write it like 15m, or 2026-03-01T09:00:00Z with its zone)"
            )
        })
    }
}

impl Args {
    pub fn plan(&self) -> Result<Plan, Failure> {
        selection(&self.globs).map_err(Failure::usage)?;
        let is_plain = self.plain || matches!(self.collector, Endpoint::Unix(_));
        let security = if is_plain { Security::Plain } else { Security::Tls };
        let settings = Settings::new(Job::Tail, Token::read(&self.token_file)?, security);
        let start = match (self.since, self.lines) {
            (Some(Since(time)), _) => {
                let since = time.duration_since(UNIX_EPOCH).unwrap_or(Duration::ZERO);
                Start::Since(since.as_millis() as u64)
            }
            (_, Some(count)) => Start::Lines(count),
            _ if self.from_end => Start::Lines(0),
            _ => Start::Oldest,
        };
        let is_watched = matches!(self.to, Target::Stdout) && std::io::stdout().is_terminal();
        Ok(Plan {
            collector: self.collector.clone(),
            settings: Settings { method: self.method, ..settings },
            globs: self.globs.clone(),
            start,
            is_once: self.once,
            destination: self.output.destination(&self.to)?,
            renderer: self
                .output
                .renderer(&self.to, if is_watched { Format::Prefix } else { Format::Raw })?,
        })
    }
}
