//! The far end of the tests: plain rustls, which shares no record code with ours.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use pagepass_testkit::PATIENCE;
use pagepass_tls::{Certificates, Identity, Server, Version};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{ALL_CIPHER_SUITES, default_provider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, ServerConfig, SupportedCipherSuite};

pub type Peer<C = ClientConnection> = rustls::StreamOwned<C, TcpStream>;

pub fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (far, _) = listener.accept().unwrap();
    for socket in [&near, &far] {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
    }
    (near, far)
}

/// Each cipher in each version.
pub fn suites() -> impl Iterator<Item = SupportedCipherSuite> {
    let usable = |suite: &SupportedCipherSuite| {
        suite.usable_for_signature_algorithm(rustls::SignatureAlgorithm::ECDSA)
    };
    ALL_CIPHER_SUITES.iter().copied().filter(usable)
}

pub fn tls13() -> SupportedCipherSuite {
    rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256
}

pub fn tls12() -> SupportedCipherSuite {
    rustls::crypto::aws_lc_rs::cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
}

/// A certificate for localhost, and both ends for it.
pub struct Site {
    pub pem: String,
    pub identity: Identity,
    pub server: Server,
}

impl Site {
    pub fn new() -> Self {
        let pem = Identity::self_signed_pem(&["localhost"]).unwrap();
        let identity = Identity::from_pem(pem.as_bytes()).unwrap();
        let certificates = Certificates::new(vec![identity.clone()]);
        let server = Server::new(certificates, &[b"h2", b"http/1.1"], Version::Tls12).unwrap();
        Self { pem, identity, server }
    }

    pub fn client_config(&self, suite: SupportedCipherSuite) -> ClientConfig {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.pem.as_bytes()).unwrap()).unwrap();
        let builder = ClientConfig::builder_with_provider(only(suite));
        let builder = builder.with_protocol_versions(&[suite.version()]).unwrap();
        builder.with_root_certificates(roots).with_no_client_auth()
    }

    pub fn client(&self, suite: SupportedCipherSuite, socket: TcpStream) -> Peer {
        connect(&Arc::new(self.client_config(suite)), socket)
    }

    pub fn rustls_server(&self, suite: SupportedCipherSuite) -> Arc<ServerConfig> {
        let chain = vec![CertificateDer::from_pem_slice(self.pem.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(self.pem.as_bytes()).unwrap();
        let builder = ServerConfig::builder_with_provider(only(suite));
        let builder = builder.with_protocol_versions(&[suite.version()]).unwrap();
        Arc::new(builder.with_no_client_auth().with_single_cert(chain, key).unwrap())
    }
}

pub fn connect(config: &Arc<ClientConfig>, socket: TcpStream) -> Peer {
    let name = "localhost".try_into().unwrap();
    Peer::new(ClientConnection::new(Arc::clone(config), name).unwrap(), socket)
}

fn only(suite: SupportedCipherSuite) -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider { cipher_suites: vec![suite], ..default_provider() })
}
