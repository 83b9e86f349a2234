//! An upstream's HTTP/1 response, against the framing rules of RFC 9112 written out line by line.
//! What is passed on must also read back the same, however the input was cut.

use pagepass_http::body::Reader;
use pagepass_http::chunked::Encoder;
use pagepass_http::{field, hop, response};

pub fn check(input: &[u8]) -> bool {
    let mut slots = response::slots();
    let Ok(Some(head)) = response::parse(input, false, &mut slots) else { return false };
    for cut in super::cuts(head.len) {
        assert!(matches!(response::parse(&input[..cut], false, &mut response::slots()), Ok(None)));
    }
    let text = input[..head.len].to_ascii_lowercase();
    let values = |wanted: &'static [u8]| {
        let lines =
            field::lines(text.trim_ascii_start().splitn(2, |&it| it == b'\n').nth(1).unwrap());
        lines.filter(move |(name, _)| *name == wanted).map(|(_, value)| value).collect::<Vec<_>>()
    };
    let length = |value: &&[u8]| str::from_utf8(value).unwrap().parse::<u64>().unwrap();
    let lengths: Vec<_> = values(b"content-length").iter().map(length).collect();
    assert!(lengths.iter().all(|&len| Some(len) == head.content_length));
    let expected = match (&values(b"transfer-encoding")[..], lengths.first()) {
        ([] | [b"chunked"], _) if !head.status.has_content() => Some(0),
        ([], len) => len.copied(),
        ([b"chunked"], None) => None,
        other => panic!("{other:?} was accepted"),
    };
    assert_eq!(head.body.remaining(), expected);
    assert!(!(head.keep_alive && head.body.ends_with_close()));
    for passed in hop::end_to_end(head.fields) {
        assert!(!passed.value.iter().any(|byte| b"\r\n\0".contains(byte)));
        let framing = ["content-length", "transfer-encoding", "connection"];
        assert!(!framing.contains(&&*passed.name.to_ascii_lowercase()));
    }

    let again = || response::parse(input, false, &mut response::slots()).unwrap().unwrap().body;
    let whole = read(again(), &input[head.len..], usize::MAX);
    assert_eq!(whole, read(again(), &input[head.len..], 1));
    let Some((data, trailers, _)) = whole else { return false };
    let (mut encoder, mut wire) = (Encoder::default(), Vec::new());
    encoder.open(data.len() as u64, &mut wire);
    for part in data.chunks(3) {
        assert_eq!(encoder.open(part.len() as u64, &mut wire), part.len() as u64);
        wire.extend(part);
        encoder.advance(part.len() as u64, &mut wire);
    }
    encoder.finish(&trailers, &mut wire);
    assert_eq!(read(Reader::chunked(), &wire, 7), Some((data, trailers, wire.len())));
    true
}

/// The data, the trailers and the bytes consumed of a body that is whole, read `step` at a time.
fn read(mut reader: Reader, wire: &[u8], step: usize) -> Option<(Vec<u8>, Vec<u8>, usize)> {
    let (mut data, mut trailers, mut used) = (Vec::new(), Vec::new(), 0);
    for mut part in wire.chunks(step) {
        used += part.len();
        while let bytes @ [_, ..] = reader.next(&mut part).ok()? {
            data.extend(bytes);
        }
        used -= part.len();
    }
    reader.push_trailers(&mut trailers);
    (reader.is_whole() || reader.ends_with_close()).then_some((data, trailers, used))
}

pub fn seeds() -> Vec<Vec<u8>> {
    super::owned(&[
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\ncontent-length: 5\r\nA: b\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nhe\r\n3\r\nllo\r\n0\r\nA: b\r\n\r\n",
        b"HTTP/1.0 404 \r\nConnection: keep-alive, A\r\nA: b\r\n\r\nuntil the close",
        b"HTTP/1.1 304 Not Modified\nContent-Length: 9\n\n",
    ])
}
