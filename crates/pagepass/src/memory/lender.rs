//! Which sends the kernel still refers to. It numbers each `MSG_ZEROCOPY` send of a socket, and
//! reports ranges of those numbers, in any order, on the error queue.

use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, sockopt};

use super::Loan;
use crate::sys::zerocopy::{self, Completion};

/// Below about 10 KB, pinning pages and reporting on them costs more than the copy.
const SMALLEST: usize = 16 << 10;
/// How long a dropped sender's peer may take nothing before the kernel gives the connection up.
const ORPHAN_MILLIS: u32 = 60_000;
const ZEROCOPY: SendFlags = SendFlags::from_bits_retain(libc::MSG_ZEROCOPY as u32);

#[derive(Clone, Copy)]
pub(super) struct Lender {
    pub is_lending: bool,
    pub bytes: u64,
    next: u32,
}

/// One buffer's sends, whose numbers are consecutive.
#[derive(Default)]
pub(super) struct Sends {
    first: u32,
    count: u32,
    completed: u32,
}

impl Sends {
    pub fn are_open(&self) -> bool {
        self.completed < self.count
    }

    fn complete(&mut self, completion: &Completion) {
        // The numbers wrap, and those in flight are far less than 2^31 apart.
        let position = |number: u32| i64::from(number.wrapping_sub(self.first) as i32);
        let end = (position(completion.last) + 1).min(self.count.into());
        self.completed += (end - position(completion.first).max(0)).max(0) as u32;
    }
}

impl Lender {
    pub fn new(socket: &TcpStream) -> Self {
        Self { is_lending: zerocopy::enable(socket.as_fd()), bytes: 0, next: 0 }
    }

    /// Sends once. `None` leaves these bytes to a plain send.
    pub fn lend(
        &mut self,
        socket: &TcpStream,
        bytes: &[u8],
        sends: &mut Sends,
    ) -> Option<io::Result<usize>> {
        if !self.is_lending || bytes.len() < SMALLEST {
            return None;
        }
        match rustix::net::send(socket, bytes, ZEROCOPY | SendFlags::NOSIGNAL) {
            Ok(len) => {
                sends.first = self.next.wrapping_sub(sends.count);
                sends.count += 1;
                self.next = self.next.wrapping_add(1);
                self.bytes += len as u64;
                Some(Ok(len))
            }
            // At the limit of locked memory; memory that cannot be pinned; kernel TLS.
            Err(Errno::NOBUFS | Errno::FAULT | Errno::OPNOTSUPP) => None,
            Err(errno) => Some(Err(errno.into())),
        }
    }

    /// Applies the completions that have come.
    pub fn collect<B>(&mut self, socket: &TcpStream, loans: &mut VecDeque<Loan<B>>) {
        while loans.iter().any(Loan::is_in_kernel)
            && let Some(completion) = zerocopy::completion(socket.as_fd())
        {
            self.is_lending &= !completion.copied;
            loans.iter_mut().for_each(|loan| loan.sends.complete(&completion));
        }
    }

    /// Keeps the buffers that are in flight until the kernel lets go. Freed memory would be used
    /// again, and the peer would get its new contents; so if all else fails, they are leaked.
    pub fn outlive<B: Send + 'static>(mut self, socket: &TcpStream, mut loans: VecDeque<Loan<B>>) {
        self.collect(socket, &mut loans);
        loans.retain(Loan::is_in_kernel);
        if loans.is_empty() {
            return;
        }
        let mut loans = ManuallyDrop::new(loans);
        let Ok(socket) = socket.try_clone() else { return };
        let _ = sockopt::set_tcp_user_timeout(&socket, ORPHAN_MILLIS);
        let _ = std::thread::Builder::new().name("pagepass-lender".into()).spawn(move || {
            while loans.iter().any(Loan::is_in_kernel) {
                let _ = wait(&socket, None);
                self.collect(&socket, &mut loans);
            }
            drop(ManuallyDrop::into_inner(loans));
        });
    }
}

/// Waits until the error queue may hold a completion.
pub(super) fn wait(socket: &TcpStream, timeout: Option<Duration>) -> io::Result<()> {
    let mut fds = [PollFd::new(socket, PollFlags::empty())];
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    if retry_on_intr(|| poll(&mut fds, timeout.as_ref()))? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    // A dead connection is always ready, though a device may still have its last packets.
    if fds[0].revents().contains(PollFlags::HUP) {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

#[test]
fn completions_count_out_of_order_and_across_the_wrap() {
    let mut sends = Sends { first: u32::MAX - 1, count: 4, completed: 0 };
    let ranges = [(1, 9, 1), (10, 12, 1), (u32::MAX - 7, u32::MAX - 1, 2), (u32::MAX, 0, 4)];
    for (first, last, completed) in ranges {
        assert!(sends.are_open());
        sends.complete(&Completion { first, last, copied: false });
        assert_eq!(sends.completed, completed);
    }
    assert!(!sends.are_open());
}
