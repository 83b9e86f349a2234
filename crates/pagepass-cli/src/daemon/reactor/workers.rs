use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::mailbox::Letter;
use super::turn::Loop;
use super::{Mailbox, Reactor, Service, Signals};
use crate::base::failure::{Failure, say};
use crate::net::Listener;

/// Each worker needs a few descriptors and an inotify instance; no machine has more cores.
const MOST_WORKERS: usize = 1024;

/// The worker threads, as the main thread sees them.
pub struct Workers<S: Service> {
    team: Arc<[Seat<S>]>,
    threads: Vec<JoinHandle<()>>,
}

/// What the other threads know of a worker, on cache lines of its own.
#[repr(align(128))]
pub(super) struct Seat<S: Service> {
    pub mailbox: Mailbox<S>,
    /// Written only by the worker itself.
    pub connections: AtomicUsize,
    /// Connections waiting in the mailbox.
    pub incoming: AtomicUsize,
    pub draining: AtomicBool,
}

impl<S: Service> Seat<S> {
    pub fn open(&self) -> usize {
        // In this order, a connection that moves from one count to the other is never missed.
        self.incoming.load(Acquire) + self.connections.load(Acquire)
    }
}

impl<S: Service> Workers<S> {
    /// Starts `count` workers, or one for each core that the affinity mask and the cgroup allow.
    /// `build` runs on each worker's own thread, so a service need not be `Send`.
    pub fn start(
        count: Option<NonZeroUsize>,
        build: impl Fn(&mut Reactor<S>) -> io::Result<S> + Send + Sync + 'static,
    ) -> Result<Self, Failure> {
        Self::spawn(Self::count(count)?, Arc::new(build)).map_err(|error| {
            Failure::cannot("start the workers", error)
                .remedy("lower --workers, or raise ulimit -n")
        })
    }

    /// How many workers [`start`](Self::start) would start.
    pub fn count(asked: Option<NonZeroUsize>) -> Result<usize, Failure> {
        match asked.map_or_else(crate::base::machine::cores, NonZeroUsize::get) {
            count @ ..=MOST_WORKERS => Ok(count),
            count => Err(Failure::usage(format_args!("{count} workers are too many"))
                .remedy(format_args!("the limit is {MOST_WORKERS}"))),
        }
    }

    fn spawn(
        count: usize,
        build: Arc<impl Fn(&mut Reactor<S>) -> io::Result<S> + Send + Sync + 'static>,
    ) -> io::Result<Self> {
        let seat = |mailbox| Seat {
            mailbox,
            connections: 0.into(),
            incoming: 0.into(),
            draining: false.into(),
        };
        let team = (0..count).map(|_| Mailbox::new().map(seat)).collect::<io::Result<_>>()?;
        let mut workers = Self { team, threads: Vec::new() };
        for index in 0..count {
            let (team, build) = (Arc::clone(&workers.team), Arc::clone(&build));
            let (report, started) = mpsc::channel();
            let thread = std::thread::Builder::new().name(format!("worker-{index}"));
            workers.threads.push(thread.spawn(move || match Loop::new(index, team, &*build) {
                Ok(worker) => {
                    drop((report, build));
                    worker.run();
                }
                Err(error) => drop(report.send(error)),
            })?);
            if let Ok(error) = started.recv() {
                return Err(error);
            }
        }
        Ok(workers)
    }

    /// Makes these the listeners of every worker, in place of any before. A listener closes when
    /// its last `Arc` goes.
    pub fn listen(&self, listeners: &[(Arc<Listener>, S::Tag)]) {
        self.post(|| Letter::Listen(listeners.to_vec()));
    }

    /// Sends each worker a message.
    pub fn broadcast(&self, mut message: impl FnMut() -> S::Message) {
        self.post(|| Letter::Message(message()));
    }

    /// Stops accepting and waits for the open connections to end, for `timeout` at most or until
    /// a second stop signal. The services are then dropped. Drop your own listeners first, or new
    /// clients will queue on them.
    pub fn drain(self, timeout: Duration, signals: &mut Signals) {
        self.post(|| Letter::Drain);
        let start = Instant::now();
        loop {
            let accepting = self.team.iter().any(|seat| !seat.draining.load(Acquire));
            let open: usize = self.team.iter().map(Seat::open).sum();
            if !accepting && open == 0 {
                return;
            }
            if start.elapsed() >= timeout || signals.stop_requested() {
                return say(format_args!("stopping with {open} connections unfinished"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn post(&self, mut letter: impl FnMut() -> Letter<S>) {
        self.team.iter().for_each(|seat| seat.mailbox.post(letter()));
    }
}

impl<S: Service> Drop for Workers<S> {
    fn drop(&mut self) {
        self.post(|| Letter::Stop);
        for thread in self.threads.drain(..) {
            // A panic has printed itself already.
            let _ = thread.join();
        }
    }
}

/// Raises the soft limit on descriptors to the hard one, and returns it.
pub fn raise_descriptor_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this is refused, the old limit is the one returned.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}
