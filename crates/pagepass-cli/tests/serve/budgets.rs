//! No client takes more than its share, and nothing is left out in silence.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use base64::Engine;
use pagepass_testkit::http2::{HEADERS, INITIAL_WINDOW_SIZE};
use pagepass_testkit::{age, bytes, eventually, is_root, need};

use crate::http2::client::{Http2, WIDE};
use crate::support::{Client, F, Server, Site};
use crate::uploads::{BEARER, TOKEN};

fn basic(pair: &str) -> String {
    format!("Authorization: Basic {}", base64::engine::general_purpose::STANDARD.encode(pair))
}

fn descriptors(server: &Server) -> usize {
    fs::read_dir(format!("/proc/{}/fd", server.daemon.pid())).unwrap().count()
}

#[test]
fn passwords_of_clients_that_left_are_not_checked_and_a_login_goes_first() {
    let site = Site::new();
    let users = site.write_beside("users", format!("ann:{}\n", bcrypt::hash("right", 5).unwrap()));
    let server = site.serve(&["--password-file", &users]);
    for guess in 0..500 {
        server.connect().begin("GET", "/F", &[&basic(&format!("ann:{guess}"))]);
    }
    assert_eq!(server.get("/F", &[&basic("ann:right")]).body, F);
    let refused = || server.metric("responses_total{status=\"4xx\"}");
    assert!(refused() < 500, "the login waited for every guess");
    // At a tenth of a second each, checking them all would take 49 s.
    let start = Instant::now();
    eventually("the guesses are dealt with", || server.metric("connections{worker=\"0\"}") == 0);
    assert!(start.elapsed() < Duration::from_secs(30));
}

#[test]
fn guessing_is_slowed_and_a_right_guess_waits_like_a_wrong_one() {
    let site = Site::new();
    let token = site.write_beside("token", TOKEN);
    let server = site.serve(&["--token-file", &token]);
    let (mut client, wrong) = (server.connect(), "Authorization: Bearer wrong");
    let start = Instant::now();
    (0..15).for_each(|_| assert_eq!(client.ask("GET", "/F", &[wrong], b"").status, 401));
    assert_eq!(client.ask("GET", "/F", &[BEARER], b"").body, F);
    assert!(start.elapsed() >= Duration::from_millis(600));
    // Right ones cost nothing more, and asking with no secret is no guess.
    let jobs = server.metric("jobs_total");
    (0..20).for_each(|_| {
        assert_eq!(
            [client.ask("GET", "/F", &[BEARER], b"").status, client.get("/F").status],
            [200, 401]
        )
    });
    assert_eq!(server.metric("jobs_total"), jobs);
}

#[test]
fn unread_listings_and_archives_wait_their_turn_and_hold_up_nobody_else() {
    let site = Site::new();
    (0..1500).for_each(|n| site.write(format!("d/{n}"), "x"));
    let server = site.serve(&[]);
    for path in ["/d/", "/d/?tar"] {
        let whole = server.get(path, &[]).body;
        let mut hoarders =
            [(); 5].map(|()| Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 0)]));
        let streams =
            hoarders.each_mut().map(|client| [(); 20].map(|()| client.request(path, &[])));
        for client in &mut hoarders {
            (0..4).for_each(|_| drop(client.until(HEADERS)));
        }
        assert_eq!(server.get(path, &[]).body, whole);
        assert!(descriptors(&server) < 100);
        let client = &mut hoarders[0];
        assert_eq!(client.ask("HEAD", "/F", &[], b"").status, 200);
        assert_eq!(client.replies.len(), 4, "only the connection's share was begun");
        streams[0].iter().for_each(|&stream| client.grant(stream, WIDE));
        streams[0].iter().for_each(|&stream| assert_eq!(client.reply(stream).body, whole));
    }
}

#[test]
fn a_cancelled_stream_gives_up_its_place_in_the_line() {
    let site = Site::new();
    site.write("d/f", bytes(1, 1 << 20));
    // Else the stall would end the connection before the test's own patience ran out.
    let server = site.serve(&["--stall-timeout", "5m"]);
    let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 0)]);
    (0..4).for_each(|_| _ = client.request("/d/?tar", &[]));
    (0..4).for_each(|_| drop(client.until(HEADERS)));
    // More than the jobs that one connection may have.
    for _ in 0..300 {
        let stream = client.request("/d/?tar", &[]);
        client.cancel(stream);
    }
    assert_eq!(client.ask("HEAD", "/F", &[], b"").status, 200);
}

#[test]
fn a_connection_that_only_hoards_is_timed_out() {
    let site = Site::new();
    site.write("d/f", bytes(1, 1 << 20));
    let server = site.serve(&["--stall-timeout", "1s"]);
    let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 0)]);
    (0..10).for_each(|_| _ = client.request("/d/?tar", &[]));
    assert_eq!(client.rest().iter().filter(|frame| frame.kind == HEADERS).count(), 4);
}

#[test]
fn many_slow_archives_under_few_descriptors_are_all_whole() {
    need!("prlimit");
    let site = Site::new();
    for n in 0..40 {
        site.write(format!("d/{n}"), bytes(n, if n % 20 == 0 { 300_000 } else { 9000 }));
        age(&site.path(format!("d/{n}")));
    }
    let mut command = Command::new("prlimit");
    command
        .args(["--nofile=256", env!("CARGO_BIN_EXE_pagepass"), "serve", "--listen", "0"])
        .arg(site.path(""));
    let server = site.start(&mut command);
    let whole = server.get("/d/?tar", &[]).body;
    let mut clients = [(); 64].map(|()| Client::narrow(server.address));
    clients.iter_mut().for_each(|client| _ = client.begin("GET", "/d/?tar", &[]));
    assert_eq!(server.get("/F", &[]).body, F);
    std::thread::scope(|scope| {
        clients
            .iter_mut()
            .for_each(|client| _ = scope.spawn(|| assert!(client.reply().body == whole)));
    });
}

#[test]
fn an_archive_that_would_lack_a_file_fails_where_curl_and_tar_see_it() {
    need!("curl", "tar");
    let site = Site::new();
    ["file/a", "file/m", "folder/a", "folder/m/x", "deep/a"]
        .into_iter()
        .for_each(|name| site.write(name, "x"));
    let deepen =
        format!("for n in $(seq 18); do mkdir {0} && cd -P {0}; done; echo x > f", "n".repeat(250));
    pagepass_testkit::run(
        Command::new("bash").args(["-c", &deepen]).current_dir(site.path("deep")),
    );
    for (name, mode) in [("..", 0o755), ("file/m", 0), ("folder/m", 0)] {
        fs::set_permissions(site.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    let server = site.serve(if is_root() { &["--user", "nobody"] } else { &[] });
    for folder in ["file", "folder", "deep"] {
        let script = format!(
            "curl -qs --noproxy '*' {} | tar t >/dev/null; echo ${{PIPESTATUS[@]}}",
            server.url(&format!("/{folder}/?tar"))
        );
        assert_eq!(
            pagepass_testkit::run(Command::new("bash").args(["-c", &script])).stdout,
            b"18 2\n",
            "{folder}"
        );
        let mut old = server.connect();
        old.send(format!("GET /{folder}/?tar HTTP/1.0\r\n\r\n"));
        assert!(old.0.read_to_end(&mut Vec::new()).is_err(), "a close would look like the end");
    }
    eventually("the operator is told", || {
        server.daemon.lines().iter().any(|line| line.contains("/file/m: Permission denied"))
    });
    fs::set_permissions(server.path("folder/m"), fs::Permissions::from_mode(0o755)).unwrap();
}
