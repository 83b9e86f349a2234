//! The receiving end of "file to socket", in this process or on another machine.
//!
//! A connection starts with [`MAGIC`], the file's size and the first offset. The file follows, over
//! and over, until the sender shuts its side. The answer is how many bytes came, all of them right.
//! A sink stores nothing, and says no more than that number.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use pagepass::internal::Buffer;

use super::pattern;
use super::race::wrong_bytes;
use crate::base::failure::{Failure, reason, say};
use crate::daemon::reactor::{Signal, Signals};
use crate::net::{Address, Endpoint, Listener, answer_each, loopback};

/// Its last byte is the version.
const MAGIC: [u8; 8] = *b"PPBENCH1";
/// The answer when a byte was wrong.
const WRONG: u64 = u64::MAX;
const PATIENCE: Duration = Duration::from_secs(10);

pub enum Sink {
    Local,
    Remote(SocketAddr),
}

pub struct Connection {
    pub socket: TcpStream,
}

impl Sink {
    /// Finds the address at which `endpoint` answers as a sink.
    pub fn reach(endpoint: &Endpoint) -> Result<Self, Failure> {
        let mut failure = io::Error::other("it is not a TCP address");
        let found = endpoint.resolve().map_err(|error| failure = error).unwrap_or_default();
        for sink in found.into_iter().flat_map(SocketAddr::try_from).map(Self::Remote) {
            match sink.open(1, 0).and_then(|connection| connection.confirm(0)) {
                Ok(()) => return Ok(sink),
                Err(error) => failure = error,
            }
        }
        Err(Failure::cannot(format_args!("reach {endpoint}"), failure)
            .remedy("run `pagepass bench --listen :PORT` there"))
    }

    pub fn open(&self, size: u64, offset: u64) -> io::Result<Connection> {
        let mut socket = match self {
            Self::Remote(address) => TcpStream::connect_timeout(address, PATIENCE)?,
            Self::Local => {
                let (near, far) = loopback()?;
                std::thread::Builder::new().spawn(move || receive(far))?;
                near
            }
        };
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.write_all([MAGIC, size.to_be_bytes(), offset.to_be_bytes()].as_flattened())?;
        Ok(Connection { socket })
    }
}

impl Connection {
    /// Ends the stream, and waits until the sink has checked all `sent` bytes.
    pub fn confirm(&self, sent: u64) -> io::Result<()> {
        self.socket.shutdown(Shutdown::Write)?;
        let mut answer = [[0; 8]; 2];
        match (&self.socket).read_exact(answer.as_flattened_mut()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(silent()),
            Ok(()) if answer == [MAGIC, sent.to_be_bytes()] => Ok(()),
            Ok(()) if answer[0] == MAGIC => Err(wrong_bytes()),
            _ => Err(io::Error::other(
                "the other end did not answer as this version of pagepass bench",
            )),
        }
    }
}

pub fn silent() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("the other end was silent for {PATIENCE:?}"))
}

pub fn listen(address: &Address) -> Result<(), Failure> {
    if address.port().is_none() {
        return Err(Failure::usage("the benchmark runs over TCP").remedy("give --listen :PORT"));
    }
    let (mut signals, listener) = (Signals::catch()?, Listener::bind(address)?);
    say(format_args!("listening on {}", listener.address()));
    answer_each("sink", listener, |caller| {
        let socket = TcpStream::from(caller);
        let peer = socket.peer_addr().map_or("a caller".into(), |peer| peer.to_string());
        receive(socket).unwrap_or_else(|error| say(format_args!("{peer}: {}", reason(&error))));
    })?;
    while signals.wait() != Signal::Stop {}
    Ok(())
}

fn receive(mut socket: TcpStream) -> io::Result<()> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut header = [[0; 8]; 3];
    let greeted = socket.read_exact(header.as_flattened_mut());
    let [_, size, mut offset] = header.map(u64::from_be_bytes);
    if greeted.is_err() || header[0] != MAGIC || offset >= size {
        return Err(io::Error::other("it is not this version of pagepass bench"));
    }
    let (mut buffer, mut received, mut is_right) = (Buffer::take(), 0, true);
    while let len @ 1.. = socket.read(&mut buffer)? {
        let mut rest = &buffer[..len];
        while let Some(part) = rest
            .split_off(..(size - offset).min(rest.len() as u64) as usize)
            .filter(|part| !part.is_empty())
        {
            is_right &= pattern::matches(offset, part);
            offset = (offset + part.len() as u64) % size;
        }
        received += len as u64;
    }
    socket
        .write_all([MAGIC, if is_right { received } else { WRONG }.to_be_bytes()].as_flattened())?;
    if is_right { Ok(()) } else { Err(wrong_bytes()) }
}
