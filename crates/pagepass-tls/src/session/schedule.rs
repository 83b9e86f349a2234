//! What the two directions of a session share.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustls::SupportedCipherSuite;
use rustls::client::ClientConnectionData;
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;

use crate::error::invalid;
use crate::record::{ReceiveKeys, SendKeys};

/// What is left of rustls after the handshake.
pub(super) enum Secrets {
    Server(KernelConnection<ServerConnectionData>),
    Client(KernelConnection<ClientConnectionData>),
}

/// Derives the next keys of a TLS 1.3 session. No application data ever waits for its lock.
pub(super) struct Schedule {
    suite: SupportedCipherSuite,
    secrets: Mutex<Secrets>,
    /// The peer has asked us to change our sending key.
    pub update_requested: AtomicBool,
}

impl Schedule {
    pub fn new(suite: SupportedCipherSuite, secrets: Secrets) -> Self {
        Self { suite, secrets: Mutex::new(secrets), update_requested: AtomicBool::new(false) }
    }

    pub fn next_send_keys(&self) -> io::Result<SendKeys> {
        let next = match &mut *self.lock() {
            Secrets::Server(server) => server.update_tx_secret(),
            Secrets::Client(client) => client.update_tx_secret(),
        };
        next.and_then(|next| SendKeys::new(self.suite, next)).map_err(invalid)
    }

    pub fn next_receive_keys(&self) -> io::Result<ReceiveKeys> {
        let next = match &mut *self.lock() {
            Secrets::Server(server) => server.update_rx_secret(),
            Secrets::Client(client) => client.update_rx_secret(),
        };
        next.and_then(|next| ReceiveKeys::new(self.suite, next)).map_err(invalid)
    }

    pub fn is_client(&self) -> bool {
        matches!(*self.lock(), Secrets::Client(_))
    }

    /// Keeps a ticket for resumption. Returns whether it was one that the peer may send.
    pub fn store_ticket(&self, ticket: &[u8]) -> bool {
        match &mut *self.lock() {
            Secrets::Server(_) => false,
            Secrets::Client(client) => client.handle_new_session_ticket(ticket).is_ok(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Secrets> {
        self.secrets.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Who seals or opens one direction's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    User,
    /// User space, until the next record boundary at which it holds nothing.
    KernelSoon,
    Kernel,
}
