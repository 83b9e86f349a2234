//! When a certificate is valid, which webpki checks but does not tell.

use std::ops::Range;
use std::time::SystemTime;

use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

/// The `validity` field of RFC 5280, section 4.1.
pub(crate) fn validity(certificate: &[u8]) -> Option<Range<SystemTime>> {
    let parsed = yasna::parse_der(certificate, |reader| {
        reader.read_sequence(|signed| {
            let validity = signed.next().read_sequence(read_body)?;
            skip_rest(signed).map(|()| validity)
        })
    });
    parsed.ok()
}

fn read_body(body: &mut BERReaderSeq<'_, '_>) -> ASN1Result<Range<SystemTime>> {
    body.read_optional(|version| version.read_tagged(Tag::context(0), |number| number.read_u8()))?;
    for _field in ["serialNumber", "signature", "issuer"] {
        body.next().read_der()?;
    }
    let validity =
        body.next().read_sequence(|pair| Ok(read_time(pair.next())?..read_time(pair.next())?))?;
    skip_rest(body).map(|()| validity)
}

fn read_time(reader: BERReader<'_, '_>) -> ASN1Result<SystemTime> {
    if reader.lookahead_tag()? == TAG_UTCTIME {
        Ok((*reader.read_utctime()?.datetime()).into())
    } else {
        Ok((*reader.read_generalized_time()?.datetime()).into())
    }
}

fn skip_rest(fields: &mut BERReaderSeq<'_, '_>) -> ASN1Result<()> {
    while fields.read_optional(|field| field.read_der())?.is_some() {}
    Ok(())
}
