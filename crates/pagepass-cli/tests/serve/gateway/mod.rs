//! `--proxy`, against a scripted upstream and against real programs.

mod access;
mod apps;
mod backends;
mod bodies;
mod faults;
mod heads;
mod http2;
mod operating;
mod programs;
mod settings;
mod tunnels;
pub mod upstream;
