//! All of this crate's `unsafe` code, behind safe functions.
