//! Addresses and listeners.

mod address;
mod gather;
mod listener;
mod loopback;
mod network;

pub use address::{Address, Endpoint};
pub use gather::gather;
pub use listener::Listener;
pub use loopback::loopback;
pub use network::Network;
