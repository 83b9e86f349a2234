//! The old file that a delta refers to.

use std::os::fd::{AsFd, OwnedFd};

use pagepass::Method;
use pagepass::copy::{Copier, Span};

use crate::fs::transfer::data::{Block, Cache, Output};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::target::Slot;
use crate::net::remote::delta::Signature;

/// Below this, the sums and their round trip save too little.
const SMALLEST: u64 = 64 << 10;
/// A file with more holes than this for each byte of data is quicker sent than read.
const SPARSEST: u64 = 64;

pub struct Basis(OwnedFd);

impl Basis {
    /// `None` if the file is better sent whole, or the old one cannot be read.
    pub fn sign(slot: &Slot) -> Option<(Self, Signature)> {
        let (options, new) = (&slot.dir.target.options, &slot.entry.meta);
        let len = slot.basis_len().filter(|&len| len.min(new.size) > SMALLEST)?;
        let is_hollow = new.has_holes() && new.blocks.saturating_mul(512) < new.size / SPARSEST;
        if options.mirror.as_ref()?.whole_file || is_hollow || len / SPARSEST > new.size {
            return None;
        }
        let old = slot.open_old().ok()?;
        let signature = Signature::of(old.as_fd(), len).ok()?;
        Some((Self(old), signature))
    }

    /// Puts `len` old bytes at `to`. The kernel clones or copies them, unless zeros are to be holes.
    pub fn reuse(
        &self,
        output: &Output<'_>,
        [to, from, len]: [u64; 3],
        block: &mut Block,
    ) -> Result<()> {
        if !output.makes_holes {
            let span = Span::exactly(len).source_offset(from).sink_offset(to);
            let copied =
                Copier::new().without(Method::Reflink).immutable().copy(&self.0, output.fd, span);
            return copied.map(drop).or_sink("write");
        }
        for done in (0..len).step_by(block.len()) {
            let wanted = (len - done).min(block.len() as u64) as usize;
            if block
                .fill(self.0.as_fd(), Some(from + done), wanted, Cache::Use)
                .or_sink("read the old")?
                < wanted
            {
                return Err(Fault::sink("read the old", "it has shrunk"));
            }
            block.write(output, to + done, wanted)?;
        }
        Ok(())
    }
}
