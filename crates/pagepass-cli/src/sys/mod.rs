//! All of this crate's `unsafe` code, behind safe functions.

#![allow(unsafe_code)]

pub mod copy;
pub mod http2;
pub mod inherit;
pub mod relay;
pub mod socket;
