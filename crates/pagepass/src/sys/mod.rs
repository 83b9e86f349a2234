//! All of this crate's `unsafe` code, behind safe functions.

#![allow(unsafe_code)]

pub(crate) mod borrowed;
#[cfg(zero_copy)]
pub(crate) mod cachestat;
#[cfg(zero_copy)]
pub(crate) mod copy;
#[cfg(zero_copy)]
pub(crate) mod map;
#[cfg(zero_copy)]
pub(crate) mod sigpipe;
#[cfg(zero_copy)]
pub(crate) mod socket;
#[cfg(zero_copy)]
pub(crate) mod zerocopy;
