use std::io;
use std::sync::Arc;

use rustls::server::{
    NoServerSessionStorage, ServerSessionMemoryCache, UnbufferedServerConnection,
    WebPkiClientVerifier,
};
use rustls::version::{TLS12, TLS13};
use rustls::{ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};

use crate::provider::provider;
use crate::{Certificates, ClientAuthorities, Identity, Session, SetupError, exporter};

/// The ALPN name of ACME's tls-alpn-01 challenge. Close a session that agrees on it.
pub const ACME_PROTOCOL: &[u8] = b"acme-tls/1";

/// For TLS 1.2 clients that take no tickets. An entry is about 200 bytes.
const CACHED_SESSIONS: usize = 4096;

/// A version of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Version {
    /// TLS 1.2.
    Tls12,
    /// TLS 1.3.
    Tls13,
}

impl From<SupportedCipherSuite> for Version {
    fn from(suite: SupportedCipherSuite) -> Self {
        if suite.tls13().is_some() { Self::Tls13 } else { Self::Tls12 }
    }
}

/// Starts the server's side of sessions. Clones are cheap, and resume each other's sessions.
#[derive(Clone, Debug)]
pub struct Server(Arc<ServerConfig>);

impl Server {
    /// A server for any client of version `oldest` or later, with resumption. `protocols` are
    /// the ALPN names, best first.
    ///
    /// The keys of its tickets live in memory only, and change every six hours.
    pub fn new(
        certificates: Certificates,
        protocols: &[&[u8]],
        oldest: Version,
    ) -> Result<Self, SetupError> {
        Self::asking(certificates, protocols, oldest, None)
    }

    /// As [`new`](Self::new), and with `clients` it asks each client for a certificate.
    pub fn asking(
        certificates: Certificates,
        protocols: &[&[u8]],
        oldest: Version,
        clients: Option<&ClientAuthorities>,
    ) -> Result<Self, SetupError> {
        let versions: &[_] = if oldest == Version::Tls12 { &[&TLS13, &TLS12] } else { &[&TLS13] };
        let mut config = config(certificates, versions, clients);
        config.ticketer = rustls::crypto::aws_lc_rs::Ticketer::new()
            .map_err(|error| SetupError::new(format!("cannot make a ticket key: {error}")))?;
        config.session_storage = ServerSessionMemoryCache::new(CACHED_SESSIONS);
        // Each connection, resumed or not, earns the ticket for the next.
        config.send_tls13_tickets = 1;
        Ok(Self(Arc::new(config)).with_protocols(protocols))
    }

    /// A server for pagepass's own clients: TLS 1.3, no resumption, and [`Session::export`].
    pub fn private(identity: Identity) -> Self {
        let mut config = config(Certificates::new(vec![identity]), &[&TLS13], None);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config.key_log = Arc::new(exporter::Capture);
        Self(Arc::new(config))
    }

    /// The same certificates and tickets, with other ALPN names.
    #[must_use]
    pub fn with_protocols(&self, protocols: &[&[u8]]) -> Self {
        let mut config = ServerConfig::clone(&self.0);
        config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        Self(Arc::new(config))
    }

    /// A session that awaits a client's hello.
    pub fn accept(&self) -> io::Result<Session> {
        let connection = UnbufferedServerConnection::new(Arc::clone(&self.0));
        connection.map(Session::server).map_err(io::Error::other)
    }
}

fn config(
    certificates: Certificates,
    versions: &[&'static SupportedProtocolVersion],
    clients: Option<&ClientAuthorities>,
) -> ServerConfig {
    let verifier = clients.map(|clients| Arc::clone(&clients.verifier));
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(versions)
        .expect("the provider has suites for both versions")
        .with_client_cert_verifier(verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth))
        .with_cert_resolver(Arc::new(certificates));
    config.ignore_client_order = true;
    config.enable_secret_extraction = true;
    config
}
