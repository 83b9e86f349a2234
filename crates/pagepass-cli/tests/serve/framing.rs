//! HTTP/1 on the wire.

use std::net::Shutdown;

use pagepass_testkit::{assert_same, bytes};

use crate::support::{F, Site};

#[test]
fn requests_cut_at_every_byte_get_the_same_answers() {
    let server = Site::new().serve(&[]);
    let wire =
        b"GET /F HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n0\r\n\r\n\
                 GET /F HTTP/1.1\r\nHost: a\r\nRange: bytes=1-2\r\n\r\n";
    let mut other = server.connect();
    for cut in 1..wire.len() {
        let mut client = server.connect();
        client.send(&wire[..cut]);
        // One worker: once it has answered this, it has read the first half on its own.
        assert_eq!(other.get("/F").body, F);
        client.send(&wire[cut..]);
        assert_eq!(client.reply().outcome(), (200, F), "cut at {cut}");
        assert_eq!(client.reply().outcome(), (206, &b"12"[..]), "cut at {cut}");
    }
}

#[test]
fn head_never_has_a_body() {
    let site = Site::new();
    site.write("d/x", "");
    let server = site.serve(&[]);
    let mut client = server.connect();
    client.send("HEAD /missing HTTP/1.1\r\nHost: a\r\n\r\nHEAD /d HTTP/1.1\r\nHost: a\r\n\r\n");
    client.begin("HEAD", "/d/?tar", &[]).begin("HEAD", "/F", &[]).begin(
        "GET",
        "/F",
        &["Connection: close"],
    );
    assert_eq!([(); 3].map(|()| client.head().status), [404, 301, 200]);
    assert_eq!(client.head().field("content-length"), Some("10"));
    assert_eq!(client.reply().outcome(), (200, F));
    assert_eq!(client.rest(), b"");
}

#[test]
fn a_long_pipeline_is_answered_in_order_after_a_half_close() {
    let site = Site::new();
    let files = [bytes(1, 10), bytes(2, 5000), bytes(3, 70_000)];
    files.iter().enumerate().for_each(|(name, content)| site.write(name.to_string(), content));
    let server = site.serve(&[]);
    let mut client = server.connect();
    client.send(
        (0..500).map(|n| format!("GET /{} HTTP/1.1\r\nHost: a\r\n\r\n", n % 3)).collect::<String>(),
    );
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    (0..500).for_each(|n| assert_same(&client.reply().body, &files[n % 3]));
    assert_eq!(client.rest(), b"");
}

#[test]
fn http_1_0_closes_unless_asked_not_to() {
    let server = Site::new().serve(&[]);
    let mut client = server.connect();
    let kept = client.send("GET /F HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n").reply();
    assert_eq!(kept.field("connection"), Some("keep-alive"));
    let last = client.send("\r\nGET /F HTTP/1.0\n\n").reply();
    assert_eq!((last.field("connection"), &last.body[..]), (Some("close"), F));
    assert_eq!(client.rest(), b"");
}

#[test]
fn a_bad_request_gets_its_status_and_ends_the_connection() {
    let server = Site::new().serve(&[]);
    let with = |fields: &str| format!("GET /F HTTP/1.1\r\nHost: a\r\n{fields}\r\n\r\n");
    for (request, status) in [
        ("GET /F HTTP/1.1\r\n\r\n".into(), 400),
        ("GET /F HTTP/1.1\r\nHost: a b\r\n\r\n".into(), 400),
        ("GET F HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400),
        ("GET /a b HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400),
        ("GET /F\r\n\r\n".into(), 400),
        ("GET /F HTTP/3.0\r\nHost: a\r\n\r\n".into(), 505),
        (format!("GET /{} HTTP/1.1\r\nHost: a\r\n\r\n", "x".repeat(20_000)), 414),
        (format!("GET /{} HTTP/1.1\r\nHost: a\r\n\r\n", "x".repeat(200_000)), 414),
        (with(&format!("Cookie: {}", "x".repeat(40_000))), 431),
        (with(&["A: b"; 200].join("\r\n")), 431),
        (with("Host: b"), 400),
        (with("Name : value"), 400),
        (with("A: b\r\n folded"), 400),
        (with("A: b\0c"), 400),
        (with("Content-Length: +1"), 400),
        (with("Content-Length: 1\r\nContent-Length: 2"), 400),
        (with("Content-Length: 99999999999999999999"), 400),
        (with("Content-Length: 1\r\nTransfer-Encoding: chunked"), 400),
        (with("Transfer-Encoding: chunked, gzip"), 400),
        (with("Transfer-Encoding: gzip, chunked"), 501),
        (with("Transfer-Encoding: chunked\r\n\r\n1\nx\r\n0"), 400),
        (with("Expect: miracles"), 417),
    ] {
        let mut client = server.connect();
        let reply = client.send(request.clone() + &with("A: b")).reply();
        assert_eq!(reply.status, status, "{:.80}", request);
        assert_eq!(client.rest(), b"", "{:.80}", request);
    }
}

#[test]
fn a_large_cookie_is_within_the_limit() {
    let server = Site::new().serve(&[]);
    assert_eq!(server.get("/F", &[&format!("Cookie: {}", "x".repeat(30_000))]).body, F);
}

#[test]
fn methods_are_answered_on_one_connection_and_a_body_is_never_taken_for_a_request() {
    let server = Site::new().serve(&[]);
    let mut client = server.connect();
    for (method, path, status) in [
        ("OPTIONS", "*", 204),
        ("OPTIONS", "/F", 204),
        ("POST", "/F", 405),
        ("PUT", "/F", 405),
        ("DELETE", "/F", 405),
    ] {
        let reply = client.ask(method, path, &[], b"GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n");
        assert_eq!((reply.status, reply.field("allow")), (status, Some("GET, HEAD, OPTIONS")));
    }
    assert_eq!(client.ask("get", "/F", &[], b"").status, 501);
    assert_eq!(client.get("http://elsewhere:81/F?x").body, F);
}

#[test]
fn a_client_that_expects_100_is_refused_at_once() {
    let server = Site::new().serve(&[]);
    let reply =
        server.connect().begin("PUT", "/F", &["Expect: 100-continue", "Content-Length: 5"]).reply();
    assert_eq!((reply.status, reply.field("connection")), (405, Some("close")));
}
