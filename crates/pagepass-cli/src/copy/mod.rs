//! `pagepass copy`.
//!
//! [`walk`] finds the sources, [`target`] builds and names the copies, [`data`] moves the bytes
//! and [`report`] tells of it all. [`local`] joins them in one process, [`remote`] across two
//! machines, and [`download`] fills the target from a web server.

mod args;
mod data;
mod download;
mod entry;
mod fault;
mod landing;
mod local;
mod operands;
mod options;
mod remote;
mod report;
mod retry;
mod target;
mod total;
mod walk;
mod xattr;

use std::sync::Arc;

pub use args::Args;

use self::data::Engine;
use self::operands::Kind;
use self::report::{Console, Report};
use self::walk::Exclude;
use crate::failure::Failure;
use crate::reactor::raise_descriptor_limit;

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
    let exclude = Exclude::new(&options.exclude)?;
    let console = Arc::new(Console::new(&args)?);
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
