//! Certificates and keys out of files, however they were saved.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustls::pki_types::pem::{PemObject, SectionKind};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};

use crate::SetupError;
use crate::provider::provider;

/// A bundle of every public authority is about 250 KiB.
const MAX_FILE: u64 = 8 << 20;

/// What one file holds.
#[derive(Default)]
pub(crate) struct Contents {
    pub certificates: Vec<CertificateDer<'static>>,
    pub keys: Vec<PrivateKeyDer<'static>>,
    pub revocations: Vec<CertificateRevocationListDer<'static>>,
    /// The labels of the sections that are no certificate or key, such as `CERTIFICATE REQUEST`.
    pub others: Vec<String>,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Self, SetupError> {
        Self::read_from(path, File::open(path))
    }

    pub fn read_from(path: &Path, file: io::Result<impl Read>) -> Result<Self, SetupError> {
        let name = path.display();
        let mut bytes = Vec::new();
        let read = file.and_then(|f| f.take(MAX_FILE + 1).read_to_end(&mut bytes));
        read.map_err(|error| SetupError::new(format!("cannot read {name}: {}", reason(&error))))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(SetupError::new(format!("{name} is over 8 MiB, so it is no PEM file")));
        }
        Self::parse(&bytes).map_err(|problem| SetupError::new(format!("{name} {problem}")))
    }

    /// The error continues a sentence that starts with the file's name.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        // Going by the markers rather than by lines takes in every line ending, indentation,
        // files joined without a newline, and values from JSON or the environment.
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\\r", "\n").replace("\\n", "\n");
        if !text.contains("-----BEGIN ") && bytes.first() == Some(&0x30) {
            return Self::parse_der(bytes);
        }
        if !text.contains("-----BEGIN ") && text.contains('\0') {
            return Err(
                "has NUL bytes, like UTF-16 without a byte order mark; save it as UTF-8".into()
            );
        }
        let mut contents = Self::default();
        for section in text.split("-----BEGIN ").skip(1) {
            let (label, rest) = section.split_once("-----").ok_or("has a damaged BEGIN line")?;
            let Some((body, _)) = rest.split_once("-----END ") else {
                return Err(format!("is cut short: its {label} has no END line"));
            };
            contents.add(label, body)?;
        }
        Ok(contents)
    }

    fn add(&mut self, label: &str, body: &str) -> Result<(), String> {
        if label == "ENCRYPTED PRIVATE KEY" || body.contains("Proc-Type:") {
            return Err("has a key that is protected by a passphrase \
                (remove it: openssl pkey -in KEY -out plain.pem)"
                .into());
        }
        let body: String = body.split_whitespace().collect();
        let clean = format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n");
        match <(SectionKind, Vec<u8>)>::pem_slice_iter(clean.as_bytes()).next() {
            Some(Ok((SectionKind::Certificate, der))) => self.certificates.push(der.into()),
            Some(Ok((SectionKind::Crl, der))) => {
                self.revocations.push(der.into());
                self.others.push(label.into());
            }
            Some(Ok((kind, der))) => match PrivateKeyDer::from_pem(kind, der) {
                Some(key) => self.keys.push(key),
                None => self.others.push(label.into()),
            },
            Some(Err(_)) => return Err(format!("is damaged: its {label} is not valid base64")),
            None => self.others.push(label.into()),
        }
        Ok(())
    }

    fn parse_der(bytes: &[u8]) -> Result<Self, String> {
        let certificate = CertificateDer::from(bytes.to_vec());
        if webpki::anchor_from_trusted_cert(&certificate).is_ok() {
            return Ok(Self { certificates: vec![certificate], ..Self::default() });
        }
        // The first bytes of a PKCS#12 file pass for a key's, so only loading it tells.
        let loads = |key: &PrivateKeyDer| provider().key_provider.load_private_key(key.clone_key());
        match PrivateKeyDer::try_from(bytes.to_vec()) {
            Ok(key) if loads(&key).is_ok() => Ok(Self { keys: vec![key], ..Self::default() }),
            _ => Err("is neither PEM nor DER \
                (convert a .p12 or .pfx: openssl pkcs12 -in FILE -nodes -out site.pem)"
                .into()),
        }
    }

    /// Continues "has no certificate" or "has no private key" with what is there instead.
    pub fn instead(&self) -> String {
        match (self.others.first(), self.certificates.first(), self.keys.first()) {
            (_, Some(_), _) => ", only certificates".into(),
            (_, _, Some(_)) => ", only a private key".into(),
            (Some(label), ..) => format!(", only a section marked {label}"),
            _ => ": no line starts with -----BEGIN".into(),
        }
    }
}

fn reason(error: &io::Error) -> String {
    let text = error.to_string().to_lowercase();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}
