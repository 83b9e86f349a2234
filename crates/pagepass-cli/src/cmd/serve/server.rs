//! The server as the main thread sees it: start-up, reloads and the drain. The work is done by a
//! [`Worker`] per core.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use super::context::Message;
use super::context::{Local, Pools};
use super::listeners::{Listeners, Role};
use super::options::Options;
use super::process::sandbox::Sandbox;
use super::root::Patience;
use super::settings::Settings;
use super::stats::{self, Stats};
use super::worker::Worker;
use super::{tls, warm};
use crate::base::config::Located;
use crate::base::failure::{Failure, reason, say};
use crate::base::machine::{OPENAT2_REMEDY, try_openat2};
use crate::daemon::log::{Backlog, Log};
use crate::daemon::metrics::{self, PerWorker};
use crate::daemon::reactor::{Signals, Workers, raise_descriptor_limit};
use crate::daemon::systemd::Supervisor;
use crate::daemon::upgrade::{Estate, Predecessor};
use crate::daemon::user::{self, Account};
use crate::net::{Address, Answering, Listener};

/// Settings that have passed every check that needs nothing bound or created.
pub struct Checked {
    pub options: Located<Options>,
    pub settings: Settings,
    pub plan: Option<tls::Plan>,
    pub account: Option<Account>,
    workers: usize,
}

pub struct Server {
    options: Located<Options>,
    settings: Arc<Settings>,
    listeners: Listeners,
    tls: tls::TlsState,
    sandbox: Sandbox,
    supervisor: Supervisor,
    estate: Estate,
    workers: Workers<Worker>,
    worker_count: usize,
    metrics: Option<Answering>,
    backlog: Arc<Backlog>,
}

impl Checked {
    /// `running` is the server, if this is a reload.
    pub fn new(options: Located<Options>, running: Option<&Server>) -> Result<Self, Failure> {
        let workers = match running {
            Some(server) => server.worker_count,
            None => Workers::<Worker>::count(options.workers)?,
        };
        let broker = running.and_then(|server| server.sandbox.broker());
        Ok(Self {
            settings: Settings::new(&options, workers, raise_descriptor_limit())?,
            plan: tls::Plan::new(&options, broker)?,
            account: options
                .user
                .as_deref()
                .filter(|_| running.is_none())
                .map(Account::find)
                .transpose()?,
            options,
            workers,
        })
    }
}

impl Server {
    pub fn start(
        checked: Checked,
        config: Option<&Path>,
        activated: Vec<Listener>,
    ) -> Result<Self, Failure> {
        let Checked { options, settings, plan, account, workers: worker_count } = checked;

        // First what may need root or the whole file system. None of it starts a thread.
        let taken = options.upgrade_socket.as_deref().map(Predecessor::call).transpose()?;
        let (predecessor, taken) = taken.flatten().unzip();
        let activated = activated.into_iter().map(|listener| (listener, true));
        let inherited = Listeners::inherited(activated.chain(taken.into_iter().flatten()));
        let listeners = inherited.renewed(&options)?;
        let (mut tls, supervisor) = (tls::TlsState::new(plan.as_ref())?, Supervisor::connect());
        let sandbox = confine(&options, config, account.as_ref())?;

        settings.sites.iter().try_for_each(|site| site.check_access())?;
        let backlog = Arc::default();
        let settings =
            complete(settings, &options, |port| tls.apply(plan, port), &listeners, &backlog)?;
        say_if_untuned(&settings);
        let (workers, metrics) =
            start_workers(worker_count, &settings, listeners.find(Role::Metrics), &backlog)?;
        workers.listen(&listeners.tagged());
        let estate = Estate::default();
        estate.set(listeners.all());
        listeners.find(Role::Upgrade).map(|security| estate.offer(security)).transpose()?;
        predecessor.into_iter().for_each(Predecessor::release);
        listeners.announce(&inherited, &describe(&settings));
        supervisor.ready();
        if !settings.warm.is_empty() {
            let settings = Arc::clone(&settings);
            std::thread::spawn(move || warm::run(&settings));
        }
        Ok(Self {
            options,
            settings,
            listeners,
            tls,
            sandbox,
            supervisor,
            estate,
            workers,
            worker_count,
            metrics,
            backlog,
        })
    }

    pub fn reopen_log(&self) {
        self.settings.log.iter().for_each(|(log, _)| log.reopen());
    }

    /// Nothing changes unless everything can.
    pub fn reload(
        &mut self,
        read: impl FnOnce() -> Result<Located<Options>, Failure>,
    ) -> Result<(), Failure> {
        self.supervisor.reloading();
        let result = read().and_then(|options| self.apply(options));
        self.supervisor.ready();
        result
    }

    fn apply(&mut self, options: Located<Options>) -> Result<(), Failure> {
        if let Some(key) = fixed_and_changed(&self.options, &options) {
            return Err(
                Failure::new(format_args!("{key} cannot change in a reload")).remedy("restart")
            );
        }
        self.sandbox.admit(&options, &self.options)?;
        let as_user = |failure: Failure| match &self.options.user {
            Some(user) => failure.remedy(format_args!("if {user} lacks the right, restart")),
            None => failure,
        };
        let Checked { options, settings, plan, .. } =
            Checked::new(options, Some(self)).map_err(as_user)?;
        let listeners = self.listeners.renewed(&options).map_err(as_user)?;
        let settings = complete(
            settings,
            &options,
            |port| self.tls.apply(plan, port),
            &listeners,
            &self.backlog,
        )
        .map_err(as_user)?;

        self.workers.broadcast(|| Message::Reload(Arc::clone(&settings)));
        self.workers.listen(&listeners.tagged());
        self.estate.set(listeners.all());
        listeners.announce(&self.listeners, &describe(&settings));
        (self.options, self.settings, self.listeners) = (options, settings, listeners);
        Ok(())
    }

    pub fn stop(self, signals: &mut Signals) {
        self.supervisor.stopping();
        self.metrics.into_iter().for_each(Answering::stop);
        drop(self.listeners);
        self.workers.drain(self.settings.timeouts.drain, signals);
        self.backlog.finish();
    }
}

/// Enters the sandbox and gives up root, as far as the settings ask.
fn confine(
    options: &Options,
    config: Option<&Path>,
    account: Option<&Account>,
) -> Result<Sandbox, Failure> {
    user::create_for(
        account,
        options.log_file().as_deref(),
        options.tls_writable_path().as_deref(),
    )?;
    let sandbox =
        (options.sandbox == Some(true)).then(|| Sandbox::enter(options, config)).transpose()?;
    account.map(Account::assume).transpose()?;
    Ok(sandbox.unwrap_or_default())
}

/// Adds what has effects: the log, and last the certificates, which are in use at once.
fn complete(
    settings: Settings,
    options: &Options,
    apply_tls: impl FnOnce(Option<u16>) -> Result<Option<tls::Https>, Failure>,
    listeners: &Listeners,
    backlog: &Arc<Backlog>,
) -> Result<Arc<Settings>, Failure> {
    let format = options.log_format.unwrap_or_default();
    let log = options
        .log_path()
        .map(|path| Log::open(Some(&path), format.into(), backlog))
        .transpose()?;
    let https = apply_tls(listeners.https_port())?;
    Ok(Arc::new(Settings { log: log.map(|log| (log, format)), https, ..settings }))
}

fn start_workers(
    count: usize,
    settings: &Arc<Settings>,
    metrics: Option<Arc<Listener>>,
    backlog: &Arc<Backlog>,
) -> Result<(Workers<Worker>, Option<Answering>), Failure> {
    let (stats, pools) = (PerWorker::<Stats>::new(count), Pools::new(count));
    let workers = Workers::start(NonZeroUsize::new(count), {
        let (settings, stats) = (Arc::clone(settings), stats.clone());
        move |reactor| {
            let local =
                Local::new(Arc::clone(&settings), stats.handle(reactor.index()), pools.clone());
            Ok(Worker::new(reactor, local))
        }
    })?;
    let Some(listener) = metrics else { return Ok((workers, None)) };
    match listener.address() {
        Address::Tcp(address) => say(format_args!("metrics at http://{address}/metrics")),
        other => say(format_args!("metrics at {other}")),
    }
    let backlog = Arc::clone(backlog);
    let answering = metrics::serve(listener, move |page| {
        stats::render(&stats, count, page);
        backlog.render(page);
    })?;
    Ok((workers, Some(answering)))
}

/// Says where the file cache is off though nobody asked for that. It costs many times the CPU.
fn say_if_untuned(settings: &Settings) {
    if settings.cache.bytes == 0 {
        return;
    }
    let inotify = rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::CLOEXEC);
    for (call, failed, remedy) in [
        ("openat2", try_openat2().err(), OPENAT2_REMEDY),
        ("inotify", inotify.err(), "raise fs.inotify.max_user_instances"),
    ] {
        if let Some(why) = failed.map(|errno| reason(&errno.into())) {
            return say(format_args!(
                "the file cache is off, because {call} fails: {why} ({remedy})"
            ));
        }
    }
    for root in settings.sites.iter().map(|site| &site.root) {
        // A rename or a mount elsewhere can spoil one try.
        let is_at_hand = |_| root.open(Patience::Wait).and(root.open(Patience::Never)).is_ok();
        if !(0..3).any(is_at_hand) {
            let (path, why) = (root.path.display(), "a file system that may be remote");
            say(format_args!("the file cache is off for {path}: the way there crosses {why}"));
        }
    }
}

/// A setting that only a start can put into effect, if the two differ in one.
fn fixed_and_changed(old: &Options, new: &Options) -> Option<&'static str> {
    let changes = [
        ("workers", old.workers != new.workers),
        ("metrics", old.metrics != new.metrics),
        ("user", old.user != new.user),
        ("sandbox", old.sandbox != new.sandbox),
        ("upgrade-socket", old.upgrade_socket != new.upgrade_socket),
    ];
    changes.into_iter().find_map(|(key, changed)| changed.then_some(key))
}

fn describe(settings: &Settings) -> String {
    match &settings.sites.iter().collect::<Vec<_>>()[..] {
        [only] => only.root.path.display().to_string(),
        sites => format!("{} sites", sites.len()),
    }
}
