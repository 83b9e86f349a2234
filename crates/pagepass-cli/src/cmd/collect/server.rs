//! Accepts followers and consumers, and gives each a thread: nearly all that a connection does waits for a disk.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::feed::Feed;
use super::session::{End, Session};
use super::store::Store;
use super::stream::Owner;
use crate::base::failure::{Failure, say};
use crate::net::wire::logs::{Request, check_host};
use crate::net::wire::tail::Subscription;
use crate::net::wire::{self, Channel, Connection, Error, Job, Reader, Writer};
use crate::net::{AcceptThread, Listener, accept_each};

/// The most connections that may be in their handshake. Others wait in the backlog meanwhile.
const MAX_HANDSHAKES: u64 = 256;
/// The pause when there is no room for another connection.
const REST: Duration = Duration::from_millis(50);
/// Anyone can fail a handshake, so that is logged at most this often.
const COMPLAIN_EVERY: Duration = Duration::from_secs(1);

/// What a peer says first.
enum Greeting {
    Follower { id: u64, host: Vec<u8> },
    Consumer(Subscription),
}

pub struct Server {
    pub store: Store,
    pub settings: wire::Settings,
    pub max_followers: u64,
    pub max_consumers: u64,
    pub complained_at: Mutex<Option<Instant>>,
}

impl Server {
    /// Starts to accept, and returns.
    pub fn listen(&'static self, listener: Listener) -> Result<AcceptThread, Failure> {
        let (mut connections, handshakes) = (0, &self.store.counts.handshakes);
        accept_each("accept", listener, move |accepted| {
            let started = accepted.and_then(|(socket, peer)| {
                rustix::io::ioctl_fionbio(&socket, true)?;
                connections += 1;
                handshakes.fetch_add(1, Relaxed);
                let thread = thread::Builder::new().name("follower".into());
                let started = thread.spawn(move || self.serve(socket, peer, connections));
                started.inspect_err(|_| _ = handshakes.fetch_sub(1, Relaxed))
            });
            if let Err(error) = started {
                self.complain(Failure::cannot("take a connection", error));
                thread::sleep(REST);
            }
            while handshakes.load(Relaxed) >= MAX_HANDSHAKES {
                thread::sleep(REST);
            }
            ControlFlow::Continue(())
        })
    }

    fn serve(&self, socket: OwnedFd, peer: Option<SocketAddr>, number: u64) {
        let peer = peer.map_or("a Unix socket".to_owned(), |peer| peer.to_string());
        let greeted = self.greet(socket);
        self.store.counts.handshakes.fetch_sub(1, Relaxed);
        let (mut connection, follower, host) = match greeted {
            Ok((connection, Greeting::Follower { id, host })) => (connection, id, host),
            Ok((connection, Greeting::Consumer(asked))) => {
                return self.feed(connection, asked, &peer);
            }
            // A health check, or a port scan.
            Err(Error::Closed) => return,
            Err(error) => {
                self.store.counts.refused.fetch_add(1, Relaxed);
                return self.complain(format_args!("refused {peer}: {error}"));
            }
        };
        let is_full = self.store.counts.followers.fetch_add(1, Relaxed) >= self.max_followers;
        let end = match check_host(&host) {
            Err(why) => Failure::new(why).into(),
            Ok(_) if is_full => Failure::new("too many followers (raise --max-followers)").into(),
            Ok(host) => {
                say(format_args!(
                    "{host} connected from {peer} ({})",
                    connection.writer.protection()
                ));
                let owner = Owner { follower, connection: number };
                Session::new(&self.store, &self.store.counts, &mut connection, host, owner).run()
            }
        };
        self.store.counts.followers.fetch_sub(1, Relaxed);
        self.part(connection, &format!("{} from {peer}", host.escape_ascii()), end);
    }

    fn feed(&self, mut connection: Connection, subscription: Subscription, peer: &str) {
        let counts = &self.store.counts;
        let result = if counts.consumers.fetch_add(1, Relaxed) >= self.max_consumers {
            Err(Failure::new("too many consumers (raise --max-consumers)").into())
        } else {
            say(format_args!(
                "a consumer connected from {peer} ({})",
                connection.writer.protection()
            ));
            Feed::serve(&self.store, counts, &mut connection, subscription)
        };
        counts.consumers.fetch_sub(1, Relaxed);
        let end = result.err().unwrap_or(End::Wire(Error::Closed));
        self.part(connection, &format!("the consumer from {peer}"), end);
    }

    /// The handshake, and the first frame.
    fn greet(&self, socket: OwnedFd) -> Result<(Connection, Greeting), Error> {
        let mut connection = self.settings.accept(Channel::socket(socket)?)?;
        connection.reader.set_timeout(self.settings.timeout);
        if connection.job == Job::Tail {
            let subscription = Subscription::receive(&mut connection.reader)?;
            return Ok((connection, Greeting::Consumer(subscription)));
        }
        let frame = connection.reader.frame()?;
        connection.reader.set_timeout(None);
        let Request::Hello { follower, host } = Request::parse(&frame)? else {
            return Err(Error::Malformed);
        };
        let host = host[..host.len().min(256)].to_vec();
        Ok((connection, Greeting::Follower { id: follower, host }))
    }

    fn part(&self, connection: Connection, who: &str, end: End) {
        let Connection { reader, writer, job, .. } = &connection;
        let moved = if *job == Job::Tail {
            let sent = Writer::METHODS.map(|m| format!("{} by {m}", writer.sent_by(m)));
            format!("bytes sent: {}", sent.join(", "))
        } else {
            let received = Reader::METHODS.map(|m| format!("{} by {m}", reader.received_by(m)));
            format!("bytes received: {}", received.join(", "))
        };
        match end {
            End::Wire(Error::Closed) => say(format_args!("{who} left; {moved}")),
            End::Wire(error @ Error::Malformed) => {
                say(format_args!("dropped {who}: {error}"));
                connection.abort("a frame broke the wire format");
            }
            End::Wire(error) => say(format_args!("lost {who}: {error}; {moved}")),
            End::Refused(failure) => {
                self.store.counts.failures.fetch_add(1, Relaxed);
                say(format_args!("dropped {who}: {failure}"));
                connection.abort(failure);
            }
        }
    }

    fn complain(&self, message: impl Display) {
        let mut last = self.complained_at.lock().unwrap();
        if last.is_none_or(|last| last.elapsed() >= COMPLAIN_EVERY) {
            *last = Some(Instant::now());
            say(message);
        }
    }
}
