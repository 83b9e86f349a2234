//! The terms of a signed link, and the path of a request that holds it.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/pagepass-cli/src/net/link/terms.rs"]
mod terms;

libfuzzer_sys::fuzz_target!(|input: (&str, &[u8])| terms::check(input.0, input.1));
