//! The life of a server process: taking over, confinement, readiness, signals and the drain.
//!
//! A command calls the methods of [`Lifecycle`] in the order in which they stand here, and leaves
//! out those that it has no setting for.

mod systemd;
mod upgrade;
mod user;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use super::log::{Backlog, errors};
use super::metrics::{self, Counter, Page};
use super::reactor::{Signal, Signals};
use crate::base::failure::{Failure, say};
use crate::net::{AcceptThread, Listener};
use systemd::Supervisor;
pub use systemd::activated_listeners;
use upgrade::Predecessor;
pub use upgrade::{Handover, Inherited};
pub use user::{Account, confine};

/// A running server, as the main thread sees it.
pub trait Daemon {
    type Options;

    /// Puts new settings into force: all of them, or on failure none.
    fn reload(&mut self, options: Self::Options) -> Result<(), Failure>;

    fn reopen_logs(&self);

    /// Closes the listeners, and drains the workers.
    fn drain(self, signals: &mut Signals);
}

pub struct Lifecycle {
    /// Open every log with this, so that the exit waits for its lines.
    pub backlog: Arc<Backlog>,
    signals: Signals,
    supervisor: Supervisor,
    predecessor: Option<Predecessor>,
    metrics: Option<AcceptThread>,
    reloads: Arc<Reloads>,
}

#[derive(Default)]
struct Reloads {
    done: Counter,
    failed: Counter,
    /// 1 if the last one failed.
    is_stale: Counter,
}

impl Reloads {
    fn render(&self, page: &mut Page) {
        page.counter("reloads_total", "Reloads of the settings, by outcome.")
            .sample(&[("outcome", "done")], self.done.get())
            .sample(&[("outcome", "failed")], self.failed.get());
        page.gauge("last_reload_failed", "1 while the settings in force are not those on disk.")
            .sample(&[], self.is_stale.get());
    }
}

impl Lifecycle {
    /// Starts no thread, so the process can still [`confine`] itself.
    pub fn begin() -> Result<Self, Failure> {
        let (signals, supervisor) = (Signals::catch()?, Supervisor::connect());
        let (backlog, predecessor, metrics, reloads) = Default::default();
        Ok(Self { backlog, signals, supervisor, predecessor, metrics, reloads })
    }

    /// The listeners of the server that answers at `upgrade_socket`, if one does.
    pub fn inherit(&mut self, upgrade_socket: Option<&Path>) -> Result<Vec<Inherited>, Failure> {
        let listeners;
        (self.predecessor, listeners) = upgrade_socket.map_or(Ok(None), Predecessor::call)?.unzip();
        Ok(listeners.unwrap_or_default())
    }

    /// Serves metrics until the drain begins.
    pub fn serve_metrics(
        &mut self,
        listener: impl AsFd + Send + 'static,
        render: impl Fn(&mut Page) + Send + Sync + 'static,
    ) -> Result<(), Failure> {
        let (backlog, reloads) = (Arc::clone(&self.backlog), Arc::clone(&self.reloads));
        self.metrics = Some(metrics::serve(listener, move |page| {
            render(page);
            backlog.render(page);
            reloads.render(page);
        })?);
        Ok(())
    }

    /// Once the workers accept: offers `handover` to the next server, and lets the last one drain.
    pub fn take_over(
        &mut self,
        upgrade_socket: Arc<Listener>,
        handover: &Handover,
    ) -> Result<(), Failure> {
        handover.offer(upgrade_socket)?;
        self.predecessor.take().into_iter().for_each(Predecessor::release);
        Ok(())
    }

    /// Obeys signals until `daemon` has drained. `read` gives the settings for each reload.
    pub fn run<D: Daemon>(mut self, mut daemon: D, read: impl Fn() -> Result<D::Options, Failure>) {
        self.supervisor.ready();
        loop {
            match self.signals.wait() {
                Signal::Stop => break,
                Signal::ReopenLogs => daemon.reopen_logs(),
                Signal::Reload => {
                    self.supervisor.reloading();
                    daemon.reopen_logs();
                    let reloaded = read().and_then(|options| daemon.reload(options));
                    self.supervisor.ready();
                    let Reloads { done, failed, is_stale } = &*self.reloads;
                    if reloaded.is_ok() { done } else { failed }.add(1);
                    is_stale.set(reloaded.is_err().into());
                    match reloaded {
                        Ok(()) => say("reloaded"),
                        Err(failure) => say(format_args!("{failure}; the old settings stay")),
                    }
                }
            }
        }
        self.supervisor.stopping();
        self.metrics.into_iter().for_each(AcceptThread::stop);
        daemon.drain(&mut self.signals);
        errors::sweep(None);
        self.backlog.finish();
    }
}
