//! The two hellos, TLS if it was asked for, and the two proofs of the token.
//!
//! A proof covers both hellos, whose nonces make it useless on any other connection, and under TLS
//! a secret of the session, so that it is useless to whoever sits between two sessions. That is
//! why the certificate need not be trusted: each process makes one up.

use std::io::{self, Read, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use pagepass::Method;
use pagepass_tls::{Client, Identity, Offload, Server, Session, SetupError};
use rustix::event::PollFlags;

use super::token::random;
use super::{Channel, Connection, Error, Reader, Token, Writer};
use crate::net::Stream;

/// The version of everything in docs/wire.md, the jobs' frames included.
pub const VERSION: u16 = 1;

pub const MAGIC: &[u8; 8] = b"PAGEPASS";
const HELLO_LEN: usize = 44;
const TLS_NAME: &str = "pagepass";

/// What the accepting end answers.
const ACCEPTED: u8 = 0;
const OTHER_VERSION: u8 = 1;
const OTHER_JOB: u8 = 2;
const TLS_REQUIRED: u8 = 3;
const WRONG_TOKEN: u8 = 4;

static SERVER: LazyLock<Result<Server, SetupError>> =
    LazyLock::new(|| Identity::self_signed(&[TLS_NAME]).map(Server::private));
static CLIENT: LazyLock<Client> = LazyLock::new(Client::unverified);

/// What a connection is for. It gives the frames their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Copy = 1,
    Follow = 2,
    Tail = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Security {
    /// The ends prove the token. After that, anyone on the path can read and change the bytes.
    Plain = 0,
    Tls = 1,
}

/// One end's side of the handshake.
#[derive(Clone, Debug)]
pub struct Settings {
    pub job: Job,
    pub token: Token,
    /// Another job that the accepting end does, for those who have this other token.
    pub also: Option<(Job, Token)>,
    /// What the connecting end asks for, and the least that the accepting end takes.
    pub security: Security,
    /// Whether to hand this end's TLS to the kernel, where it has TLS.
    pub kernel_tls: bool,
    /// The first rung of the ladder for payloads.
    pub method: Option<Method>,
    /// For the whole handshake.
    pub timeout: Option<Duration>,
}

impl Settings {
    pub fn new(job: Job, token: Token, security: Security) -> Self {
        let timeout = Some(Duration::from_secs(15));
        Self { job, token, also: None, security, kernel_tls: false, method: None, timeout }
    }

    /// The handshake of the end that speaks first.
    pub fn connect(&self, channel: Channel) -> Result<Connection, Error> {
        let mut handshake = Handshake::new(channel, self);
        let ours = hello(self.job as u8, self.security as u8);
        // A peer that is gone already may have left words that say why.
        let sent = handshake.write(&ours);
        let theirs = handshake.read_hello()?;
        sent?;
        verdict(theirs[10])?;
        if self.security == Security::Tls {
            handshake.start_tls(CLIENT.connect(TLS_NAME)?, self)?;
        }
        let (our_proof, their_proof) = handshake.proofs(&self.token, &ours, &theirs)?;
        handshake.write(our_proof.as_bytes())?;
        verdict(handshake.read::<1>()?[0])?;
        if their_proof != handshake.read::<32>()? {
            return Err(Error::WrongToken);
        }
        handshake.finish(self, self.job)
    }

    /// The handshake of the end that answers. A peer learns nothing that depends on the token
    /// before it has proved to know it.
    pub fn accept(&self, channel: Channel) -> Result<Connection, Error> {
        let mut handshake = Handshake::new(channel, self);
        let theirs = match handshake.read_hello() {
            Err(error @ Error::OtherVersion(_)) => {
                handshake.refuse(&hello(OTHER_VERSION, 0));
                return Err(error);
            }
            // So that `follow --raw` can tell that its lines were not taken.
            Err(error @ Error::NotPagepass(_)) if self.job == Job::Follow => {
                handshake.refuse(&hello(OTHER_JOB, 0));
                return Err(error);
            }
            other => other?,
        };
        let (job, is_tls) = (theirs[10], theirs[11] != Security::Plain as u8);
        let (own_job, token) = match &self.also {
            Some((other, token)) if job == *other as u8 => (*other, token),
            _ => (self.job, &self.token),
        };
        let answer = match self.security {
            _ if job != own_job as u8 => OTHER_JOB,
            Security::Tls if !is_tls => TLS_REQUIRED,
            _ => ACCEPTED,
        };
        let ours = hello(answer, 0);
        handshake.write(&ours)?;
        verdict(answer)?;
        if is_tls {
            let server = SERVER.as_ref().map_err(|error| io::Error::other(error.clone()))?;
            handshake.start_tls(server.accept()?, self)?;
        }
        let (their_proof, our_proof) = handshake.proofs(token, &theirs, &ours)?;
        if their_proof != handshake.read::<32>()? {
            handshake.refuse(&[WRONG_TOKEN]);
            return Err(Error::WrongToken);
        }
        handshake.write(&[&[ACCEPTED], &our_proof.as_bytes()[..]].concat())?;
        handshake.finish(self, own_job)
    }
}

fn hello(first: u8, second: u8) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_be_bytes(), &[first, second], &random::<32>()].concat()
}

fn verdict(answer: u8) -> Result<(), Error> {
    match answer {
        ACCEPTED => Ok(()),
        OTHER_JOB => Err(Error::OtherJob),
        TLS_REQUIRED => Err(Error::TlsRequired),
        WRONG_TOKEN => Err(Error::WrongToken),
        _ => Err(Error::Malformed),
    }
}

/// A channel during the handshake. It reads no byte more than it is asked for.
struct Handshake {
    stream: Stream<Channel>,
    deadline: Option<Instant>,
}

impl Handshake {
    fn new(channel: Channel, settings: &Settings) -> Self {
        Self {
            stream: Stream::plain(channel),
            deadline: settings.timeout.map(|time| Instant::now() + time),
        }
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn read_some(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let input = self.stream.socket.input.clone();
        input.when_ready(PollFlags::IN, self.time_left(), |_| self.stream.read(buffer))
    }

    fn read<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let (mut bytes, mut len) = ([0; N], 0);
        while len < N {
            match self.read_some(&mut bytes[len..])? {
                0 => return Err(Error::Closed),
                count => len += count,
            }
        }
        Ok(bytes)
    }

    /// Judges each byte as it comes: another program or version may never send as many as we do.
    fn read_hello(&mut self) -> Result<[u8; HELLO_LEN], Error> {
        let (mut hello, mut len) = ([0; HELLO_LEN], 0);
        while len < HELLO_LEN {
            match self.read_some(&mut hello[len..])? {
                0 => return Err(Error::Closed),
                count => len += count,
            }
            let version = u16::from_be_bytes([hello[8], hello[9]]);
            if !MAGIC.starts_with(&hello[..len.min(MAGIC.len())]) {
                return Err(Error::NotPagepass(hello[..len].to_vec()));
            } else if len >= 10 && version != VERSION {
                return Err(Error::OtherVersion(version));
            }
        }
        Ok(hello)
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let output = self.stream.socket.output.clone();
        output.when_ready(PollFlags::OUT, self.time_left(), |_| {
            while !bytes.is_empty() {
                bytes = &bytes[self.stream.write(bytes)?..];
            }
            self.stream.flush()
        })
    }

    /// Says no, and takes what has arrived, so that closing does not reset the connection.
    fn refuse(&mut self, answer: &[u8]) {
        let _ = self.write(answer);
        let _ = rustix::io::read(&self.stream.socket.input, &mut [0; 4096]);
    }

    fn start_tls(&mut self, mut session: Session, settings: &Settings) -> io::Result<()> {
        if settings.kernel_tls {
            session.offload(Offload::Both);
        }
        while let Err(error) = session.handshake(&self.stream.socket) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            let ready = if session.wants_write() { PollFlags::OUT } else { PollFlags::IN };
            self.stream.socket.input.wait(ready, self.time_left())?;
        }
        self.stream.tls = Some(Box::new(session));
        Ok(())
    }

    /// The proofs of the connecting and of the accepting end. They compare in constant time.
    fn proofs(
        &self,
        token: &Token,
        connecting: &[u8],
        accepting: &[u8],
    ) -> io::Result<(blake3::Hash, blake3::Hash)> {
        let mut binding = [0; 32];
        if let Some(tls) = &self.stream.tls {
            tls.export(b"EXPORTER-pagepass-wire", &mut binding)?;
        }
        let key = blake3::derive_key("pagepass wire 1 token", token.reveal().as_bytes());
        let proof =
            |role| blake3::keyed_hash(&key, &[&[role], connecting, accepting, &binding].concat());
        Ok((proof(b'C'), proof(b'A')))
    }

    fn finish(self, settings: &Settings, job: Job) -> Result<Connection, Error> {
        let (receiver, sender) = self.stream.tls.map(|tls| tls.split()).transpose()?.unzip();
        Ok(Connection {
            job,
            #[cfg(test)]
            security: if sender.is_some() { Security::Tls } else { Security::Plain },
            reader: Reader::new(self.stream.socket.input, receiver, settings.method),
            writer: Writer::new(self.stream.socket.output, sender, settings.method),
        })
    }
}
