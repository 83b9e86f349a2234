//! Reading an upload as it arrives.

use std::fs;

use pagepass_testkit::{assert_same, bytes, eventually};

use super::{AUTH, Ending, Sender, TOKEN, Viewer, await_len, serve};
use crate::http2::client::*;
use crate::support::{Client, F, Site};

#[test]
fn an_upload_is_read_as_it_arrives_and_ends_once_it_is_stored() {
    let server = serve(&["--workers", "2"]);
    let mut sender = Sender::new(&server, "/new/a.bin", &[]);
    let mut viewers =
        [&[][..], &["Range: bytes=0-"]].map(|it| Viewer::new(&server, "/new/a.bin", it));
    sender.send("first");
    viewers.iter_mut().for_each(|viewer| _ = viewer.expect("first"));
    assert!(!server.path("new").exists());
    assert_eq!(sender.send("last").finish(), 201);
    viewers.iter_mut().for_each(|viewer| viewer.expect("last").ends(Ending::Whole));
    let tag = viewers[0].head.echo("etag", "If-Match");
    Viewer::new(&server, "/new/a.bin?follow=5", &[&tag]).expect("last").ends(Ending::Whole);
    assert_eq!(server.get("/new/a.bin", &[]).field("content-length"), Some("9"));
}

#[test]
fn a_large_upload_is_not_held_back_for_direct_writes() {
    let (server, all) = (serve(&[]), bytes(1, 17 << 20));
    let mut sender = server.connect();
    sender.begin("PUT", "/big", &[AUTH, &format!("Content-Length: {}", all.len())]);
    sender.send(&all[..1000]);
    await_len(&server, "/big", 1000);
    let mut viewer = Viewer::new(&server, "/big", &[]);
    sender.send(&all[1000..all.len() - 1]);
    viewer.expect(&all[..all.len() - 1]);
    assert!(server.sent_by("sendfile") >= 8 << 20);
    assert_eq!(sender.send(&all[all.len() - 1..]).reply().status, 201);
    viewer.expect(&all[all.len() - 1..]).ends(Ending::Whole);
}

#[test]
fn a_file_that_is_being_replaced_is_served_unless_the_reader_follows() {
    let server = serve(&[]);
    let mut sender = Sender::new(&server, "/F", &[]);
    sender.send("new");
    Viewer::new(&server, "/F?follow", &[]).expect("new");
    assert_eq!(server.get("/F", &[]).outcome(), (200, F));
}

#[test]
fn of_two_overlapping_uploads_the_one_that_began_last_stays() {
    let server = serve(&[]);
    let [mut older, mut newer] = [(); 2].map(|()| Sender::new(&server, "/live.mpd", &[]));
    assert_eq!(newer.send("newer").finish(), 201);
    assert_eq!(older.send("older").finish(), 204);
    assert_eq!(server.get("/live.mpd", &[]).body, b"newer");
    assert_eq!(Sender::new(&server, "/live.mpd", &[]).send("next").finish(), 204);
    assert_eq!(server.get("/live.mpd", &[]).body, b"next");
}

#[test]
fn an_upload_that_is_cut_or_refused_cuts_its_readers() {
    let server = serve(&[]);
    let mut sender = Sender::new(&server, "/cut", &[]);
    let (mut viewer, mut http2) = (Viewer::new(&server, "/cut", &[]), Http2::connect(&server));
    let stream = http2.request("/cut", &[]);
    sender.send("some");
    http2.until(DATA);
    drop(sender);
    viewer.expect("some").ends(Ending::Cut);
    assert_eq!(http2.until(RST_STREAM).stream, stream);
    eventually("the name is free", || http2.ask("HEAD", "/cut", &[], b"").status == 404);

    let mut sender = Sender::new(&server, "/bad", &["Content-MD5: 1B2M2Y8AsgTpgAmY7PhCfg=="]);
    let mut viewer = Viewer::new(&server, "/bad", &[]);
    sender.send("not empty");
    viewer.expect("not empty");
    assert_eq!(sender.finish(), 400);
    viewer.ends(Ending::Cut);
}

#[test]
fn readers_go_on_across_parts_and_are_cut_by_a_rewritten_one() {
    let (server, all) = (serve(&["--stall-timeout", "2s"]), bytes(1, 3 << 20));
    let part = |name: &str, start: usize, body: &[u8]| {
        let range =
            format!("Content-Range: bytes {start}-{}/{}", start + body.len() - 1, all.len());
        server.connect().ask("PUT", &format!("/{name}?upload=1"), &[AUTH, &range], body).status
    };
    let (most, last) = all.split_at(all.len() - 10);
    assert_eq!(part("joined", 0, most), 202);
    let mut viewer = Viewer::new(&server, "/joined", &[]);
    assert_eq!(part("joined", most.len(), last), 201);
    viewer.expect(&all).ends(Ending::Whole);

    assert_eq!(part("redone", 0, most), 202);
    let mut slow = Viewer::on(Client::narrow(server.address), "/redone", &[]);
    slow.expect(&all[..10]);
    assert_eq!(part("redone", 100, &[7; 50]), 202);
    let (got, ending) = slow.rest();
    assert_eq!(ending, Ending::Cut);
    assert_same(&got, &all[10..][..got.len()]);
    // No further part comes.
    Viewer::new(&server, "/redone", &[]).expect(&all[..100]).expect([7; 50]).ends(Ending::Cut);
}

#[test]
fn a_slow_reader_gets_no_zeros_from_an_upload_that_is_cut_once_stored() {
    let (server, all) = (serve(&[]), bytes(1, 4 << 20));
    let mut sender = Sender::new(&server, "/a", &[]);
    let mut slow = Viewer::on(Client::narrow(server.address), "/a", &[]);
    assert_eq!(sender.send(&all).finish(), 201);
    let file = fs::File::options().write(true).open(server.path("a")).unwrap();
    file.set_len(3 << 20).and_then(|()| file.set_len(5 << 20)).unwrap();
    let (got, ending) = slow.rest();
    assert_eq!(ending, Ending::Cut);
    assert_same(&got, &all[..got.len()]);
}

#[test]
fn an_upload_has_the_readers_and_the_sandbox_of_the_finished_file() {
    let site = Site::new();
    site.write("in/hr/keep", "");
    site.write_beside("token", TOKEN);
    std::os::unix::fs::symlink("in/hr", site.path("alias")).unwrap();
    let config = "[serve]\nroot = 'root'\nlive = true\nreaders = ['/in/hr=10.0.0.0/8']\n\
        header = ['X-Rule: yes']\n[[serve.site]]\nhosts = ['ingest']\nroot = 'root'\n\
        upload = true\ntoken-file = 'token'\nprivate = true\n";
    site.write_beside("config", config);
    let mut command = site.command(&["--config", "config", "--listen", "0"]);
    let server = site.start(&mut command);
    let mut sender = Sender::new(&server, "/in/a.html", &["Host: ingest"]);
    let cases = [&["Host: ingest"][..], &["Host: ingest", AUTH], &[]];
    let judge = |fields: &[&str]| {
        let reply = server.connect().ask("HEAD", "/in/a.html", fields, b"");
        let names = ["content-type", "content-security-policy", "x-content-type-options", "x-rule"];
        (reply.status, names.map(|name| reply.field(name).map(str::to_owned)))
    };
    let during = cases.map(judge);
    assert_eq!(during.each_ref().map(|(status, _)| *status), [401, 200, 200]);
    assert!(during[2].1.iter().all(Option::is_some));
    assert_eq!(sender.send("<p>").finish(), 201);
    assert_eq!(during, cases.map(judge));
    for (path, status) in [("/in/hr/keep", 403), ("/alias/keep", 404), ("/.hidden", 404)] {
        assert_eq!(server.get(&format!("{path}?follow"), &[]).status, status, "{path}");
    }
}

#[test]
fn a_stream_keeps_its_window_and_cuts_those_who_fall_out() {
    const STEP: usize = 100_000;
    let (server, all) = (serve(&["--live-window", "*.ts 1MiB"]), bytes(1, 60 * STEP));
    let mut sender = Sender::new(&server, "/tv.ts", &[]);
    let mut quick = Viewer::new(&server, "/tv.ts", &[]);
    let mut stalled = Viewer::on(Client::narrow(server.address), "/tv.ts", &[]);
    let mut http2 = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 0)]);
    let stream = http2.request("/tv.ts", &[]);
    http2.until(HEADERS);
    for piece in all.chunks(STEP) {
        sender.send(piece);
        quick.expect(piece);
    }
    eventually("only the window is on the disk", || {
        let mut files = server.daemon.descriptors();
        files.retain(|target| target.contains("/root/") && target.ends_with("(deleted)"));
        files.sort();
        files.dedup();
        files.len() == 8
    });
    let (got, ending) = stalled.rest();
    assert_eq!(ending, Ending::Cut);
    assert_same(&got, &all[..got.len()]);
    // A reader whose next bytes are a copy holds no file, so it is cut only when it goes on.
    http2.grant(stream, WIDE);
    assert_eq!(http2.until(RST_STREAM).stream, stream);
    assert_same(http2.received(stream), &all[..http2.received(stream).len()]);

    assert_eq!(server.get("/tv.ts?follow=1", &[]).status, 416);
    let mut late = ["/tv.ts?follow", "/tv.ts"].map(|path| Viewer::new(&server, path, &[]));
    let behind = late.each_ref().map(|viewer| all.len() - viewer.offset());
    assert!((750_000..1 << 20).contains(&behind[0]) && behind[1] < 188, "{behind:?}");
    assert_eq!(sender.finish(), 204);
    for viewer in &mut late {
        assert_eq!(viewer.offset() % 188, 0);
        viewer.expect(&all[viewer.offset()..]).ends(Ending::Whole);
    }
    assert!(!server.path("tv.ts").exists());
    // A file that states its length is no stream.
    assert_eq!(server.connect().ask("PUT", "/tv.ts", &[AUTH], F).status, 201);
}

#[test]
fn a_new_stream_takes_the_place_of_the_old_also_over_http2() {
    let (server, all) = (serve(&["--live-window", "tv=1MiB"]), bytes(1, 200_000));
    let mut old = Sender::new(&server, "/tv", &[]);
    let mut viewer = Viewer::new(&server, "/tv", &[]);
    let mut http2 = Http2::connect(&server);
    let put = http2.begin("PUT", "/tv", &[AUTH], 0);
    viewer.ends(Ending::Cut);
    assert_eq!(old.send("late").0.reply().status, 409);
    let mut viewer = Viewer::new(&server, "/tv", &[]);
    for piece in all.chunks(16_000) {
        http2.send(DATA, 0, put, piece);
        viewer.expect(piece);
    }
    http2.send(DATA, END_STREAM, put, b"");
    assert_eq!(http2.reply(put).status, 204);
    viewer.ends(Ending::Whole);
}

#[test]
fn mistaken_settings_are_refused() {
    for (flags, remedy) in [
        (&["--live-window", "*.ts 64M"][..], "add live"),
        (&["--live", "--live-window", "64M"], "write it like"),
        (&["--live", "--live-window", "*.ts 64"], "at least 1MiB"),
        (&["--live", "--live-delay", "10"], "0 to 5s"),
    ] {
        let site = Site::new();
        let output = site.command(&[&["root", "--check"], flags].concat()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(remedy), "{said}");
    }
}
