//! The store's records. The input is given a good checksum, so that it gets past that.

#![no_main]

#[path = "../../crates/pagepass-cli/src/cmd/serve/store/record.rs"]
mod record;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    record::check(input);
});
