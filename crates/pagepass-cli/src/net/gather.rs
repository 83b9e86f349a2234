//! Waking once for a lot of input, where a reader would wake for every packet.

use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::sys::socket::set_option;

/// On a link too slow to bring the bytes in this time, the CPU is not what matters.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// Waits briefly until a TCP socket holds `len` bytes, which the peer must be about to send. False
/// if they are not there yet.
pub fn gather(socket: impl AsFd, len: u64) -> bool {
    let wake_at = |len| set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, len as i32);
    if wake_at(len).is_err() {
        return false;
    }
    let ready = poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&PATIENCE));
    wake_at(1).is_ok() && ready == Ok(1)
}
