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

use super::{Backend, Health, Upstream};
use crate::base::failure::{Failure, reason, say};
use crate::daemon::socket;
use crate::net::Endpoint;

/// A name that has never resolved is tried at least this often.
const UNRESOLVED_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps a thread going until it is dropped.
pub struct Watch {
    _stop: Sender<()>,
}

/// What a [`Watch`] does, and how often.
#[derive(Clone)]
pub struct Checks {
    pub resolve_interval: Duration,
    pub health: Option<Health>,
    pub health_interval: Duration,
    /// The checks in a row that take a backend down or bring it back.
    pub threshold: u32,
    /// Sent before each check, such as a PROXY header.
    pub preamble: Vec<u8>,
}

impl Watch {
    /// `None` if `backend` has neither a name nor a health check.
    pub fn start(
        upstream: &Arc<Upstream>,
        backend: &Arc<Backend>,
        checks: Checks,
    ) -> Result<Option<Self>, Failure> {
        let is_name = matches!(&backend.endpoint, Endpoint::Tcp { host, .. } if host.parse::<IpAddr>().is_err());
        if !is_name && checks.health.is_none() {
            return Ok(None);
        }
        let (upstream, backend) = (Arc::clone(upstream), Arc::clone(backend));
        let watcher = Watcher { upstream, backend, checks, is_name, dissent: 0 };
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("watch".into());
        let started = thread.spawn(move || watcher.run(&stopped));
        started.map_err(|error| Failure::cannot("start a thread", error))?;
        Ok(Some(Self { _stop: stop }))
    }
}

struct Watcher {
    upstream: Arc<Upstream>,
    backend: Arc<Backend>,
    checks: Checks,
    is_name: bool,
    /// Checks in a row that contradict the backend's state.
    dissent: u32,
}

impl Watcher {
    fn run(mut self, stopped: &Receiver<()>) {
        let mut next_check = self.checks.health.as_ref().map(|_| Instant::now());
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
                next_check = Some(Instant::now() + self.checks.health_interval);
            }
        }
    }

    fn next_lookup(&self) -> Option<Instant> {
        let longest =
            if self.backend.addresses().is_empty() { UNRESOLVED_INTERVAL } else { Duration::MAX };
        self.is_name.then(|| Instant::now() + self.checks.resolve_interval.min(longest))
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
        if self.dissent < self.checks.threshold {
            return;
        }
        self.dissent = 0;
        self.backend.healthy.store(result.is_ok(), Relaxed);
        self.upstream.queue.wake_first();
        let state =
            result.map_or_else(|error| format!("down: {}", reason(&error)), |()| "up".into());
        say(format_args!("{}: backend {} is {state}", self.upstream.name, self.backend.label));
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
        let deadline = Instant::now() + self.upstream.connect_timeout;
        let mut stream = File::from(socket::connect(address, self.upstream.mark)?);
        wait(&stream, PollFlags::OUT, deadline)?;
        sockopt::socket_error(&stream)??;
        stream.write_all(&self.checks.preamble)?;
        let Some(Health::Http(path)) = &self.checks.health else { return Ok(()) };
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
