//! `pagepass serve`: start-up, reloads and the drain. The work is done by a [`Worker`] per core.

mod access_log;
mod clients;
mod connection;
mod context;
mod files;
mod handler;
mod http1;
mod http2;
mod link;
mod listeners;
mod protocol;
mod response;
mod settings;
mod stats;
mod tls;
mod transport;
mod upload;
mod warm;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

use crate::config::Located;
use crate::failure::{Failure, say};
use crate::log::Log;
use crate::metrics::{self, PerWorker};
use crate::net::{Address, Listener};
use crate::reactor::{Signal, Signals, Workers, raise_descriptor_limit};
use context::{Local, Pools};
use listeners::Listeners;
use settings::{Options, Settings};
use stats::Stats;
use worker::{Message, Worker};

const EXAMPLES: &str = "Examples:
  pagepass serve                       This directory, at http://127.0.0.1:8080/
  pagepass serve dist --listen :80 --spa --compress
  pagepass serve files --upload --token-file token
  pagepass serve site --acme example.com --listen-http :80
  pagepass serve --config pagepass.toml --check";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Read settings from the [serve] table of this TOML file; flags win
    #[arg(short, long, value_name = "FILE")]
    #[allow(rustdoc::broken_intra_doc_links)]
    config: Option<PathBuf>,
    /// Check the settings and exit
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    options: Options,
}

/// The running server, as the main thread sees it.
struct Server {
    args: Args,
    options: Located<Options>,
    settings: Arc<Settings>,
    listeners: Listeners,
    tls: tls::Keeper,
    workers: Workers<Worker>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let options = args.options.over_file(args.config.as_deref())?;
    let (settings, plan) = check(&options)?;
    if args.check {
        say("the settings are valid");
        return Ok(());
    }
    let mut signals = Signals::catch()?;
    let mut server = Server::start(args, options, settings, plan)?;
    loop {
        match signals.wait() {
            Signal::ReopenLogs => server.settings.log.iter().for_each(|(log, _)| log.reopen()),
            Signal::Reload => match server.reload() {
                Ok(()) => say("reloaded"),
                Err(failure) => say(format_args!("{failure}; the old settings stay")),
            },
            Signal::Stop => break,
        }
    }
    server.stop(&mut signals);
    Ok(())
}

fn check(options: &Located<Options>) -> Result<(Settings, Option<tls::Plan>), Failure> {
    let workers = Workers::<Worker>::count(options.workers);
    Ok((Settings::new(options, workers, raise_descriptor_limit())?, tls::Plan::new(options)?))
}

impl Server {
    fn start(
        args: Args,
        options: Located<Options>,
        settings: Settings,
        plan: Option<tls::Plan>,
    ) -> Result<Self, Failure> {
        let listeners = Listeners::default().renewed(&options)?;
        let metrics = options.metrics.as_ref().map(Listener::bind).transpose()?;
        let mut tls = tls::Keeper::new(plan.as_ref())?;
        let settings = with_log(settings, &options)?;
        let settings =
            Arc::new(Settings { https: tls.apply(plan, listeners.https_port())?, ..settings });

        let count = Workers::<Worker>::count(options.workers);
        let (stats, pools) = (PerWorker::<Stats>::new(count), Pools::new(count));
        let workers = Workers::start(options.workers, {
            let (settings, stats) = (Arc::clone(&settings), stats.clone());
            move |reactor| {
                let local =
                    Local::new(Arc::clone(&settings), stats.handle(reactor.index()), pools.clone());
                Ok(Worker::new(reactor, local))
            }
        })?;
        workers.listen(&listeners.tagged());
        if let Some(listener) = metrics {
            match listener.address() {
                Address::Tcp(address) => say(format_args!("metrics at http://{address}/metrics")),
                other => say(format_args!("metrics at {other}")),
            }
            metrics::serve(listener, move |page| stats::render(&stats, count, page))?;
        }
        listeners.announce(&Listeners::default(), &describe(&settings));
        if !settings.warm.is_empty() {
            let settings = Arc::clone(&settings);
            std::thread::spawn(move || warm::run(&settings));
        }
        Ok(Self { args, options, settings, listeners, tls, workers })
    }

    /// Nothing changes unless everything can.
    fn reload(&mut self) -> Result<(), Failure> {
        let options = self.args.options.over_file(self.args.config.as_deref())?;
        if (options.workers, &options.metrics) != (self.options.workers, &self.options.metrics) {
            return Err(
                Failure::new("workers and metrics cannot change in a reload").remedy("restart")
            );
        }
        let (settings, plan) = check(&options)?;
        let listeners = self.listeners.renewed(&options)?;
        let settings = with_log(settings, &options)?;
        // Last, since new certificates take effect at once.
        let https = self.tls.apply(plan, listeners.https_port())?;
        let settings = Arc::new(Settings { https, ..settings });

        self.workers.broadcast(|| Message::Reload(Arc::clone(&settings)));
        self.workers.listen(&listeners.tagged());
        listeners.announce(&self.listeners, &describe(&settings));
        (self.options, self.settings, self.listeners) = (options, settings, listeners);
        Ok(())
    }

    fn stop(self, signals: &mut Signals) {
        drop(self.listeners);
        self.workers.drain(self.settings.timeouts.drain, signals);
        self.settings.log.iter().for_each(|(log, _)| log.finish());
    }
}

fn with_log(settings: Settings, options: &Options) -> Result<Settings, Failure> {
    let format = options.log_format.unwrap_or_default();
    let log = options.log_path().map(|path| Log::open(Some(&path), format.into())).transpose()?;
    Ok(Settings { log: log.map(|log| (log, format)), ..settings })
}

fn describe(settings: &Settings) -> String {
    match &settings.sites.iter().collect::<Vec<_>>()[..] {
        [only] => only.root.path.display().to_string(),
        sites => format!("{} sites", sites.len()),
    }
}
