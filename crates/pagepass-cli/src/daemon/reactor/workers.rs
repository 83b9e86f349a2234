use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::mailbox::{Command, WorkerState};
use super::turn::Loop;
use super::{Mailbox, ReactorOf, Service, Signals};
use crate::base::failure::{Failure, say};
use crate::net::Listener;

/// Each worker needs a few descriptors and an inotify instance; no machine has more cores.
const MOST_WORKERS: usize = 1024;

/// The worker threads, as the main thread sees them.
pub struct Workers<S: Service> {
    states: Arc<[WorkerState<S::Message, S::Tag>]>,
    threads: Vec<JoinHandle<()>>,
}

impl<S: Service> Workers<S> {
    /// Starts `count` workers, or one for each core that the affinity mask and the cgroup allow.
    /// `build` runs on each worker's own thread, so a service need not be `Send`.
    pub fn start(
        count: Option<NonZeroUsize>,
        build: impl Fn(&mut ReactorOf<S>) -> io::Result<S> + Send + Sync + 'static,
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
        build: Arc<impl Fn(&mut ReactorOf<S>) -> io::Result<S> + Send + Sync + 'static>,
    ) -> io::Result<Self> {
        let state = |mailbox| WorkerState {
            mailbox,
            connections: 0.into(),
            incoming: 0.into(),
            draining: false.into(),
        };
        let states = (0..count).map(|_| Mailbox::new().map(state)).collect::<io::Result<_>>()?;
        let mut workers = Self { states, threads: Vec::new() };
        for index in 0..count {
            let (states, build) = (Arc::clone(&workers.states), Arc::clone(&build));
            let (report, started) = mpsc::channel();
            let thread = std::thread::Builder::new().name(format!("worker-{index}"));
            workers.threads.push(thread.spawn(move || {
                match Loop::new(index, states, &*build) {
                    Ok(worker) => {
                        drop((report, build));
                        worker.run();
                    }
                    Err(error) => drop(report.send(error)),
                }
            })?);
            if let Ok(error) = started.recv() {
                return Err(error);
            }
        }
        Ok(workers)
    }

    pub fn len(&self) -> usize {
        self.states.len()
    }

    /// Makes these the listeners of every worker, in place of any before. A listener closes when
    /// its last `Arc` goes.
    pub fn listen(&self, listeners: &[(Arc<Listener>, S::Tag)]) {
        self.post(|| Command::Listen(listeners.to_vec()));
    }

    /// Sends each worker a message.
    pub fn broadcast(&self, mut message: impl FnMut() -> S::Message) {
        self.post(|| Command::Message(message()));
    }

    /// Stops accepting and waits for the open connections to end, for `timeout` at most or until
    /// a second stop signal. The services are then dropped. Drop your own listeners first, or new
    /// clients will queue on them.
    pub fn drain(self, timeout: Duration, signals: &mut Signals) {
        self.post(|| Command::Drain);
        let start = Instant::now();
        loop {
            let accepting = self.states.iter().any(|state| !state.draining.load(Acquire));
            let open: usize = self.states.iter().map(WorkerState::open).sum();
            if !accepting && open == 0 {
                return;
            }
            if start.elapsed() >= timeout || signals.stop_requested() {
                return say(format_args!("stopping with {open} connections unfinished"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn post(&self, mut command: impl FnMut() -> Command<S::Message, S::Tag>) {
        self.states.iter().for_each(|state| state.mailbox.post(command()));
    }
}

impl<S: Service> Drop for Workers<S> {
    fn drop(&mut self) {
        self.post(|| Command::Stop);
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
