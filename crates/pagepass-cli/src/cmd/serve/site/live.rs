//! A site's settings for files that grow.

use std::path::PathBuf;
use std::time::Duration;

use crate::base::config::Place;
use crate::base::failure::Failure;
use crate::cmd::serve::options::{Options, WindowRule};

/// Half of the 20 ms within which a byte is to reach its readers.
const DELAY: Duration = Duration::from_millis(10);
/// A reader that rests is not told of a drain, nor seen to leave.
const LONGEST_DELAY: Duration = Duration::from_secs(5);

pub struct LiveRules {
    /// The root without symlinks, by which uploads to other sites are found.
    pub real_root: PathBuf,
    pub delay: Duration,
    windows: Vec<WindowRule>,
}

impl LiveRules {
    pub(super) fn new(options: &Options, place: &Place) -> Result<Option<Self>, Failure> {
        let is_tuned = !options.live_window.is_empty() || options.live_delay.is_some();
        if is_tuned && options.live.is_none() {
            return Err(place.failure("live-window and live-delay need live files (add live)"));
        } else if options.live_delay.is_some_and(|time| time.0 > LONGEST_DELAY) {
            return Err(place.failure("live-delay is too long (give 0 to 5s, such as 100ms)"));
        }
        Ok(options.root.as_ref().filter(|_| options.live == Some(true)).map(|root| Self {
            real_root: root.canonicalize().unwrap_or_else(|_| root.clone()),
            delay: options.live_delay.map_or(DELAY, |time| time.0),
            windows: options.live_window.clone(),
        }))
    }

    /// The window of a stream at this URL path. The last rule that matches wins.
    pub fn window_for(&self, path: &[u8]) -> Option<u64> {
        self.windows.iter().rev().find_map(|rule| rule.size_for(path))
    }
}
