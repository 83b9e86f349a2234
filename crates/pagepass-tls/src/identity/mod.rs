//! A certificate chain with its private key.

pub(crate) mod generate;
pub(crate) mod pem;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::digest;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;

pub use self::generate::SigningRequest;
use self::pem::Contents;
use crate::SetupError;
use crate::leaf::Leaf;
use crate::provider::provider;

/// A certificate chain and the private key that is known to match it.
#[derive(Clone, Debug)]
pub struct Identity {
    pub(crate) certified: Arc<CertifiedKey>,
    names: Vec<String>,
    validity: Range<SystemTime>,
}

impl Identity {
    /// Loads a chain and its key, which may be the same file. Keys may be PKCS#1, PKCS#8 or SEC1,
    /// and files PEM or DER.
    pub fn load(chain: &Path, key: &Path) -> Result<Self, SetupError> {
        Self::load_with(chain, key, |path| File::open(path))
    }

    /// Like [`load`](Self::load), for a process that opens its files in some other way.
    pub fn load_with<R: Read>(
        chain: &Path,
        key: &Path,
        open: impl Fn(&Path) -> io::Result<R>,
    ) -> Result<Self, SetupError> {
        let certificates = Contents::read_from(chain, open(chain))?;
        // One file is read once: it may be a pipe, or be replaced between two reads.
        let keys = if key == chain { None } else { Some(Contents::read_from(key, open(key))?) };
        let keys = keys.as_ref().unwrap_or(&certificates);
        Self::pair((&certificates, &chain.display()), (keys, &key.display()))
    }

    /// Reads the text of one file that holds both chain and key.
    pub fn from_pem(pem: &[u8]) -> Result<Self, SetupError> {
        const NAME: &str = "the PEM text";
        let contents =
            Contents::parse(pem).map_err(|problem| SetupError::new(format!("{NAME} {problem}")))?;
        Self::pair((&contents, &NAME), (&contents, &NAME))
    }

    fn pair(
        (chain, chain_name): (&Contents, &dyn Display),
        (keys, key_name): (&Contents, &dyn Display),
    ) -> Result<Self, SetupError> {
        if chain.certificates.is_empty() {
            let instead = chain.instead();
            return Err(SetupError::new(format!("{chain_name} has no certificate{instead}")));
        }
        let Some(key) = keys.keys.first() else {
            let instead = keys.instead();
            return Err(SetupError::new(format!("{key_name} has no private key{instead}")));
        };
        let key = provider().key_provider.load_private_key(key.clone_key()).map_err(|_| {
            SetupError::new(format!(
                "the key in {key_name} is damaged or of an unsupported kind \
                 (use RSA of 2048 to 8192 bits, ECDSA P-256, P-384 or P-521, or Ed25519)"
            ))
        })?;

        let unreadable = || {
            SetupError::new(format!("the certificate in {chain_name} is damaged (issue it again)"))
        };
        // Bundles are often joined in the wrong order, so the key says which one is the leaf.
        let mut certificates = chain.certificates.clone();
        let own = key.public_key();
        let is_leaf = |der: &CertificateDer<'_>| {
            Leaf::parse(der).is_ok_and(|leaf| own.as_deref() == Some(&leaf.key[..]))
        };
        let Some(leaf) = chain.certificates.iter().position(is_leaf) else {
            Leaf::parse(&certificates[0]).map_err(|_| unreadable())?;
            return Err(SetupError::new(format!(
                "the key in {key_name} does not match the certificate in {chain_name} \
                 (use the key that the certificate was requested with)"
            )));
        };
        certificates[..=leaf].rotate_right(1);

        let Leaf { validity, has_extensions, .. } =
            Leaf::parse(&certificates[0]).map_err(|_| unreadable())?;
        // webpki reads only version 3, and only extensions can hold names.
        let mut names = Vec::new();
        if has_extensions {
            let parsed =
                webpki::EndEntityCert::try_from(&certificates[0]).map_err(|_| unreadable())?;
            names.extend(parsed.valid_dns_names().map(str::to_ascii_lowercase));
        }
        Ok(Self { certified: Arc::new(CertifiedKey::new(certificates, key)), names, validity })
    }

    /// The DNS names of the certificate, in lower case. They may start with `*.`.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// From when until when the certificate is valid.
    pub fn validity(&self) -> Range<SystemTime> {
        self.validity.clone()
    }

    /// The SHA-256 of the certificate, as browsers show it and [`Client::pinned`] takes it.
    ///
    /// [`Client::pinned`]: crate::Client::pinned
    pub fn fingerprint(&self) -> [u8; 32] {
        sha256(&self.certified.cert[0])
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest::digest(&digest::SHA256, bytes).as_ref());
    hash
}
