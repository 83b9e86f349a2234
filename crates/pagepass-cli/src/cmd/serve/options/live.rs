//! The rule of `live-window`.

use std::str::FromStr;

use super::rules::PathGlob;
use crate::base::units::Size;

crate::base::units::deserialize_by_parsing!(WindowRule);

/// A smaller one would overtake readers that are only a socket's buffer behind.
const SMALLEST: u64 = 1 << 20;

/// `GLOB SIZE`. The glob cannot be left out, since what it matches is not kept.
#[derive(Clone, Debug)]
pub struct WindowRule {
    glob: PathGlob,
    size: u64,
}

impl FromStr for WindowRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const GAPS: [char; 3] = [' ', '\t', '='];
        let (glob, size) = text.trim().rsplit_once(GAPS).unwrap_or_default();
        match (glob.trim_end_matches(GAPS), size.parse()) {
            ("", _) | (_, Err(_)) => {
                Err(format!("{text:?} is not a window (write it like '/tv/*.ts 64MiB')"))
            }
            (_, Ok(Size(..SMALLEST))) => {
                Err(format!("the window of {text:?} is too small (give it at least 1MiB)"))
            }
            (glob, Ok(Size(size))) => Ok(Self { glob: glob.parse()?, size }),
        }
    }
}

impl WindowRule {
    pub fn size_for(&self, path: &[u8]) -> Option<u64> {
        self.glob.matches(path).then_some(self.size)
    }
}
