//! The command line of `follow`.

use std::path::PathBuf;
use std::time::Duration;

use pagepass::Method;

use super::pattern::{Patterns, is_glob};
use super::to_collector::Collector;
use super::to_stream::Output;
use super::track;
use crate::base::failure::Failure;
use crate::base::units::{Size, Time};
use crate::daemon::lines::{Destination, Format, OutputArgs, Target};
use crate::net::wire::logs::check_host;
use crate::net::wire::{Job, Security, Settings, Token};
use crate::net::{Address, Endpoint};

#[derive(clap::Args)]
pub struct Args {
    /// Files to follow. Quote patterns (*, ?, [a-z], {a,b}, **), so that new files are found too
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A `pagepass collect`, another program with --format or --raw, or - for stdout
    #[arg(long, value_name = "ADDR", default_value = "-")]
    to: Target,
    /// Where to keep the checkpoint; each follower needs its own
    #[arg(long, value_name = "DIR")]
    pub state: PathBuf,
    /// A file with the token that the collector has
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Send bare lines to a TCP or Unix socket: the same as --format raw
    #[arg(long)]
    raw: bool,
    /// Do not encrypt, which allows sendfile; for a trusted network
    #[arg(long)]
    plain: bool,
    /// Encrypt in the kernel where it can, which allows sendfile
    #[arg(long, conflicts_with_all = ["raw", "format", "plain"])]
    ktls: bool,
    /// This machine's name, at the collector and in records [default: the host name]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Leave out files with such a name, or such a path if the pattern has a slash
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<PathBuf>,
    /// Promise that all files, or these, are never truncated, so that --raw can use sendfile
    #[arg(long, value_name = "PATTERN", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "*")]
    append_only: Vec<PathBuf>,
    /// Also look for rotated files here, like logrotate's olddir
    #[arg(long, value_name = "DIR")]
    rotated_dir: Vec<PathBuf>,
    /// How long a rotated file stays open after its last write
    #[arg(long, value_name = "TIME", default_value = "60s")]
    linger: Time,
    /// On the very first start, skip the lines that are there already
    #[arg(long)]
    from_end: bool,
    /// Ship what is there now, and exit once it is delivered
    #[arg(long)]
    pub once: bool,
    /// Look at every file this often, for a file system that raises no events
    #[arg(long, value_name = "TIME")]
    poll: Option<Time>,
    /// The most bytes per second, over all files
    #[arg(short = 'L', long, value_name = "RATE", visible_alias = "rate")]
    rate_limit: Option<Size>,
    /// The first method to try: sendfile, mmap or read-write
    #[arg(long, value_name = "METHOD")]
    method: Option<Method>,
    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<Address>,
    #[command(flatten)]
    output: OutputArgs,
}

pub enum Receiver {
    Collector(Collector),
    Lines(Output),
}

impl Receiver {
    pub fn is_stdout(&self) -> bool {
        matches!(self, Self::Lines(Output { destination: Destination::Stdout, .. }))
    }
}

impl Args {
    pub fn patterns(&self) -> Result<Patterns, Failure> {
        for path in &self.files {
            let shown = path.display();
            match path.metadata() {
                // The shell may have found a directory or a socket among many files.
                Ok(_) if self.files.len() > 1 => {}
                Ok(found) if found.is_dir() => {
                    let all = path.join("*");
                    return Err(Failure::usage(format_args!("{shown} is a directory"))
                        .remedy(format_args!("follow '{}', with the quotes", all.display())));
                }
                Ok(found) if !found.is_file() => {
                    return Err(Failure::usage(format_args!("{shown} is not a regular file"))
                        .remedy("for a pipe or a device, use pagepass pipe"));
                }
                _ => {}
            }
        }
        Patterns::new(&self.files)
    }

    /// The files that were named outright, and are not there to be followed.
    pub fn missing(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|path| !path.is_file() && !path.to_str().is_some_and(is_glob))
    }

    pub fn receiver(&self) -> Result<Receiver, Failure> {
        let machine = rustix::system::uname();
        let host = self.host.as_ref().map_or(machine.nodename().to_bytes(), String::as_bytes);
        let (renderer, method) = (self.output.renderer(&self.to, Format::Raw)?, self.method);
        let endpoint = match &self.to {
            Target::Stdout if self.token_file.is_some() => {
                return Err(Failure::usage("--token-file is for a collector (name it with --to)"));
            }
            Target::Socket(endpoint) if !self.raw && self.output.format.is_none() => {
                endpoint.clone()
            }
            to => {
                let destination = self.output.destination(to)?;
                let host = String::from_utf8_lossy(host).into_owned();
                return Ok(Receiver::Lines(Output { destination, renderer, host, method }));
            }
        };
        if !renderer.is_untouched() || self.output.wants_tls() {
            return Err(Failure::usage(
                "a collector takes logs as they are, under a TLS of its own",
            )
            .remedy(
                "give --format if the receiver is another program, or give these flags to tail",
            ));
        }
        let token = self.token_file.as_deref().map_or(Ok(Token::none()), Token::read)?;
        let is_plain = self.plain || matches!(endpoint, Endpoint::Unix(_));
        let security = if is_plain { Security::Plain } else { Security::Tls };
        let kernel_tls = self.ktls;
        let settings =
            Settings { kernel_tls, method, ..Settings::new(Job::Follow, token, security) };
        let host = check_host(host).map_err(Failure::usage)?.to_owned();
        Ok(Receiver::Collector(Collector { endpoint, settings, host, is_once: self.once }))
    }

    /// Call it once the state directory exists.
    pub fn tracking(
        &self,
        receiver: &Receiver,
        descriptors: usize,
    ) -> Result<track::Settings, Failure> {
        let cannot = |error| Failure::cannot(format_args!("find {}", self.state.display()), error);
        let output = rustix::fs::fstat(std::io::stdout()).ok().map(|s| (s.st_dev, s.st_ino));
        Ok(track::Settings {
            state: self.state.canonicalize().map_err(cannot)?,
            excluded: Patterns::of_names_or_paths(&self.exclude)?,
            append_only: Patterns::of_names_or_paths(&self.append_only)?,
            output: output.filter(|_| receiver.is_stdout()),
            rotated_dirs: self.rotated_dir.clone(),
            // The event that tells a renamed file's new name must have time to arrive.
            linger: self.linger.0.max(Duration::from_secs(1)),
            always_poll: self.poll.is_some(),
            from_end: self.from_end,
            has_cursors: matches!(receiver, Receiver::Collector(_)),
            // The rest are for the connection, the checkpoint and the search for rotated files.
            max_open: descriptors - (descriptors / 4).min(64),
        })
    }

    pub fn poll_every(&self) -> Option<Duration> {
        self.poll.map(|Time(every)| every.max(Duration::from_millis(1)))
    }

    pub fn rate(&self) -> Result<Option<u64>, Failure> {
        match self.rate_limit {
            Some(Size(0)) => {
                Err(Failure::usage("a rate of 0 ships nothing (leave it out for no limit)"))
            }
            rate => Ok(rate.map(|Size(rate)| rate)),
        }
    }
}
