//! `-z`: each data frame is one zstd frame, unless its bytes do not shrink.

use zstd::zstd_safe::CCtx;

use crate::net::remote::frames::{DATA, PACKED, head};
use crate::net::wire::{Error, Writer};

/// zstd's and rsync's default.
const LEVEL: i32 = 3;
/// The most frames that go untried after one that did not shrink.
const LONGEST_PAUSE: u32 = 64;

#[derive(Default)]
pub struct Packer {
    context: Option<CCtx<'static>>,
    packed: Vec<u8>,
    /// The file of the last frame, how many more of its frames go untried, and how many next time.
    file: u64,
    untried: u32,
    pause: u32,
}

impl Packer {
    pub fn new(compresses: bool) -> Self {
        Self { context: compresses.then(CCtx::create), ..Self::default() }
    }

    /// Sends bytes of the file `id`, and returns how many that took.
    pub fn send(
        &mut self,
        writer: &mut Writer,
        [id, offset]: [u64; 2],
        bytes: &[u8],
    ) -> Result<u64, Error> {
        let (kind, payload) = self.pack(id, bytes).map_or((DATA, bytes), |packed| (PACKED, packed));
        writer.send(kind, head([id, offset]).as_flattened(), payload)?;
        Ok(payload.len() as u64)
    }

    fn pack(&mut self, id: u64, bytes: &[u8]) -> Option<&[u8]> {
        let context = self.context.as_mut()?;
        if std::mem::replace(&mut self.file, id) != id {
            (self.untried, self.pause) = (0, 0);
        }
        if let Some(left) = self.untried.checked_sub(1) {
            self.untried = left;
            return None;
        }
        self.packed.resize(self.packed.len().max(bytes.len()), 0);
        // With no room for a gain of under 3%, zstd gives up.
        let len =
            context.compress(&mut self.packed[..bytes.len() - bytes.len() / 32], bytes, LEVEL).ok();
        self.pause = if len.is_some() { 0 } else { (2 * self.pause + 1).min(LONGEST_PAUSE) };
        self.untried = self.pause;
        Some(&self.packed[..len?])
    }
}
