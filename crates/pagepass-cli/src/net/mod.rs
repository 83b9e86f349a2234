//! Addresses and listeners.

mod address;
mod callers;
mod gather;
mod listener;
mod loopback;
mod network;

pub use address::{Address, Endpoint};
pub use callers::answer_each;
pub use gather::gather;
pub use listener::Listener;
pub use loopback::loopback;
pub use network::Network;
