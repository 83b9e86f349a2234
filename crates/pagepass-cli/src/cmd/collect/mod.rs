//! `pagepass collect`: receives what `follow` ships, exactly once, in a file per host and source.

mod metrics;
mod name;
mod server;
mod session;
mod store;
mod stream;

use std::path::PathBuf;
use std::thread;

use pagepass::Method;

use self::server::Server;
use self::store::Store;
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
    /// Where followers connect: PORT, HOST:PORT, :PORT for every address, or a Unix socket's path
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7514")]
    listen: Address,
    /// A file with the token that followers must have; needed unless only this machine can connect
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Refuse followers that run with --plain
    #[arg(long)]
    require_tls: bool,
    /// Decrypt in the kernel where it can, which allows splice
    #[arg(long)]
    ktls: bool,
    /// Rename a file to NAME.000001, NAME.000002, ... before it outgrows this size; 0 for never
    #[arg(long, value_name = "SIZE", default_value = "1G")]
    rotate_size: Size,
    /// Delete all but this many rotated files of each source [default: keep all]
    #[arg(long, value_name = "N")]
    keep: Option<u64>,
    /// How long bytes may wait to be synced, and so to count as delivered
    #[arg(long, value_name = "TIME", default_value = "500ms")]
    sync_interval: Time,
    /// The most followers at once
    #[arg(long, value_name = "N", default_value_t = 4096)]
    max_followers: u64,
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
}

pub fn run(args: Args) -> Result<(), Failure> {
    let security = if args.require_tls { Security::Tls } else { Security::Plain };
    let settings = Settings::new(Job::Follow, args.token()?, security);
    let settings = Settings { kernel_tls: args.ktls, method: args.method, ..settings };
    let size = if args.rotate_size.0 == 0 { u64::MAX } else { args.rotate_size.0 };
    let mut signals = Signals::catch()?;
    // Two syncs' worth of files can be open, and connections need the other half.
    let max_listed = raise_descriptor_limit() / 4;
    let store = Store::open(&args.directory, Rotation { size, keep: args.keep }, max_listed)?;
    let listener = Listener::bind(&args.listen)?;
    let (max_followers, (counts, complained_at)) = (args.max_followers, Default::default());
    // The threads are never joined: closing the store is what ends their work.
    let server: &Server =
        Box::leak(Box::new(Server { store, settings, max_followers, counts, complained_at }));
    if let Some(address) = &args.metrics {
        let listener = Listener::bind(address)?;
        say(format_args!("metrics on http://{}/metrics", listener.address()));
        crate::daemon::metrics::serve(listener, |page| server.counts.render(page))?;
    }
    let ready =
        format!("listening on {}, collecting in {}", listener.address(), args.directory.display());
    thread::Builder::new()
        .name("sync".into())
        .spawn(move || server.store.keep_syncing(args.sync_interval.0))
        .map_err(|error| Failure::cannot("start a thread", error))?;
    server.listen(listener)?;
    say(ready);
    while signals.wait() != Signal::Stop {}
    server.store.close()
}
