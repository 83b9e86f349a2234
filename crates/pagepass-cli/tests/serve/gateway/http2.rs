//! HTTP/2 on either side.

use pagepass_testkit::{assert_same, bytes, eventually};

use super::upstream::*;
use crate::http2::client::*;
use crate::support::{Client, Site};

#[test]
fn streams_reach_the_upstream_side_by_side_as_http1() {
    let (server, upstream) = gateway(&[]);
    let mut client = Http2::connect(&server);
    let slow = client.request("/api/slow", &["cookie: a=1", "cookie: b=2"]);
    let (mut slow_peer, seen) = upstream.next();
    assert_eq!([seen.field("cookie"), seen.field("via")], [Some("a=1; b=2"), Some("2.0 pagepass")]);

    let post = client.begin("POST", "/api/post", &[], 0);
    client.send(DATA, 0, post, b"ab");
    client.send(DATA, END_STREAM, post, b"c");
    let (mut peer, seen) = upstream.next();
    assert_eq!(peer.body(&seen), b"abc");
    peer.send("HTTP/1.1 201 Made\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n");
    peer.send(chunked(b"made", &[3]));
    let reply = client.reply(post);
    assert_eq!((reply.outcome(), reply.field("transfer-encoding")), ((201, &b"made"[..]), None));

    client.cancel(slow);
    assert!(slow_peer.is_closed());
    assert_eq!(client.get("/F").status, 200);
}

#[test]
fn a_stream_without_window_is_spooled_and_holds_up_no_other() {
    let (body, upstream) = (bytes(1, 20 << 20), Upstream::new());
    let server = Site::new().serve(&["--proxy", &format!("/api={upstream}")]);
    let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 100)]);
    let stream = client.request("/api", &[]);
    upstream.next().0.send(ok(&body));
    eventually("it is spooled", || server.metric("spool_bytes") > 19 << 20);
    assert_eq!(client.get("/F").status, 200);
    client.grant(0, WIDE / 2);
    client.grant(stream, WIDE / 2);
    assert_same(&client.reply(stream).body, &body);
    eventually("the spool is empty", || server.metric("spool_bytes") == 0);
}

#[test]
fn a_body_shorter_than_its_length_never_looks_whole_to_the_upstream() {
    let (server, upstream) = gateway(&[]);
    let mut client = Http2::connect(&server);
    let stream = client.begin("POST", "/api", &["content-length: 100000"], 0);
    client.send(DATA, 0, stream, b"GET /smuggled HTTP/1.1\r\n\r\n");
    let (mut peer, seen) = upstream.next();
    client.send(DATA, END_STREAM, stream, b"");
    assert_eq!(client.until(RST_STREAM).stream, stream);
    assert!(peer.try_body(&seen).is_err());
}

/// The upstream's end of an HTTP/2 connection, once a request has come on it.
fn accept_http2(upstream: &Upstream) -> Client {
    let mut peer = upstream.accept().0;
    assert_eq!(peer.bytes(24), b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    peer.send(encode(SETTINGS, 0, 0, &[]));
    until(&mut peer, HEADERS);
    peer
}

/// The payload of the next frame of this kind.
fn until(peer: &mut Client, kind: u8) -> Vec<u8> {
    loop {
        let header = peer.bytes(9);
        let payload = peer.bytes(usize::from(header[1]) << 8 | usize::from(header[2]));
        if header[3] == kind {
            return payload;
        }
    }
}

#[test]
fn an_http2_upstream_that_refuses_resets_or_lies_is_met_as_it_should_be() {
    let upstream = Upstream::new();
    let server = Site::new().serve(&["--proxy", &format!("/api=h2c://{}", upstream.address)]);
    let head =
        |flags, more: &[u8]| encode(HEADERS, END_HEADERS | flags, 1, &[b"\x88", more].concat());
    let mut client = server.connect();

    // Even a POST is sent again, if the upstream says that it was not seen.
    for refusal in [encode(RST_STREAM, 0, 1, &[0, 0, 0, 7]), encode(GOAWAY, 0, 0, &[0; 8])] {
        client.begin("POST", "/api", &["Content-Length: 4"]).send("body");
        accept_http2(&upstream)
            .send(refusal)
            .0
            .get_ref()
            .shutdown(std::net::Shutdown::Write)
            .unwrap();
        let mut peer = accept_http2(&upstream);
        assert_eq!(until(&mut peer, DATA), b"body");
        peer.send([head(0, b""), encode(DATA, END_STREAM, 1, b"ok")].concat());
        assert_eq!(client.reply().body, b"ok");
        // An idle connection still answers, until it is told to go.
        peer.send(encode(PING, 0, 0, b"12345678"));
        assert_eq!(until(&mut peer, PING), b"12345678");
        peer.send(encode(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0])).rest();
    }
    for wrong in [
        encode(RST_STREAM, 0, 1, &[0, 0, 0, 2]),
        encode(DATA, END_STREAM, 1, b"no head"),
        head(END_STREAM, b"\x00\x01a\x04b\r\nc"),
        head(END_STREAM, b"\x0f\x0d\x015"),
        encode(HEADERS, END_HEADERS, 3, b"\x88"),
    ] {
        client.begin("POST", "/api", &[]);
        let mut peer = accept_http2(&upstream);
        peer.send(&wrong);
        assert_eq!(client.reply().status, 502, "{wrong:?}");
    }
}
