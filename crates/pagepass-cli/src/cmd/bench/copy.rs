//! File to file: a cached file is copied into a new one, which is not synced.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use pagepass::Method;
use pagepass::copy::{Copier, Span};
use pagepass::internal::page_cache;
use rustix::fs::{OFlags, fcntl_setfl};

use super::meter::{Meter, Sample};
use super::pattern;
use super::race::{Track, unsupported, wrong_bytes};
use super::report::Job;
use crate::base::failure::Failure;
use crate::fs::direct::{self, Aligned};
use crate::fs::scratch::scratch_file;

/// `None` is `O_DIRECT`.
pub const WAYS: [Option<Method>; 7] = [
    Some(Method::ReadWrite),
    Some(Method::Mmap),
    Some(Method::Sendfile),
    Some(Method::Splice),
    Some(Method::CopyFileRange),
    Some(Method::Reflink),
    None,
];
const DIRECT_BLOCK: u64 = 4 << 20;

pub fn race(track: &mut Track, source: &File, size: u64, directory: &Path) -> Result<(), Failure> {
    let names = WAYS.map(|way| way.map_or("direct", Method::name));
    track.race((Job::Copy, size), &names, |index, meter, time| {
        let (start, once) = (Instant::now(), || copy(WAYS[index], meter, source, size, directory));
        let mut sample = once()?;
        while meter == Meter::Time && start.elapsed() < time {
            sample = sample.plus(once()?);
        }
        Ok(sample)
    })
}

fn copy(
    way: Option<Method>,
    meter: Meter,
    source: &File,
    size: u64,
    directory: &Path,
) -> io::Result<Sample> {
    let sink = scratch_file(directory)?;
    page_cache::load(source, 0, size)?;
    let sample = match way {
        Some(method) => meter.measure(|| {
            let span = Span::exactly(size).source_offset(0);
            Ok(Copier::new().only(method).immutable().copy(source, &sink, span)?.bytes())
        }),
        None => {
            let sample = directly(meter, source, &sink, size);
            [source, &sink].into_iter().try_for_each(|file| fcntl_setfl(file, OFlags::empty()))?;
            sample
        }
    }?;
    if pattern::fills(&sink, size)? { Ok(sample) } else { Err(wrong_bytes()) }
}

/// One request at a time. `pagepass copy --direct` keeps several in flight.
fn directly(meter: Meter, source: &File, sink: &File, size: u64) -> io::Result<Sample> {
    if !direct::enable(source.as_fd()) || !direct::enable(sink.as_fd()) {
        return Err(unsupported("the file system does not support it"));
    }
    let mut block = Aligned::new(DIRECT_BLOCK.min(size) as usize);
    meter.measure(|| {
        for offset in (0..size).step_by(block.len()) {
            source.read_exact_at(&mut block, offset)?;
            sink.write_all_at(&block, offset)?;
        }
        Ok(size)
    })
}
