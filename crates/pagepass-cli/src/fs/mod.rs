//! Files and trees: kinds of file system, direct I/O, growing files, and the engine that copies a tree.

pub mod direct;
pub mod growing;
pub mod kind;
pub mod publish;
pub mod scratch;
pub mod transfer;
pub mod write;
