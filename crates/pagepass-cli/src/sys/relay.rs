//! What the relay asks of a socket, and rustix lacks.

use std::os::fd::{AsFd, AsRawFd};

/// The bytes written to a TCP socket that its peer has not acknowledged (`SIOCOUTQ`).
pub fn unacknowledged(socket: impl AsFd) -> u64 {
    let mut count: libc::c_int = 0;
    // SAFETY: the kernel writes one `int` to `count`, or fails and leaves it 0.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count.try_into().unwrap_or(0)
}
