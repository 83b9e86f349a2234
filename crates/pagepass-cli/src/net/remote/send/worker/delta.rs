//! Sending a file as the differences from the receiver's old one.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use pagepass::Method;
use rustix::io::{pread, retry_on_intr};

use super::{FRAME, Worker};
use crate::fs::transfer::data::Source;
use crate::fs::transfer::fault::{Blame, Fault};
use crate::fs::transfer::report::Way;
use crate::net::remote::delta::{Matcher, Signature, Step};
use crate::net::remote::send::queue::Outgoing;
use crate::net::remote::{TransferError, frames};

/// Small enough to be hashed twice while it is in the CPU's cache.
const READ: usize = 256 << 10;

/// Steps of one kind that are yet to be sent as one frame.
enum Run {
    Literal(Range<u64>),
    Reuse { to: Range<u64>, from: u64 },
}

impl Worker<'_> {
    /// The receiver has the bytes before `start` from an earlier run. They are only hashed.
    pub(super) fn as_delta(
        &mut self,
        file: &Outgoing,
        source: &Source,
        (signature, start, is_in_place): (&Signature, u64, bool),
    ) -> Result<(), TransferError> {
        let (engine, size, block) = (self.sender.engine, source.meta.size, signature.block);
        let (mut matcher, mut hasher) =
            (Matcher::new(signature, is_in_place), blake3::Hasher::new());
        // `buffer[..filled]` is the file from `base` on, and all before `at` has been judged.
        let (mut buffer, mut filled) = (vec![0; READ.max(2 * block) + 2 * block], 0);
        let (mut base, mut at, mut noted, mut run) = (0, start, start, None);
        self.sender.advance(file, start);
        while hasher.count() < size && !file.is_over.load(Relaxed) {
            let done = filled.min((at - base) as usize);
            buffer.copy_within(done..filled, 0);
            (base, filled) = (base + done as u64, filled - done);
            let wanted = (size - hasher.count()).min(READ.max(2 * block) as u64) as usize;
            let room = &mut buffer[filled..filled + wanted];
            let len = match retry_on_intr(|| pread(source.fd(), &mut *room, hasher.count())) {
                Ok(0) => Err(Fault::changed())?,
                read => read.or_source("read")?,
            };
            hasher.update(&room[..len]);
            filled += len;
            let (end, needed) =
                (hasher.count(), if hasher.count() == size { 1 } else { 2 * block as u64 });
            let bytes = |range: Range<u64>| {
                &buffer[(range.start - base) as usize..(range.end - base) as usize]
            };
            while at + needed <= end {
                let step = matcher.next(bytes(at..end));
                let next = at + if let Step::Literal(len) = step { len } else { block } as u64;
                match (&mut run, step) {
                    (Some(Run::Literal(range)), Step::Literal(_)) => range.end = next,
                    (Some(Run::Reuse { to, from }), Step::Reuse(offset))
                        if *from + (at - to.start) == offset =>
                    {
                        to.end = next
                    }
                    (_, step) => {
                        self.send_run(file, run.take(), bytes)?;
                        run = Some(match step {
                            Step::Literal(_) => Run::Literal(at..next),
                            Step::Reuse(from) => Run::Reuse { to: at..next, from },
                        });
                    }
                }
                at = next;
            }
            let ends_piece = at - noted >= engine.piece_len() || end == size;
            if ends_piece || matches!(run, Some(Run::Literal(_))) {
                self.send_run(file, run.take(), bytes)?;
            }
            if ends_piece && at > noted {
                source.check()?;
                self.send(frames::PIECE, [file.id, noted, at], &[])?;
                self.flush()?;
                noted = at;
            }
        }
        self.commit(file, source, size, Some(hasher.finalize()))
    }

    fn send_run<'b>(
        &mut self,
        file: &Outgoing,
        run: Option<Run>,
        bytes: impl Fn(Range<u64>) -> &'b [u8],
    ) -> Result<(), TransferError> {
        let engine = self.sender.engine;
        match run {
            None => {}
            Some(Run::Reuse { to, from }) => {
                self.send(frames::REUSE, [file.id, to.start, from, to.end - to.start], &[])?;
                self.sender.advance(file, to.end - to.start);
                engine.throttle(0);
            }
            Some(Run::Literal(range)) => {
                let most = engine.step().min(FRAME as usize);
                for (part, offset) in bytes(range.clone()).chunks(most).zip(range.step_by(most)) {
                    let sent = self.packer.send(
                        &mut self.writer.lock().unwrap(),
                        [file.id, offset],
                        part,
                    )?;
                    self.moved(file, Way::By(Method::ReadWrite), [part.len() as u64, sent])?;
                }
            }
        }
        Ok(())
    }
}
