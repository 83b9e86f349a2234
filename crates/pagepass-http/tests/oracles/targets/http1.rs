//! HTTP/1 framing: a stream of pipelined requests with their bodies.
//!
//! Whatever the parser accepts, a line-by-line reading of RFC 9112 must frame the same way, and
//! where the input is cut must change nothing.

use pagepass_http::chunked::{Decoder, Next};
use pagepass_http::http1::{self, Framing, Head};

pub fn check(mut input: &[u8]) -> bool {
    loop {
        let mut slots = http1::slots();
        let Ok(Some(head)) = http1::parse(input, &mut slots) else { return false };
        for cut in super::cuts(head.len) {
            let partial = http1::parse(&input[..cut], &mut http1::slots()).map(|it| it.is_some());
            assert_eq!(partial, Ok(false), "cut at {cut}");
        }
        let (text, rest) = input.split_at(head.len);
        let body_len = match check_head(text, &head) {
            Framing::Length(len) => usize::try_from(len).ok().filter(|&len| len <= rest.len()),
            Framing::Chunked => check_chunked(rest),
        };
        let Some(body_len) = body_len else { return false };
        input = &rest[body_len..];
        if input.is_empty() || !head.keep_alive {
            return true;
        }
    }
}

fn check_head(text: &[u8], head: &Head<'_>) -> Framing {
    let lines = text.split_inclusive(|&byte| byte == b'\n').map(|line| {
        let line = line.strip_suffix(b"\n").expect("the head ends with a line");
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        assert!(!line.contains(&b'\r') && !line.contains(&0));
        line
    });
    let lines: Vec<_> = lines.skip_while(|line| line.is_empty()).collect();
    let [request_line, lines @ .., b""] = &lines[..] else { panic!("no empty line at the end") };
    let words: Vec<_> = request_line.split(|&byte| byte == b' ').collect();
    let (request, [method, target, version]) = (&head.request, words.try_into().unwrap());
    assert_eq!([method, version], [request.method_name, request.version.name()].map(str::as_bytes));
    assert!(target.ends_with(request.target) || request.target == b"/");

    assert_eq!(lines.len(), request.fields.len());
    for (line, field) in lines.iter().zip(request.fields) {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':').unwrap());
        assert!(!name.is_empty() && name.iter().all(u8::is_ascii_graphic), "a folded line");
        assert_eq!((name, value[1..].trim_ascii()), (field.name.as_bytes(), field.value));
    }
    let values = |name: &str| -> Vec<_> {
        let fields = request.fields.iter().filter(|field| field.name.eq_ignore_ascii_case(name));
        fields.map(|field| String::from_utf8_lossy(field.value).to_ascii_lowercase()).collect()
    };
    assert!(values("host").len() == 1 || values("host").is_empty() && version == b"HTTP/1.0");
    let framing = match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        ([], []) => Framing::Length(0),
        ([digits], []) if !digits.starts_with('+') => Framing::Length(digits.parse().unwrap()),
        ([], codings) if version == b"HTTP/1.1" => {
            assert_eq!(codings.join(",").trim_matches([',', ' ', '\t']), "chunked");
            Framing::Chunked
        }
        ambiguous => panic!("accepted {ambiguous:?}"),
    };
    assert_eq!(framing, head.body);
    framing
}

/// The length of the encoded body, if it is whole and valid.
fn check_chunked(input: &[u8]) -> Option<usize> {
    let [decoded, lenient] = [Decoder::default, Decoder::for_response].map(|new| {
        let decoded = decode_chunked(new(), input, usize::MAX);
        assert_eq!(decode_chunked(new(), input, 1), decoded);
        decoded
    });
    assert!(decoded.is_none() || lenient == decoded);
    // The model knows nothing of the limits on long lines.
    if decoded.is_some() || input.len() < 4096 {
        assert_eq!(chunked_model(input), decoded);
    }
    decoded.map(|(_, len)| len)
}

fn decode_chunked(
    mut decoder: Decoder,
    input: &[u8],
    piece_len: usize,
) -> Option<(Vec<u8>, usize)> {
    let (mut data, mut at) = (Vec::new(), 0);
    while at < input.len() {
        let mut piece = &input[at..][..piece_len.min(input.len() - at)];
        at += piece.len();
        let next = decoder.decode(&mut piece).ok()?;
        at -= piece.len();
        match next {
            Next::NeedMore => assert!(piece.is_empty()),
            Next::Data(len) => {
                data.extend(input[at..].get(..len as usize)?);
                at += len as usize;
            }
            Next::End => return Some((data, at)),
        }
    }
    None
}

fn chunked_model(input: &[u8]) -> Option<(Vec<u8>, usize)> {
    fn line<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
        let len = rest.windows(2).position(|pair| pair == b"\r\n")?;
        let line = &rest.split_off(..len + 2)?[..len];
        line.iter().all(|&byte| byte == b'\t' || !byte.is_ascii_control()).then_some(line)
    }
    let (mut rest, mut data) = (input, Vec::new());
    loop {
        let size_line = line(&mut rest)?;
        let digits = match size_line.iter().position(|&byte| byte == b';') {
            Some(extension) => size_line[..extension].trim_ascii_end(),
            None => size_line,
        };
        let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?;
        match usize::from_str_radix(digits, 16).ok()? {
            0 => break,
            len => data.extend(rest.split_off(..len)?),
        }
        rest = rest.strip_prefix(b"\r\n")?;
    }
    while !line(&mut rest)?.is_empty() {}
    Some((data, input.len() - rest.len()))
}

pub fn seeds() -> Vec<Vec<u8>> {
    super::owned(&[
        b"GET /a?b HTTP/1.1\r\nHost: c:80\r\nRange:  bytes=0- \r\n\r\nHEAD / HTTP/1.0\n\n",
        b"\r\nOPTIONS * HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n",
        b"PUT http://a/b HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\nExpect: 100-continue\r\n\r\nabc",
        b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: Chunked\r\n\r\n\
          3 ;x=y\r\nabc\r\n0A\r\n0123456789\r\n0\r\nSum: 1\r\n\r\n",
        b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
    ])
}
