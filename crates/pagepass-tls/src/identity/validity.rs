//! When a certificate is valid, which webpki checks but does not tell, and for which key, which it
//! does not tell of version 1.

use std::ops::Range;
use std::time::SystemTime;

use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

/// Of RFC 5280, section 4.1.
pub(crate) struct Fields {
    pub validity: Range<SystemTime>,
    /// The whole `subjectPublicKeyInfo`, as DER.
    pub public_key: Vec<u8>,
    pub has_extensions: bool,
}

pub(crate) fn validity(certificate: &[u8]) -> Option<Range<SystemTime>> {
    fields(certificate).map(|fields| fields.validity)
}

pub(crate) fn fields(certificate: &[u8]) -> Option<Fields> {
    let parsed = yasna::parse_der(certificate, |reader| {
        reader.read_sequence(|signed| {
            let fields = signed.next().read_sequence(read_body)?;
            skip_rest(signed).map(|_| fields)
        })
    });
    parsed.ok()
}

fn read_body(body: &mut BERReaderSeq<'_, '_>) -> ASN1Result<Fields> {
    body.read_optional(|version| version.read_tagged(Tag::context(0), |number| number.read_u8()))?;
    for _field in ["serialNumber", "signature", "issuer"] {
        body.next().read_der()?;
    }
    let validity =
        body.next().read_sequence(|pair| Ok(read_time(pair.next())?..read_time(pair.next())?))?;
    let (_subject, public_key) = (body.next().read_der()?, body.next().read_der()?);
    Ok(Fields { validity, public_key, has_extensions: skip_rest(body)? })
}

fn read_time(reader: BERReader<'_, '_>) -> ASN1Result<SystemTime> {
    if reader.lookahead_tag()? == TAG_UTCTIME {
        Ok((*reader.read_utctime()?.datetime()).into())
    } else {
        Ok((*reader.read_generalized_time()?.datetime()).into())
    }
}

/// Returns whether there was any.
fn skip_rest(fields: &mut BERReaderSeq<'_, '_>) -> ASN1Result<bool> {
    let mut has_any = false;
    while fields.read_optional(|field| field.read_der())?.is_some() {
        has_any = true;
    }
    Ok(has_any)
}
