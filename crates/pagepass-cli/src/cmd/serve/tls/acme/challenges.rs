//! The proofs that the server shows to an authority while it validates a name.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagepass_tls::Certificates;

use crate::cmd::serve::options::Challenge;

impl Challenge {
    pub fn name(self) -> &'static str {
        match self {
            Self::TlsAlpn => "tls-alpn-01",
            Self::Http => "http-01",
        }
    }

    pub fn port(self) -> u16 {
        match self {
            Self::TlsAlpn => 443,
            Self::Http => 80,
        }
    }
}

/// Clones share the proof. Names are validated one at a time, so there is at most one.
#[derive(Clone)]
pub struct Challenges {
    kind: Challenge,
    certificates: Certificates,
    /// The token of an http-01 challenge, and its proof.
    http: Arc<Mutex<Option<(String, String)>>>,
}

/// Takes a proof down when dropped.
pub struct Posted<'a> {
    challenges: &'a Challenges,
    name: &'a str,
}

impl Challenges {
    pub fn new(kind: Challenge, certificates: Certificates) -> Self {
        Self { kind, certificates, http: Arc::default() }
    }

    pub fn kind(&self) -> Challenge {
        self.kind
    }

    pub fn post<'a>(
        &'a self,
        name: &'a str,
        token: &str,
        proof: &str,
    ) -> Result<Posted<'a>, String> {
        match self.kind {
            Challenge::Http => *self.http() = Some((token.into(), proof.into())),
            Challenge::TlsAlpn => {
                self.certificates
                    .begin_challenge(name, proof)
                    .map_err(|error| error.to_string())?;
            }
        }
        Ok(Posted { challenges: self, name })
    }

    /// The body that answers a request for `path`, if that is the running http-01 challenge.
    pub fn answer(&self, path: &[u8]) -> Option<String> {
        let asked = path.strip_prefix(b"/.well-known/acme-challenge/")?;
        let http = self.http();
        http.as_ref().filter(|(token, _)| token.as_bytes() == asked).map(|(_, proof)| proof.clone())
    }

    fn http(&self) -> MutexGuard<'_, Option<(String, String)>> {
        self.http.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        *self.challenges.http() = None;
        self.challenges.certificates.end_challenge(self.name);
    }
}
