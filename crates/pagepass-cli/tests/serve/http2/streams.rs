//! Streams that share a connection.

use std::fs::File;
use std::time::{Duration, Instant};

use pagepass_testkit::{assert_same, bytes, eventually};

use super::client::*;
use crate::support::{Client, F, Server, Site};

const LARGE: usize = 8 << 20;

fn serve(flags: &[&str]) -> Server {
    let site = Site::new();
    site.write("large", bytes(1, LARGE));
    pagepass_testkit::age(&site.path("large"));
    site.serve(flags)
}

/// It reads slowly enough that the server always has a choice of what to send.
fn narrow(server: &Server) -> Http2 {
    Http2::open(Client::narrow(server.address), &[(INITIAL_WINDOW_SIZE, WIDE)])
}

/// Reads nothing until the server has answered, so that no download gets further meanwhile.
fn get_small(server: &Server, client: &mut Http2, fields: &[&str]) {
    let answered = || server.metric("responses_total{status=\"2xx\"}");
    let (before, stream) = (answered(), client.request("/F", fields));
    eventually("it is answered", || answered() > before);
    assert_eq!(client.reply(stream).body, F);
}

fn truncate(server: &Server, len: usize) {
    File::options().write(true).open(server.path("large")).unwrap().set_len(len as u64).unwrap();
}

#[test]
fn a_small_asset_overtakes_a_large_download() {
    let server = serve(&[]);
    for (of_large, of_small, most) in [
        (&[][..], &[][..], 1 << 20),
        (&["Priority: u=4"], &["Priority: u=1"], 1 << 20),
        // Even against the client's wishes it is not starved.
        (&["Priority: u=0"], &["Priority: u=7"], 3 << 20),
    ] {
        let mut client = narrow(&server);
        let large = client.request("/large", of_large);
        client.until(DATA);
        get_small(&server, &mut client, of_small);
        assert!(client.received(large).len() < most, "{}", client.received(large).len());
    }
}

#[test]
fn equal_downloads_get_equal_shares_and_an_urgent_one_most() {
    let server = serve(&[]);
    for (priority, share) in [("Priority: i", 0.75..1.0), ("Priority: u=5", 0.0..0.25)] {
        // Both get their windows at once, so that neither has a head start.
        let mut client = Http2::open(Client::narrow(server.address), &[(INITIAL_WINDOW_SIZE, 1)]);
        let [first, second] =
            [client.request("/large", &[]), client.request("/large", &[priority])];
        (0..2).for_each(|_| drop(client.until(DATA)));
        client.set(&[(INITIAL_WINDOW_SIZE, WIDE)]);
        while client.received(first).len().max(client.received(second).len()) < LARGE / 2 {
            client.frame().unwrap();
        }
        let [first, second] = [first, second].map(|stream| client.received(stream).len() as f64);
        let ratio = (second / first).min(0.99);
        assert!(
            share.contains(&ratio) && second < first * 1.25,
            "{priority}: {first} and {second}"
        );
    }
}

#[test]
fn a_stream_without_window_holds_up_no_other() {
    let server = serve(&[]);
    let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 100)]);
    let large = client.request("/large", &["Priority: u=0"]);
    client.until(DATA);
    assert_eq!(client.get("/F").body, F);
    assert_eq!(client.received(large).len(), 100);
    client.grant(large, WIDE);
    assert_same(&client.reply(large).body, &bytes(1, LARGE));
}

#[test]
fn a_cancelled_download_stops() {
    let server = serve(&[]);
    let mut client = narrow(&server);
    let large = client.request("/large", &[]);
    client.until(DATA);
    client.cancel(large);
    (0..3).for_each(|_| get_small(&server, &mut client, &[]));
    assert!(client.received(large).len() < 1 << 20);
}

#[test]
fn a_file_that_shrinks_between_frames_resets_only_its_stream() {
    // The last would otherwise show the zeros at the end of a page.
    for len in [0, 50_000, LARGE - 1] {
        let server = serve(&[]);
        let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 1000)]);
        let large = client.request("/large", &[]);
        client.until(DATA);
        truncate(&server, len);
        client.grant(large, WIDE);
        let reset = client.until(RST_STREAM);
        assert_eq!((reset.stream, reset.number(0), client.received(large).len()), (large, 2, 1000));
        assert_eq!(client.get("/F").body, F);
    }
}

#[test]
fn a_file_that_shrinks_inside_a_frame_closes_the_connection() {
    let server = serve(&[]);
    let settings = [(INITIAL_WINDOW_SIZE, WIDE), (MAX_FRAME_SIZE, 1 << 20)];
    let mut client = Http2::open(Client::narrow(server.address), &settings);
    client.request("/large", &[]);
    client.until(HEADERS);
    // The socket takes less than this first frame.
    let promised = client.socket.bytes(9);
    assert_eq!(promised[..4], [4, 0, 0, DATA]);
    truncate(&server, 0);
    let rest = client.socket.rest();
    assert!(rest.len() < 4 << 16);
    assert_same(&rest, &bytes(1, LARGE)[..rest.len()]);
}

#[test]
fn the_rate_limit_covers_all_streams_together() {
    let server = serve(&["--rate-limit", "1MiB"]);
    let (mut client, start) = (Http2::connect(&server), Instant::now());
    for stream in [(); 4].map(|()| client.request("/large", &["Range: bytes=0-199999"])) {
        assert_same(&client.reply(stream).body, &bytes(1, LARGE)[..200_000]);
    }
    assert!(start.elapsed() > Duration::from_millis(500));
}
