//! Copies a file to a new one, and shows how far it has come.
//!
//! ```sh
//! cargo run --bin progress -- disk.img copy.img
//! ```

use std::fs::File;
use std::ops::ControlFlow;
use std::{env, io};

use pagepass::copy::{Copier, Span};

fn main() -> io::Result<()> {
    let (Some(from), Some(to)) = (env::args_os().nth(1), env::args_os().nth(2)) else {
        return Err(io::Error::other("usage: progress SOURCE NEW_FILE"));
    };
    let (source, sink) = (File::open(from)?, File::create_new(to)?);
    let (size, mut done) = (source.metadata()?.len(), 0);
    let copied = Copier::new().copy_with(&source, &sink, Span::all(), |step| {
        done += step.bytes;
        eprint!("\r{done} of {size} bytes by {}", step.method);
        ControlFlow::Continue(())
    })?;
    eprintln!();
    for (method, reason) in copied.skipped() {
        eprintln!("not by {method}: {reason}");
    }
    Ok(())
}
