//! Counting a thread's system calls without privilege.
//!
//! The kernel's own counters miss splice and mmap, and its tracepoints need root. But any thread may
//! ask seccomp to show each of its calls to a listener, which here counts it and lets it go on.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// Runs `work` on a thread of its own, much more slowly than usual. The count is `None` if the
/// kernel will not help.
pub fn count<T: Send>(work: impl FnOnce() -> T + Send) -> (T, Option<u64>) {
    let (listener, is_set, calls) = (OnceLock::new(), AtomicBool::new(false), AtomicU64::new(0));
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            // From here on every call waits for the listener, so none can hand it over.
            let is_counted = listener.get_or_init(listen).is_some();
            is_set.store(true, SeqCst);
            let result = work();
            (result, is_counted.then(|| calls.load(SeqCst)))
        });
        while !is_set.load(SeqCst) {
            std::thread::sleep(Duration::from_micros(100));
        }
        if let Some(Some(listener)) = listener.get() {
            answer(listener, &calls);
        }
        worker.join().expect("the work does not panic")
    })
}

fn listen() -> Option<OwnedFd> {
    // Earlier kernels do not tell the listener when the thread has ended.
    let uname = rustix::system::uname();
    let mut numbers =
        uname.release().to_str().ok()?.split('.').map(|number| number.parse::<u32>().ok());
    ((numbers.next()?, numbers.next()?) >= (Some(5), Some(8))).then_some(())?;
    rustix::thread::set_no_new_privs(true).ok()?;
    let (code, k) = ((libc::BPF_RET | libc::BPF_K) as u16, libc::SECCOMP_RET_USER_NOTIF);
    let mut notify = libc::sock_filter { code, jt: 0, jf: 0, k };
    let program = libc::sock_fprog { len: 1, filter: &raw mut notify };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the kernel reads the program, which outlives the call. It binds this thread alone.
    let fd = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    // SAFETY: the call has made this descriptor, and nothing else has it.
    (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Returns when the thread has ended.
fn answer(listener: &OwnedFd, calls: &AtomicU64) {
    loop {
        let mut polled = [PollFd::new(listener, PollFlags::IN)];
        retry_on_intr(|| poll(&mut polled, None)).expect("one open descriptor can be polled");
        if polled[0].revents().contains(PollFlags::HUP) {
            return;
        }
        // SAFETY: both structs are made of integers, and are of the types that the two requests
        // name. Either fails only if a signal has interrupted the call, which then comes again.
        unsafe {
            let (fd, mut call) = (listener.as_raw_fd(), std::mem::zeroed::<libc::seccomp_notif>());
            if libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0 {
                calls.fetch_add(1, SeqCst);
                let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                let mut reply = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
                libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_call_is_counted_and_still_made() {
        let (pids, count) = super::count(|| [(); 7].map(|()| std::process::id()));
        assert_eq!(pids, [std::process::id(); 7]);
        match count {
            Some(count) => assert_eq!(count, 7),
            None => pagepass_testkit::skip!("seccomp has no listeners here"),
        }
    }
}
