//! `pagepass follow` and `pagepass collect`, as real processes on real files.

mod collect;
mod compressed;
mod files;
mod model;
mod peer;
mod raw;
mod restart;
mod rig;
mod rotation;
mod schemes;
mod soak;
mod truncation;
mod upgrade;
mod usage;
