//! `pagepass copy`.
//!
//! The work is done by [`crate::fs::transfer`]. [`remote`] runs it across two machines, and
//! [`download`] fills its target from a web server.

mod args;

use std::sync::Arc;

pub use args::Args;

use crate::base::failure::Failure;
use crate::daemon::reactor::raise_descriptor_limit;
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::local;
use crate::fs::transfer::operands::Kind;
use crate::fs::transfer::report::{Console, Report};
use crate::fs::transfer::walk::Exclude;
use crate::net::{download, remote};

pub fn run(args: Args) -> Result<(), Failure> {
    raise_descriptor_limit();
    if args.remote.far_end {
        return remote::far::run();
    }
    let (operands, options) = (args.operands()?, Arc::new(args.options()?));
    let are_urls = operands.are_urls()?;
    let route = if are_urls { None } else { remote::Route::of(&operands)? };
    args.check_kind(match route {
        Some(_) => Kind::Remote,
        None if are_urls => Kind::Download,
        None => Kind::Local,
    })?;
    let exclude = Exclude::new(&options)?;
    let console = Arc::new(Console::new(args.manifest.as_deref(), args.quiet, args.json)?);
    let report = Report::new(&options, console.clone());
    args.notices().for_each(|notice| report.notice(notice));
    let engine = Engine::new(options, report);
    let mut extra = serde_json::Map::new();
    match route {
        Some(route) => {
            extra = remote::run(&args.remote, &args.retry, route, &engine, &exclude, &console)?;
        }
        None if are_urls => {
            download::run(&args.download, &args.retry, &operands, &engine, &console)?;
        }
        None => local::copy(&operands, &engine, &exclude, &console)?,
    }
    console.conclude(&engine.report, extra)
}
