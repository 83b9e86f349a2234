//! A copy from a regular file, step by step as its [`Guard`] says.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Copied, Copier, Ends, Reason, Step};
use crate::guard::{Guard, Next, Tail, Version, has_drained, poll_interval};
use crate::{Error, Method, Side};

type Callback<'a> = &'a mut dyn FnMut(Step) -> ControlFlow<()>;

/// The version of a source that has one, and where the copy starts in it.
pub(super) fn version_of(ends: &Ends<'_>) -> Option<(Arc<Version>, u64)> {
    let version =
        Version::of(ends.source).ok().filter(|version| version.describes_contents(ends.source))?;
    Some((version.into(), ends.position(Side::Source).ok()?))
}

impl Copier {
    /// Copies to the end that `version` had, or as far as `ends` allows.
    pub(super) fn copy_version(
        &mut self,
        (version, start): (Arc<Version>, u64),
        ends: &mut Ends<'_>,
        copied: &mut Copied,
        progress: Callback<'_>,
    ) -> Result<(), Error> {
        let len = ends.remaining().min(version.metadata().len().saturating_sub(start));
        ends.limit(len);
        // A clone is made under the file's lock, so it is one version by itself.
        if self.try_rung(Method::Reflink, ends, copied, progress)? {
            return if ends.remaining() == 0 { Ok(()) } else { Err(Error::shrank()) };
        }
        let (source, sink) = (ends.source, ends.sink);
        let range = start + ends.moved()..start + len;
        let mut guard = match self.ruled_out[Method::ReadWrite as usize].is_none() {
            true => Guard::new(version, [range], Tail::for_sink(sink)),
            false => Guard::lending_only(version, range),
        };
        loop {
            match guard.next(source)? {
                Next::Lend { len, .. } => {
                    let (mut glanced, mut flow) = (Ok(()), ControlFlow::Continue(()));
                    ends.limit(len);
                    self.descend(ends, copied, &mut |step| {
                        (flow, glanced) = (progress(step), guard.glance(source));
                        if glanced.is_ok() { flow } else { ControlFlow::Break(()) }
                    })?;
                    glanced?;
                    copied.cancelled = flow.is_break();
                    if ends.remaining() > 0 && !copied.cancelled {
                        return Err(Error::shrank());
                    }
                }
                Next::Write(bytes) => {
                    ends.limit(bytes.len() as u64);
                    let written = self.write(&bytes, ends, copied, progress);
                    ends.reposition(Side::Source, start + ends.moved())?;
                    written?;
                }
                Next::Drain(len) => {
                    let since = Instant::now();
                    while !copied.cancelled && !has_drained(sink, len) {
                        self.sleep(poll_interval(since.elapsed()), copied, progress);
                    }
                }
                Next::Sleep(time) => self.sleep(time, copied, progress),
                Next::Done => break,
            }
            // After the last byte there is nothing left to cancel, but there may be a check.
            copied.cancelled &= ends.moved() < len;
            if copied.cancelled {
                return Ok(());
            }
        }
        self.explain_copying(copied);
        Ok(())
    }

    fn write(
        &self,
        bytes: &[u8],
        ends: &mut Ends<'_>,
        copied: &mut Copied,
        progress: Callback<'_>,
    ) -> Result<(), Error> {
        for slice in bytes.chunks(self.step) {
            ends.write_all(slice)?;
            let step = Step { bytes: slice.len() as u64, method: Method::ReadWrite };
            copied.add(step.method, step.bytes);
            copied.cancelled = progress(step).is_break();
            if copied.cancelled {
                break;
            }
        }
        Ok(())
    }

    fn sleep(&self, time: Duration, copied: &mut Copied, progress: Callback<'_>) {
        std::thread::sleep(time);
        copied.cancelled = progress(Step { bytes: 0, method: Method::ReadWrite }).is_break();
    }

    /// Says why no cheaper method ran, if the guard lent nothing.
    fn explain_copying(&self, copied: &mut Copied) {
        if copied.bytes() > 0 && copied.bytes() == copied.bytes_by(Method::ReadWrite) {
            let why = if cfg!(zero_copy) { Reason::MayChange } else { Reason::NotLinux };
            for method in 0..Method::ReadWrite as usize {
                copied.skipped[method].get_or_insert(self.ruled_out[method].unwrap_or(why));
            }
        }
    }
}
