//! The oracles live with the parsers' tests, where every test run exercises them too.

#[path = "../../crates/pagepass-http/tests/oracles/targets/mod.rs"]
pub mod targets;
