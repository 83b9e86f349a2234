//! `pagepass tail`, reading from a collector.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use pagepass_testkit::{Daemon, assert_same, eventually, run};

use crate::peer::Peer;
use crate::rig::{Rig, await_same, lines, metric, pagepass, stderr, stop};
use crate::usage::fails;

/// A consumer that appends to the file `name`.
pub fn consume(rig: &Rig, name: &str, flags: &[&str]) -> Daemon {
    let output = File::options().append(true).create(true).open(rig.path(name)).unwrap();
    let consumer =
        Daemon::start(rig.consumer(rig.socket(), &format!("{name}.state"), flags).stdout(output));
    consumer.line("reading");
    consumer
}

#[test]
fn every_method_gives_the_same_bytes_across_rotations() {
    let (rig, log) = (Rig::new(), lines(0..60_000));
    let (collector, address) = rig.collect(&["--rotate-size", "500K"]);
    rig.append("app.log", &log);
    run(&mut rig.shipper("app.log", address, &["--once"]));
    assert!(rig.segments("app.log").len() > 2);
    for (flags, path) in [
        (&["--plain"][..], "plain, zero-copy"),
        (&["--plain", "--method", "read-write"], "plain, copying"),
        (&[], "TLS, copying"),
    ] {
        let output = run(rig.consumer(address, "", flags).arg("--once"));
        assert_same(&output.stdout, &log);
        assert!(stderr(&output).contains(path), "{}", stderr(&output));
    }
    assert!(metric(&collector, "collect_sent_bytes_total{method=\"sendfile\"}") > log.len() as u64);
    let file = File::create(rig.path("read")).unwrap();
    let consumer =
        Daemon::start(rig.consumer(address, "", &["--plain", "--metrics", "0"]).stdout(file));
    await_same(&log, || fs::read(rig.path("read")).unwrap());
    eventually("it has spliced", || {
        metric(&consumer, "tail_received_bytes_total{method=\"splice\"}") > 0
    });
}

#[test]
fn only_synced_bytes_are_read_and_half_a_line_waits() {
    let rig = Rig::new();
    let (collector, address) = rig.collect(&["--sync-interval", "1h"]);
    let read = |address| run(&mut rig.consumer(address, "place", &["--once", "--plain"])).stdout;
    let mut peer = Peer::connect(address, "web").unwrap();
    peer.open(b"/a.log");
    peer.chunk(b"synced\nha");
    peer.sync();
    peer.chunk(b"rm\nnever synced\n");
    assert_eq!(read(address), b"synced\n");
    drop(collector);
    let (_collector, address) = rig.collect(&["--sync-interval", "1h"]);
    let mut peer = Peer::connect(address, "web").unwrap();
    peer.open(b"/a.log");
    peer.chunk(b"lf\n");
    peer.sync();
    assert_eq!(read(address), b"half\n");
    assert_eq!(read(address), b"");
}

#[test]
fn a_consumer_starts_where_it_is_told_but_only_once() {
    let rig = Rig::new();
    let collector = rig.collect_on_socket(&["--rotate-size", "200"]);
    rig.append("app.log", &lines(0..30));
    rig.ship();
    sleep(Duration::from_millis(1500));
    let between = Instant::now() - Duration::from_millis(1400);
    rig.append("app.log", &lines(30..33));
    rig.ship();
    stop(collector);
    let _collector = rig.collect_on_socket(&["--rotate-size", "200"]);
    let since = format!("{}ms", between.elapsed().as_millis());
    assert_eq!(rig.read("", &["--since", &since]).stdout, lines(30..33));
    assert_eq!(rig.read("", &["--since", "2001-01-01T00:00:00+01:00"]).stdout, lines(0..33));
    assert_eq!(rig.read("", &["-n", "25"]).stdout, lines(8..33));
    assert_eq!(rig.read("", &["-n", "99"]).stdout, lines(0..33));
    assert_eq!(rig.read("place", &["--from-end"]).stdout, b"");
    rig.append("app.log", &lines(33..34));
    rig.append("new.log", &lines(34..36));
    rig.ship();
    assert_eq!(rig.read("place", &["--from-end"]).stdout, lines(33..36));
    for glob in ["w*/**/new.log", "/**/n??.{log,txt}"] {
        assert_eq!(rig.read("", &[glob]).stdout, lines(34..36));
    }
    assert_eq!(rig.read("", &["web"]).stdout.len(), lines(0..36).len());
    assert!(stderr(&rig.read("", &["*/new.log"])).contains("a pattern is HOST/PATH"));
}

#[test]
fn each_token_does_only_its_own_job() {
    let rig = Rig::new();
    let with = |token: &str, words: &[&str]| {
        let mut command = pagepass();
        command.current_dir(rig.path("")).args(words).args(["--token-file", token]);
        command
    };
    let collector = rig.collect_on_socket(&[]);
    fails(&mut with("token", &["tail", "./socket"]), 1, "wrong token");
    fails(
        &mut with("read-token", &["follow", "a", "--state", "s", "--to", "./socket"]),
        1,
        "wrong token",
    );
    fails(&mut with("token", &["collect", "o", "--read-token-file", "token"]), 2, "the same token");
    fails(&mut with("read-token", &["tail", "./socket", "[a"]), 2, "is not a pattern");
    fails(&mut with("read-token", &["tail", "./socket", "--since", "noon"]), 2, "is not a time");
    stop(collector);
    let closed = Daemon::start(&mut with("token", &["collect", "out", "--listen", "./closed"]));
    closed.line("listening");
    fails(&mut with("token", &["tail", "./closed"]), 1, "give collect a --read-token-file");
}

#[test]
fn a_crash_within_a_rotation_loses_nothing() {
    let rig = Rig::new();
    let collector = rig.collect_on_socket(&[]);
    rig.append("app.log", &lines(0..10));
    rig.ship();
    assert_eq!(rig.read("place", &[]).stdout, lines(0..10));
    rig.append("app.log", &lines(10..20));
    rig.ship();
    drop(collector);
    fs::rename(rig.copy_of("app.log"), rig.copy_of("app.log.000001")).unwrap();
    let _collector = rig.collect_on_socket(&[]);
    rig.append("app.log", &lines(20..30));
    rig.ship();
    assert_eq!(rig.read("place", &[]).stdout, lines(10..30));
}

#[test]
fn a_connection_that_breaks_inside_a_spliced_frame_splits_no_line() {
    let (rig, first, second) = (Rig::new(), lines(0..100), lines(100..20_000));
    let _collector = rig.collect_on_socket(&[]);
    rig.append("z.log", &second);
    rig.ship();
    let (listener, socket) = (UnixListener::bind(rig.path("flaky")).unwrap(), rig.socket());
    let file = File::create(rig.path("read")).unwrap();
    let _consumer = Daemon::start(rig.consumer(rig.path("flaky").display(), "", &[]).stdout(file));
    let pass = |limit| {
        let (near, far) = (listener.accept().unwrap().0, UnixStream::connect(&socket).unwrap());
        let (mut from, mut to) = (near.try_clone().unwrap(), far.try_clone().unwrap());
        thread::spawn(move || std::io::copy(&mut from, &mut to));
        thread::spawn(move || {
            let _ = std::io::copy(&mut (&far).take(limit), &mut &near);
            near.shutdown(std::net::Shutdown::Both)
        })
    };
    pass(200_000).join().unwrap().unwrap();
    rig.append("a.log", &first);
    rig.ship();
    pass(u64::MAX);
    await_same(&[second, first].concat(), || fs::read(rig.path("read")).unwrap());
}

#[test]
fn kills_of_every_party_lose_no_line() {
    let (rig, mut rng, flags) =
        (Rig::new(), fastrand::Rng::with_seed(20), ["--rotate-size", "100K"]);
    let mut collector = rig.collect_on_socket(&flags);
    let mut follower = rig.follow("app.log", rig.socket(), &[]);
    let (_steady, mut killed) =
        (consume(&rig, "steady", &[]), consume(&rig, "killed", &["--format", "json"]));
    for round in 0..18 {
        rig.append("app.log", &lines(round * 1000..(round + 1) * 1000));
        sleep(Duration::from_millis(rng.u64(..60)));
        if round % 3 == 0 {
            drop(collector);
            collector = rig.collect_on_socket(&flags);
        } else if round % 3 == 1 {
            drop(follower);
            follower = rig.follow("app.log", rig.socket(), &[]);
        } else {
            drop(killed);
            // A kill can cut a write short.
            File::options()
                .append(true)
                .open(rig.path("killed"))
                .unwrap()
                .write_all(b"\n")
                .unwrap();
            killed = consume(&rig, "killed", &["--format", "json"]);
        }
    }
    await_same(&lines(0..18_000), || fs::read(rig.path("steady")).unwrap());
    let text = || fs::read_to_string(rig.path("killed")).unwrap();
    eventually("the last line arrives", || text().contains("line 17999 of the log\"}"));
    let (text, mut seen) = (text(), BTreeSet::new());
    let messages =
        text.lines().filter_map(|line| line.split_once("\"message\":\"")?.1.strip_suffix("\"}"));
    let firsts: String =
        messages.filter(|it| seen.insert(*it)).map(|it| format!("{it}\n")).collect();
    assert_same(firsts.as_bytes(), &lines(0..18_000));
}

#[test]
fn a_stalled_receiver_holds_nobody_back_and_a_new_one_gets_the_rest() {
    let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (_collector, log) = (rig.collect_on_socket(&[]), lines(0..400_000));
    let to = listener.local_addr().unwrap().to_string();
    let (_stalled, quick) = (consume(&rig, "stalled", &["--to", &to]), consume(&rig, "quick", &[]));
    let unread = listener.accept().unwrap().0;
    rig.append("app.log", &log);
    rig.ship();
    await_same(&log, || fs::read(rig.path("quick")).unwrap());
    stop(quick);
    assert_eq!(rig.read("quick.state", &[]).stdout, b"");
    drop(unread);
    let (mut again, mut rest) = (listener.accept().unwrap().0, Vec::new());
    while !rest.ends_with(b"line 399999 of the log\n") {
        let mut block = [0; 1 << 16];
        let len = again.read(&mut block).unwrap();
        assert!(len > 0);
        rest.extend(&block[..len]);
    }
    assert!(rest.starts_with(b"line ") && log.ends_with(&rest));
}
