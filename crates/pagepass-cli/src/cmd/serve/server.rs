//! The server as the main thread sees it: start-up, reloads and the drain. The work is done by a
//! [`Worker`] per core.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use super::access_log::Layout;
use super::context::{Local, Message, Pools};
use super::listeners::{Listeners, Role};
use super::options::Options;
use super::process::sandbox::Sandbox;
use super::root::Patience;
use super::settings::Settings;
use super::stats::Stats;
use super::store::Store;
use super::worker::Worker;
use super::{metrics, tls, warm};
use crate::base::config::Located;
use crate::base::failure::{Failure, reason, say};
use crate::base::machine::{OPENAT2_REMEDY, try_openat2};
use crate::base::units::Size;
use crate::daemon::lifecycle::{Account, Daemon, Handover, Lifecycle, confine};
use crate::daemon::log::{Backlog, Log, errors};
use crate::daemon::metrics::PerWorker;
use crate::daemon::reactor::{Signals, Workers, raise_descriptor_limit};
use crate::daemon::upstream::Watch;
use crate::fs::scratch::scratch_file;
use crate::net::{Address, Listener};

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
    /// Shared with the metrics' thread.
    settings: Arc<Mutex<Arc<Settings>>>,
    error_log: Log,
    /// The look-ups and health checks.
    watches: Vec<Watch>,
    listeners: Listeners,
    tls: tls::TlsState,
    sandbox: Sandbox,
    handover: Handover,
    workers: Workers<Worker>,
    backlog: Arc<Backlog>,
}

impl Checked {
    /// `running` is the server, if this is a reload.
    pub fn new(options: Located<Options>, running: Option<&Server>) -> Result<Self, Failure> {
        let workers = match running {
            Some(server) => server.workers.len(),
            None => Workers::<Worker>::count(options.workers)?,
        };
        let broker = running.and_then(|server| server.sandbox.broker());
        let former = running.map(|server| current(&server.settings));
        Ok(Self {
            settings: Settings::new(
                &options,
                workers,
                raise_descriptor_limit(),
                former.as_deref(),
            )?,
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
        lifecycle: &mut Lifecycle,
    ) -> Result<Self, Failure> {
        let Checked { options, mut settings, plan, account, workers: worker_count } = checked;

        // First what may need root or the whole file system. None of it starts a thread.
        let taken = lifecycle.inherit(options.upgrade_socket.as_deref())?;
        let activated = activated.into_iter().map(|listener| (listener, true));
        let inherited = Listeners::inherited(activated.chain(taken));
        let listeners = inherited.renewed(&options)?;
        let mut tls = tls::TlsState::new(plan.as_ref())?;
        let logs = options.log_files();
        let state: Vec<_> =
            options.tls_writable_path().into_iter().chain(options.store.clone()).collect();
        let sandbox = confine(account.as_ref(), &logs, &state, || match options.sandbox {
            Some(true) => Sandbox::enter(&options, config),
            _ => Ok(Sandbox::default()),
        })?;

        settings.sites.with_roots().try_for_each(|site| site.check_access())?;
        check_spool(&options)?;
        options.etag.unwrap_or_default().choose();
        let backlog = Arc::clone(&lifecycle.backlog);
        let (error_log, watches) = (open_error_log(&options, &backlog)?, watch(&settings)?);
        errors::send_to(&error_log);
        settings.store = open_store(&options, &settings, worker_count)?;
        let settings =
            complete(settings, &options, |port| tls.apply(plan, port), &listeners, &backlog)?;
        say_if_untuned(&settings);
        let shared = Arc::new(Mutex::new(Arc::clone(&settings)));
        let workers = start_workers(worker_count, &shared, &listeners, lifecycle)?;
        workers.listen(&listeners.tagged());
        let handover = Handover::default();
        handover.set(listeners.all());
        if let Some(socket) = listeners.find(Role::Upgrade) {
            lifecycle.take_over(socket, &handover)?;
        }
        listeners.announce(&inherited, &describe(&settings));
        if !settings.warm.is_empty() {
            let settings = Arc::clone(&settings);
            std::thread::spawn(move || warm::run(&settings));
        }
        Ok(Self {
            options,
            settings: shared,
            error_log,
            watches,
            listeners,
            tls,
            sandbox,
            handover,
            workers,
            backlog,
        })
    }
}

impl Daemon for Server {
    type Options = Located<Options>;

    fn reopen_logs(&self) {
        current(&self.settings).log.iter().for_each(|(log, _)| log.reopen());
        self.error_log.reopen();
    }

    fn reload(&mut self, options: Located<Options>) -> Result<(), Failure> {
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
        check_spool(&options).map_err(as_user)?;
        let error_log = open_error_log(&options, &self.backlog).map_err(as_user)?;
        let watches = watch(&settings)?;
        let settings = complete(
            settings,
            &options,
            |port| self.tls.apply(plan, port),
            &listeners,
            &self.backlog,
        )
        .map_err(as_user)?;

        settings.store.iter().for_each(|store| store.set_size(options.store_size.map(|it| it.0)));
        self.workers.broadcast(|| Message::Reload(Arc::clone(&settings)));
        self.workers.listen(&listeners.tagged());
        self.handover.set(listeners.all());
        listeners.announce(&self.listeners, &describe(&settings));
        errors::send_to(&error_log);
        *self.settings.lock().unwrap_or_else(PoisonError::into_inner) = settings;
        (self.options, self.listeners) = (options, listeners);
        (self.error_log, self.watches) = (error_log, watches);
        Ok(())
    }

    fn drain(self, signals: &mut Signals) {
        drop(self.listeners);
        let settings = current(&self.settings);
        super::live::drain();
        self.workers.drain(settings.timeouts.drain, signals);
        settings.store.iter().for_each(|store| store.flush());
    }
}

fn current(settings: &Mutex<Arc<Settings>>) -> Arc<Settings> {
    Arc::clone(&settings.lock().unwrap_or_else(PoisonError::into_inner))
}

fn open_error_log(options: &Options, backlog: &Arc<Backlog>) -> Result<Log, Failure> {
    let is_off = |path: &Path| path == Path::new("off");
    let path =
        options.error_log.as_deref().map(|it| if is_off(it) { Path::new("/dev/null") } else { it });
    Log::open(path, options.log_format.unwrap_or_default().into(), backlog)
}

fn open_store(
    options: &Options,
    settings: &Settings,
    workers: usize,
) -> Result<Option<&'static Store>, Failure> {
    let Some(path) = &options.store else { return Ok(None) };
    let (size, cache) = (options.store_size.map(|size| size.0), settings.cache);
    let store = Store::open(path, size, cache.bytes, cache.descriptors * workers / 2)?;
    say(format_args!("storing up to {} in {}", Size(store.size()), path.display()));
    Ok(Some(store))
}

fn watch(settings: &Settings) -> Result<Vec<Watch>, Failure> {
    let mut watches = Vec::new();
    for site in settings.sites.all() {
        watches.extend(site.proxy.as_ref().map_or(Ok(Vec::new()), |proxy| proxy.watch())?);
        watches.extend(site.auth.as_ref().map_or(Ok(Vec::new()), |auth| auth.watch())?);
    }
    Ok(watches)
}

/// A folder that was named must work. If the usual one does not, the gateway does without.
pub fn check_spool(options: &Options) -> Result<(), Failure> {
    let Some(folder) = options.spool_folder() else { return Ok(()) };
    let Err(error) = scratch_file(&folder) else { return Ok(()) };
    let failure = Failure::cannot(format_args!("spool bodies in {}", folder.display()), error)
        .remedy("name a writable folder with spool-dir, or set spool-size to 0");
    if options.spool_dir.is_some() {
        return Err(failure);
    }
    say(format_args!("{failure}; slow clients will hold their upstreams"));
    Ok(())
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
    Ok(Arc::new(Settings {
        log: log.map(|log| (log, Layout::new(format, &options.log_fields))),
        https,
        ..settings
    }))
}

fn start_workers(
    count: usize,
    settings: &Arc<Mutex<Arc<Settings>>>,
    listeners: &Listeners,
    lifecycle: &mut Lifecycle,
) -> Result<Workers<Worker>, Failure> {
    let (stats, pools) = (PerWorker::<Stats>::new(count), Pools::new(count));
    let workers = Workers::start(NonZeroUsize::new(count), {
        let (settings, stats) = (Arc::clone(settings), stats.clone());
        move |reactor| {
            let local =
                Local::new(current(&settings), stats.handle(reactor.index()), pools.clone());
            Ok(Worker::new(reactor, local))
        }
    })?;
    let Some(listener) = listeners.find(Role::Metrics) else { return Ok(workers) };
    match listener.address() {
        Address::Tcp(address) => say(format_args!("metrics at http://{address}/metrics")),
        other => say(format_args!("metrics at {other}")),
    }
    let settings = Arc::clone(settings);
    lifecycle.serve_metrics(listener, move |page| {
        metrics::render(&current(&settings), &stats, count, page)
    })?;
    Ok(workers)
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
        ("store", old.store != new.store),
        ("user", old.user != new.user),
        ("sandbox", old.sandbox != new.sandbox),
        ("etag", old.etag.unwrap_or_default() != new.etag.unwrap_or_default()),
        ("socket-mode", old.socket_mode != new.socket_mode),
        ("socket-group", old.socket_group != new.socket_group),
        ("upgrade-socket", old.upgrade_socket != new.upgrade_socket),
    ];
    changes.into_iter().find_map(|(key, changed)| changed.then_some(key))
}

fn describe(settings: &Settings) -> String {
    match &settings.sites.all().collect::<Vec<_>>()[..] {
        [only] if !only.serves_files => "1 site".into(),
        [only] => only.root.path.display().to_string(),
        sites => format!("{} sites", sites.len()),
    }
}
