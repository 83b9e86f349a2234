//! The server name in a ClientHello against rustls's, however the hello is cut into records and
//! packets. A relay that read another name than the server behind it would route wrongly.

use pagepass_http::preamble::hello;

pub fn check(input: &[u8]) -> bool {
    let verdict = hello::parse(input);
    if let Some(theirs) = name_by_rustls(input) {
        // rustls skips what follows the name in its list. We refuse that, as OpenSSL does.
        let is_alone = bytes_after_name(&message(input)) == Some(0);
        if is_alone || verdict != Err(hello::Error::Malformed) {
            assert_eq!(verdict, Ok(Some(hello::Hello { server_name: Some(theirs) })));
        }
    }
    let mut cuts = super::cuts(input.len()).map(|cut| hello::parse(&input[..cut]));
    assert!(cuts.all(|early| early == Ok(None) || early == verdict), "a verdict was taken back");
    let Ok(Some(found)) = &verdict else { return false };

    let message = message(input);
    if let Some(name) = &found.server_name {
        let is_name = |bytes: &[u8]| bytes.eq_ignore_ascii_case(name.as_bytes());
        assert!(name.len() <= 253 && message.windows(name.len()).any(is_name));
        assert!(name.bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()));
    }
    for record_len in [1 + input.len() % 7, 16_384] {
        let again = records(&message, record_len);
        assert!(again.len() > hello::MAX_LEN || hello::parse(&again) == verdict);
    }
    true
}

fn name_by_rustls(mut input: &[u8]) -> Option<String> {
    // rustls also takes records that start with another major version, or are empty.
    message_len(&message(input))?;
    let mut acceptor = rustls::server::Acceptor::default();
    while acceptor.read_tls(&mut input).ok()? > 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(accepted.client_hello().server_name()?.to_ascii_lowercase());
        }
    }
    None
}

/// How much follows the first name in its extension. Searching for the bytes would not do: they
/// can stand in the hello's random field too.
fn bytes_after_name(message: &[u8]) -> Option<usize> {
    fn field<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
        let len = bytes.split_off(..width)?.iter().fold(0, |len, &byte| len << 8 | byte as usize);
        bytes.split_off(..len)
    }
    let mut rest = message.get(4 + 2 + 32..)?;
    [1, 2, 1].into_iter().try_for_each(|width| field(&mut rest, width).map(drop))?;
    let mut extensions = field(&mut rest, 2)?;
    loop {
        if let ([0, 0], extension) = (extensions.split_off(..2)?, field(&mut extensions, 2)?) {
            let mut entry = extension.get(3..)?;
            return field(&mut entry, 2).map(|_| entry.len());
        }
    }
}

/// The contents of the well-formed handshake records at the front.
fn message(mut input: &[u8]) -> Vec<u8> {
    let mut message = Vec::new();
    while let [22, 3, _, high, low, rest @ ..] = input {
        let len = usize::from(u16::from_be_bytes([*high, *low]));
        let Some((fragment @ [_, ..], rest)) = rest.split_at_checked(len) else { break };
        message.extend(fragment);
        input = rest;
    }
    message
}

/// `None` if the first handshake message is not whole.
fn message_len(message: &[u8]) -> Option<usize> {
    let len = 4 + (u32::from_be_bytes(*message.first_chunk()?) & 0xff_ffff) as usize;
    (len <= message.len()).then_some(len)
}

fn records(message: &[u8], record_len: usize) -> Vec<u8> {
    message.chunks(record_len).flat_map(|part| [vec![22, 3, 1], sized(2, part)].concat()).collect()
}

fn sized(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

fn name_extension(name: &[u8]) -> Vec<u8> {
    let list = sized(2, &[vec![0], sized(2, name)].concat());
    [vec![0, 0], sized(2, &list)].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let name = name_extension;
    let hello = |extensions: &[u8], record_len| {
        let signature_algorithms = b"\0\x0d\0\x04\0\x02\x04\x03";
        let extensions = sized(2, &[signature_algorithms, extensions].concat());
        let body = [&[3, 3][..], &[7; 32], b"\0\0\x02\x13\x01\x01\0", &extensions].concat();
        records(&[vec![1], sized(3, &body)].concat(), record_len)
    };
    let seeds = vec![
        hello(&name(b"Example.COM."), 16_384),
        hello(&[b"\xfa\xfa\0\x01\0".to_vec(), name(b"a.b")].concat(), 30),
        hello(&[name(b"a"), name(b"b")].concat(), 16_384),
        hello(b"", 16_384),
    ];
    assert_eq!(name_by_rustls(&seeds[0]).as_deref(), Some("example.com"), "rustls reads the seeds");
    seeds
}
