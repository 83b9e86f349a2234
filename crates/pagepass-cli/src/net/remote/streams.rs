//! The TCP streams that carry the data: the far end listens, and the near end connects.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};

use super::frames::{JOIN, Request};
use super::ring::{Refusal, Ring, Role};
use super::session::expect;
use crate::net::wire::{Channel, Closer, Connection, Error, Job, Security, Settings, Token};

/// A firewall that drops packets costs this much for each address that is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For a handshake, and for a stream to be named as one of ours.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Connections that the far end looks at, strangers included, before it stops listening.
const MOST_CALLERS: usize = 1024;

pub struct Stream {
    pub connection: Connection,
    pub closer: Closer,
    /// Carries the bytes in the stream's stead.
    pub ring: Option<Ring>,
}

/// Gives each stream a ring where both ends can, and returns the first reason why one could not.
pub fn add_rings(streams: &mut [Stream], role: Role) -> Result<Option<Refusal>, Error> {
    // The two ends list their streams in different orders, so none may wait for another.
    std::thread::scope(|scope| {
        let add_ring = |stream: &mut Stream| {
            Ok(Ring::negotiate(&mut stream.connection, role)?.map(|ring| stream.ring = Some(ring)))
        };
        let threads: Vec<_> =
            streams.iter_mut().map(|s| scope.spawn(move || add_ring(s))).collect();
        let results = threads.into_iter().map(|thread| thread.join().expect("it does not panic"));
        let results: Vec<_> = results.collect::<Result<_, Error>>()?;
        Ok(results.into_iter().find_map(Result::err))
    })
}

pub fn settings(request: &Request, token: Token) -> Settings {
    let security = if request.plain { Security::Plain } else { Security::Tls };
    let (kernel_tls, method) = (request.kernel_tls, request.options.method);
    Settings {
        kernel_tls,
        method,
        timeout: Some(TIMEOUT),
        ..Settings::new(Job::Copy, token, security)
    }
}

/// A port that is open only while the streams are set up.
pub struct DataListener {
    listener: Arc<TcpListener>,
    joined: Receiver<Stream>,
}

impl DataListener {
    /// Listens on `address`, or on all.
    pub fn open(address: Option<IpAddr>, port: u16, settings: Settings) -> std::io::Result<Self> {
        let listener = Arc::new(match address {
            Some(address) => TcpListener::bind((address, port))?,
            None => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))?,
        });
        let (join, joined) = channel();
        let data_listener = Self { listener: Arc::clone(&listener), joined };
        std::thread::Builder::new().spawn(move || {
            for socket in listener.incoming().take(MOST_CALLERS).map_while(Result::ok) {
                let (join, settings) = (join.clone(), settings.clone());
                // A stranger that says nothing must not hold up the real streams.
                let greet = move || admit(socket, &settings).map(|stream| drop(join.send(stream)));
                let _ = std::thread::Builder::new().spawn(greet);
            }
        })?;
        Ok(data_listener)
    }

    /// The port, and the address unless it is every address.
    pub fn address(&self) -> std::io::Result<(Option<IpAddr>, u16)> {
        let address = self.listener.local_addr()?;
        Ok((Some(address.ip()).filter(|ip| !ip.is_unspecified()), address.port()))
    }

    /// The `count` streams that the near end says it has made.
    pub fn collect(self, count: u32) -> Result<Vec<Stream>, Error> {
        (0..count).map(|_| self.joined.recv_timeout(TIMEOUT).map_err(|_| Error::Closed)).collect()
    }
}

impl Drop for DataListener {
    fn drop(&mut self) {
        // This also wakes the thread that accepts.
        let _ = shutdown(&*self.listener, Shutdown::Both);
    }
}

/// The address that ssh came in by.
pub fn own_address() -> Option<IpAddr> {
    std::env::var("SSH_CONNECTION").ok()?.split(' ').nth(2)?.parse().ok()
}

fn admit(socket: TcpStream, settings: &Settings) -> Result<Stream, Error> {
    let channel = Channel::socket(socket)?;
    let closer = channel.closer();
    let mut connection = settings.accept(channel)?;
    connection.reader.set_timeout(Some(TIMEOUT));
    expect(&mut connection.reader, JOIN)?;
    connection.reader.set_timeout(None);
    Ok(Stream { connection, closer, ring: None })
}

/// Makes up to `count` streams, and at least one. The far end's own idea of its address is tried
/// first, since `host` may be an alias that only ssh knows; behind NAT, it is `host` that works.
pub fn dial(
    (address, host, port): (Option<IpAddr>, &str, u16),
    count: usize,
    settings: &Settings,
) -> Result<Vec<Stream>, Error> {
    let join = |ip: IpAddr| {
        let channel =
            Channel::socket(TcpStream::connect_timeout(&(ip, port).into(), CONNECT_TIMEOUT)?)?;
        let closer = channel.closer();
        let mut connection = settings.connect(channel)?;
        connection.writer.send(JOIN, &[], &[])?;
        connection.writer.flush().map(|()| Stream { connection, closer, ring: None })
    };
    let resolved = std::iter::once_with(|| (host, port).to_socket_addrs()).flatten().flatten();
    let others = resolved.map(|found| found.ip()).filter(|&ip| Some(ip) != address);
    let mut failure = None;
    for ip in address.into_iter().chain(others) {
        match join(ip) {
            Err(error) => failure = failure.or(Some(error)),
            Ok(first) => {
                return Ok(std::thread::scope(|scope| {
                    let more: Vec<_> = (1..count).map(|_| scope.spawn(move || join(ip))).collect();
                    let more = more.into_iter().filter_map(|thread| thread.join().ok()?.ok());
                    [first].into_iter().chain(more).collect()
                }));
            }
        }
    }
    Err(failure.unwrap_or_else(|| std::io::Error::other("the name has no address").into()))
}
