//! A server's own certificate: one that we serve, or one that the user has named as trusted.
//!
//! Those that people make by hand are often of version 1, or have their name only in the subject.
//! webpki reads neither, and does not tell a certificate's dates. This sees only the user's own
//! certificates, and those of clients once they are verified.

use std::ops::Range;
use std::time::SystemTime;

use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{ServerName, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, DigitallySignedStruct, Error};
use yasna::models::ObjectIdentifier;
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const SUBJECT_ALT_NAME: &[u64] = &[2, 5, 29, 17];

/// The fields of RFC 5280, section 4.1, that matter here.
pub(crate) struct Leaf {
    pub validity: Range<SystemTime>,
    pub common_name: Option<String>,
    pub key: SubjectPublicKeyInfoDer<'static>,
    /// Then the common name does not count (RFC 6125, section 6.4.4).
    pub has_alt_names: bool,
    pub has_extensions: bool,
}

impl Leaf {
    pub fn parse(certificate: &[u8]) -> Result<Self, CertificateError> {
        let parsed = yasna::parse_der(certificate, |reader| {
            reader.read_sequence(|signed| {
                let leaf = signed.next().read_sequence(read_body)?;
                skip_rest(signed).map(|()| leaf)
            })
        });
        parsed.map_err(|_| CertificateError::BadEncoding)
    }

    pub fn has_common_name(&self, name: &ServerName<'_>) -> bool {
        let (name, Some(own)) = (name.to_str(), &self.common_name) else { return false };
        let parent = name.split_once('.').filter(|_| name.parse::<std::net::IpAddr>().is_err());
        let wildcard = own.strip_prefix("*.").zip(parent);
        own.eq_ignore_ascii_case(&name)
            || wildcard.is_some_and(|(own, (_, parent))| own.eq_ignore_ascii_case(parent))
    }

    /// In TLS 1.2 a scheme does not name the curve, so each of its algorithms is tried.
    pub fn verify_tls12_signature(
        &self,
        message: &[u8],
        signed: &DigitallySignedStruct,
        supported: &WebPkiSupportedAlgorithms,
    ) -> Result<(), Error> {
        let key = webpki::RawPublicKeyEntity::try_from(&self.key);
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        let schemes = supported.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| algorithms.iter());
        match algorithms.any(|&one| key.verify_signature(one, message, signed.signature()).is_ok())
        {
            true => Ok(()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }
}

fn read_body(body: &mut BERReaderSeq<'_, '_>) -> ASN1Result<Leaf> {
    body.read_optional(|version| version.read_tagged(Tag::context(0), |number| number.read_u8()))?;
    for _field in ["serialNumber", "signature", "issuer"] {
        body.next().read_der()?;
    }
    let validity =
        body.next().read_sequence(|pair| Ok(read_time(pair.next())?..read_time(pair.next())?))?;
    let common_name = yasna::parse_der(&body.next().read_der()?, read_common_name).ok().flatten();
    let key = body.next().read_der()?.into();
    let mut kinds = Vec::new();
    while let Some(field) = body.read_optional(|field| field.read_tagged_der())? {
        if field.tag() == Tag::context(3) {
            kinds = yasna::parse_der(field.value(), |all| all.collect_sequence_of(read_kind))?;
        }
    }
    let has_alt_names = kinds.contains(&ObjectIdentifier::from_slice(SUBJECT_ALT_NAME));
    Ok(Leaf { validity, common_name, key, has_alt_names, has_extensions: !kinds.is_empty() })
}

fn read_time(reader: BERReader<'_, '_>) -> ASN1Result<SystemTime> {
    if reader.lookahead_tag()? == TAG_UTCTIME {
        Ok((*reader.read_utctime()?.datetime()).into())
    } else {
        Ok((*reader.read_generalized_time()?.datetime()).into())
    }
}

fn read_common_name(subject: BERReader<'_, '_>) -> ASN1Result<Option<String>> {
    let mut common_name = None;
    subject.read_sequence_of(|part| {
        part.read_set_of(|attribute| {
            attribute.read_sequence(|pair| {
                let (kind, value) = (pair.next().read_oid()?, pair.next().read_tagged_der()?);
                if kind == ObjectIdentifier::from_slice(COMMON_NAME) {
                    common_name = String::from_utf8(value.value().to_vec()).ok();
                }
                Ok(())
            })
        })
    })?;
    Ok(common_name)
}

fn read_kind(extension: BERReader<'_, '_>) -> ASN1Result<ObjectIdentifier> {
    extension.read_sequence(|fields| {
        let kind = fields.next().read_oid()?;
        skip_rest(fields).map(|()| kind)
    })
}

fn skip_rest(fields: &mut BERReaderSeq<'_, '_>) -> ASN1Result<()> {
    while fields.read_optional(|field| field.read_der())?.is_some() {}
    Ok(())
}
