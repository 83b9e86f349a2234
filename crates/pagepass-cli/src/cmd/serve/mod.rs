//! `pagepass serve`: the command line.

mod access_log;
mod admission;
mod body;
mod check;
mod clients;
mod connection;
mod context;
mod deferred;
mod downstream;
mod files;
mod gateway;
mod glob;
mod halt;
mod handler;
mod http1;
mod http2;
mod listeners;
mod live;
mod metrics;
mod options;
mod origin;
mod process;
mod protocol;
mod response;
mod root;
mod server;
mod settings;
mod site;
mod stats;
mod store;
mod stream;
mod tls;
mod transport;
mod upload;
mod warm;
mod worker;

use std::path::PathBuf;

use self::options::Options;
use crate::base::failure::Failure;
use crate::daemon::lifecycle::{Lifecycle, activated_listeners};
use server::{Checked, Server};

#[derive(clap::Args)]
pub struct Args {
    /// Read settings from the `serve` table of this TOML file; flags win
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the settings, print who may read and write each site, and exit
    #[arg(long)]
    check: bool,
    /// Be the process that reads certificates for a server under --sandbox
    #[arg(long, hide = true)]
    sandbox_broker: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if args.sandbox_broker {
        return process::broker::run(&args.options.tls_cert, args.options.user.as_deref());
    }
    let activated = activated_listeners()?;
    let read = || args.options.read(args.config.as_deref());
    let checked = Checked::new(read()?, None)?;
    if args.check {
        return check::run(&checked);
    }
    let mut lifecycle = Lifecycle::begin()?;
    let server = Server::start(checked, args.config.as_deref(), activated, &mut lifecycle)?;
    lifecycle.run(server, read);
    Ok(())
}
