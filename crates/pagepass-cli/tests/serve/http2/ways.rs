//! Every way of sending frames gives the same bytes.

use std::fs;

use pagepass_testkit::{assert_same, bytes, eventually};

use super::client::*;
use crate::support::{Client, Server, Site};

const SIZES: [usize; 7] = [1, 8192, 16_384, 16_385, 32_768, 100_001, 700_000];

/// With no guard, so that every byte goes the way that is being tested.
fn serve(flags: &[&str]) -> Server {
    let site = Site::new();
    SIZES.iter().for_each(|&size| site.write(size.to_string(), bytes(size as u64, size)));
    site.serve(&[&["--immutable"], flags].concat())
}

/// Asks for every file many times at once, and for ranges that start inside a page.
fn fetch_all(socket: Client, max_frame: u32) {
    let settings = [(INITIAL_WINDOW_SIZE, WIDE), (MAX_FRAME_SIZE, max_frame)];
    let mut client = Http2::open(socket, &settings);
    let asked: Vec<_> = (0..12)
        .flat_map(|round| SIZES.map(|size| (size, round % 3 * size / 7)))
        .map(|(size, from)| {
            (client.request(&format!("/{size}"), &[&format!("Range: bytes={from}-")]), size, from)
        })
        .collect();
    for (stream, size, from) in asked {
        assert_same(&client.reply(stream).body, &bytes(size as u64, size)[from..]);
    }
}

#[test]
fn short_frames_are_spliced_and_long_ones_go_by_sendfile() {
    let server = serve(&[]);
    fetch_all(server.connect(), 16_384);
    let spliced = server.sent_by("splice");
    assert!(spliced > 5_000_000, "{spliced}");

    let before = server.sent_by("sendfile");
    let settings = [(INITIAL_WINDOW_SIZE, WIDE), (MAX_FRAME_SIZE, 1 << 20)];
    let reply = Http2::open(server.connect(), &settings).get("/700000");
    assert_same(&reply.body, &bytes(700_000, 700_000));
    eventually("sendfile is counted", || server.sent_by("sendfile") == before + 700_000);
    assert_eq!(server.sent_by("read-write"), 0);
}

#[test]
fn short_writes_and_odd_frame_sizes_lose_nothing() {
    let server = serve(&[]);
    fetch_all(Client::narrow(server.address), 16_384);
    fetch_all(server.connect(), 20_001);
    fetch_all(server.connect(), 300_000);
}

#[test]
fn guarded_bodies_share_a_connection_whether_their_files_are_new_or_at_rest() {
    let server = serve(&[]).site.serve(&[]);
    for _ in 0..2 {
        fetch_all(Client::narrow(server.address), 16_384);
        fetch_all(server.connect(), 20_001);
        SIZES.iter().for_each(|size| pagepass_testkit::age(&server.path(size.to_string())));
    }
    assert!(server.sent_by("splice") > 0);
}

#[test]
fn a_forced_method_is_the_only_one_used() {
    const METHODS: [&str; 4] = ["sendfile", "mmap", "read-write", "splice"];
    for forced in &METHODS[..3] {
        let server = serve(&["--method", forced]);
        fetch_all(server.connect(), 16_384);
        fetch_all(Client::narrow(server.address), 16_384);
        assert_eq!(METHODS.map(|method| server.sent_by(method) > 0), METHODS.map(|m| m == *forced));
    }
}

#[test]
fn with_no_descriptor_left_for_a_pipe_frames_go_by_sendfile() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
    let server = serve(&[]);
    let mut client = Http2::connect(&server);
    assert_eq!(client.ask("GET", "/700000", &["Range: bytes=0-0"], b"").status, 206);
    let waiting = &mut Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 0)]);
    let stream = waiting.request("/700000", &[]);
    waiting.until(HEADERS);

    let (pid, limit) = (Pid::from_raw(server.daemon.pid() as i32), getrlimit(Resource::Nofile));
    let before = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    waiting.grant(stream, WIDE);
    assert_same(&waiting.reply(stream).body, &bytes(700_000, 700_000));
    prlimit(pid, Resource::Nofile, before).unwrap();
    assert_eq!(server.sent_by("splice"), 0);
}

#[test]
fn a_popular_file_is_mapped_and_let_go_afterwards() {
    let server = serve(&[]);
    let maps = || fs::read_to_string(format!("/proc/{}/maps", server.daemon.pid())).unwrap();
    let mut client = Http2::connect(&server);
    eventually("the file is mapped", || {
        assert_same(&client.get("/100001").body, &bytes(100_001, 100_001));
        maps().contains("/root/100001")
    });
    eventually("the mapping is dropped", || !maps().contains("/root/100001"));
}

#[test]
fn a_cold_file_arrives_whole() {
    let site = Site::new();
    let content = bytes(1, 9 << 20);
    site.write("cold", &content);
    let file = fs::File::open(site.path("cold")).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    if pagepass::internal::page_cache::is_cached(&file, 8 << 20, 1) != Some(false) {
        pagepass_testkit::skip!("this file system keeps its pages in memory");
    }
    let server = site.serve(&[]);
    assert_same(&Http2::connect(&server).get("/cold").body, &content);
    assert!(server.metric("jobs_total") > 0);
}
