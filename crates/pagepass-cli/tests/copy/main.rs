//! `pagepass copy`, run as users run it.

mod data;
mod failures;
mod operands;
mod resume;
mod scene;
mod tree;
mod trees;
