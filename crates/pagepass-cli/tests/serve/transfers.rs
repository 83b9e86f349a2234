//! Large bodies: every method, slow readers, and files that change while they are sent.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use pagepass_testkit::{Signal, age, assert_same, bytes, skip};

use crate::support::{Client, F, Site};

const METHODS: [&str; 3] = ["sendfile", "mmap", "read-write"];

pub fn evict(file: &File) {
    file.sync_all().unwrap();
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

#[test]
fn every_method_gives_the_same_bytes_through_a_narrow_socket() {
    let content = bytes(1, (3 << 20) + 17);
    for method in METHODS {
        let site = Site::new();
        site.write("large", &content);
        let server = site.serve(&["--method", method, "--immutable"]);
        let mut client = Client::narrow(server.address);
        client
            .begin("GET", "/large", &[])
            .begin("GET", "/large", &["Range: bytes=4097-100000"])
            .begin("GET", "/F", &[]);
        assert_same(&client.reply().body, &content);
        assert_same(&client.reply().body, &content[4097..=100_000]);
        assert_eq!(client.reply().body, F);
        let expected =
            METHODS.map(|each| if each == method { content.len() as u64 + 95_904 + 10 } else { 0 });
        pagepass_testkit::eventually("the bytes are counted", || {
            METHODS.map(|each| server.sent_by(each)) == expected
        });
    }
}

#[test]
fn by_default_small_files_come_from_memory_and_large_ones_by_sendfile() {
    let site = Site::new();
    site.write("large", vec![1; 1_000_000]);
    age(&site.path("large"));
    let server = site.serve(&[]);
    let mut client = server.connect();
    assert_eq!([client.get("/large").body.len(), client.get("/F").body.len()], [1_000_000, 10]);
    assert_eq!(server.sent_by("sendfile"), 1_000_000 - (256 << 10) - 1);
}

#[test]
fn a_range_beyond_4_gib_is_found() {
    let site = Site::new();
    File::create(site.path("huge")).unwrap().write_all_at(F, 1 << 32).unwrap();
    for method in METHODS {
        let server = Site::new().serve(&[
            "--method",
            method,
            "--mount",
            &format!("/m={}", site.path("").display()),
        ]);
        let reply = server.get("/m/huge", &["Range: bytes=4294967296-"]);
        assert_eq!(
            (reply.outcome(), reply.field("content-range")),
            ((206, F), Some("bytes 4294967296-4294967305/4294967306"))
        );
    }
}

#[test]
fn a_cold_file_is_read_off_the_loop_and_keeps_its_place_in_line() {
    let (site, content) = (Site::new(), bytes(2, 9 << 20));
    site.write("cold", &content);
    site.write("small", &content[..5000]);
    age(&site.path("cold"));
    let server = site.serve(&[]);
    let mut client = server.connect();
    client.get("/F");
    let file = File::open(server.path("cold")).unwrap();
    [&file, &File::open(server.path("small")).unwrap()].into_iter().for_each(evict);
    if pagepass::internal::page_cache::is_cached(&file, 0, 9 << 20) != Some(false) {
        skip!("this file system cannot evict pages, or cannot say so");
    }
    let jobs = server.metric("jobs_total");
    client.send(
        ["cold", "F", "small"]
            .map(|name| format!("GET /{name} HTTP/1.1\r\nHost: a\r\n\r\n"))
            .concat(),
    );
    assert_same(&client.reply().body, &content);
    assert_eq!(client.reply().body, F);
    assert_same(&client.reply().body, &content[..5000]);
    assert!(server.metric("jobs_total") >= jobs + 2);
    assert_eq!(server.sent_by("sendfile"), (9 << 20) - (512 << 10) - 1);
}

#[test]
fn cold_files_that_are_asked_for_together_each_get_their_own_answer() {
    let site = Site::new();
    // Empty, kept in memory, read whole, and lent. Every seventh is missing.
    let content = |n: usize| bytes(n as u64, [0, 3000, 100_000, 600_000][n % 4]);
    for n in (0..40).filter(|n| n % 7 > 0) {
        site.write(format!("d/{n}"), content(n));
        age(&site.path(format!("d/{n}")));
        evict(&File::open(site.path(format!("d/{n}"))).unwrap());
    }
    let server = site.serve(&[]);
    let mut clients: Vec<_> = (0..40).map(|_| server.connect()).collect();
    server.get("/F", &[]);
    // So that one turn finds them all.
    server.daemon.freeze();
    for (n, client) in clients.iter_mut().enumerate() {
        client.begin("GET", &format!("/d/{n}"), &[]);
    }
    server.daemon.signal(Signal::CONT);
    for (n, reply) in clients.iter_mut().map(Client::reply).enumerate() {
        match n % 7 {
            0 => assert_eq!(reply.status, 404),
            _ => assert_same(&reply.body, &content(n)),
        }
    }
}

#[test]
fn a_client_that_sends_more_after_close_still_gets_it_all() {
    let (site, content) = (Site::new(), bytes(3, 8 << 20));
    site.write("large", &content);
    let server = site.serve(&[]);
    let mut client = Client::narrow(server.address);
    client.begin("GET", "/large", &["Connection: close"]).head();
    let mut received = Vec::new();
    for _ in 0..1024 {
        received.extend(client.send("more").bytes(8 << 10));
    }
    assert_same(&received, &content);
    assert_eq!(client.rest(), b"");
}

#[test]
fn a_slow_download_that_moves_outlives_every_timeout() {
    let (site, content) = (Site::new(), bytes(4, 400 << 10));
    site.write("large", &content);
    let server = site.serve(&[
        "--idle-timeout",
        "100ms",
        "--header-timeout",
        "1s",
        "--stall-timeout",
        "1500ms",
    ]);
    let mut client = Client::narrow(server.address);
    client.begin("GET", "/large", &[]).head();
    let slowly = (0..50).flat_map(|_| {
        std::thread::sleep(Duration::from_millis(50));
        client.bytes(8 << 10)
    });
    assert_same(&slowly.collect::<Vec<_>>(), &content);
}

#[test]
fn a_file_truncated_while_it_is_sent_ends_the_connection() {
    let content = bytes(5, 8 << 20);
    for method in METHODS {
        let site = Site::new();
        site.write("large", &content);
        let server = site.serve(&["--method", method]);
        let mut client = Client::narrow(server.address);
        client
            .send("GET /large HTTP/1.1\r\nHost: a\r\n\r\nGET /F HTTP/1.1\r\nHost: a\r\n\r\n")
            .head();
        File::create(server.path("large")).unwrap();
        let received = client.rest();
        assert!(received.len() < content.len() && content.starts_with(&received), "{method}");
        assert_eq!(server.get("/F", &[]).body, F);
    }
}

#[test]
fn rewriting_a_file_fails_its_transfer_but_appending_does_not() {
    let (site, content) = (Site::new(), bytes(6, 8 << 20));
    let server = site.serve(&[]);
    for append in [true, false] {
        server.replace("large", &content);
        let mut client = Client::narrow(server.address);
        client.begin("GET", "/large", &["Connection: close"]).head();
        // Timestamps may be as coarse as a clock tick.
        std::thread::sleep(Duration::from_millis(20));
        let file = OpenOptions::new().write(true).open(server.path("large")).unwrap();
        file.write_all_at(b"new", content.len() as u64 - if append { 0 } else { 3 }).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        let mut received = Vec::new();
        client.0.read_to_end(&mut received).unwrap();
        assert_eq!(received.len() == content.len(), append);
        assert!(!append || received == content);
    }
}
