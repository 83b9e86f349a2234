//! An oracle for each parser that faces the network.
//!
//! Each module has `check`, which panics if the parser is wrong about an input and otherwise says
//! whether it was accepted, and `seeds`, the inputs that mutation starts from.

pub mod caching;
pub mod hello;
pub mod hpack;
pub mod http1;
pub mod http2;
pub mod http2_client;
pub mod path;
pub mod proxy;
pub mod range;
pub mod response;

/// Some lengths at which to cut an input of `len` bytes: all of them if it is short.
fn cuts(len: usize) -> impl Iterator<Item = usize> {
    (0..len).rev().step_by(1 + len / 64)
}

fn owned(seeds: &[&[u8]]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.to_vec()).collect()
}
