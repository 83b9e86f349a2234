//! `pagepass follow`, `collect` and `tail`, as real processes on real files.

mod collect;
mod compressed;
mod consumers;
mod files;
mod formats;
mod model;
mod peer;
mod raw;
mod receivers;
mod restart;
mod retention;
mod rig;
mod rotation;
mod schemes;
mod soak;
mod truncation;
mod upgrade;
mod usage;
