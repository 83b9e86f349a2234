//! How a connection begins and ends.

use std::io::Read;
use std::net::Shutdown;
use std::thread::sleep;
use std::time::Duration;

use pagepass_http::http2::PREFACE;
use pagepass_testkit::{Signal, assert_same, bytes};

use super::client::*;
use crate::support::{F, Server, Site};

#[test]
fn a_connection_may_arrive_byte_by_byte() {
    let server = Site::new().serve(&[]);
    let get = encode(HEADERS, END_STREAM | END_HEADERS, 1, &block("GET", "/F", &[]));
    let mut socket = server.connect();
    for byte in [PREFACE, &encode(SETTINGS, 0, 0, b""), &get].concat() {
        socket.send([byte]);
        sleep(Duration::from_millis(1));
    }
    socket.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert!(socket.rest().ends_with(&encode(DATA, END_STREAM, 1, F)));
}

/// Has `cause` end a connection that is in the middle of a download.
fn goes_away_without_loss(cause: fn(&Server)) -> Server {
    let site = Site::new();
    site.write("large", bytes(1, 500_000));
    let server = site.serve(&[]);
    let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 1000)]);
    let large = client.request("/large", &[]);
    client.until(DATA);
    cause(&server);

    let warning = client.until(GOAWAY);
    assert_eq!([warning.number(0), warning.number(4)], [i32::MAX as u32, 0]);
    let ping = client.until(PING);
    let in_flight = client.request("/F", &[]);
    client.send(PING, ACK, 0, &ping.payload);
    let last = client.until(GOAWAY);
    assert_eq!([last.number(0), last.number(4)], [in_flight, 0]);

    let too_late = client.request("/F", &[]);
    client.grant(large, WIDE);
    client.rest();
    assert_eq!(client.reply(in_flight).body, F);
    assert_same(&client.reply(large).body, &bytes(1, 500_000));
    assert!(!client.replies.contains_key(&too_late));
    server
}

#[test]
fn a_drain_finishes_every_request_that_was_sent_in_good_faith() {
    let mut server = goes_away_without_loss(|server| server.daemon.signal(Signal::TERM));
    assert!(server.daemon.wait().success());
}

#[test]
fn so_does_a_reload() {
    let server = goes_away_without_loss(|server| drop(server.reload()));
    assert_eq!(Http2::connect(&server).get("/F").body, F);
}

#[test]
fn a_client_that_ignores_the_first_goaway_gets_the_last_anyway() {
    let server = Site::new().serve(&[]);
    let mut client = Http2::connect(&server);
    server.reload();
    let goaways = client.rest().into_iter().filter(|frame| frame.kind == GOAWAY);
    assert_eq!(goaways.map(|frame| frame.number(0)).collect::<Vec<_>>(), [i32::MAX as u32, 0]);
}

#[test]
fn pings_keep_neither_an_idle_nor_a_stalled_connection_open() {
    let server = Site::new().serve(&["--idle-timeout", "1s", "--stall-timeout", "1s"]);
    for window in [WIDE, 1] {
        let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, window)]);
        client.request("/F", &[]);
        client.until(DATA);
        let last = (0..500).find_map(|_| {
            sleep(Duration::from_millis(20));
            client.send(PING, 0, 0, &[0; 8]);
            match client.frame() {
                Some(frame) if frame.kind == PING => None,
                last => Some(last.map(|frame| (frame.kind, frame.number(0)))),
            }
        });
        assert_eq!(last, Some((window == WIDE).then_some((GOAWAY, 1))));
    }
}

#[test]
fn a_download_that_moves_outlasts_the_timeouts() {
    let server = Site::new().serve(&["--idle-timeout", "1s", "--stall-timeout", "1s"]);
    let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 0)]);
    let stream = client.request("/F", &[]);
    for _ in F {
        sleep(Duration::from_millis(200));
        client.grant(stream, 1);
    }
    assert_eq!(client.reply(stream).body, F);
}

#[test]
fn an_unfinished_header_block_times_out() {
    let server = Site::new().serve(&["--header-timeout", "1s"]);
    let mut client = Http2::connect(&server);
    client.send(HEADERS, END_STREAM, 1, &block("GET", "/F", &[]));
    assert_eq!(client.until(GOAWAY).number(0), 0);
    assert_eq!(client.socket.0.read(&mut [0]).unwrap(), 0);
}
