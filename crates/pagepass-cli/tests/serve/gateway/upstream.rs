//! An upstream that does exactly what a test tells it to.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use pagepass_testkit::PATIENCE;
use rustix::net::sockopt::{self, Timeout};

use crate::support::{Client, Server, Site};

pub const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// It displays as its URL.
pub struct Upstream {
    listener: TcpListener,
    pub address: SocketAddr,
}

/// The upstream's end of a connection.
pub struct Peer(pub Client);

/// A request's head, as the upstream got it.
#[derive(Debug)]
pub struct Seen {
    pub line: String,
    /// With names in lower case.
    pub fields: Vec<(String, String)>,
}

/// A server whose `/api` goes to a new upstream.
pub fn gateway(flags: &[&str]) -> (Server, Upstream) {
    let upstream = Upstream::new();
    let proxy = format!("--proxy=/api={upstream}");
    (Site::new().serve(&[&[&*proxy], flags].concat()), upstream)
}

/// A server with this `[serve]` table.
pub fn configured(site: Site, table: &str) -> Server {
    site.write_beside("config.toml", format!("[serve]\n{table}"));
    let flags = ["--config", "config.toml", "--listen", "0", "--metrics", "0", "--workers", "1"];
    let mut command = site.command(&flags);
    site.start(&mut command)
}

impl Upstream {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        sockopt::set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE)).unwrap();
        Self { address: listener.local_addr().unwrap(), listener }
    }

    pub fn accept(&self) -> Peer {
        Peer::new(self.listener.accept().unwrap().0)
    }

    /// Accepts a connection, and reads a head from it.
    pub fn next(&self) -> (Peer, Seen) {
        let mut peer = self.accept();
        let seen = peer.head();
        (peer, seen)
    }

    /// Answers every request with what `answer` makes of it and its body, on other threads.
    pub fn answering(
        self,
        answer: impl Fn(&Seen, Vec<u8>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        self.closing_after(move |seen, body| (answer(seen, body), false))
    }

    /// The same, where `answer` also says whether to close the connection.
    pub fn closing_after(
        self,
        answer: impl Fn(&Seen, Vec<u8>) -> (Vec<u8>, bool) + Send + Sync + 'static,
    ) -> Self {
        let (listener, answer) = (self.listener.try_clone().unwrap(), Arc::new(answer));
        std::thread::spawn(move || {
            while let Ok((socket, _)) = listener.accept() {
                let (mut peer, answer) = (Peer::new(socket), Arc::clone(&answer));
                std::thread::spawn(move || {
                    while let Some(seen) = peer.try_head() {
                        let Ok(body) = peer.try_body(&seen) else { return };
                        let (response, closes) = answer(&seen, body);
                        let _ = peer.0.0.get_mut().write_all(&response);
                        if closes {
                            return;
                        }
                    }
                });
            }
        });
        self
    }

    /// Answers with each request's line and fields, and then its body.
    pub fn echo() -> Self {
        Self::new().answering(|seen, body| {
            let fields = seen.fields.iter().map(|(name, value)| format!("{name}: {value}\n"));
            let head = format!("{}\n{}\n", seen.line, fields.collect::<String>());
            ok(&[head.as_bytes(), &body].concat())
        })
    }

    pub fn named(name: &'static str) -> Self {
        Self::new().answering(move |_, _| ok(name.as_bytes()))
    }

    /// Whether nothing has connected that was not accepted.
    pub fn is_untouched(&self) -> bool {
        self.listener.set_nonblocking(true).unwrap();
        let is_untouched = self.listener.accept().is_err();
        self.listener.set_nonblocking(false).unwrap();
        is_untouched
    }

    /// Refuses connections from now on, and keeps its port from other tests.
    pub fn stop(&self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read).unwrap();
        let _ = rustix::net::bind(&self.listener, &self.address);
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.address)
    }
}

pub fn ok(body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
}

/// `body` in chunks of these sizes, taken in turn.
pub fn chunked(mut body: &[u8], sizes: &[usize]) -> Vec<u8> {
    let mut wire = Vec::new();
    for &size in sizes.iter().cycle() {
        let chunk = body.split_off(..size.min(body.len())).unwrap();
        wire.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        if chunk.is_empty() {
            break;
        }
    }
    wire
}

impl Peer {
    fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(Client(BufReader::new(socket)))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.send(bytes);
        self
    }

    pub fn head(&mut self) -> Seen {
        self.try_head().expect("a request")
    }

    fn try_head(&mut self) -> Option<Seen> {
        let (line, mut fields) = (self.line().ok()?, Vec::new());
        while let Some((name, value)) = self.line().ok()?.split_once(':') {
            fields.push((name.to_lowercase(), value.trim().into()));
        }
        Some(Seen { line, fields })
    }

    pub fn body(&mut self, seen: &Seen) -> Vec<u8> {
        self.try_body(seen).unwrap()
    }

    /// An error if it is cut.
    pub fn try_body(&mut self, seen: &Seen) -> io::Result<Vec<u8>> {
        let mut body = vec![0; seen.field("content-length").map_or(0, |len| len.parse().unwrap())];
        self.0.0.read_exact(&mut body)?;
        while seen.field("transfer-encoding").is_some() {
            let mut chunk = vec![0; usize::from_str_radix(&self.line()?, 16).unwrap()];
            self.0.0.read_exact(&mut chunk)?;
            assert_eq!(self.line()?, "");
            if chunk.is_empty() {
                break;
            }
            body.extend(chunk);
        }
        Ok(body)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.0.read_line(&mut line)?;
        line.strip_suffix("\r\n").map(Into::into).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    /// Waits for the other side to close or reset the connection, and to send nothing first.
    pub fn is_closed(&mut self) -> bool {
        match self.0.0.fill_buf() {
            Ok(bytes) => bytes.is_empty(),
            Err(error) => error.kind() == io::ErrorKind::ConnectionReset,
        }
    }

    pub fn reset(self) {
        sockopt::set_socket_linger(self.0.0.get_ref(), Some(Duration::ZERO)).unwrap();
    }
}

impl Seen {
    pub fn field(&self, name: &str) -> Option<&str> {
        let mut values = self.fields.iter().filter(|(own, _)| own == name);
        let (first, second) = (values.next(), values.next());
        assert!(second.is_none(), "{name} is repeated in {self:?}");
        first.map(|(_, value)| &**value)
    }
}
