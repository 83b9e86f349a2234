//! `pagepass copy`, run as users run it.

mod data;
mod dax;
mod download;
mod failures;
mod network;
mod operands;
mod rdma;
mod resume;
mod scene;
mod sshd;
mod tree;
mod trees;
