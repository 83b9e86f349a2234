//! The kubelet's and Docker's line formats, and the joining of lines into records.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/pagepass-cli/src/daemon/lines/records.rs"]
mod records;

libfuzzer_sys::fuzz_target!(|input: (usize, &[u8])| records::check(input.1, input.0));
