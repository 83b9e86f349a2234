use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use pagepass_testkit::{Daemon, PATIENCE, Signal, assert_same, eventually};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketType};
use serde_json::Value;
use tempfile::TempDir;

pub const PAGEPASS: &str = env!("CARGO_BIN_EXE_pagepass");
pub const METHODS: [&str; 3] = ["auto", "splice", "copy"];

/// A relay with two workers, metrics and a JSON log, running in a folder of its own.
pub struct Relay {
    pub daemon: Daemon,
    folder: TempDir,
}

impl Relay {
    /// Listens on a free port.
    pub fn start(flags: &str) -> Self {
        Self::launch(Command::new(PAGEPASS), &format!("--listen 0 {flags}"), "")
    }

    pub fn with_config(text: &str) -> Self {
        Self::launch(Command::new(PAGEPASS), "--config relay.toml", text)
    }

    pub fn with_descriptors(limit: usize, flags: &str) -> Self {
        let mut command = Command::new("prlimit");
        command.arg(format!("--nofile={limit}")).arg(PAGEPASS);
        Self::launch(command, &format!("--listen 0 {flags}"), "")
    }

    pub fn launch(mut command: Command, flags: &str, config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("relay.toml"), config).unwrap();
        command.args("relay --workers 2 --metrics 0 --log-format json".split(' '));
        let daemon = Daemon::start(command.args(flags.split_whitespace()).current_dir(&folder));
        daemon.line("metrics on");
        Self { daemon, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn address(&self) -> SocketAddr {
        self.daemon.address("listening on")
    }

    pub fn connect(&self) -> TcpStream {
        connect(self.address())
    }

    /// A client, and the backend's end of its connection.
    pub fn pair(&self, backend: &Backend) -> (TcpStream, TcpStream) {
        (self.connect(), backend.accept())
    }

    pub fn reload(&self, config: &str) {
        fs::write(self.path("relay.toml"), config).unwrap();
        self.daemon.signal(Signal::HUP);
    }

    /// Drains, so that the log and the capture are whole.
    pub fn stop(&mut self) {
        self.daemon.signal(Signal::TERM);
        assert!(self.daemon.wait().success());
    }

    /// Waits for a log line that contains `text`.
    #[track_caller]
    pub fn logged(&self, text: &str) -> Value {
        serde_json::from_str(&self.daemon.line(text)).unwrap()
    }

    /// The sum of the samples whose line contains every word of `words`.
    #[track_caller]
    pub fn metric(&self, words: &str) -> u64 {
        self.daemon.settle();
        let mut scrape = connect(self.daemon.address("metrics on"));
        scrape.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        let page = io::read_to_string(scrape).unwrap();
        let samples = page.lines().filter(|line| line.starts_with("pagepass_"));
        let matching = samples.filter(|line| words.split(' ').all(|word| line.contains(word)));
        let values = matching.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no sample has {words}:\n{page}"))
    }

    #[track_caller]
    pub fn await_metric(&self, words: &str, value: u64) {
        eventually(&format!("{words} is {value}"), || self.metric(words) == value);
    }
}

/// A port of loopback. It displays as its address.
pub struct Backend {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Backend {
    pub fn new() -> Self {
        Self::at("127.0.0.1:0")
    }

    pub fn at(address: &str) -> Self {
        let backend = Self::bound(address.parse().unwrap());
        backend.listen(4096);
        backend
    }

    /// Refuses connections until [`listen`](Self::listen), and keeps the port from other tests.
    pub fn down() -> Self {
        Self::bound(([127, 0, 0, 1], 0).into())
    }

    fn bound(address: SocketAddr) -> Self {
        let socket = TcpListener::from(bound(address));
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE)).unwrap();
        Self { address: socket.local_addr().unwrap(), socket }
    }

    pub fn listen(&self, backlog: i32) {
        rustix::net::listen(&self.socket, backlog).unwrap();
    }

    pub fn accept(&self) -> TcpStream {
        patient(self.socket.accept().unwrap().0)
    }

    /// Runs `serve` on a thread for each connection.
    pub fn serving(self, serve: impl Fn(TcpStream) + Clone + Send + 'static) -> Self {
        let socket = self.socket.try_clone().unwrap();
        thread::spawn(move || {
            while let Ok((stream, _)) = socket.accept() {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
        self
    }

    pub fn echo() -> Self {
        Self::new().serving(echo)
    }

    /// Says `name`, and then echoes.
    pub fn named(self, name: char) -> Self {
        self.serving(move |mut stream| {
            let _ = stream.write_all(&[name as u8]);
            echo(stream);
        })
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(f)
    }
}

fn echo(mut stream: TcpStream) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(len @ 1..) = stream.read(&mut buffer)
        && stream.write_all(&buffer[..len]).is_ok()
    {}
}

pub fn bound(address: SocketAddr) -> OwnedFd {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = rustix::net::SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None).unwrap();
    rustix::net::bind(&socket, &address).unwrap();
    socket
}

fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn connect(address: SocketAddr) -> TcpStream {
    patient(TcpStream::connect(address).unwrap())
}

/// Connects from `127.0.0.host`, after `prepare` has seen the socket.
pub fn connect_from(
    host: u8,
    address: SocketAddr,
    prepare: impl FnOnce(&OwnedFd),
) -> io::Result<TcpStream> {
    let socket = bound(([127, 0, 0, host], 0).into());
    prepare(&socket);
    rustix::net::connect(&socket, &address)?;
    Ok(patient(socket.into()))
}

pub fn reset(stream: TcpStream) {
    sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
}

/// What arrives, and the error that ends it if that is not a clean end.
pub fn read_rest(mut stream: impl Read) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = stream.read_to_end(&mut bytes).err();
    (bytes, error.map(|error| error.kind()))
}

#[track_caller]
pub fn assert_reset(stream: impl Read) {
    assert_eq!(read_rest(stream), (vec![], Some(ErrorKind::ConnectionReset)));
}

/// A new client is reset, which can happen before `connect` has returned.
#[track_caller]
pub fn assert_turned_away(address: SocketAddr) {
    match TcpStream::connect(address) {
        Ok(client) => assert_reset(patient(client)),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

#[track_caller]
pub fn expect(mut stream: impl Read, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    stream.read_exact(&mut bytes).unwrap();
    assert_same(&bytes, expected);
}

/// The name that a [`Backend::named`] says.
#[track_caller]
pub fn name_of(mut stream: &TcpStream) -> char {
    let mut name = [0];
    stream.read_exact(&mut name).unwrap();
    name[0].into()
}

#[track_caller]
pub fn ping(mut stream: &TcpStream) {
    stream.write_all(b"ping").unwrap();
    expect(stream, b"ping");
}

/// Sends `data` to an echo, ends the stream, and checks what comes back.
#[track_caller]
pub fn round_trip(mut client: &TcpStream, data: &[u8]) {
    let (echoed, error) = thread::scope(|scope| {
        let reader = scope.spawn(move || read_rest(client));
        client.write_all(data).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        reader.join().unwrap()
    });
    assert_eq!(error, None);
    assert_same(&echoed, data);
}
