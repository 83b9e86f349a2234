//! The names that rotation gives to a log. The input is a log's name, a slash, and another name.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/pagepass-cli/src/cmd/follow/track/names.rs"]
mod names;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.split(|&byte| byte == b'/').map(OsStr::from_bytes);
    let (Some(log), Some(other)) = (parts.next(), parts.next()) else { return };
    let Some(stamp) = names::Stamp::between(log, other) else { return };
    stamp.usually_ascends();
    // A follower finds the log from the rotated name alone.
    let plain = names::uncompressed(other).unwrap_or(other);
    assert!(log.is_empty() || plain == log || names::possible_logs(plain).any(|it| it == log));
});
