//! `pagepass sync`, run as users run it, and beside rsync.

mod beyond;
mod data;
mod habits;
mod like_rsync;
mod safety;
#[allow(dead_code, reason = "the tests of copy use the rest")]
#[path = "../copy/scene.rs"]
mod scene;
mod stage;
#[allow(dead_code, reason = "the tests of copy use the rest")]
#[path = "../copy/tree.rs"]
mod tree;
