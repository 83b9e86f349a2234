//! Fewer, larger steps between pipes.
//!
//! A splice costs next to nothing, but being woken for it does, and a neighbour that reads or
//! writes 128 KiB at a time would wake us for each. So in a bulk stream we nap for as long as it
//! takes the neighbours to get through part of the pipe. They never run dry meanwhile.

use std::fs::File;
use std::time::Duration;

use rustix::pipe::fcntl_getpipe_size;

use super::PIPE_SIZE;

/// The most that a byte is delayed.
const LONGEST: Duration = Duration::from_micros(500);
const INCREMENT: Duration = Duration::from_micros(20);
/// Smaller steps are conversation, and are never followed by a nap.
const BULK: u64 = 4096;

pub struct Pace {
    /// `None` where napping could hold the stream up.
    nap: Option<Duration>,
}

impl Pace {
    /// For steps of at most `step` bytes between `ends`.
    pub fn new<'a>(ends: impl IntoIterator<Item = &'a File>, step: usize) -> Self {
        let is_file = |end: &&File| end.metadata().is_ok_and(|meta| meta.is_file());
        let mut streams = ends.into_iter().filter(|end| !is_file(end)).peekable();
        let has_room = |end| fcntl_getpipe_size(end).is_ok_and(|size| size >= PIPE_SIZE);
        let helps = step >= PIPE_SIZE && streams.peek().is_some() && streams.all(has_room);
        Self { nap: helps.then_some(Duration::ZERO) }
    }

    pub fn after(&mut self, bytes: u64) {
        std::thread::sleep(self.next_nap(bytes));
    }

    /// Aims for steps between a half and three quarters of the pipe.
    fn next_nap(&mut self, bytes: u64) -> Duration {
        let Some(nap) = self.nap.as_mut().filter(|_| bytes >= BULK) else { return Duration::ZERO };
        *nap = match bytes * 4 / PIPE_SIZE as u64 {
            0 | 1 => (*nap + INCREMENT).min(LONGEST),
            2 => *nap,
            _ => (*nap * 3 / 4).saturating_sub(INCREMENT / 4),
        };
        *nap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_grow_with_small_steps_and_end_with_full_ones() {
        let mut pace = Pace { nap: Some(Duration::ZERO) };
        let mut after = |bytes| (0..50).map(|_| pace.next_nap(bytes)).last().unwrap();
        assert_eq!(after(128 << 10), LONGEST);
        assert_eq!(after(80), Duration::ZERO);
        assert_eq!(after(1 << 20), Duration::ZERO);
    }
}
