//! The bytes that a sink has taken.

use crate::Method;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moved {
    pub spliced: u64,
    pub copied: u64,
}

impl Moved {
    pub fn total(self) -> u64 {
        self.spliced + self.copied
    }

    pub fn by(self, method: Method) -> u64 {
        match method {
            Method::Splice => self.spliced,
            Method::ReadWrite => self.copied,
            _ => 0,
        }
    }
}
