//! `pagepass collect`: receives what `follow` ships, exactly once, in a file per host and source.

mod catalog;
mod feed;
mod metrics;
mod name;
mod record;
mod server;
mod session;
mod store;
mod stream;

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use pagepass::Method;

use self::server::Server;
use self::store::{Retention, Store};
use self::stream::Rotation;
use crate::base::failure::{Failure, say};
use crate::base::units::{Size, Time};
use crate::daemon::reactor::{Signal, Signals, raise_descriptor_limit};
use crate::net::wire::{Job, Security, Settings, Token};
use crate::net::{Address, Listener};

#[derive(clap::Args)]
pub struct Args {
    /// Where the files go, each as DIR/HOST/the/source's/path
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Where followers and consumers connect: PORT, HOST:PORT, :PORT for every address, or a Unix socket's path
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7514")]
    listen: Address,
    /// A file with the token that followers must have; needed unless only this machine can connect
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A file with another token, which lets `pagepass tail` read the logs and not write
    #[arg(long, value_name = "FILE")]
    read_token_file: Option<PathBuf>,
    /// Refuse followers and consumers that run with --plain
    #[arg(long)]
    require_tls: bool,
    /// Leave TLS to the kernel where it can, which allows splice and sendfile
    #[arg(long)]
    ktls: bool,
    /// Rename a file to NAME.000001, NAME.000002, ... before it outgrows this size; 0 for never
    #[arg(long, value_name = "SIZE", default_value = "1G")]
    rotate_size: Size,
    /// Delete all but this many rotated files of each source [default: keep all]
    #[arg(long, value_name = "N")]
    keep: Option<u64>,
    /// Delete each file this long after its last line arrived [default: never]
    #[arg(long, value_name = "TIME", value_parser = time_with_unit)]
    keep_for: Option<Time>,
    /// Delete the oldest files while all logs together are larger [default: no limit]
    #[arg(long, value_name = "SIZE")]
    keep_size: Option<Size>,
    /// How long bytes may wait to be synced, and so to count as delivered
    #[arg(long, value_name = "TIME", default_value = "500ms")]
    sync_interval: Time,
    /// The most followers at once
    #[arg(long, value_name = "N", default_value_t = 4096)]
    max_followers: u64,
    /// The most consumers at once
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_consumers: u64,
    /// The first method to try: splice or read-write
    #[arg(long, value_name = "METHOD")]
    method: Option<Method>,
    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    metrics: Option<Address>,
}

impl Args {
    fn token(&self) -> Result<Token, Failure> {
        let is_local = match &self.listen {
            Address::Tcp(address) => address.ip().is_loopback(),
            Address::Everywhere(_) => false,
            Address::Unix(_) => true,
        };
        let Some(path) = &self.token_file else {
            let open = format_args!("anyone who reaches {} could write here", self.listen);
            let failure = Failure::usage(open).remedy("give --token-file");
            return if is_local { Ok(Token::none()) } else { Err(failure) };
        };
        let token = Token::read(path)?;
        if token.is_weak() && !is_local {
            say("the token is short enough to be guessed (use at least 16 random characters)");
        }
        Ok(token)
    }

    /// Without one, nobody reads: even on loopback, that would open the logs to every user.
    fn read_token(&self, writing: &Token) -> Result<Option<Token>, Failure> {
        let Some(path) = &self.read_token_file else { return Ok(None) };
        let token = Token::read(path)?;
        if token.matches(writing.reveal().as_bytes()) {
            return Err(Failure::usage(
                "both token files hold the same token, so consumers could write",
            )
            .remedy("make another with: head -c 32 /dev/urandom | base64 > FILE"));
        } else if token.is_weak() {
            say("the read token is short enough to be guessed (use at least 16 random characters)");
        }
        Ok(Some(token))
    }

    /// Only whole files are deleted, so each holds at most a tenth of what is kept.
    fn limits(&self) -> Result<(Rotation, Retention), Failure> {
        let (age, size) = (self.keep_for.map(|it| it.0), self.keep_size.map(|it| it.0));
        // A number without its unit would delete nearly everything.
        if age.is_some_and(|age| age < Duration::from_secs(1))
            || size.is_some_and(|it| it < 64 << 10)
        {
            return Err(Failure::usage(
                "--keep-for must be at least 1s, and --keep-size at least 64K",
            )
            .remedy("give a unit, as in 30d and 50G, or leave the flag out to keep all"));
        }
        let largest = if self.rotate_size.0 == 0 { u64::MAX } else { self.rotate_size.0 };
        let rotation = Rotation {
            size: size.map_or(largest, |size| largest.min(size / 10)),
            span: age.map(|age| age.as_millis() as u64 / 10),
            keep: self.keep,
        };
        Ok((rotation, Retention { age, size }))
    }
}

/// Elsewhere a bare number is seconds. Here it is more likely to mean days.
fn time_with_unit(text: &str) -> Result<Time, String> {
    let has_unit = text.trim().ends_with(char::is_alphabetic);
    if has_unit { text.parse() } else { Err("give it a unit, as in 30d or 12h".into()) }
}

pub fn run(args: Args) -> Result<(), Failure> {
    let security = if args.require_tls { Security::Tls } else { Security::Plain };
    let settings = Settings::new(Job::Follow, args.token()?, security);
    let also = args.read_token(&settings.token)?.map(|token| (Job::Tail, token));
    let settings = Settings { also, kernel_tls: args.ktls, method: args.method, ..settings };
    let (rotation, retention) = args.limits()?;
    let mut signals = Signals::catch()?;
    // Two syncs' worth of files can be open, and connections need the other half.
    let max_listed = raise_descriptor_limit() / 4;
    let store = Store::open(&args.directory, rotation, max_listed)?;
    let listener = Listener::bind(&args.listen)?;
    let Args { max_followers, max_consumers, .. } = args;
    let complained_at = Default::default();
    // The threads are never joined: closing the store is what ends their work.
    let server: &Server = Box::leak(Box::new(Server {
        store,
        settings,
        max_followers,
        max_consumers,
        complained_at,
    }));
    if let Some(address) = &args.metrics {
        let listener = Listener::bind(address)?;
        say(format_args!("metrics on http://{}/metrics", listener.address()));
        crate::daemon::metrics::serve(listener, |page| server.store.counts.render(page))?;
    }
    let ready =
        format!("listening on {}, collecting in {}", listener.address(), args.directory.display());
    thread::Builder::new()
        .name("sync".into())
        .spawn(move || server.store.keep_syncing(args.sync_interval.0))
        .and_then(|_| {
            thread::Builder::new()
                .name("sweep".into())
                .spawn(move || server.store.keep_sweeping(retention))
        })
        .map_err(|error| Failure::cannot("start a thread", error))?;
    server.listen(listener)?;
    say(ready);
    while signals.wait() != Signal::Stop {}
    server.store.close()
}
