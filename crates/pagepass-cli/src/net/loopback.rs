//! A TCP connection from this process to itself.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

/// Both ends, which send without delay.
pub fn loopback() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    loop {
        // Any process on this machine can have called first.
        let (far, caller) = listener.accept()?;
        if caller == near.local_addr()? {
            near.set_nodelay(true)?;
            return far.set_nodelay(true).map(|()| (near, far));
        }
    }
}
