//! Addresses and listeners.

mod address;
mod listener;
mod network;

pub use address::{Address, Endpoint};
pub use listener::Listener;
pub use network::Network;
