use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::identity::generate;
use crate::provider::provider;
use crate::{ACME_PROTOCOL, Identity, SetupError};

/// A server's certificates, chosen by the name that the client asks for. Clones share them, and
/// they can be replaced while the server runs.
///
/// An exact name beats a wildcard. Among several for one name, the first that the client can use
/// wins, so list ECDSA before RSA. An unknown name, or none, gets the first certificate.
#[derive(Clone, Debug, Default)]
pub struct Certificates(Arc<RwLock<Table>>);

#[derive(Debug, Default)]
struct Table {
    by_name: HashMap<String, Vec<Arc<CertifiedKey>>>,
    /// The first certificate, and any others with the same names.
    default: Vec<Arc<CertifiedKey>>,
    challenges: HashMap<String, Arc<CertifiedKey>>,
}

impl Certificates {
    /// With no identity, every handshake fails until [`replace`](Self::replace) brings one.
    pub fn new(identities: Vec<Identity>) -> Self {
        let certificates = Self::default();
        certificates.replace(identities);
        certificates
    }

    /// New handshakes use these from now on. Open sessions are not touched.
    pub fn replace(&self, identities: Vec<Identity>) {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        let mut default = Vec::new();
        for identity in &identities {
            for name in identity.names() {
                by_name.entry(name.clone()).or_default().push(Arc::clone(&identity.certified));
            }
            if identity.names() == identities[0].names() {
                default.push(Arc::clone(&identity.certified));
            }
        }
        self.change(|table| (table.by_name, table.default) = (by_name, default));
    }

    /// Answers ACME's tls-alpn-01 challenge for `name`, until [`end_challenge`](Self::end_challenge).
    pub fn begin_challenge(&self, name: &str, key_authorization: &str) -> Result<(), SetupError> {
        let certified = Arc::new(generate::challenge(name, key_authorization)?);
        self.change(|table| drop(table.challenges.insert(name.to_ascii_lowercase(), certified)));
        Ok(())
    }

    /// Stops answering the challenge for `name`.
    pub fn end_challenge(&self, name: &str) {
        self.change(|table| drop(table.challenges.remove(&name.to_ascii_lowercase())));
    }

    fn change(&self, change: impl FnOnce(&mut Table)) {
        change(&mut self.0.write().unwrap_or_else(PoisonError::into_inner));
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let table = self.0.read().unwrap_or_else(PoisonError::into_inner);
        // rustls has put the name in lower case.
        let name = hello.server_name().unwrap_or_default().trim_end_matches('.');
        if hello.alpn().is_some_and(|offered| offered.eq([ACME_PROTOCOL])) {
            return table.challenges.get(name).cloned();
        }
        let wildcard = || table.by_name.get(&format!("*.{}", name.split_once('.')?.1));
        match table.by_name.get(name).or_else(wildcard).unwrap_or(&table.default).as_slice() {
            [only] => Some(Arc::clone(only)),
            several => several.iter().find(|certified| suits(certified, &hello)).cloned(),
        }
    }
}

/// In TLS 1.2 the cipher suite, too, names the kind of key.
fn suits(certified: &CertifiedKey, hello: &ClientHello<'_>) -> bool {
    certified.key.choose_scheme(hello.signature_schemes()).is_some()
        && provider().cipher_suites.iter().any(|suite| {
            suite.usable_for_signature_algorithm(certified.key.algorithm())
                && hello.cipher_suites().contains(&suite.suite())
        })
}
