//! What a waiting reader may and may not do to the server.

use std::time::Duration;

use pagepass_testkit::{Signal, eventually};

use super::{Ending, Sender, Viewer, append, serve};
use crate::http2::client::{DATA, Http2, RST_STREAM};
use crate::support::F;

#[test]
fn a_waiting_reader_outlasts_every_timeout() {
    let server = serve(&["--idle-timeout=1s", "--stall-timeout=1s"]);
    let mut viewer = Viewer::new(&server, "/F?follow", &[]);
    let mut http2 = Http2::connect(&server);
    let stream = http2.request("/F?follow", &[]);
    viewer.expect(F);
    http2.until(DATA);
    std::thread::sleep(Duration::from_secs(2));
    append(&server, "F", "abc");
    viewer.expect("abc");
    http2.until(DATA);
    assert_eq!(http2.received(stream), b"0123456789abc");
}

#[test]
fn readers_that_leave_are_noticed_and_their_file_is_let_go() {
    let server = serve(&["--stall-timeout", "1h", "--cache-size", "0"]);
    let mut viewer = Viewer::new(&server, "/F?follow", &[]);
    let mut http2 = Http2::connect(&server);
    http2.request("/F?follow", &[]);
    viewer.expect(F);
    http2.until(DATA);
    let holds = |what: &str| server.daemon.descriptors().iter().any(|it| it.ends_with(what));
    assert!(holds("/root/F"));
    drop((viewer, http2));
    eventually("the file is closed", || !holds("/root/F"));
}

#[test]
fn a_drain_cuts_what_is_endless_and_waits_for_an_upload() {
    let mut server = serve(&["--drain-timeout", "1h", "--live-window", "tv 1M"]);
    let [mut stream, mut upload] = ["/tv", "/a"].map(|path| Sender::new(&server, path, &[]));
    let [mut follower, mut viewer, mut reader] =
        ["/F?follow=end", "/tv", "/a"].map(|path| Viewer::new(&server, path, &[]));
    let mut http2 = Http2::connect(&server);
    http2.request("/F?follow", &[]);
    http2.until(DATA);
    server.daemon.signal(Signal::TERM);
    follower.ends(Ending::Cut);
    viewer.ends(Ending::Cut);
    http2.until(RST_STREAM);
    assert_eq!(stream.send("more").0.reply().status, 409);
    assert_eq!(upload.send("all").finish(), 201);
    reader.expect("all").ends(Ending::Whole);
    assert!(server.daemon.wait().success());
}

#[test]
fn the_sandbox_allows_following_and_streams() {
    let server = serve(&["--sandbox", "--live-window", "tv 1M"]);
    let mut sender = Sender::new(&server, "/tv", &[]);
    let [mut follower, mut viewer] =
        ["/F?follow=end", "/tv"].map(|path| Viewer::new(&server, path, &[]));
    append(&server, "F", "abc");
    follower.expect("abc");
    sender.send([1; 300_000]);
    viewer.expect([1; 300_000]);
    assert!(!server.daemon.lines().iter().any(|line| line.contains("inotify")));
}
