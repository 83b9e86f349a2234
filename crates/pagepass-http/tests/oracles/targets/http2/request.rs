//! What must hold of a request that the connection lets through.

use pagepass_http::{Request, http1};

/// `sent` is the block as the independent decoder reads it. Returns the announced body length.
pub fn check(request: &Request<'_>, sent: &[(Vec<u8>, Vec<u8>)]) -> Option<u64> {
    let (pseudo, regular) = sent.split_at(sent.len() - request.fields.len());
    let named = |wanted: &str| {
        let mut values = sent.iter().filter(|(name, _)| name == wanted.as_bytes());
        let first = values.next().map(|(_, value)| value.as_slice());
        assert!(values.next().is_none(), "{wanted} twice");
        first
    };
    assert!(pseudo.iter().all(|(name, _)| name.starts_with(b":")));
    assert_eq!(Some(request.method_name.as_bytes()), named(":method"));
    assert_eq!(Some(request.target), named(":path").or(named(":authority")));
    let authority = named(":authority").or(named("host")).unwrap_or_default();
    assert_eq!(request.authority, authority);
    for (field, (name, value)) in request.fields.iter().zip(regular) {
        assert_eq!((field.name.as_bytes(), field.value), (&name[..], &value[..]));
        assert_eq!(field.name, field.name.to_ascii_lowercase());
        assert!(!["connection", "transfer-encoding", "upgrade"].contains(&field.name));
    }
    assert_survives_as_http1(request);
    named("content-length").map(|digits| str::from_utf8(digits).unwrap().parse().unwrap())
}

/// Written out as HTTP/1, it reads back the same: no field can smuggle in another.
fn assert_survives_as_http1(request: &Request<'_>) {
    // httparse wants a target in UTF-8, while a path may be any bytes.
    let target: Vec<u8> = request.target.iter().map(|&byte| byte.min(b'~')).collect();
    if target.is_empty() {
        return assert_eq!(request.method_name, "CONNECT");
    }
    let mut text = [request.method_name.as_bytes(), b" ", &target, b" HTTP/1.1\r\n"].concat();
    for field in request.fields {
        text.extend([field.name.as_bytes(), b": ", field.value, b"\r\n"].concat());
    }
    text.extend(b"\r\n");
    let mut slots = vec![httparse::EMPTY_HEADER; request.fields.len()];
    let mut parsed = httparse::Request::new(&mut slots);
    assert_eq!(parsed.parse(&text), Ok(httparse::Status::Complete(text.len())));
    assert_eq!(parsed.headers, request.fields);
    assert!(http1::is_authority(request.authority));
}
