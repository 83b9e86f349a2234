//! Addresses and listeners, the protocols, and copies that cross a network.

mod accept;
mod address;
pub mod download;
mod gather;
pub mod http;
pub mod link;
mod listener;
mod lookup;
mod loopback;
mod network;
pub mod remote;
pub mod retry;
mod socket_access;
mod stream;
pub mod wire;

pub use accept::{AcceptThread, accept_each, answer_each};
pub use address::{Address, Endpoint};
pub use gather::gather;
pub use listener::Listener;
pub use lookup::{delegate_lookups, look_up};
pub use loopback::loopback;
pub use network::Network;
pub use socket_access::{SocketAccess, SocketMode, find_group};
pub use stream::{Socket, Stream};
