use std::ops::ControlFlow;

use super::guarded::version_of;
use super::outcome::{Halt, PerMethod};
use super::{Copied, Descriptor, Ends, Reason, Span, Step, step};
use crate::{Error, Method};

/// Long enough that the syscall costs nothing, short enough for a slow disk to report progress.
const DEFAULT_STEP: usize = 16 << 20;
/// The most that the kernel moves in one call.
const LONGEST_STEP: usize = 0x7fff_f000;

/// Copies by a chosen set of methods, and remembers which ones the kernel refused.
///
/// Keep one for each kind of ends, such as a pair of file systems, so that a refusal costs one
/// syscall in all. Using it on other ends is still correct, but may pass over a cheaper method.
///
/// ```
/// use std::ops::ControlFlow;
/// use pagepass::Method;
/// use pagepass::copy::{Copier, Span};
///
/// let (source, sink) = (tempfile::tempfile()?, tempfile::tempfile()?);
/// source.set_len(1 << 20)?;
/// let mut copier = Copier::new().without(Method::Reflink).step(4096);
/// let mut total = 0;
/// let copied = copier.copy_with(&source, &sink, Span::all(), |step| {
///     total += step.bytes;
///     if total < 8192 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
/// })?;
/// assert!(copied.is_cancelled());
/// assert_eq!(copied.bytes(), 8192);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Copier {
    pub(super) ruled_out: PerMethod<Option<Reason>>,
    pub(super) step: usize,
    is_immutable: bool,
    /// Neither end is a pipe, so `splice` needs one in between.
    needs_pipe: bool,
}

impl Default for Copier {
    fn default() -> Self {
        Self::new()
    }
}

impl Copier {
    /// A copier that may use every method.
    pub const fn new() -> Self {
        Self {
            ruled_out: [None; Method::ALL.len()],
            step: DEFAULT_STEP,
            is_immutable: false,
            needs_pipe: false,
        }
    }

    /// Rules out `method`. To be sure that two files share no blocks, rule out both
    /// [`Method::Reflink`] and [`Method::CopyFileRange`]. Without [`Method::ReadWrite`], a change
    /// to the source is noticed only until the call returns, though a pipe or socket holds
    /// references for longer.
    #[must_use]
    pub const fn without(mut self, method: Method) -> Self {
        self.ruled_out[method as usize] = Some(Reason::Excluded);
        self
    }

    /// Rules out the methods that are cheaper than `method`.
    #[must_use]
    pub fn starting_at(self, method: Method) -> Self {
        Method::ALL.iter().copied().filter(|&other| other < method).fold(self, Self::without)
    }

    /// Rules out all other methods. Where this one does not apply, a copy fails with
    /// [`std::io::ErrorKind::Unsupported`] and a [reason](Error::reason).
    #[must_use]
    pub fn only(self, method: Method) -> Self {
        Method::ALL.iter().copied().filter(|&other| other != method).fold(self, Self::without)
    }

    /// Promises that a source file does not change until its reader has the bytes, or that you
    /// check that yourself. Nothing is then copied, held back or checked.
    #[must_use]
    pub const fn immutable(mut self) -> Self {
        self.is_immutable = true;
        self
    }

    /// Sets the most bytes that move between two progress calls; 16 MiB by default. A reflink
    /// moves none, and is always one step.
    #[must_use]
    pub fn step(self, bytes: usize) -> Self {
        Self { step: bytes.clamp(1, LONGEST_STEP), ..self }
    }

    /// Copies `span`. Blocks, also on non-blocking descriptors; a socket's own timeouts hold.
    pub fn copy(
        &mut self,
        source: impl Descriptor,
        sink: impl Descriptor,
        span: Span,
    ) -> Result<Copied, Error> {
        self.copy_with(source, sink, span, |_| ControlFlow::Continue(()))
    }

    /// Like [`copy`](Self::copy), and calls `progress` after each step, after a signal, and ten
    /// times a second while a non-blocking end is not ready.
    ///
    /// `progress` cancels by returning `Break`. Nothing is lost: bytes already taken from the
    /// source are delivered first, so a second call carries on exactly. Each call vouches only for
    /// its own bytes, and only if it runs to its end.
    pub fn copy_with(
        &mut self,
        source: impl Descriptor,
        sink: impl Descriptor,
        span: Span,
        mut progress: impl FnMut(Step) -> ControlFlow<()>,
    ) -> Result<Copied, Error> {
        let mut ends = Ends::new(source.handle(), sink.handle(), span);
        let mut copied = Copied::default();
        let result = match (!self.is_immutable).then(|| version_of(&ends)).flatten() {
            Some(version) => self.copy_version(version, &mut ends, &mut copied, &mut progress),
            None => self.descend(&mut ends, &mut copied, &mut progress),
        };
        match result {
            Ok(()) if span.exact && ends.moved() < span.len && !copied.cancelled => {
                Err(Error::shrank().after(ends.moved()))
            }
            Ok(()) => Ok(copied),
            Err(error) => Err(error.after(ends.moved())),
        }
    }

    pub(super) fn descend(
        &mut self,
        ends: &mut Ends<'_>,
        copied: &mut Copied,
        progress: &mut dyn FnMut(Step) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        for &method in Method::ALL {
            if self.try_rung(method, ends, copied, progress)? {
                return Ok(());
            }
        }
        Err(Error::unsupported(copied.skipped().filter(|(_, why)| *why != Reason::Excluded).last()))
    }

    /// Whether the copy is over. If not, `copied` says why `method` did not apply.
    pub(super) fn try_rung(
        &mut self,
        method: Method,
        ends: &mut Ends<'_>,
        copied: &mut Copied,
        progress: &mut dyn FnMut(Step) -> ControlFlow<()>,
    ) -> Result<bool, Error> {
        let reason = match self.ruled_out[method as usize] {
            Some(reason) => Some(reason),
            None => self
                .run(method, ends, copied, progress)?
                .map(|reason| self.remember(method, reason)),
        };
        copied.skipped[method as usize] = reason;
        Ok(reason.is_none())
    }

    /// Runs one rung until the copy is over (`None`) or the rung turns out not to apply.
    fn run(
        &mut self,
        rung: Method,
        ends: &mut Ends<'_>,
        copied: &mut Copied,
        progress: &mut dyn FnMut(Step) -> ControlFlow<()>,
    ) -> Result<Option<Reason>, Error> {
        // Only `read` is believed about the end, or about a readable source having nothing:
        // copy_file_range says 0 for virtual files (5.3 to 5.18), and splice stops at TCP's urgent
        // mark. So either answer is followed by one step of read and write.
        let mut method = rung;
        let mut was_ready = false;
        while ends.remaining() > 0 {
            let before = ends.moved();
            let result = step(method, ends, self.step, &mut self.needs_pipe);
            let step = Step { bytes: ends.moved() - before, method };
            copied.add(method, step.bytes);
            let mut refusal = None;
            let retried = std::mem::take(&mut was_ready);
            method = rung;
            match result {
                Ok(()) => {}
                // A terminal reports its end only once.
                Err(Halt::End) if step.method == Method::ReadWrite || ends.is_terminal() => break,
                Err(Halt::End) => method = Method::ReadWrite,
                Err(Halt::NotReady) if retried && ends.has_urgent_mark() => {
                    method = Method::ReadWrite;
                }
                Err(Halt::NotReady) => was_ready = ends.wait()?,
                Err(Halt::Interrupted) => {}
                Err(Halt::Unsupported(reason)) => refusal = Some(reason),
                Err(Halt::Failed(error)) => return Err(error),
            }
            let waiting = method == rung && refusal.is_none() && !was_ready;
            if (step.bytes > 0 || waiting) && progress(step).is_break() {
                copied.cancelled = ends.remaining() > 0;
                break;
            }
            if refusal.is_some() {
                return Ok(refusal);
            }
        }
        Ok(None)
    }

    /// Keeps a refusal that will hold for the next span too.
    fn remember(&mut self, method: Method, reason: Reason) -> Reason {
        let passing = match reason {
            Reason::SinkOffset | Reason::NoPipe | Reason::Refused(libc::ENOMEM) => true,
            // An unaligned range, or one file's attributes.
            Reason::Refused(libc::EINVAL) => method == Method::Reflink,
            _ => false,
        };
        if !passing {
            self.ruled_out[method as usize] = Some(reason);
        }
        reason
    }
}
