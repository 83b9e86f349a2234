//! What the kernel has counted for this process and its threads.

use std::time::Duration;

/// What a thread has used since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub user: Duration,
    pub system: Duration,
    /// Voluntary and forced.
    pub context_switches: u64,
}

pub fn of_thread() -> Usage {
    let usage = rusage(libc::RUSAGE_THREAD);
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Usage {
        user: time(usage.ru_utime),
        system: time(usage.ru_stime),
        context_switches: (usage.ru_nvcsw + usage.ru_nivcsw) as u64,
    }
}

/// How often this process's threads have given up their core to wait for something.
pub fn times_slept() -> u64 {
    rusage(libc::RUSAGE_SELF).ru_nvcsw as u64
}

fn rusage(who: libc::c_int) -> libc::rusage {
    // SAFETY: `rusage` is only numbers, so zeros are valid, and the kernel writes only to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(who, &raw mut usage);
        usage
    }
}
