//! A snapshot with a response's head in front of it, so that one call sends both. That saves 6% at
//! 16 and at 64 KiB.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create, sendfile};

use super::OpenFile;
use crate::cmd::serve::root::Storage;

/// Above this size the second call is too small a share of the work.
pub(super) const LARGEST: u64 = 128 << 10;
/// The responses in a row with one head that pay for a copy. The head changes with its date.
const USES: u32 = 128;

#[derive(Default)]
pub(super) struct Joined {
    /// The last head, and how often it has come in a row.
    head: Vec<u8>,
    uses: u32,
    /// Never written again, since sockets may hold its pages.
    file: Option<Arc<OpenFile>>,
}

impl OpenFile {
    /// A file that holds `head` and then this one's bytes, if they are sent together often enough.
    pub fn behind(&self, head: &[u8]) -> Option<Arc<Self>> {
        let mut joined = self.joined.as_ref()?.lock().ok()?;
        if joined.head != head {
            head.clone_into(&mut joined.head);
            (joined.uses, joined.file) = (0, None);
        }
        joined.uses = joined.uses.saturating_add(1);
        if joined.uses == USES {
            joined.file = self.join(head).ok().map(Arc::new);
        }
        joined.file.clone()
    }

    fn join(&self, head: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create(c"pagepass-response", MemfdFlags::CLOEXEC)?);
        file.write_all(head)?;
        let (len, mut identity) = (self.size() as usize, self.identity);
        if sendfile(&file, self, Some(&mut 0), len)? < len {
            return Err(io::ErrorKind::WriteZero.into());
        }
        identity.size += head.len() as u64;
        Ok(Self::new(file.into(), Storage::Memory, identity))
    }
}
