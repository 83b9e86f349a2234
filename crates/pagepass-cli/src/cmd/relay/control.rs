//! The main thread's part: putting settings into force, all of them or none.

use std::io::IsTerminal;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};

use super::capture::{Capture, Rotation};
use super::listeners::{Listeners, take_or_bind};
use super::options::Options;
use super::plan::{self, Frontend, Plan, Route};
use super::report;
use super::worker::Worker;
use crate::base::failure::{Failure, say};
use crate::daemon::lifecycle::{Account, Daemon, Handover, Lifecycle, confine};
use crate::daemon::log::{Backlog, Format, Log};
use crate::daemon::metrics::PerWorker;
use crate::daemon::reactor::{Signals, Workers, raise_descriptor_limit};
use crate::daemon::socket;
use crate::daemon::upstream::Watch;
use crate::net::{Address, Listener, SocketAccess};

/// Descriptors for the standard streams, the log, the capture, scrapes and a few pipes.
const RESERVED: usize = 24;

pub struct Control {
    workers: Workers<Worker>,
    /// What the plan in force was made from.
    options: Options,
    /// Shared with the metrics thread.
    plan: Arc<Mutex<Arc<Plan>>>,
    listeners: Listeners,
    /// Those of the metrics and for an upgrade.
    others: Vec<Arc<Listener>>,
    handover: Handover,
    watches: Vec<Watch>,
    backlog: Arc<Backlog>,
}

impl Control {
    pub fn start(options: Options, lifecycle: &mut Lifecycle) -> Result<Self, Failure> {
        raise_descriptor_limit();
        let worker_count = Workers::<Worker>::count(options.workers)?;
        let account = options.user.as_deref().map(Account::find).transpose()?;

        // First what may need root. The routes' listeners come last, as in a handover.
        let taken = lifecycle.inherit(options.upgrade_socket.as_deref())?;
        let mut inherited: Vec<_> = taken.into_iter().map(|(listener, _)| listener).collect();
        let mut bind = |address| take_or_bind(&mut inherited, &address, SocketAccess::default());
        let metrics = options.metrics.clone().map(&mut bind).transpose()?;
        let upgrade = options.upgrade_socket.clone().map(Address::Unix).map(bind).transpose()?;
        let listeners = Listeners::default().renewed(&options, &mut inherited)?;
        let log = options.access_log.iter().filter(|path| *path != Path::new("-")).cloned();
        confine(account.as_ref(), &log.collect::<Vec<_>>(), &[], || Ok(()))?;

        let unrouted = PerWorker::new(worker_count);
        let counters = unrouted.clone();
        let workers = Workers::start(options.workers, move |reactor| {
            Ok(Worker::new(reactor, counters.clone()))
        })?;
        let (plan, handover, watches) = Default::default();
        let others = metrics.iter().chain(&upgrade).cloned().collect();
        let (own, backlog) = (options.clone(), Arc::clone(&lifecycle.backlog));
        let mut control =
            Self { workers, options: own, plan, listeners, others, handover, watches, backlog };
        control.reload(options)?;
        if let Some(listener) = metrics {
            let (address, plan) = (listener.address().clone(), Arc::clone(&control.plan));
            let render = move |page: &mut _| report::render(page, &current(&plan), &unrouted);
            lifecycle.serve_metrics(listener, render)?;
            say(format_args!("metrics on {address}"));
        }
        upgrade.map(|socket| lifecycle.take_over(socket, &control.handover)).transpose()?;
        Ok(control)
    }

    /// The log and the capture, kept open where their settings are the same.
    fn outputs(
        &self,
        options: &Options,
        old: &Plan,
    ) -> Result<(Option<Log>, Option<Capture>), Failure> {
        let log = match (log_settings(options), &old.log) {
            (same, Some(log)) if same == log_settings(&self.options) => Some(log.clone()),
            (Some((path, format)), _) => Some(Log::open(path.as_deref(), format, &self.backlog)?),
            (None, _) => None,
        };
        let capture = match (rotation(options), &old.capture) {
            (same, Some(capture)) if same == rotation(&self.options) => Some(capture.clone()),
            (rotation, _) => rotation.map(Capture::start).transpose()?,
        };
        Ok((log, capture))
    }

    fn announce(&self, old: &Plan, new: &Plan, listening: &[(Arc<Listener>, Arc<Frontend>)]) {
        for (listener, frontend) in listening {
            if old.generation == 0 || !self.listeners.open.contains_key(&frontend.address) {
                say(format_args!("relay listening on {}", listener.address()));
            }
        }
        for route in &old.routes {
            let kept = || new.route(&route.name).into_iter().flat_map(|route| route.backends());
            for gone in route.backends().filter(|old| !kept().any(|new| Arc::ptr_eq(old, new))) {
                let (label, open) = (&gone.label, gone.open.load(Relaxed));
                say(format_args!(
                    "route {}: backend {label} is removed; {open} connections drain",
                    route.name
                ));
            }
        }
    }
}

impl Daemon for Control {
    type Options = Options;

    /// Everything that can fail comes before the first change, so a failure leaves the old settings.
    fn reload(&mut self, mut options: Options) -> Result<(), Failure> {
        let old = current(&self.plan);
        check_marks(&options)?;
        let routes = routes(&options, &old, self.workers.len());
        let pairs = || options.route.iter().map(|route| &route.value).zip(&routes);
        let listeners = self.listeners.renewed(&options, &mut Vec::new())?;
        let tagged = |to: Frontend| (Arc::clone(&listeners.open[&to.address]), Arc::new(to));
        let listening: Vec<_> = Frontend::all(pairs()).into_iter().map(tagged).collect();
        let mut watches = Vec::new();
        for (options, route) in pairs() {
            watches.extend(route.watch(options)?);
        }
        watches.iter().for_each(Watch::settle);
        let descriptors = raise_descriptor_limit();
        let spoken_for = RESERVED + 4 * self.workers.len() + listening.len() + watches.len();
        let max_connections = connection_cap(&options, descriptors.saturating_sub(spoken_for));
        let (log, capture) = self.outputs(&options, &old)?;

        let generation = old.generation + 1;
        let plan =
            Arc::new(Plan { generation, routes, max_connections, descriptors, log, capture });
        self.workers.broadcast(|| Arc::clone(&plan));
        self.workers.listen(&listening);
        self.announce(&old, &plan, &listening);
        *self.plan.lock().unwrap_or_else(PoisonError::into_inner) = plan;
        let routed = listening.iter().map(|(listener, _)| listener);
        self.handover.set(self.others.iter().chain(routed).map(|listener| (listener, false)));
        self.listeners = listeners;
        let fixed = |it: &Options| {
            (it.workers, it.metrics.clone(), it.user.clone(), it.upgrade_socket.clone())
        };
        if fixed(&options) != fixed(&self.options) {
            say(
                "workers, metrics, user and upgrade-socket keep their old values (restart to change them)",
            );
            (options.workers, options.metrics, options.user, options.upgrade_socket) =
                fixed(&self.options);
        }
        (self.options, self.watches) = (options, watches);
        Ok(())
    }

    fn reopen_logs(&self) {
        current(&self.plan).log.iter().for_each(Log::reopen);
    }

    fn drain(self, signals: &mut Signals) {
        drop((self.listeners, self.others));
        say("draining; another signal stops at once");
        let timeout = self.options.drain_timeout.map_or(Duration::from_secs(30), |time| time.0);
        self.workers.drain(timeout, signals);
        current(&self.plan).capture.iter().for_each(Capture::finish);
    }
}

/// Fails where a start would, with no lasting effect.
pub fn check(options: &Options) -> Result<(), Failure> {
    Workers::<Worker>::count(options.workers)?;
    check_marks(options)?;
    options.user.as_deref().map(Account::find).transpose()?;
    for route in &options.route {
        plan::probe(route).and(route.socket_access().group())?;
    }
    let mut addresses: Vec<_> = options.metrics.iter().cloned().collect();
    for address in options.route.iter().flat_map(|route| &route.listen) {
        // Routes may share an address, but not with the metrics.
        if !addresses[usize::from(options.metrics.is_some())..].contains(address) {
            addresses.push(address.clone());
        }
    }
    Listener::check(&addresses)?;
    options.access_log.as_deref().map(Log::check).transpose()?;
    let Some(capture) = options.capture.as_ref().filter(|path| !path.exists()) else {
        return Ok(());
    };
    crate::base::machine::may_create(capture).map_err(|errno| {
        Failure::cannot(format_args!("capture to {}", capture.display()), errno)
            .remedy("name a file in a folder that exists and is writable")
    })
}

/// Builds the routes that follow `old`, and looks their names up.
pub fn routes(options: &Options, old: &Plan, workers: usize) -> Vec<Arc<Route>> {
    let routes = options.route.iter().map(|route| Arc::new(Route::new(route, old, workers)));
    routes.inspect(|route| route.resolve()).collect()
}

fn current(plan: &Mutex<Arc<Plan>>) -> Arc<Plan> {
    Arc::clone(&plan.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Every client needs a second descriptor for its backend, so only half may go to clients.
fn connection_cap(options: &Options, descriptors: usize) -> usize {
    let possible = (descriptors / 2).max(1);
    let wanted = options.max_connections.map_or(possible, Into::into);
    if wanted > possible {
        say(format_args!(
            "there are descriptors for only {possible} connections (raise ulimit -n)"
        ));
    }
    wanted.min(possible)
}

/// Finds a missing privilege now, and not at every connection.
fn check_marks(options: &Options) -> Result<(), Failure> {
    let try_on_a_socket = |action, key, set: &dyn Fn(OwnedFd) -> std::io::Result<()>| {
        let probe = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None);
        probe.map_err(Into::into).and_then(set).map_err(|error| {
            Failure::cannot(action, error)
                .remedy(format_args!("grant CAP_NET_ADMIN, or remove {key}"))
        })
    };
    if let Some(mark) = options.route.iter().find_map(|route| route.mark) {
        try_on_a_socket("mark connections", "mark", &|probe| socket::set_mark(probe, mark))?;
    }
    if options.route.iter().any(|route| route.keep_source) {
        try_on_a_socket("use clients' addresses", "keep-source", &socket::set_transparent)?;
    }
    Ok(())
}

fn log_settings(options: &Options) -> Option<(Option<PathBuf>, Format)> {
    let is_asked_for = options.access_log.is_some() || options.log_format.is_some();
    (is_asked_for || std::io::stderr().is_terminal())
        .then(|| (options.access_log.clone(), options.log_format.unwrap_or_default()))
}

fn rotation(options: &Options) -> Option<Rotation> {
    Some(Rotation {
        path: options.capture.clone()?,
        size: options.capture_size.map_or(256 << 20, |size| size.0),
        keep: options.capture_keep.map_or(3, Into::into),
    })
}
