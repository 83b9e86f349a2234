//! `MSG_ZEROCOPY` and its completions.

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::c_int;

use super::socket::set_option;

const ORIGIN_ZEROCOPY: u8 = 5;
const CODE_COPIED: u8 = 1;
#[cfg(not(any(target_arch = "sparc", target_arch = "sparc64")))]
const SO_ZEROCOPY: c_int = 60;
#[cfg(any(target_arch = "sparc", target_arch = "sparc64"))]
const SO_ZEROCOPY: c_int = 0x3e;

/// The kernel has let go of the memory of the sends numbered `first` to `last`.
pub(crate) struct Completion {
    pub first: u32,
    pub last: u32,
    /// It copied the bytes after all.
    pub copied: bool,
}

/// Turns `SO_ZEROCOPY` on, and says whether sends will be numbered from 0. They will not be if it
/// was on already.
pub(crate) fn enable(socket: BorrowedFd<'_>) -> bool {
    let (mut was_on, mut size): (c_int, _) = (1, size_of::<c_int>() as libc::socklen_t);
    let (fd, value) = (socket.as_raw_fd(), (&raw mut was_on).cast());
    // SAFETY: the kernel writes at most `size` bytes to `was_on`, or fails and leaves it.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_ZEROCOPY, value, &raw mut size) };
    was_on == 0 && set_option(socket, libc::SOL_SOCKET, SO_ZEROCOPY, 1).is_ok()
}

/// Takes the next completion off the error queue. Never waits.
pub(crate) fn completion(socket: BorrowedFd<'_>) -> Option<Completion> {
    // Aligned for `cmsghdr`, with room for the error, an IPv6 address and time stamps.
    let mut control = [0_u64; 32];
    loop {
        // SAFETY: zeros are an empty `msghdr`. The kernel writes at most `msg_controllen` bytes to
        // `control`; the CMSG macros stay within what it wrote, and a record of these types holds
        // a `sock_extended_err`.
        let report = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            message.msg_control = control.as_mut_ptr().cast();
            message.msg_controllen = size_of_val(&control) as _;
            if libc::recvmsg(socket.as_raw_fd(), &raw mut message, libc::MSG_ERRQUEUE) < 0 {
                return None;
            }
            let mut header = libc::CMSG_FIRSTHDR(&raw const message);
            while header.as_ref().is_some_and(|header| !is_report(header)) {
                header = libc::CMSG_NXTHDR(&raw const message, header);
            }
            (!header.is_null())
                .then(|| libc::CMSG_DATA(header).cast::<libc::sock_extended_err>().read_unaligned())
        };
        if let Some(report) = report.filter(|report| report.ee_origin == ORIGIN_ZEROCOPY) {
            let copied = report.ee_code & CODE_COPIED != 0;
            return Some(Completion { first: report.ee_info, last: report.ee_data, copied });
        }
    }
}

fn is_report(header: &libc::cmsghdr) -> bool {
    let kinds = [(libc::SOL_IP, libc::IP_RECVERR), (libc::SOL_IPV6, libc::IPV6_RECVERR)];
    kinds.contains(&(header.cmsg_level, header.cmsg_type))
}
