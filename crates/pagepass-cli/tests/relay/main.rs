//! `pagepass relay`, as a process between real sockets.

mod backends;
mod capture;
mod failover;
mod harness;
mod limits;
mod mirror;
mod namespaces;
mod preambles;
mod process;
mod programs;
mod settings;
mod streams;
