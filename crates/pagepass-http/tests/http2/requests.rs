//! Which requests reach the handler, and in what form.

use pagepass_http::{Known, Method, Status, Version};

use crate::client::*;

#[test]
fn a_request_reads_as_it_would_in_http1() {
    for cookies in [1, 300] {
        let mut client = Client::new();
        let head = [(":method", "HEAD"), (":scheme", "https"), (":path", "/a?b"), ("host", "c:1")];
        let fields = [&head[..], &vec![("cookie", "k=v"); cookies], &[("range", "bytes=0-")]];
        assert_eq!(client.headers(1, END_STREAM, &fields.concat()), Ok(vec![Seen::Request(1)]));
        assert_eq!(client.head.refusal(), None);
        client.head.with_request(|request| {
            assert_eq!((request.method, request.version), (Method::Head, Version::Http2));
            assert_eq!((request.target, request.authority), (&b"/a?b"[..], &b"c:1"[..]));
            assert_eq!(request.value(Known::Range).unwrap(), b"bytes=0-");
            assert_eq!(request.fields.len(), cookies + 2);
        });
    }
}

#[test]
fn a_malformed_request_resets_its_stream_alone() {
    let with = |name, value| [&GET[..], &[(name, value)]].concat();
    let replacing = |place: usize, value| {
        let mut fields = GET.to_vec();
        fields[place].1 = value;
        fields
    };
    for fields in [
        GET[1..].to_vec(),
        [&[("accept", "*/*")], &GET[..]].concat(),
        with(":path", "/"),
        with(":status", "200"),
        with("Accept", "*/*"),
        with("a b", "c"),
        with("", "c"),
        with("x", "a\r\nb: c"),
        with("x", " a"),
        with("connection", "close"),
        with("te", "gzip"),
        with("host", "b"),
        with("content-length", "+0"),
        with("content-length", "1"),
        replacing(0, "GET /"),
        replacing(0, "CONNECT"),
        replacing(1, ""),
        replacing(2, ""),
        replacing(2, "*"),
        replacing(2, "/a b"),
        replacing(3, "user@a"),
    ] {
        let mut client = Client::new();
        assert_eq!(client.headers(1, END_STREAM, &fields), Ok(vec![]), "{fields:?}");
        assert_eq!(client.frames(), [number(RST_STREAM, 1, 1)], "{fields:?}");
        assert_eq!(client.get(3, &[]), [Seen::Request(3)]);
    }
}

#[test]
fn what_http1_answers_with_a_status_gets_that_status() {
    let (path, large) = (format!("/{}", "p".repeat(16 << 10)), "v".repeat(32 << 10));
    for (fields, status) in [
        (vec![GET[0], GET[1], (":path", &path)], Status::URI_TOO_LONG),
        ([&GET[..], &[("cookie", &large)]].concat(), Status::FIELDS_TOO_LARGE),
        ([&GET[..], &[("expect", "a miracle")]].concat(), Status::EXPECTATION_FAILED),
    ] {
        let mut client = Client::new();
        assert_eq!(client.headers(1, END_STREAM, &fields), Ok(vec![Seen::Request(1)]));
        assert_eq!(client.head.refusal().map(|refusal| refusal.status), Some(status));
    }
}

#[test]
fn a_body_of_another_length_than_announced_never_ends_well() {
    for (body, flags) in [(&b"abc"[..], END_STREAM), (b"abcde", 0)] {
        let mut client = Client::new();
        client.upload(1, &[("content-length", "4")]);
        assert_eq!(client.send(frame(DATA, flags, 1, body)), Ok(vec![Seen::Reset(1)]));
    }
}

#[test]
fn trailers_end_a_body() {
    let mut client = Client::new();
    client.upload(1, &[("expect", "100-Continue")]);
    assert!(client.head.expects_continue());
    assert_eq!(client.headers(1, END_STREAM, &[("x", "y")]), Ok(vec![Seen::Body(vec![], true)]));
}
