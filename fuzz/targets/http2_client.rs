#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    pagepass_fuzz::targets::http2_client::check(input);
});
