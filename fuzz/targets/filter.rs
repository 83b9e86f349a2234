//! The filter rules of `pagepass sync`. The last line of the input is a path, and the rest are rules.

#![no_main]
#![allow(dead_code)]

#[path = "../../crates/pagepass-cli/src/fs/transfer/mirror/filter.rs"]
mod filter;
#[path = "../../crates/pagepass-cli/src/fs/transfer/mirror/pattern.rs"]
mod pattern;

use filter::{End, Filter, Scope};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rules: Vec<_> = filter::lines(input).map(Vec::from).collect();
    let (Some(path), text) = (rules.pop(), rules.join(&b'\n')) else { return };
    let rules: Vec<_> =
        rules.iter().flat_map(|rule| filter::readings(rule)).map(Vec::from).collect();
    let Ok(direct) = Filter::new(&rules, false) else { return };
    // The same rules mean the same in a file at the top.
    let by_file = Filter::new(&[b": f".to_vec()], false).unwrap();
    let Ok(scope) = by_file.enter(&Scope::default(), 0, &[Some(text)]) else { return };
    for end in [End::Source, End::Destination] {
        let expected = direct.excludes(end, &Scope::default(), &path, true);
        assert_eq!(by_file.excludes(end, &scope, &path, true), expected);
    }
});
