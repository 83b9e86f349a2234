//! The engine that copies files and trees.
//!
//! [`walk`] finds the sources, [`target`] builds and names the copies, [`data`] moves the bytes
//! and [`report`] tells of it all. [`local`] joins them in one process. [`mirror`] has the rules
//! that make a copy a sync.

pub mod data;
pub mod entry;
pub mod fault;
pub mod landing;
pub mod ledger;
pub mod local;
pub mod mirror;
pub mod names;
pub mod operands;
pub mod options;
pub mod report;
pub mod target;
pub mod total;
pub mod walk;
pub mod xattr;
