//! A web server's listing of a folder, and its `SHA256SUMS`, as `pagepass sync` reads them.

#![no_main]

#[path = "../../crates/pagepass-cli/src/net/download/listing.rs"]
mod listing;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for row in listing::parse(input).unwrap_or_default() {
        assert!(!matches!(&row.name[..], b"" | b"." | b"..") && !row.name.contains(&b'/'));
        let link = row.link();
        let page = [b"<title>Index of /<a href=\"", &link[..], b"\"></html>"].concat();
        let again = listing::parse(&page).unwrap();
        assert_eq!((&again[0].name, again[0].is_directory), (&row.name, row.is_directory));
    }
    assert!(listing::parse_sum(input).is_none_or(|(hex, _)| hex.len() == 64));
});
