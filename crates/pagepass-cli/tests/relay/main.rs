//! `pagepass relay`, as a process between real sockets.

mod backends;
mod capture;
mod harness;
mod limits;
mod mirror;
mod namespaces;
mod preambles;
mod programs;
mod settings;
mod streams;
