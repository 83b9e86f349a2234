//! A second walk beside the copy, which adds up the sizes for the progress bar.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::entry::{Entry, Place};
use super::fault::Result;
use super::options::{Options, Preserve};
use super::report::{Event, Report, Voice};
use super::walk::{self, Exclude, Folder, Sink, Threads, Walk};

#[derive(Default)]
struct Adder {
    bytes: AtomicU64,
    /// The copy is over, or reads something that has no size.
    is_moot: AtomicBool,
}

/// Runs `work`, and meanwhile tells `found` the bytes in `sources`, unless `work` ends first.
pub fn while_adding<T>(
    sources: &[PathBuf],
    options: &Options,
    exclude: &Exclude,
    found: Option<impl FnOnce(u64) + Send>,
    work: impl FnOnce() -> T,
) -> T {
    let Some(found) = found else { return work() };
    let adder = Adder::default();
    let add = || {
        let options = Options { preserve: Preserve::default(), ..options.clone() };
        let report = Report::new(&options, Arc::new(Silence));
        let walk = Walk {
            sink: &adder,
            options: &options,
            exclude,
            report: &report,
            threads: Threads::exactly(1),
        };
        walk.run(sources, None, || (), &Place::root(Path::new(""), None));
        if !adder.is_closed() {
            found(adder.bytes.load(Relaxed));
        }
    };
    std::thread::scope(|scope| {
        // Without the thread, the bar has no total.
        let _ = walk::thread().spawn_scoped(scope, add);
        let result = work();
        adder.is_moot.store(true, Relaxed);
        result
    })
}

impl Sink for Adder {
    type Dir = ();
    type State = ();
    const READS: bool = false;

    fn directory(&self, _: &Folder<()>, _: &Entry) -> Result<()> {
        Ok(())
    }

    fn file(
        &self,
        (): &mut (),
        _: &Arc<Folder<()>>,
        entry: &Entry,
        _: Option<OwnedFd>,
    ) -> Result<()> {
        self.bytes.fetch_add(entry.meta.size, Relaxed);
        self.is_moot.fetch_or(!entry.meta.kind().is_file(), Relaxed);
        Ok(())
    }

    fn node(&self, _: &Folder<()>, _: &Entry, _: &CStr) -> Result<()> {
        Ok(())
    }

    fn is_closed(&self) -> bool {
        self.is_moot.load(Relaxed)
    }
}

/// The copy itself reports whatever is wrong.
struct Silence;

impl Voice for Silence {
    fn tell(&self, _: Event) {}
}
