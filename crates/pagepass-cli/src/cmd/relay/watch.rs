//! Name look-ups and health checks. Both block, so each backend that needs them has a thread, and
//! one that hangs delays nothing else.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SocketAddrAny, sockopt};

use super::backend::Backend;
use super::options::RouteOptions;
use super::plan::{Route, period};
use super::socket;
use super::values::{Health, ProxyVersion};
use crate::base::failure::{Failure, reason, say};
use crate::net::Endpoint;

/// A name that has never resolved is tried at least this often.
const UNRESOLVED_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps a thread going until it is dropped.
pub struct Watch {
    _stop: Sender<()>,
}

/// Looks up the names of a route that have no address yet. One that fails is only a warning: its
/// host may come up later.
pub fn resolve(route: &Route) {
    let mirror = route.mirror.iter().map(|mirror| &mirror.to);
    for backend in route.backends().chain(mirror).filter(|backend| backend.addresses().is_empty()) {
        if let Err(error) = backend.resolve() {
            say(Failure::cannot(format_args!("resolve {}", backend.label), error)
                .remedy("check the name; it is looked up again while the relay runs"));
        }
    }
}

/// Starts the threads that `route` needs.
pub fn start(route: &Arc<Route>, options: &RouteOptions) -> Result<Vec<Watch>, Failure> {
    let backends = route.backends().map(|backend| (backend, options.health.clone()));
    let mut watches = Vec::new();
    for (backend, health) in backends.chain(route.mirror.iter().map(|mirror| (&mirror.to, None))) {
        let is_name = matches!(&backend.endpoint, Endpoint::Tcp { host, .. } if host.parse::<IpAddr>().is_err());
        if !is_name && health.is_none() {
            continue;
        }
        let watcher = Watcher {
            route: Arc::clone(route),
            backend: Arc::clone(backend),
            resolve_interval: is_name.then(|| period(options.resolve_interval, 10)),
            health,
            health_interval: period(options.health_interval, 2),
            threshold: options.health_threshold.map_or(2, Into::into),
            dissent: 0,
        };
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("watch".into());
        thread
            .spawn(move || watcher.run(&stopped))
            .map_err(|e| Failure::cannot("start a thread", e))?;
        watches.push(Watch { _stop: stop });
    }
    Ok(watches)
}

struct Watcher {
    route: Arc<Route>,
    backend: Arc<Backend>,
    resolve_interval: Option<Duration>,
    health: Option<Health>,
    health_interval: Duration,
    threshold: u32,
    /// Checks in a row that contradict the backend's state.
    dissent: u32,
}

impl Watcher {
    fn run(mut self, stopped: &Receiver<()>) {
        let mut next_check = self.health.as_ref().map(|_| Instant::now());
        let mut next_lookup = self.next_lookup();
        while let Some(next) = next_check.into_iter().chain(next_lookup).min() {
            let pause = next.saturating_duration_since(Instant::now());
            if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            if next_lookup == Some(next) {
                // A resolver that is down does not take the backend with it.
                let _ = self.backend.resolve();
                next_lookup = self.next_lookup();
            } else {
                self.judge(self.check());
                next_check = Some(Instant::now() + self.health_interval);
            }
        }
    }

    fn next_lookup(&self) -> Option<Instant> {
        let longest =
            if self.backend.addresses().is_empty() { UNRESOLVED_INTERVAL } else { Duration::MAX };
        self.resolve_interval.map(|interval| Instant::now() + interval.min(longest))
    }

    fn judge(&mut self, result: io::Result<()>) {
        // Our own lack of descriptors says nothing about the backend.
        if result
            .as_ref()
            .is_err_and(|error| Errno::from_io_error(error).is_some_and(socket::is_shortage))
        {
            return;
        }
        let agrees = result.is_ok() == self.backend.healthy.load(Relaxed);
        self.dissent = if agrees { 0 } else { self.dissent + 1 };
        if self.dissent < self.threshold {
            return;
        }
        self.dissent = 0;
        self.backend.healthy.store(result.is_ok(), Relaxed);
        self.route.queue.wake_first();
        let state =
            result.map_or_else(|error| format!("down: {}", reason(&error)), |()| "up".into());
        say(format_args!("route {}: backend {} is {state}", self.route.name, self.backend.label));
    }

    fn check(&self) -> io::Result<()> {
        let mut result = Err(io::Error::other("its name does not resolve"));
        for address in self.backend.addresses().iter() {
            result = self.probe(address);
            if result.is_ok() {
                self.backend.prefer(address);
                break;
            }
        }
        result
    }

    fn probe(&self, address: &SocketAddrAny) -> io::Result<()> {
        let deadline = Instant::now() + self.route.timeouts.connect;
        let mut stream = File::from(socket::connect(address, self.route.mark)?);
        wait(&stream, PollFlags::OUT, deadline)?;
        sockopt::socket_error(&stream)??;
        stream.write_all(&ProxyVersion::header(self.route.send_proxy, None))?;
        let Some(Health::Http(path)) = &self.health else { return Ok(()) };
        let host = match self.backend.endpoint {
            Endpoint::Tcp { .. } => &self.backend.label,
            Endpoint::Unix(_) => "localhost",
        };
        let fields = format!("Host: {host}\r\nUser-Agent: pagepass\r\nConnection: close\r\n");
        stream.write_all(format!("GET {path} HTTP/1.1\r\n{fields}\r\n").as_bytes())?;
        match read_status(&mut stream, deadline)? {
            200..400 => Ok(()),
            status => Err(io::Error::other(format!("{path} gave status {status}"))),
        }
    }
}

fn read_status(stream: &mut File, deadline: Instant) -> io::Result<u16> {
    let (mut reply, mut len) = (vec![0; 16 << 10], 0);
    loop {
        wait(stream, PollFlags::IN, deadline)?;
        let read = stream.read(&mut reply[len..])?;
        len += read;
        // Only the status line matters, and it is parsed before the fields find no room.
        let mut response = httparse::Response::new(&mut []);
        let parsed = response.parse(&reply[..len]);
        match response.code {
            Some(status) => return Ok(status),
            None if read == 0 || parsed.is_err() => {
                return Err(io::Error::other("it gave no HTTP reply"));
            }
            None => {}
        }
    }
}

fn wait(stream: &File, flags: PollFlags, deadline: Instant) -> io::Result<()> {
    let left = || deadline.saturating_duration_since(Instant::now()).try_into().ok();
    match retry_on_intr(|| poll(&mut [PollFd::new(stream, flags)], left().as_ref()))? {
        0 => Err(Errno::TIMEDOUT.into()),
        _ => Ok(()),
    }
}
