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
mod options;
mod remote;
mod report;
mod target;
mod total;
mod walk;
mod xattr;

use std::sync::Arc;

pub use args::Args;

use self::data::Engine;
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
    let exclude = Exclude::new(&options.exclude)?;
    let console = Arc::new(Console::new(&args)?);
    let report = Report::new(&options, console.clone());
    let engine = Engine::new(options, report);
    let mut extra = serde_json::Map::new();
    let is_download = download::is_asked(&operands, &args.download)?;
    let route = if is_download { None } else { remote::Route::of(&operands)? };
    if let Some(route) = route {
        extra = remote::run(&args.remote, &route, &engine, &exclude, &console)?;
    } else if args.remote.rdma == Some(options::When::Always) {
        return Err(
            Failure::usage("--rdma needs another machine").remedy("write one end as HOST:PATH")
        );
    } else if is_download {
        download::run(&args.download, &operands, &engine, &console)?;
    } else {
        local::copy(&operands, &engine, &exclude, &console)?;
    }
    console.conclude(&engine.report, extra)
}
