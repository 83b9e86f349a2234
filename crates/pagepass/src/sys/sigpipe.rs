//! `sendfile` and `splice` have no `MSG_NOSIGNAL`, and a library cannot know what its host does
//! with `SIGPIPE`.

use std::marker::PhantomData;
use std::mem::zeroed;
use std::ptr::{null, null_mut};

use libc::{SIGPIPE, sigset_t};

/// While it lives, a `SIGPIPE` that this thread causes has no effect. The process's settings are
/// never changed, and the thread's mask is put back.
pub(crate) struct NoSigpipe {
    was_blocked: bool,
    /// One that was waiting already belongs to the host, and ours merges with it.
    was_pending: bool,
    _same_thread: PhantomData<*const ()>,
}

impl NoSigpipe {
    /// `None` if the signal is ignored, as it is in Rust programs by default. That costs one
    /// syscall, where blocking it costs three.
    pub(crate) fn new() -> Option<Self> {
        // SAFETY: these are plain C structs, for which zeros are valid. Each call only reads or
        // writes the one that it is given, and a null action or set changes nothing.
        unsafe {
            let mut action: libc::sigaction = zeroed();
            libc::sigaction(SIGPIPE, null(), &raw mut action);
            if action.sa_sigaction == libc::SIG_IGN {
                return None;
            }
            let (mut mask, mut pending) = (zeroed(), zeroed());
            libc::pthread_sigmask(libc::SIG_BLOCK, &only_sigpipe(), &raw mut mask);
            let was_blocked = libc::sigismember(&raw const mask, SIGPIPE) == 1;
            let was_pending = was_blocked
                && libc::sigpending(&raw mut pending) == 0
                && libc::sigismember(&raw const pending, SIGPIPE) == 1;
            Some(Self { was_blocked, was_pending, _same_thread: PhantomData })
        }
    }
}

impl Drop for NoSigpipe {
    fn drop(&mut self) {
        // SAFETY: the set and the zero timeout are valid and only read; null asks for no result.
        unsafe {
            // Whatever the call returned: one that sent some bytes can raise the signal too.
            if !self.was_pending {
                libc::sigtimedwait(&only_sigpipe(), null_mut(), &zeroed());
            }
            if !self.was_blocked {
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &only_sigpipe(), null_mut());
            }
        }
    }
}

fn only_sigpipe() -> sigset_t {
    // SAFETY: zeros are a valid `sigset_t`, and both calls only write to it.
    unsafe {
        let mut set = zeroed();
        libc::sigemptyset(&raw mut set);
        libc::sigaddset(&raw mut set, SIGPIPE);
        set
    }
}
