//! All of this crate's `unsafe` code, behind safe functions.

#![allow(unsafe_code)]

pub mod copy;
pub mod http2;
pub mod relay;
pub mod ship;
pub mod socket;
pub mod tls;
