//! All of this crate's `unsafe` code, behind safe functions.

#![allow(unsafe_code)]

pub mod ethtool;
pub mod file;
pub mod inherit;
pub mod loan;
#[cfg_attr(not(feature = "rdma"), path = "no_rdma.rs")]
pub mod rdma;
pub mod socket;
pub mod syscalls;
pub mod usage;
