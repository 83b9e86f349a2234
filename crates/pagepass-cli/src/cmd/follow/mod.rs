//! `pagepass follow`: ships growing files as they are written.

mod args;
mod metrics;
mod pattern;
mod shared;
mod shipper;
mod to_collector;
mod to_stream;
mod track;

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

pub use self::args::Args;
use self::args::Receiver;
use self::shared::Shared;
use self::shipper::Shipper;
use self::track::{CHECKPOINT_VERSION, Tracker};
use crate::base::failure::{Failure, say};
use crate::base::rate::Limiter;
use crate::daemon::reactor::{Signal, Signals, raise_descriptor_limit};
use crate::net::Listener;
use crate::net::wire::Journal;

/// How long the receiver gets to confirm the last chunks after a signal to stop.
const GRACE: Duration = Duration::from_secs(3);

/// Why a thread is done.
enum End {
    Signal,
    Finished(Result<(), Failure>),
}

pub fn run(args: Args) -> Result<(), Failure> {
    let (patterns, receiver, rate) = (args.patterns()?, args.receiver()?, args.rate()?);
    let mut signals = Signals::catch()?;
    let descriptors = raise_descriptor_limit();
    let journal = Journal::open(&args.state, "follow", CHECKPOINT_VERSION)?;
    let listener = args.metrics.as_ref().map(Listener::bind).transpose()?;
    let tracker = Tracker::start(patterns, args.tracking(&receiver, descriptors)?, &journal)?;
    let (inotify, files) = (tracker.inotify(), tracker.lags().count());
    // The threads are never joined: a stalled receiver must not keep the process from ending.
    let shared: &Shared = Box::leak(Box::new(Shared::new(tracker, journal)?));
    shared.checkpoint()?;
    if let Some(listener) = listener {
        say(format_args!("metrics on http://{}/metrics", listener.address()));
        crate::daemon::metrics::serve(listener, |page| metrics::render(shared, page))?;
    }
    args.missing().for_each(|path| say(format_args!("there is no file {} yet", path.display())));
    say(format_args!("following {files} {}", if files == 1 { "file" } else { "files" }));

    let (ended, ends) = mpsc::channel();
    let (is_once, poll_every) = (args.once, args.poll_every());
    spawn("signals", &ended, move || {
        while signals.wait() != Signal::Stop {}
        End::Signal
    })?;
    spawn("keeper", &ended, move || shared.keep(poll_every))?;
    if let Some(inotify) = inotify.filter(|_| !is_once) {
        spawn("watcher", &ended, move || End::Finished(Err(shared.watch(&inotify))))?;
    }
    let reconnects = !is_once && !receiver.is_stdout();
    let mut shipper = Shipper { shared, limiter: rate.map(Limiter::new), is_once, reconnects };
    spawn("shipper", &ended, move || {
        End::Finished(match receiver {
            Receiver::Collector(to) => shipper.run(&to.endpoint, || to.connect(shared)),
            Receiver::Lines(to) => shipper.run(&to.destination, || to.connect(shared)),
        })
    })?;
    let result = wait_for_end(shared, &ends, is_once);
    let saved = shared.checkpoint();
    say(format_args!("sent {}", shared.traffic.summary()));
    result.and(saved)
}

fn wait_for_end(shared: &Shared, ends: &mpsc::Receiver<End>, is_once: bool) -> Result<(), Failure> {
    if let Ok(End::Finished(result)) = ends.recv() {
        result?;
        return match shared.track(|tracker| tracker.failing() + tracker.counts.unreadable) {
            0 => Ok(()),
            count => Err(Failure::new(format_args!("{count} of the files could not be shipped"))),
        };
    }
    shared.stop();
    if ends.recv_timeout(GRACE).is_err() {
        say("the receiver has not confirmed the last bytes; the next start takes care of them");
    }
    if is_once { Err(Failure::new("stopped before everything was shipped")) } else { Ok(()) }
}

fn spawn(
    name: &str,
    ended: &Sender<End>,
    work: impl FnOnce() -> End + Send + 'static,
) -> Result<(), Failure> {
    let ended = ended.clone();
    let thread = thread::Builder::new().name(name.into()).spawn(move || ended.send(work()));
    thread.map(drop).map_err(|error| Failure::cannot("start a thread", error))
}
