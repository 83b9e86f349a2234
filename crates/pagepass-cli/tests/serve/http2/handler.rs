//! What `serve` does over HTTP/1, it does over HTTP/2.

use std::fs;

use pagepass_testkit::{assert_same, bytes, eventually};
use serde_json::Value;

use super::client::*;
use crate::support::{Client, F, Reply, Server, Site};

pub const TOKEN: &str = "Authorization: Bearer 0123456789abcdef0123456789abcdef";

pub fn writable(site: Site, flags: &[&str]) -> Server {
    let token = site.write_beside("token", TOKEN.rsplit(' ').next().unwrap());
    site.serve(&[&["--upload", "--token-file", &token], flags].concat())
}

/// Without what differs by protocol or by response.
fn comparable(mut reply: Reply) -> (u16, Vec<(String, String)>, Vec<u8>) {
    assert!(reply.field("date").is_some());
    reply.fields.retain(|(name, _)| !["date", "transfer-encoding"].contains(&name.as_str()));
    reply.fields.sort();
    (reply.status, reply.fields, reply.body)
}

#[test]
fn every_kind_of_answer_is_the_one_that_http1_gets() {
    let site = Site::new();
    site.write("d/large", bytes(1, 300_000));
    site.write("d/empty", b"");
    site.write("d/a.js", "plain");
    site.write("d/a.js.br", "brotli");
    site.write("page.html", "<p>compress me</p>".repeat(5000));
    let server =
        writable(site, &["--compress", "--header", "*.js X-Own: 1", "--redirect", "/a /b"]);
    let unchanged = server.get("/F", &[]).echo("etag", "If-None-Match");
    let mut client = Http2::connect(&server);
    for (method, path, fields, status) in [
        ("GET", "/F", &[][..], 200),
        ("HEAD", "/d/large", &[], 200),
        ("GET", "/d/large", &[], 200),
        ("GET", "/d/empty", &[], 200),
        ("GET", "/F?download", &[], 200),
        ("GET", "/d/a.js", &["Accept-Encoding: gzip, br"], 200),
        ("GET", "/page.html", &["Accept-Encoding: gzip"], 200),
        ("GET", "/d/", &[], 200),
        ("GET", "/d/", &["Accept: application/json"], 200),
        ("GET", "/d/?tar", &[], 200),
        ("HEAD", "/d/?tar", &[], 200),
        ("OPTIONS", "*", &[], 204),
        ("GET", "/F", &["Range: bytes=-4"], 206),
        ("GET", "/d/large", &["Range: bytes=1001-200000"], 206),
        ("GET", "/d?x=1", &[], 301),
        ("GET", "/a", &[], 301),
        ("GET", "/F", &[&unchanged], 304),
        ("GET", "/%zz", &[], 400),
        ("DELETE", "/F", &[], 401),
        ("HEAD", "/missing", &[], 404),
        ("POST", "/F", &[], 405),
        ("GET", "/F", &["If-Match: \"other\""], 412),
        ("GET", "/F", &["Range: bytes=10-"], 416),
        ("BREW", "/F", &[], 501),
    ] {
        let expected = comparable(server.connect().ask(method, path, fields, b""));
        let found = comparable(client.ask(method, path, fields, b""));
        assert_eq!((found.0, &found.1), (status, &expected.1), "{method} {path} {fields:?}");
        assert_same(&found.2, &expected.2);
    }
}

#[test]
fn several_ranges_cross_frames_intact() {
    let site = Site::new();
    site.write("large", bytes(1, 300_000));
    let server = site.serve(&[]);
    let range = ["Range: bytes=5-40000,0-0,-100000"];
    let without_boundary = |reply: Reply| {
        let boundary = reply.field("content-type").unwrap().split_once("boundary=").unwrap().1;
        reply.body.escape_ascii().to_string().replace(boundary, "")
    };
    let found = without_boundary(Http2::connect(&server).ask("GET", "/large", &range, b""));
    assert_same(found.as_bytes(), without_boundary(server.get("/large", &range)).as_bytes());
}

#[test]
fn an_archive_of_many_parts_is_whole() {
    let site = Site::new();
    (0..700)
        .for_each(|number| site.write(format!("d/{number}"), bytes(number, number as usize * 7)));
    let server = site.serve(&[]);
    let archive = Http2::connect(&server).get("/d/?tar");
    assert!(archive.body.len() > 2_000_000);
    assert_same(&archive.body, &server.get("/d/?tar", &[]).body);
}

#[test]
fn a_request_after_a_change_gets_the_new_file() {
    let server = Site::new().serve(&[]);
    let mut client = Http2::connect(&server);
    for round in 0..40 {
        let content = bytes(round, [10, 8192, 70_000][round as usize % 3]);
        if round % 2 == 0 {
            server.replace("F", &content)
        } else {
            server.write("F", &content)
        }
        // Enough at once that the body is sent from a mapping.
        for stream in [(); 16].map(|()| client.request("/F", &[])) {
            assert_same(&client.reply(stream).body, &content);
        }
    }
}

#[test]
fn uploads_and_deletes_work_and_are_refused_alike() {
    let server = writable(Site::new(), &["--max-upload", "100"]);
    let mut client = Http2::connect(&server);
    assert_eq!(client.ask("PUT", "/new", &[], b"no token").status, 401);
    assert_eq!(client.ask("PUT", "/new", &[TOKEN], &[0; 101]).status, 413);
    assert!(!server.path("new").exists());
    assert_eq!(client.ask("PUT", "/new", &[TOKEN], b"of no stated length").status, 201);
    assert_eq!(client.get("/new").body, b"of no stated length");
    assert_eq!(client.ask("PUT", "/new", &[TOKEN, "If-None-Match: *"], b"x").status, 412);
    assert_eq!(client.ask("PUT", "/empty", &[TOKEN], b"").status, 201);
    assert_eq!(client.get("/empty").outcome(), (200, &b""[..]));
    assert_eq!(client.ask("DELETE", "/new", &[TOKEN], b"").status, 204);
    assert_eq!(client.get("/new").status, 404);
}

#[test]
fn a_client_that_expects_to_continue_is_told_at_once() {
    let server = writable(Site::new(), &[]);
    let mut client = Http2::connect(&server);
    let refused = client.begin("PUT", "/F", &["Expect: 100-continue"], 0);
    assert_eq!(client.reply(refused).status, 401);
    let stream = client.begin("PUT", "/F", &[TOKEN, "Expect: 100-continue"], 0);
    client.until(HEADERS);
    assert_eq!(client.replies[&stream].status, 100);
    client.send(DATA, END_STREAM, stream, b"new");
    assert_eq!(client.reply(stream).status, 204);
    assert_eq!(client.get("/F").body, b"new");
}

#[test]
fn an_upload_that_is_cut_short_leaves_nothing() {
    let server = writable(Site::new(), &[]);
    let endings: [fn(&mut Http2, u32); 3] = [
        |client, stream| client.cancel(stream),
        |client, stream| client.send(DATA, END_STREAM, stream, b""),
        |client, _| client.socket.0.get_ref().shutdown(std::net::Shutdown::Both).unwrap(),
    ];
    let is_staged = || {
        server
            .daemon
            .descriptors()
            .iter()
            .any(|to| to.contains("/root/#") || to.contains("/root/."))
    };
    for end in endings {
        let mut client = Http2::connect(&server);
        let stream = client.begin("PUT", "/F", &[TOKEN, "Content-Length: 100"], 0);
        client.send(DATA, 0, stream, &[7; 50]);
        client.until(WINDOW_UPDATE);
        assert!(is_staged());
        end(&mut client, stream);
        eventually("the upload is dropped", || !is_staged());
        assert_eq!(fs::read(server.path("F")).unwrap(), F);
        assert_eq!(fs::read_dir(server.path("")).unwrap().count(), 1);
    }
}

#[test]
fn the_log_gives_the_bytes_that_were_really_sent() {
    let site = Site::new();
    site.write("large", bytes(1, 4 << 20));
    let log = site.beside("log");
    let server =
        site.serve(&["--access-log", &log, "--log-format", "json", "--stall-timeout", "1s"]);
    let logged = |count: usize| {
        let lines =
            || fs::read_to_string(&log).unwrap().lines().map(String::from).collect::<Vec<_>>();
        eventually("the line is logged", || lines().len() >= count);
        let line: Value = serde_json::from_str(&lines()[count - 1]).unwrap();
        assert_eq!((&line["protocol"], &line["status"]), (&"HTTP/2.0".into(), &200.into()));
        line["bytes"].as_u64().unwrap()
    };
    let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 1000)]);
    client.get("/F");
    let cancelled = client.request("/large", &[]);
    client.until(DATA);
    client.cancel(cancelled);
    assert_eq!([logged(1), logged(2)], [10, 1000]);

    // This one stalls with frames in the server's queue, and then reads what the socket had taken.
    let mut client = Http2::open(Client::narrow(server.address), &[(INITIAL_WINDOW_SIZE, WIDE)]);
    client.request("/large", &[]);
    client.until(HEADERS);
    let (claimed, raw) = (logged(3), client.socket.rest());
    let frames = raw.chunks(9 + 16_384);
    assert_eq!(claimed, frames.map(|frame| frame.len().saturating_sub(9) as u64).sum::<u64>());
}
