//! What is known of a client.

use std::net::SocketAddr;
use std::time::Instant;

use crate::daemon::socket::Socket;

pub struct Client {
    pub socket: Socket,
    pub started: Instant,
    /// The socket's peer, or the one that a PROXY header named. `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    /// What the client connected to, if that was not this socket.
    pub destination: Option<SocketAddr>,
    pub server_name: Option<Box<str>>,
    /// Payload that was read along with the preamble.
    pub early: Vec<u8>,
}
