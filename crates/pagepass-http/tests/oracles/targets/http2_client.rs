//! An upstream's HTTP/2 frames. What the client makes of them must be a well-formed response, and
//! the same however the input is cut.

use pagepass_http::http2::client::{Client, Error, Event};
use pagepass_http::http2::hpack::FieldList;

/// The status, the body, whether it ended, and what was sent in answer.
type Outcome = (Option<u16>, Vec<u8>, bool, Vec<u8>);

pub fn check(input: &[u8]) -> bool {
    let whole = run(input, usize::MAX);
    assert_eq!(whole, run(input, 1));
    whole.is_ok_and(|(_, _, has_ended, _)| has_ended)
}

fn run(input: &[u8], step: usize) -> Result<Outcome, Error> {
    let (mut out, mut fields, mut held) = (Vec::new(), FieldList::default(), Vec::new());
    let mut client = Client::new(&mut out);
    client.request(false, false, &mut out, |_| {});
    let (mut status, mut body, mut has_ended, mut promised) = (None, Vec::new(), false, None);
    for part in [&b"\0\0\0\x04\0\0\0\0\0"[..]].into_iter().chain(input.chunks(step)) {
        held.extend(part);
        let mut rest = &held[..];
        while let Some(event) = client.receive(&mut rest, &mut fields, &mut out)? {
            assert!(!has_ended && status.is_some() != matches!(event, Event::Head { .. }));
            has_ended = match event {
                Event::Head { status: found, content_length, last } => {
                    status = Some(found.0).filter(|&status| status >= 200);
                    promised = if found.has_content() { content_length } else { Some(0) };
                    last
                }
                Event::Body { bytes, last } => {
                    body.extend(bytes);
                    last
                }
                Event::Trailers => true,
            };
            let is_text = |text: &[u8]| !text.iter().any(|byte| b"\r\n\0".contains(byte));
            assert!(fields.iter().all(|(name, value)| is_text(name) && is_text(value)));
        }
        held = rest.to_vec();
    }
    let len = body.len() as u64;
    assert!(promised.is_none_or(|promised| if has_ended {
        len == promised
    } else {
        len <= promised
    }));
    assert!(if has_ended { status.is_some() } else { !client.is_ready() });
    Ok((status, body, has_ended, out))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    };
    vec![
        [frame(1, 4, 1, b"\x88\x0f\x0d\x015"), frame(0, 0, 1, b"he"), frame(0, 9, 1, b"\x01llo\0")]
            .concat(),
        [frame(1, 4, 1, b"\x08\x03103"), frame(6, 0, 0, b"12345678"), frame(1, 5, 1, b"\x89")]
            .concat(),
        [frame(1, 0, 1, b"\x88\0\x01a"), frame(9, 4, 1, b"\x01b"), frame(1, 5, 1, b"\0\x01c\x01d")]
            .concat(),
        [
            frame(4, 0, 0, b"\0\x04\0\0\0\x09"),
            frame(8, 0, 1, b"\0\0\0\x01"),
            frame(1, 5, 1, b"\x88"),
        ]
        .concat(),
    ]
}
