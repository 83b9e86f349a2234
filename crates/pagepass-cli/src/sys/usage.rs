//! What the kernel has counted for this process and its threads.

use std::time::Duration;

/// What a thread has used since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Exact.
    pub cpu: Duration,
    /// What the timer's ticks have found the thread doing. Only their ratio means anything.
    pub sampled_user: Duration,
    pub sampled_total: Duration,
    /// Voluntary and forced.
    pub context_switches: u64,
}

/// `getrusage` will not do for the times: its sum lags by up to a tick, and it calls all of a
/// thread's time user time until a tick has found the thread in the kernel.
pub fn of_thread() -> Usage {
    /// The calling thread's `CPUCLOCK_PROF` and `CPUCLOCK_VIRT` of `linux/posix-timers.h`.
    const SAMPLED_TOTAL: libc::clockid_t = -4;
    const SAMPLED_USER: libc::clockid_t = -3;
    let usage = rusage(libc::RUSAGE_THREAD);
    Usage {
        sampled_user: clock(SAMPLED_USER),
        sampled_total: clock(SAMPLED_TOTAL),
        cpu: clock(libc::CLOCK_THREAD_CPUTIME_ID),
        context_switches: (usage.ru_nvcsw + usage.ru_nivcsw) as u64,
    }
}

/// Zero if the kernel has no such clock.
fn clock(id: libc::clockid_t) -> Duration {
    // SAFETY: `timespec` is only numbers, so zeros are valid, and the kernel writes only to it.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(id, &raw mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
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
