//! `pagepass copy`, run as users run it.

mod data;
mod download;
mod failures;
mod operands;
mod resume;
mod scene;
mod tree;
mod trees;
