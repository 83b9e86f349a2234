//! `pagepass tail`: reads the logs that a collector has synced, and passes them on.

mod args;
mod output;
mod places;
mod session;
mod shared;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

pub use self::args::Args;
use self::args::Plan;
use self::output::Output;
use self::places::Places;
use self::session::{Fault, Session};
use self::shared::Shared;
use crate::base::backoff::Backoff;
use crate::base::failure::{Failure, say};
use crate::daemon::lines::{Destination, Outlet};
use crate::daemon::reactor::{Signal, Signals};
use crate::net::Listener;
use crate::net::wire::Error;

/// How long the receiver gets to take the last lines after a signal to stop.
const GRACE: Duration = Duration::from_secs(3);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5), 2);

pub fn run(args: Args) -> Result<(), Failure> {
    let (plan, mut signals) = (args.plan()?, Signals::catch()?);
    let places = args.state.as_deref().map_or_else(|| Ok(Places::default()), Places::open)?;
    // The threads are never joined: a stalled receiver must not keep the process from ending.
    let shared: &Shared = Box::leak(Box::new(Shared::new(places)?));
    if let Some(address) = &args.metrics {
        let listener = Listener::bind(address)?;
        say(format_args!("metrics on http://{}/metrics", listener.address()));
        crate::daemon::metrics::serve(listener, |page| shared.counts.render(page))?;
    }
    let ((ended, ends), is_once) = (mpsc::channel(), plan.is_once);
    let (signalled, thread) =
        (ended.clone(), |name: &str| thread::Builder::new().name(name.into()));
    let watch = move || {
        while signals.wait() != Signal::Stop {}
        signalled.send(None)
    };
    let read = move || ended.send(Some(consume(&plan, shared)));
    let started = thread("signals").spawn(watch).and_then(|_| thread("reader").spawn(read));
    started.map_err(|error| Failure::cannot("start a thread", error))?;

    let result = ends.recv().ok().flatten().unwrap_or_else(|| {
        shared.stop();
        if ends.recv_timeout(GRACE).is_err() {
            say("the receiver has not taken the last lines; the next start takes care of them");
        }
        if is_once { Err(Failure::new("stopped before everything was read")) } else { Ok(()) }
    });
    result.and(shared.places().save())
}

/// Reads until told to stop, connecting again to whichever end is lost. A refusal that only a
/// person can mend ends it, unless the collector has accepted us before.
fn consume(plan: &Plan, shared: &Shared) -> Result<(), Failure> {
    let (mut kept, mut has_connected) = (None, false);
    let (mut backoff, mut said) = (BACKOFF, String::new());
    while !shared.is_stopping() {
        let started_at = Instant::now();
        let Err(trouble) = attempt(plan, shared, &mut kept) else { return Ok(()) };
        let was_connected = shared.counts.is_connected.swap(false, Relaxed);
        has_connected |= was_connected;
        let (failure, is_final) = match trouble {
            Trouble::Collector(error) => {
                (cannot_read(plan, &error), error.is_permanent() && !has_connected)
            }
            Trouble::Receiver(error) => (
                Failure::new(format_args!("cannot write to {}: {error}", plan.destination)),
                error.is_permanent() || matches!(plan.destination, Destination::Stdout),
            ),
        };
        if is_final || plan.is_once {
            let _ = kept.map(|mut output| finish(&mut output, shared));
            return Err(failure);
        } else if was_connected || failure.to_string() != said {
            said = failure.to_string();
            say(format_args!("{failure}; trying again"));
        }
        shared.try_save();
        if was_connected && started_at.elapsed() > backoff.peek() * 4 {
            backoff.reset();
        }
        shared.pause(Instant::now() + backoff.take().mul_f64(0.5 + fastrand::f64() / 2.0));
    }
    let _ = kept.map(|mut output| finish(&mut output, shared));
    Ok(())
}

enum Trouble {
    Collector(Error),
    Receiver(Error),
}

/// `kept` holds the receiver's connection if only the collector's was lost.
fn attempt<'a>(
    plan: &'a Plan,
    shared: &Shared,
    kept: &mut Option<Output<'a>>,
) -> Result<(), Trouble> {
    let mut output = match kept.take() {
        Some(output) => output,
        None => {
            let outlet = Outlet::open(&plan.destination).map_err(Trouble::Receiver)?;
            let bookmarks = shared.places().bookmarks.clone();
            Output::new(outlet, &plan.renderer, bookmarks.into_iter())
        }
    };
    let session = Session::connect(plan, shared, &mut output).map_err(Fault::from);
    let result = session.and_then(|mut session| {
        shared.counts.is_connected.store(true, Relaxed);
        session.run()
    });
    let (lost, result) = match result {
        Ok(()) => (None, finish(&mut output, shared)),
        Err(Fault::Collector(error)) => (Some(error), output.outlet.tend(PollFlags::empty())),
        Err(Fault::Receiver(error)) => (None, Err(error)),
    };
    shared.places().deliver(output.outlet.delivered());
    result.map_err(|error| Trouble::Receiver(output.outlet.explain(error)))?;
    let Some(error) = lost else { return Ok(()) };
    *kept = Some(output);
    Err(Trouble::Collector(error))
}

fn finish(output: &mut Output, shared: &Shared) -> std::io::Result<()> {
    // The next run sends that line again, and must not add it to its own start.
    if output.cut.take().is_some() {
        output.outlet.write(b"\n")?;
    }
    let result = output.outlet.finish();
    shared.places().deliver(output.outlet.delivered());
    result
}

fn cannot_read(plan: &Plan, error: &Error) -> Failure {
    let why = match error {
        Error::OtherJob => "it takes no consumers (give collect a --read-token-file)".into(),
        Error::WrongToken => {
            "wrong token (give the one in the collector's --read-token-file)".into()
        }
        other => other.to_string(),
    };
    Failure::new(format_args!("cannot read from {}: {why}", plan.collector))
}
