#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    pagepass_fuzz::targets::caching::check(input);
});
