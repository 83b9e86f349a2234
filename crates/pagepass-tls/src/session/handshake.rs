//! Drives rustls until both sides have their keys.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::net::RecvFlags;
use rustls::client::UnbufferedClientConnection;
use rustls::crypto::tls13::OkmBlock;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use rustls::{CommonState, HandshakeKind, SupportedCipherSuite};

use super::buffers::{Held, receive, with_scratch};
use super::schedule::{Schedule, Secrets};
use super::{Established, Receiver, Sender};
use crate::PeerCertificate;
use crate::error::{PlainHttp, invalid};
use crate::exporter;
use crate::record::{MAX_SEALED, ReceiveKeys, SendKeys, record_len};

/// rustls refuses a message over 64 KiB; this bounds what tiny records can add around one.
const MAX_INPUT: usize = 256 << 10;

pub(super) enum Role {
    Server(Box<UnbufferedServerConnection>),
    Client(Box<UnbufferedClientConnection>),
}

pub(super) struct Handshake {
    role: Role,
    input: Vec<u8>,
    /// How much of `input` rustls has been shown. It gets one record at a time, so that it stops
    /// at the boundary where the handshake ends and never opens application data.
    shown: usize,
    heard_peer: bool,
    output: Held,
    exporter: Option<OkmBlock>,
}

enum Step {
    Again,
    NeedsInput,
}

impl Handshake {
    pub fn new(role: Role) -> Self {
        let (input, output) = Default::default();
        Self { role, input, shown: 0, heard_peer: false, output, exporter: None }
    }

    pub fn wants_write(&self) -> bool {
        !self.output.is_empty()
    }

    /// Returns once the handshake is over; then call [`finish`](Self::finish).
    pub fn drive(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        loop {
            match self.step() {
                Ok(Step::Again) => {}
                Ok(Step::NeedsInput) if !self.state().is_handshaking() => break,
                Ok(Step::NeedsInput) => self.show_next_record(socket)?,
                Err(error) => {
                    // rustls has queued the alert that tells the peer why.
                    while self.state().wants_write() && self.step().is_ok() {}
                    let _ = self.output.send(socket);
                    return Err(invalid(error));
                }
            }
        }
        // A TLS 1.3 server has only its ticket left to send. If the first request is here already,
        // the ticket shares a packet with the answer.
        let only_ticket = matches!(self.role, Role::Server(_)) && !self.input.is_empty();
        if only_ticket && self.state().protocol_version() == Some(rustls::ProtocolVersion::TLSv1_3)
        {
            return Ok(());
        }
        self.output.send(socket)
    }

    fn step(&mut self) -> Result<Step, rustls::Error> {
        let shown = &mut self.input[..self.shown];
        let (discard, step) = match &mut self.role {
            Role::Server(server) => act(server.process_tls_records(shown), &mut self.output),
            Role::Client(client) => act(client.process_tls_records(shown), &mut self.output),
        };
        if let Some(secret) = exporter::take_captured() {
            self.exporter = Some(secret);
        }
        self.input.drain(..discard);
        self.shown -= discard;
        step
    }

    fn show_next_record(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        loop {
            let unseen = &self.input[self.shown..];
            if let Some(len) = record_len(unseen) {
                if !self.heard_peer && unseen[..3].iter().all(u8::is_ascii_uppercase) {
                    return Err(invalid(PlainHttp));
                }
                self.heard_peer = true;
                // What is no record at all, rustls refuses from its header.
                let is_record = (20..=23).contains(&unseen[0]) && len <= MAX_SEALED + 2048;
                if len <= unseen.len() || !is_record {
                    self.shown += len.min(unseen.len());
                    return Ok(());
                }
            }
            if self.input.len() > MAX_INPUT {
                return Err(invalid("the peer's TLS handshake is over 256 KiB"));
            }
            self.output.send(socket)?;
            with_scratch(|scratch| {
                let len = receive(socket, &mut scratch[..MAX_SEALED], RecvFlags::empty())?;
                self.input.extend_from_slice(&scratch[..len]);
                io::Result::Ok(())
            })?;
        }
    }

    fn state(&self) -> &CommonState {
        match &self.role {
            Role::Server(server) => server,
            Role::Client(client) => client,
        }
    }

    /// Takes the keys from rustls.
    pub fn finish(self) -> Result<Established, rustls::Error> {
        let state = self.state();
        let protocol = state.alpn_protocol().map(Box::from);
        let resumed = state.handshake_kind() == Some(HandshakeKind::Resumed);
        let shown = state.peer_certificates().filter(|_| matches!(self.role, Role::Server(_)));
        let client = shown.and_then(<[_]>::first).map(|leaf| PeerCertificate::new(leaf));
        let suite = state.negotiated_cipher_suite().ok_or(rustls::Error::HandshakeNotComplete)?;
        if self.shown > 0 {
            return Err(rustls::PeerMisbehaved::KeyEpochWithPendingFragment.into());
        }
        let (keys, secrets) = match self.role {
            Role::Server(server) => {
                let (keys, rest) = server.dangerous_into_kernel_connection()?;
                (keys, Secrets::Server(rest))
            }
            Role::Client(client) => {
                let (keys, rest) = client.dangerous_into_kernel_connection()?;
                (keys, Secrets::Client(rest))
            }
        };
        let limit = match suite {
            SupportedCipherSuite::Tls12(suite) => suite.common.confidentiality_limit,
            SupportedCipherSuite::Tls13(suite) => suite.common.confidentiality_limit,
        };
        let schedule = Arc::new(Schedule::new(suite, secrets));
        let early = if self.input.is_empty() { Held::default() } else { self.input.into() };
        let receiver =
            Receiver::new(ReceiveKeys::new(suite, keys.rx)?, Arc::clone(&schedule), early);
        let sender = Sender::new(SendKeys::new(suite, keys.tx)?, schedule, self.output, limit);
        let exporter = self.exporter.map(Box::new);
        Ok(Established { receiver, sender, protocol, suite, resumed, exporter, client })
    }
}

/// Does what rustls asks for. Returns how much input it has finished with.
fn act<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    output: &mut Held,
) -> (usize, Result<Step, rustls::Error>) {
    let step = status.state.and_then(|state| match state {
        ConnectionState::EncodeTlsData(mut data) => {
            let mut record = Vec::new();
            if let Err(EncodeError::InsufficientSize(size)) = data.encode(&mut record) {
                record.resize(size.required_size, 0);
                data.encode(&mut record).map_err(|_| rustls::Error::EncryptError)?;
            }
            output.push(&record);
            Ok(Step::Again)
        }
        ConnectionState::TransmitTlsData(data) => {
            data.done();
            Ok(Step::Again)
        }
        ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => {
            Ok(Step::NeedsInput)
        }
        // The peer closed the session, or sent data before it was open.
        _ => Err(rustls::Error::HandshakeNotComplete),
    });
    (status.discard, step)
}
