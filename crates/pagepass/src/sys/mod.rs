//! All of this crate's `unsafe` code, behind safe functions.

#![allow(unsafe_code)]

pub(crate) mod cachestat;
pub(crate) mod copy;
pub(crate) mod map;
pub(crate) mod relay;
