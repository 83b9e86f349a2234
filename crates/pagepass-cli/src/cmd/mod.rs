//! One folder for each command. None uses another.

pub mod bench;
pub mod collect;
pub mod copy;
pub mod doctor;
pub mod follow;
pub mod pipe;
pub mod relay;
pub mod serve;
pub mod sign;
pub mod sync;
