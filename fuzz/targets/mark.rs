//! The entity tag with which a reader resumes a followed file.

#![no_main]
#![allow(dead_code)]

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

#[path = "../../crates/pagepass-cli/src/cmd/serve/live/mark.rs"]
mod mark;

/// What `mark` reads files with, which parsing never does.
fn copy(_: BorrowedFd<'_>, _: Range<u64>) -> io::Result<Vec<u8>> {
    unreachable!()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((watch, mark)) = mark::Mark::of_tag(input) {
        assert_eq!(mark::Mark::of_tag(mark.tag(watch).as_bytes()), Some((watch, mark)));
    }
});
