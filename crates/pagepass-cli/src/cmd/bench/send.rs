//! File to socket: a file is sent again and again over one connection, as a server would.

use std::fs::File;
use std::time::Instant;

use pagepass::internal::page_cache;
use pagepass::{FileSender, Method, Stop};

use super::race::{Track, unsupported};
use super::report::Job;
use super::sink::{Sink, silent};
use crate::base::failure::{Failure, reason};

pub const METHODS: [Method; 3] = [Method::ReadWrite, Method::Mmap, Method::Sendfile];
/// The most that is sent between two looks at the clock.
const STEP: u64 = 4 << 20;

pub fn race(track: &mut Track, file: &File, size: u64, sink: &Sink) -> Result<(), Failure> {
    // Each turn goes on where the last one stopped, so that a large file never sits in the CPU's cache.
    let mut offset = 0;
    page_cache::load(file, 0, size)
        .map_err(|error| Failure::cannot("read the test file", error))?;
    track.race((Job::Send, size), &METHODS.map(Method::name), |index, meter, time| {
        let (mut sender, connection) =
            (FileSender::starting_at(METHODS[index]), sink.open(size, offset)?);
        meter.measure(|| {
            let (start, mut sent) = (Instant::now(), 0);
            while sent == 0 || start.elapsed() < time {
                let progress =
                    sender.send(file, &connection.socket, offset, STEP.min(size - offset))?;
                if let Some(why) = sender.refusal() {
                    return Err(unsupported(reason(&why)));
                } else if progress.stop != Stop::Done {
                    return Err(silent());
                }
                (offset, sent) = ((offset + progress.bytes) % size, sent + progress.bytes);
            }
            connection.confirm(sent).map(|()| sent)
        })
    })
}
