//! The certificates in use, which come from two threads: the main one, and ACME's.

use std::sync::{Arc, Mutex, PoisonError};

use pagepass_tls::{Certificates, Identity};

/// Clones share the certificates.
#[derive(Clone, Default)]
pub struct CertificateSources {
    /// What handshakes choose from.
    pub certificates: Certificates,
    sources: Arc<Mutex<Sources>>,
}

/// In the order in which they win a name.
#[derive(Default)]
struct Sources {
    files: Vec<Identity>,
    ordered: Option<Identity>,
    self_signed: Option<Identity>,
}

impl Sources {
    fn all(&self) -> Vec<Identity> {
        self.files.iter().chain(&self.ordered).chain(&self.self_signed).cloned().collect()
    }
}

impl CertificateSources {
    pub fn set_own(&self, files: Vec<Identity>, self_signed: Option<Identity>) {
        self.change(|sources| (sources.files, sources.self_signed) = (files, self_signed));
    }

    pub fn set_ordered(&self, identity: Identity) {
        self.change(|sources| sources.ordered = Some(identity));
    }

    pub fn all(&self) -> Vec<Identity> {
        self.sources.lock().unwrap_or_else(PoisonError::into_inner).all()
    }

    fn change(&self, change: impl FnOnce(&mut Sources)) {
        let mut sources = self.sources.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut sources);
        self.certificates.replace(sources.all());
    }
}
