use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, UnbufferedClientConnection};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::identity::pem::Contents;
use crate::identity::sha256;
use crate::leaf::Leaf;
use crate::provider::provider;
use crate::{Identity, Session, SetupError, exporter};

/// Starts the client's side of sessions. Clones are cheap, and resume each other's sessions.
#[derive(Clone, Debug)]
pub struct Client(Arc<ClientConfig>);

impl Client {
    /// Trusts the system's authorities, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
    /// They are read now.
    pub fn system() -> Result<Self, SetupError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(SetupError::new(
                "this system lists no certificate authority \
                 (install ca-certificates, or set SSL_CERT_FILE)",
            ));
        }
        Ok(Self(Arc::new(config(Trust::Authorities { roots, leaves: Vec::new() }))))
    }

    /// Trusts only the certificates in this file: authorities, or the server's own.
    pub fn trusting(path: &Path) -> Result<Self, SetupError> {
        let contents = Contents::read(path)?;
        if contents.certificates.is_empty() {
            let (name, instead) = (path.display(), contents.instead());
            return Err(SetupError::new(format!("{name} has no certificate{instead}")));
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(contents.certificates.iter().cloned());
        Ok(Self(Arc::new(config(Trust::Authorities { roots, leaves: contents.certificates }))))
    }

    /// Trusts the one certificate with this [fingerprint](crate::Identity::fingerprint), under any
    /// name and at any date. Its TLS 1.3 sessions have [`Session::export`].
    pub fn pinned(fingerprint: [u8; 32]) -> Self {
        Self::private(Trust::Fingerprint(fingerprint))
    }

    /// Trusts anyone. The session is private only once both ends have proved, over its
    /// [`Session::export`], that they know a shared secret.
    pub fn unverified() -> Self {
        Self::private(Trust::Anyone)
    }

    fn private(trust: Trust) -> Self {
        let mut config = config(trust);
        config.resumption = Resumption::disabled();
        config.key_log = Arc::new(exporter::Capture);
        Self(Arc::new(config))
    }

    /// The same trust, offering these ALPN names.
    #[must_use]
    pub fn with_protocols(&self, protocols: &[&[u8]]) -> Self {
        let mut config = ClientConfig::clone(&self.0);
        config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        Self(Arc::new(config))
    }

    /// The same trust, showing `identity` to servers that ask for a certificate.
    #[must_use]
    pub fn with_identity(&self, identity: &Identity) -> Self {
        let mut config = ClientConfig::clone(&self.0);
        let own = SingleCertAndKey::from(Arc::clone(&identity.certified));
        // A resumed session would keep the identity that it was made with.
        (config.client_auth_cert_resolver, config.resumption) =
            (Arc::new(own), Resumption::default());
        Self(Arc::new(config))
    }

    /// A session to the server of this DNS name or IP address.
    pub fn connect(&self, name: &str) -> io::Result<Session> {
        let name = ServerName::try_from(name.to_owned()).map_err(|_| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("{name:?} is not a host name"))
        })?;
        let connection = UnbufferedClientConnection::new(Arc::clone(&self.0), name);
        connection.map(Session::client).map_err(io::Error::other)
    }
}

fn config(trust: Trust) -> ClientConfig {
    let algorithms = provider().signature_verification_algorithms;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has suites for both versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { trust, algorithms }))
        .with_no_client_auth();
    config.enable_secret_extraction = true;
    config
}

#[derive(Debug)]
enum Trust {
    /// `leaves` are trusted as they are. webpki would refuse what `openssl req -x509` makes,
    /// because it is marked as an authority.
    Authorities {
        roots: RootCertStore,
        leaves: Vec<CertificateDer<'static>>,
    },
    Fingerprint([u8; 32]),
    Anyone,
}

/// Whatever the trust, the server must prove that it holds its certificate's key.
#[derive(Debug)]
struct Verifier {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// `Some` if the user has named this very certificate.
    fn own(&self, leaf: &CertificateDer<'_>) -> Result<Option<Leaf>, CertificateError> {
        let is_own =
            matches!(&self.trust, Trust::Authorities { leaves, .. } if leaves.contains(leaf));
        is_own.then(|| Leaf::parse(leaf)).transpose()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(own) = self.own(leaf)? {
            check_dates(&own, now)?;
            if own.has_alt_names {
                rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
            } else if !own.has_common_name(name) {
                return Err(CertificateError::NotValidForName.into());
            }
            return Ok(ServerCertVerified::assertion());
        }
        match &self.trust {
            Trust::Authorities { roots, .. } => {
                let (parsed, all) = (ParsedCertificate::try_from(leaf)?, self.algorithms.all);
                rustls::client::verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    roots,
                    intermediates,
                    now,
                    all,
                )?;
                rustls::client::verify_server_name(&parsed, name)?;
            }
            Trust::Fingerprint(pinned) if sha256(leaf) != *pinned => {
                return Err(CertificateError::ApplicationVerificationFailure.into());
            }
            Trust::Fingerprint(_) | Trust::Anyone => {}
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.own(leaf)? {
            Some(own) => (own.verify_tls12_signature(message, signed, &self.algorithms))
                .map(|()| HandshakeSignatureValid::assertion()),
            None => verify_tls12_signature(message, leaf, signed, &self.algorithms),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.own(leaf)? {
            Some(own) => {
                verify_tls13_signature_with_raw_key(message, &own.key, signed, &self.algorithms)
            }
            None => verify_tls13_signature(message, leaf, signed, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn check_dates(leaf: &Leaf, now: UnixTime) -> Result<(), CertificateError> {
    match UNIX_EPOCH + Duration::from_secs(now.as_secs()) {
        now if now < leaf.validity.start => Err(CertificateError::NotValidYet),
        now if now > leaf.validity.end => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}
