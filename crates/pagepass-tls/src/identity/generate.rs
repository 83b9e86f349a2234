//! Keys and certificates that we make ourselves. Every key is ECDSA P-256.

use std::time::{Duration, SystemTime};

use rcgen::{CertificateParams, CustomExtension, DistinguishedName, DnType, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;

use crate::provider::provider;
use crate::{Identity, SetupError};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

impl Identity {
    /// A new key and a certificate for these DNS names and IP addresses, valid for a year.
    pub fn self_signed(names: &[impl AsRef<str>]) -> Result<Self, SetupError> {
        Self::self_signed_pem(names).and_then(|pem| Self::from_pem(pem.as_bytes()))
    }

    /// Like [`self_signed`](Self::self_signed), as the text of one file with certificate and key.
    pub fn self_signed_pem(names: &[impl AsRef<str>]) -> Result<String, SetupError> {
        let mut params = params(names)?;
        params.distinguished_name.push(DnType::CommonName, "pagepass self-signed");
        params.extended_key_usages.push(rcgen::ExtendedKeyUsagePurpose::ServerAuth);
        // A day's grace for clients whose clocks are behind.
        params.not_before = (SystemTime::now() - DAY).into();
        params.not_after = (SystemTime::now() + 365 * DAY).into();
        let key = KeyPair::generate().map_err(failed)?;
        Ok(params.self_signed(&key).map_err(failed)?.pem() + &key.serialize_pem())
    }
}

/// The certificate that answers a tls-alpn-01 challenge (RFC 8737, section 3).
pub(crate) fn challenge(name: &str, key_authorization: &str) -> Result<CertifiedKey, SetupError> {
    let digest = super::sha256(key_authorization.as_bytes());
    let mut params = params(&[name])?;
    params.distinguished_name.push(DnType::CommonName, "pagepass ACME challenge");
    params.custom_extensions.push(CustomExtension::new_acme_identifier(&digest));
    let key = KeyPair::generate().map_err(failed)?;
    let certificate = params.self_signed(&key).map_err(failed)?;
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let key = provider().key_provider.load_private_key(key.into()).map_err(failed)?;
    Ok(CertifiedKey::new(vec![certificate.der().clone()], key))
}

/// A new key, and the request that asks an authority to certify it.
pub struct SigningRequest {
    /// The PKCS#10 request, as DER.
    pub der: Vec<u8>,
    /// The private key, as PEM.
    pub key: String,
}

impl SigningRequest {
    /// A request for these DNS names.
    pub fn new(names: &[impl AsRef<str>]) -> Result<Self, SetupError> {
        let key = KeyPair::generate().map_err(failed)?;
        let request = params(names)?.serialize_request(&key).map_err(failed)?;
        Ok(Self { der: request.der().to_vec(), key: key.serialize_pem() })
    }
}

fn params(names: &[impl AsRef<str>]) -> Result<CertificateParams, SetupError> {
    let names: Vec<_> = names.iter().map(|name| name.as_ref().to_owned()).collect();
    let mut params = CertificateParams::new(names).map_err(failed)?;
    params.distinguished_name = DistinguishedName::new();
    Ok(params)
}

fn failed(error: impl std::fmt::Display) -> SetupError {
    SetupError::new(format!("cannot make a certificate: {error}"))
}
