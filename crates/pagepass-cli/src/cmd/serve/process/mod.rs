//! The server as a process: its user, its confinement, its supervisor, and its successor.

pub mod broker;
pub mod sandbox;
