//! An upstream that stalls, resets and lies.

use std::io::Read;
use std::thread::scope;

use pagepass_testkit::bytes;

use super::upstream::*;
use crate::http2::client::{Http2, RST_STREAM};
use crate::support::{Client, Server};

const WHOLE: [&str; 2] = [
    "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\nA: b\r\n\r\n",
];

/// All that the client gets. A POST, so that it is not sent again.
fn asking(server: &Server) -> Client {
    let mut client = server.connect();
    client.begin("POST", "/api", &["Connection: close"]);
    client
}

/// The status, and the body if it looks whole.
fn outcome(mut client: Client) -> (u16, Option<Vec<u8>>) {
    let head = std::iter::repeat_with(|| client.head()).find(|head| head.status >= 200).unwrap();
    let mut wire = Vec::new();
    let _ = client.0.read_to_end(&mut wire);
    let Some(len) = head.field("content-length") else {
        let (mut body, mut rest) = (Vec::new(), &wire[..]);
        let mut reader = pagepass_http::body::Reader::chunked();
        while let data @ [_, ..] = reader.next(&mut rest).unwrap() {
            body.extend(data);
        }
        assert!(rest.is_empty());
        return (head.status, reader.is_whole().then_some(body));
    };
    assert!(wire.len() <= len.parse().unwrap());
    (head.status, (len == wire.len().to_string()).then_some(wire))
}

#[test]
fn a_response_that_closes_resets_or_stalls_at_any_byte_never_looks_whole() {
    let (server, upstream) = gateway(&["--proxy-timeout=1s"]);
    let mut stalled = Vec::new();
    for (whole, cut) in WHOLE.iter().flat_map(|whole| (0..whole.len()).map(move |cut| (whole, cut)))
    {
        let has_head = whole[..cut].contains("\r\n\r\n");
        for way in ["close", "reset", "stall"] {
            let client = asking(&server);
            let (mut peer, _) = upstream.next();
            peer.send(&whole[..cut]);
            match way {
                "close" => drop(peer),
                "reset" => peer.reset(),
                _ => {
                    stalled.push((client, peer, has_head));
                    continue;
                }
            }
            match outcome(client) {
                (502, Some(_)) => assert!(!has_head || way == "reset"),
                found => assert_eq!((found, has_head), ((200, None), true), "{way} at {cut}"),
            }
        }
    }
    for (client, mut peer, has_head) in stalled {
        let (status, body) = outcome(client);
        assert_eq!((status, body.is_some()), if has_head { (200, false) } else { (504, true) });
        assert!(peer.is_closed());
    }
    server.daemon.line("it was silent for 1s");
    server.daemon.line("it closed the connection early");
}

#[test]
fn a_response_that_pauses_at_any_byte_is_whole() {
    let (server, upstream) = gateway(&[]);
    let mut peer = None;
    for (whole, cut) in WHOLE.iter().flat_map(|whole| (0..whole.len()).map(move |cut| (whole, cut)))
    {
        let mut client = server.connect();
        client.begin("GET", "/api", &["Connection: close"]);
        let peer = peer.get_or_insert_with(|| upstream.accept());
        peer.head();
        peer.send(&whole[..cut]);
        server.get("/F", &[]);
        peer.send(&whole[cut..]);
        assert_eq!(outcome(client), (200, Some(b"hello".to_vec())), "{cut}");
    }
}

#[test]
fn a_lie_at_any_byte_spoils_at_most_its_own_response() {
    let (server, upstream) = gateway(&[]);
    for (whole, at) in WHOLE.iter().flat_map(|whole| (0..whole.len()).map(move |at| (whole, at))) {
        for lie in [b'\0', b'\n', b'1', b'9', b' '] {
            let (client, mut response) = (asking(&server), whole.as_bytes().to_vec());
            response[at] = lie;
            let (mut peer, _) = upstream.next();
            peer.send(response).0.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
            // It checks that the framing which the client gets is exact.
            outcome(client);
            assert!(peer.is_closed());
        }
    }
}

#[test]
fn a_response_whose_end_is_in_doubt_is_refused() {
    let (server, upstream) = gateway(&[]);
    for head in [
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 3",
        "HTTP/1.1 200 OK\r\nContent-Length: +2",
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked",
        "HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked",
        "HTTP/1.1 200 OK\r\nA: b\r\n Content-Length: 2",
        "HTTP/1.1 200 OK\r\nContent-Length : 2",
        "HTTP/1.1 101 Switch\r\nUpgrade: websocket",
        &format!("HTTP/1.1 200 OK\r\nA: {}", "b".repeat(64 << 10)),
        &format!("{}HTTP/1.1 200 OK", "HTTP/1.1 102 P\r\n\r\n".repeat(17)),
    ] {
        let mut client = asking(&server);
        let (mut peer, _) = upstream.next();
        peer.send(format!("{head}\r\n\r\nok"));
        let mut statuses = std::iter::repeat_with(|| client.head().status);
        assert_eq!(statuses.find(|&status| status != 102), Some(502), "{head}");
        assert!(peer.is_closed());
    }
    let line = server.daemon.line("its Content-Length is not one number");
    assert!(line.contains(&upstream.address.to_string()) && line.contains("POST /api"), "{line}");
}

#[test]
fn bytes_behind_a_response_reach_nobody() {
    let (server, upstream) = gateway(&[]);
    for (len, is_late) in
        [(2, false), (2, true), (16_340, false), (200_000, false), (200_000, true)]
    {
        let mut client = server.connect();
        client.begin("GET", "/api", &[]);
        let ((mut peer, _), body) = (upstream.next(), bytes(1, len));
        let extra = ok(b"stolen");
        scope(|scope| {
            scope.spawn(|| {
                _ = peer.send([ok(&body), if is_late { vec![] } else { extra.clone() }].concat())
            });
            assert_eq!(client.reply().body, body);
        });
        if is_late {
            peer.send(&extra);
        }
        assert!(peer.is_closed(), "{len}");
        assert_eq!(client.get("/F").status, 200);
    }
}

#[test]
fn a_connection_that_a_request_may_have_tainted_is_not_reused() {
    let (server, upstream) = gateway(&[]);
    for (field, body) in [("A: b", &b"GET /smuggled"[..]), ("Authorization: NTLM abc", b"")] {
        let mut client = server.connect();
        client
            .begin("GET", "/api", &[field, &format!("Content-Length: {}", body.len())])
            .send(body);
        let (mut peer, seen) = upstream.next();
        assert_eq!(peer.body(&seen), body);
        assert!(peer.send(OK).is_closed());
    }
}

#[test]
fn a_cut_is_a_reset_where_nothing_else_could_show_it() {
    let (server, upstream) = gateway(&[]);
    let start = [&b"HTTP/1.1 200 OK\r\n\r\n"[..], &[b'x'; 40_000]].concat();

    let mut client = server.connect();
    client.send("GET /api HTTP/1.0\r\n\r\n");
    let (mut peer, _) = upstream.next();
    peer.send(&start);
    client.head();
    peer.reset();
    assert!(client.0.read_to_end(&mut Vec::new()).is_err());

    let mut client = Http2::connect(&server);
    let stream = client.request("/api", &[]);
    let (mut peer, _) = upstream.next();
    peer.send(&start);
    client.until(crate::http2::client::HEADERS);
    peer.reset();
    assert_eq!(client.until(RST_STREAM).stream, stream);
    assert!(client.ended.is_empty() && client.get("/F").status == 200);
    assert_eq!(server.metric("cut_total"), 2);
}
