//! Looks up names, here or by way of whoever can do that for a confined process.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::OnceLock;

type Resolver = Box<dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

/// Like the confinement itself, it holds for the whole process and for good.
static DELEGATE: OnceLock<Resolver> = OnceLock::new();

pub fn delegate_lookups(resolver: Resolver) {
    let _ = DELEGATE.set(resolver);
}

/// Blocks on DNS.
pub fn look_up(host: &str, port: u16) -> io::Result<std::vec::IntoIter<SocketAddr>> {
    match DELEGATE.get() {
        Some(resolver) => resolver(host, port).map(Vec::into_iter),
        None => (host, port).to_socket_addrs(),
    }
}
