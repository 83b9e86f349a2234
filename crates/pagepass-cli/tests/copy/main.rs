//! `pagepass copy`, run as users run it.

mod data;
mod dax;
mod download;
mod failures;
mod file_systems;
mod flags;
mod like_cp;
mod network;
mod operands;
mod rdma;
mod reconnect;
mod reports;
mod resume;
mod scene;
mod sshd;
mod tree;
mod trees;
