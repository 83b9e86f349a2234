//! Bodies in both directions, by each way that they can take.

use std::io::Read;
use std::thread::scope;

use pagepass_testkit::{assert_same, bytes, eventually};

use super::upstream::*;
use crate::support::{Client, Server};

const LARGE: usize = 5_000_003;
const CHUNKED: &str = "Transfer-Encoding: chunked";
const MIXED: &[usize] = &[1, 70_000, 3, 16_384, 300_001, 500];

/// The wire forms of a response with `body`.
fn responses(body: &[u8]) -> [Vec<u8>; 3] {
    let head = |field| format!("HTTP/1.1 200 OK\r\n{field}\r\n\r\n").into_bytes();
    let until_close = [&head("Connection: close"), body].concat();
    [ok(body), [head(CHUNKED), chunked(body, MIXED)].concat(), until_close]
}

fn download(client: &mut Client, upstream: &Upstream, response: &[u8]) -> Vec<u8> {
    client.begin("POST", "/api", &[]);
    scope(|scope| {
        scope.spawn(|| _ = upstream.next().0.send(response));
        client.reply().body
    })
}

/// The gateway has seen the upstream's last connection close.
fn rest(server: &Server) {
    std::thread::sleep(std::time::Duration::from_millis(10));
    server.get("/F", &[]);
}

#[test]
fn a_response_of_each_framing_is_spliced_or_else_copied() {
    let body = bytes(1, LARGE);
    for (flag, splices) in
        [("--spool-size=0", true), ("--method=read-write", false), ("--rate-limit=1G", false)]
    {
        let (server, upstream) = gateway(&[flag]);
        for (response, mut client) in responses(&body).iter().flat_map(|response| {
            [(response, server.connect()), (response, Client::narrow(server.address))]
        }) {
            let before = server.sent_by("splice");
            assert_same(&download(&mut client, &upstream, response), &body);
            let spliced = server.sent_by("splice") - before;
            assert!(
                if splices { spliced > LARGE as u64 * 8 / 10 } else { spliced == 0 },
                "{spliced}"
            );
            rest(&server);
        }
    }
}

#[test]
fn a_request_of_each_framing_is_spliced_or_else_copied() {
    let (body, length) = (bytes(2, LARGE), format!("Content-Length: {LARGE}"));
    for (flag, splices) in [("--spool-size=0", true), ("--method=read-write", false)] {
        let (server, upstream) = gateway(&[flag]);
        let (mut client, mut peer) = (server.connect(), None);
        for (field, wire) in [(&*length, body.clone()), (CHUNKED, chunked(&body, MIXED))] {
            let before = server.metric("forwarded_bytes_total{method=\"splice\"}");
            scope(|scope| {
                // The next request follows at once, and is no part of the body.
                scope.spawn(|| {
                    _ = client.begin("PUT", "/api", &[field]).send(&wire).begin("GET", "/F", &[])
                });
                let peer = peer.get_or_insert_with(|| upstream.accept());
                let seen = peer.head();
                assert_same(&peer.body(&seen), &body);
                peer.send(OK);
            });
            assert_eq!([client.reply().text(), client.reply().text()], ["ok", "0123456789"]);
            let spliced = server.metric("forwarded_bytes_total{method=\"splice\"}") - before;
            assert!(
                if splices { spliced > LARGE as u64 * 6 / 10 } else { spliced == 0 },
                "{spliced}"
            );
        }
    }
}

#[test]
fn each_event_passes_at_once_and_trailers_follow() {
    let (server, upstream) = gateway(&["--proxy-timeout=1s"]);
    let mut client = server.connect();
    client.begin("GET", "/api", &[]);
    let (mut peer, _) = upstream.next();
    peer.send(format!("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n{CHUNKED}\r\n\r\n"));
    assert_eq!(client.head().status, 200);
    // A stream may pause for longer than other responses.
    for seconds in [0, 2] {
        std::thread::sleep(std::time::Duration::from_secs(seconds));
        peer.send("9;x=y\r\ndata: a\n\n\r\n");
        assert_eq!(client.bytes(14), b"9\r\ndata: a\n\n\r\n");
    }
    peer.send("0\r\nSum: 1\r\nContent-Length: 9\r\n\r\n");
    assert_eq!(client.bytes(13), b"0\r\nSum: 1\r\n\r\n");
}

#[test]
fn a_slow_reader_does_not_hold_the_upstream_while_the_spool_has_room() {
    let body = bytes(3, 24 << 20);
    let folder = tempfile::tempdir().unwrap();
    let spool_dir = format!("--spool-dir={}", folder.path().display());
    for method in ["--method=sendfile", "--method=read-write"] {
        let (server, upstream) = gateway(&[&spool_dir, method]);
        for response in responses(&body) {
            let mut client = Client::narrow(server.address);
            client.begin("POST", "/api", &[]);
            // This would never end if the client had to read first.
            upstream.next().0.send(response);
            let open =
                format!("backend_open_requests{{site=\"/api\",backend=\"{}\"}}", upstream.address);
            eventually("the upstream is free", || server.metric(&open) == 0);
            assert!(server.metric("spool_bytes") > 20 << 20);
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
            assert_same(&client.reply().body, &body);
            eventually("the spool is empty", || server.metric("spool_bytes") == 0);
        }
        assert_eq!(server.sent_by("sendfile") > 60 << 20, method.ends_with("sendfile"));
    }
}

#[test]
fn a_full_or_broken_spool_only_makes_the_upstream_wait() {
    let (body, folder) = (bytes(4, 24 << 20), tempfile::tempdir().unwrap());
    let spool_dir = format!("--spool-dir={}", folder.path().display());
    let (server, upstream) = gateway(&[&spool_dir, "--spool-size=4M"]);
    let response = &responses(&body)[1];
    let with_a_pause = |is_over: &dyn Fn() -> bool| {
        let mut client = Client::narrow(server.address);
        client.begin("POST", "/api", &[]);
        scope(|scope| {
            scope.spawn(|| _ = upstream.next().0.send(response));
            eventually("the spool was tried", is_over);
            assert!(server.metric("spool_bytes") <= 1 << 20);
            assert_same(&client.reply().body, &body);
        });
    };
    with_a_pause(&|| server.metric("spooled_bytes_total") > 0);
    assert!(server.metric("spooled_bytes_total") <= 1 << 20);
    folder.close().unwrap();
    with_a_pause(&|| server.daemon.lines().iter().any(|line| line.contains("cannot spool a body")));
}

#[test]
fn a_slow_request_reaches_the_upstream_only_when_it_is_whole() {
    let large = bytes(5, LARGE);
    for (flag, field, body, wire) in [
        ("--spool-size=0", "Content-Length: 5".to_owned(), &b"small"[..], b"small".to_vec()),
        ("--spool-requests", format!("Content-Length: {LARGE}"), &large, large.clone()),
        ("--spool-requests", CHUNKED.into(), &large, chunked(&large, MIXED)),
    ] {
        let (server, upstream) = gateway(&[flag]);
        let (mut client, (most, last)) = (server.connect(), wire.split_at(wire.len() - 1));
        client.begin("POST", "/api", &[&field]).send(most);
        rest(&server);
        assert!(upstream.is_untouched());
        client.send(last);
        let (mut peer, seen) = upstream.next();
        assert_eq!(seen.field("content-length"), Some(&*body.len().to_string()));
        assert_same(&peer.body(&seen), body);
        peer.send(OK);
        assert_eq!(client.reply().body, b"ok");
    }
}

#[test]
fn a_request_beyond_the_spool_is_streamed_after_all() {
    let (body, upstream) = (bytes(6, LARGE), Upstream::new().answering(|_, body| ok(&body)));
    let proxy = format!("--proxy=/api={upstream}");
    let server =
        crate::support::Site::new().serve(&[&proxy, "--spool-requests", "--spool-size=4M"]);
    let mut client = server.connect();
    assert_eq!(client.begin("POST", "/api", &[CHUNKED, "Expect: 100-continue"]).head().status, 100);
    assert_same(&client.send(chunked(&body, MIXED)).reply().body, &body);
}

#[test]
fn a_reply_that_comes_before_the_request_has_ended_reaches_the_client() {
    let (server, upstream) = gateway(&[]);
    for closes in [false, true] {
        let mut client = server.connect();
        client.begin("POST", "/api", &["Content-Length: 1000000000"]).send([0; 70_000]);
        let (mut peer, _) = upstream.next();
        peer.send("HTTP/1.1 413 Big\r\nContent-Length: 2\r\n\r\nno");
        let peer = (!closes).then_some(peer);
        // It writes before it reads, as many clients do.
        let reply = client.send(vec![0; 8 << 20]).reply();
        assert_eq!(
            (reply.outcome(), reply.field("connection")),
            ((413, &b"no"[..]), Some("close"))
        );
        // What is left of the body must not pass for a request.
        peer.into_iter().for_each(|mut peer| _ = peer.0.0.read_to_end(&mut Vec::new()));
    }
}

#[test]
fn both_bodies_flow_at_once() {
    let (server, upstream) = gateway(&[]);
    let mut client = server.connect();
    client.begin("POST", "/api", &[CHUNKED]);
    let (mut peer, _) = upstream.next();
    peer.send(format!("HTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n"));
    client.head();
    for chunk in ["1\r\na\r\n", "2\r\nbc\r\n", "0\r\n\r\n"] {
        client.send(chunk);
        let got = peer.0.bytes(chunk.len());
        peer.send(got);
        assert_eq!(client.bytes(chunk.len()), chunk.as_bytes());
    }
}

#[test]
fn a_request_body_that_is_cut_or_wrong_never_looks_whole_to_the_upstream() {
    let (server, upstream) = gateway(&["--max-upload=100"]);
    let too_long = format!("65\r\n{}\r\n0\r\n\r\n", "x".repeat(101));
    for (rest, status) in [("", None), ("1\nx\r\n0\r\n\r\n", Some(400)), (&too_long, Some(413))] {
        let mut client = server.connect();
        client.begin("POST", "/api", &[CHUNKED]).send("1\r\na\r\n");
        let (mut peer, seen) = upstream.next();
        client.send(rest);
        match status {
            Some(status) => assert_eq!(client.reply().status, status),
            None => drop(client),
        }
        assert!(peer.try_body(&seen).is_err());
    }
}
