//! `pagepass copy`, run as users run it.

mod data;
mod download;
mod failures;
mod network;
mod operands;
mod resume;
mod scene;
mod sshd;
mod tree;
mod trees;
