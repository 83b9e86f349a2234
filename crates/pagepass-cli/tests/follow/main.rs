//! `pagepass follow` and `pagepass collect`, as real processes on real files.

mod collect;
mod files;
mod peer;
mod raw;
mod restart;
mod rig;
mod rotation;
mod soak;
mod truncation;
mod usage;
