//! Clients' certificates: whom a server believes, and what it learns.

use std::path::Path;
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;

use crate::SetupError;
use crate::identity::pem::Contents;
use crate::leaf::Leaf;
use crate::provider::provider;

/// The authorities that may vouch for clients. A client may show no certificate at all, but one that
/// it shows must be valid.
#[derive(Clone, Debug)]
pub struct ClientAuthorities {
    pub(crate) verifier: Arc<dyn ClientCertVerifier>,
    read: (Vec<CertificateDer<'static>>, Vec<CertificateRevocationListDer<'static>>),
}

impl ClientAuthorities {
    /// Reads certificates, and any lists of revoked ones, from a file.
    pub fn load(path: &Path) -> Result<Self, SetupError> {
        let (contents, name) = (Contents::read(path)?, path.display());
        if contents.certificates.is_empty() {
            return Err(SetupError::new(format!(
                "{name} has no certificate{}",
                contents.instead()
            )));
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(contents.certificates.iter().cloned());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
            .with_crls(contents.revocations.clone())
            .allow_unknown_revocation_status()
            .allow_unauthenticated()
            .build()
            .map_err(|error| SetupError::new(format!("cannot check clients by {name}: {error}")))?;
        Ok(Self { verifier, read: (contents.certificates, contents.revocations) })
    }
}

impl PartialEq for ClientAuthorities {
    fn eq(&self, other: &Self) -> bool {
        self.read == other.read
    }
}

/// A client's certificate, which has been verified.
#[derive(Debug)]
pub struct PeerCertificate {
    /// The whole of it.
    pub der: Box<[u8]>,
    /// The common name of its subject, if that is plain text.
    pub name: Option<String>,
}

impl PeerCertificate {
    pub(crate) fn new(der: &[u8]) -> Arc<Self> {
        let name = Leaf::parse(der).ok().and_then(|leaf| leaf.common_name);
        let is_plain = |name: &String| name.trim() == name && !name.contains(char::is_control);
        Arc::new(Self { der: der.into(), name: name.filter(is_plain) })
    }
}
