//! The server name in a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3), which may
//! be split over any number of records.

use std::fmt;

use super::{Reader, may_start_with};

/// The most input that is looked at. A hello with post-quantum key shares is about 2 KiB.
pub const MAX_LEN: usize = 64 << 10;

/// A handshake record, and the major version of every TLS.
const RECORD_PREFIX: &[u8] = &[22, 3];
const CLIENT_HELLO: u8 = 1;

/// What a whole ClientHello says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Printable ASCII in lower case, with no dot at the end. `None` if the client named no server.
    pub server_name: Option<String>,
}

/// Why the bytes are not a ClientHello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// They are another protocol.
    NotTls,
    /// They start as TLS, and then break its rules.
    Malformed,
    /// The hello does not end within [`MAX_LEN`].
    TooLong,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotTls => "not TLS",
            Self::Malformed => "a malformed ClientHello",
            Self::TooLong => "a ClientHello above 64 KiB",
        })
    }
}

impl std::error::Error for Error {}

/// Parses the ClientHello at the front of `input`.
pub fn parse(input: &[u8]) -> Result<Option<Hello>, Error> {
    if !may_start_with(input, RECORD_PREFIX) {
        return Err(Error::NotTls);
    }
    let mut records = Reader(&input[..input.len().min(MAX_LEN)]);
    let mut message = Vec::new();
    while let Some(fragment) = next_record(&mut records)? {
        message.extend_from_slice(fragment);
        if message[0] != CLIENT_HELLO {
            return Err(Error::Malformed);
        }
        if let Some(body) = Reader(&message[1..]).field(3) {
            return read_hello(body).map(Some).ok_or(Error::Malformed);
        }
    }
    if input.len() < MAX_LEN { Ok(None) } else { Err(Error::TooLong) }
}

/// The next record's contents, which are never empty.
fn next_record<'a>(records: &mut Reader<'a>) -> Result<Option<&'a [u8]>, Error> {
    if !may_start_with(records.0, RECORD_PREFIX) {
        return Err(Error::Malformed);
    }
    match records.take(3).and_then(|_| records.number(2)) {
        None => Ok(None),
        Some(len @ 1..=16384) => Ok(records.take(len)),
        Some(_) => Err(Error::Malformed),
    }
}

fn read_hello(mut body: Reader<'_>) -> Option<Hello> {
    // The version and the random bytes; the session, the ciphers and the compression methods.
    body.take(2 + 32)?;
    for width in [1, 2, 1] {
        body.field(width)?;
    }
    // Before TLS 1.3 the extensions may be left out.
    let mut extensions = if body.0.is_empty() { body } else { body.field(2)? };
    let mut server_name = None;
    while !extensions.0.is_empty() {
        let (kind, extension) = (extensions.number(2)?, extensions.field(2)?);
        // With two names, we and the server might each believe another.
        if kind == 0 && server_name.replace(read_name(extension)?).is_some() {
            return None;
        }
    }
    Some(Hello { server_name })
}

fn read_name(mut extension: Reader<'_>) -> Option<String> {
    let mut names = extension.field(2)?;
    let (kind, name) = (names.number(1)?, names.field(2)?.0);
    let name = name.strip_suffix(b".").unwrap_or(name);
    let valid = (1..=253).contains(&name.len()) && name.iter().all(u8::is_ascii_graphic);
    (kind == 0 && names.0.is_empty() && valid)
        .then(|| String::from_utf8_lossy(name).to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn field(width: usize, bytes: &[u8]) -> Vec<u8> {
        [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
    }

    /// A hello with a server name extension for each of `names`, in records of `size` bytes.
    fn hello(names: &[&[u8]], size: usize) -> Vec<u8> {
        let mut extensions = [&[0, 21][..], &field(2, &[0; 40])].concat();
        for name in names {
            let list = field(2, &[&[0][..], &field(2, name)].concat());
            extensions.extend([&[0, 0][..], &field(2, &list)].concat());
        }
        let body = [&[3; 34][..], &[0, 0, 2, 0x13, 1, 1, 0], &field(2, &extensions)].concat();
        let message = [&[CLIENT_HELLO][..], &field(3, &body)].concat();
        message.chunks(size).flat_map(|part| [&[22, 3, 1][..], &field(2, part)].concat()).collect()
    }

    #[test]
    fn the_name_is_found_however_the_hello_is_split() {
        for size in [1, 2, 3, 7, 60, 16384] {
            let mut bytes = hello(&[b"DB.Example."], size);
            assert!((0..bytes.len()).all(|cut| parse(&bytes[..cut]) == Ok(None)));
            bytes.extend(b"early data");
            assert_eq!(parse(&bytes).unwrap().unwrap().server_name.unwrap(), "db.example");
        }
        assert_eq!(parse(&hello(&[], 99)), Ok(Some(Hello { server_name: None })));
    }

    #[test]
    fn wrong_bytes_are_refused() {
        assert_eq!(parse(b"G"), Err(Error::NotTls));
        assert_eq!(parse(&[22, 3, 1, 0, 0]), Err(Error::Malformed));
        for names in [&[&b"a\nb"[..]][..], &[b""], &[b"a", b"b"]] {
            assert_eq!(parse(&hello(names, 99)), Err(Error::Malformed));
        }
        assert_eq!(parse(&[22, 3, 1, 0, 1, 1].repeat(MAX_LEN / 6 + 1)), Err(Error::TooLong));
    }

    #[test]
    fn no_changed_byte_yields_an_unprintable_name() {
        let clean = hello(&[b"a.example"], 50);
        for (at, byte) in (0..clean.len()).flat_map(|at| [0, 1, 10, 255].map(|byte| (at, byte))) {
            let mut bytes = clean.clone();
            bytes[at] = byte;
            if let Ok(Some(Hello { server_name: Some(name) })) = parse(&bytes) {
                assert!(name.bytes().all(|byte| byte.is_ascii_graphic()));
            }
        }
    }
}
