//! Starting, reloading, logging and stopping.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pagepass_testkit::{Signal, assert_same, bytes, eventually};
use rustix::net::{AddressFamily, SocketType, sockopt};

use crate::support::{Client, F, Server, Site};

/// The exit code and the one line of a start that fails.
pub fn refusal(site: &Site, args: &[&str]) -> (i32, String) {
    let output = site.command(args).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(said.lines().count(), 1, "{said}");
    (output.status.code().unwrap(), said)
}

/// Runs `action` while clients ask for F, on kept and on new connections. None may fail.
pub fn under_load(address: SocketAddr, action: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(stopped);
        for per_connection in [1, usize::MAX] {
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    let mut client = Client::connect(address);
                    for _ in (0..per_connection).take_while(|_| !stopped.load(Relaxed)) {
                        let reply = client.get("/F");
                        assert_eq!(reply.outcome(), (200, F));
                        if reply.field("connection") == Some("close") {
                            break;
                        }
                    }
                }
            });
        }
        action();
    });
}

pub fn configured(site: Site, config: impl AsRef<[u8]>) -> Server {
    let mut command = site.command(&["--config", &site.write_beside("pagepass.toml", config)]);
    site.start(command.current_dir("/"))
}

#[test]
fn a_missing_root_gets_one_line_with_the_remedy() {
    for (root, cause) in [("nowhere", "no such file"), ("root/F", "not a directory")] {
        let (code, said) = refusal(&Site::new(), &[root]);
        assert!(
            code == 1
                && said.contains(root)
                && said.contains(cause)
                && said.contains("(name a directory"),
            "{said}"
        );
    }
}

#[test]
fn a_used_port_is_an_error_even_if_its_owner_would_share_it() {
    let server = Site::new().serve(&["--workers", "2"]);
    let sharing = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        rustix::net::SocketFlags::CLOEXEC,
        None,
    )
    .unwrap();
    sockopt::set_socket_reuseport(&sharing, true).unwrap();
    rustix::net::bind(&sharing, &SocketAddr::from(([127, 0, 0, 1], 0)))
        .and_then(|()| rustix::net::listen(&sharing, 1))
        .unwrap();
    let sharing = std::net::TcpListener::from(sharing);
    for address in [server.address, sharing.local_addr().unwrap()] {
        let (code, said) = refusal(&server, &["root", "--listen", &address.to_string()]);
        assert!(
            code == 1 && said.contains("already in use") && said.contains("another port"),
            "{said}"
        );
    }
}

#[test]
fn sigterm_lets_a_download_finish() {
    let (site, content) = (Site::new(), bytes(1, 4 << 20));
    site.write("large", &content);
    let mut server = site.serve(&[]);
    let (mut idle, mut busy) = (server.connect(), Client::narrow(server.address));
    idle.get("/F");
    busy.begin("GET", "/large", &[]).head();
    server.daemon.signal(Signal::TERM);
    assert_eq!(idle.rest(), b"");
    eventually("new clients are refused", || TcpStream::connect(server.address).is_err());
    assert_same(&busy.rest(), &content);
    drop((idle, busy));
    assert!(server.daemon.wait().success());
}

#[test]
fn the_drain_has_a_limit_and_what_it_cuts_is_logged() {
    let site = Site::new();
    site.write("large", vec![0; 4 << 20]);
    let mut server = site.serve(&["--drain-timeout", "100ms", "--access-log", "log"]);
    let mut stalled = Client::narrow(server.address);
    stalled.begin("GET", "/large", &[]).head();
    server.daemon.signal(Signal::TERM);
    server.daemon.line("1 connections unfinished");
    assert!(server.daemon.wait().success());
    assert!(fs::read_to_string(server.beside("log")).unwrap().contains("GET /large"));
}

#[test]
fn reloading_under_load_loses_no_request_and_a_bad_file_changes_nothing() {
    let config = |n| {
        format!(
            "[serve]\nroot = 'root'\nlisten = 0\nworkers = 2\naccess-log = 'log'\nheader = 'X-Version: {n}'\n"
        )
    };
    let server = configured(Site::new(), config(0));
    under_load(server.address, || {
        for version in 1..=10 {
            server.write_beside("pagepass.toml", config(version));
            assert!(server.reload().ends_with("reloaded"));
            eventually("it shows", || {
                server.get("/F", &[]).field("x-version") == Some(&version.to_string())
            });
        }
        for (bad, said) in [
            (config(11) + "lissen = 1", "pagepass.toml:7"),
            (config(11).replace("= 2", "= 3"), "restart"),
        ] {
            server.write_beside("pagepass.toml", bad);
            assert!(server.reload().contains(said));
            assert_eq!(server.get("/F", &[]).field("x-version"), Some("10"));
        }
    });
}

fn logged(server: &Server, name: &str, count: usize) -> Vec<String> {
    let read = || fs::read_to_string(server.beside(name)).unwrap_or_default();
    eventually("the lines are written", || read().matches('\n').count() >= count);
    read().lines().map(Into::into).collect()
}

#[test]
fn the_combined_log_keeps_a_clients_text_as_text_and_follows_a_rotation() {
    let server = Site::new().serve(&["--access-log", "log"]);
    let mut client = server.connect();
    client.ask("GET", "/F?\"", &["User-Agent: é\" x", "Referer: r", "Range: bytes=0-3"], b"");
    client.ask("HEAD", "/F", &[], b"");
    client.send("nonsense\r\n\r\n").reply();
    let lines = logged(&server, "log", 3);
    assert!(lines[0].starts_with("127.0.0.1 - - ["));
    let tails: Vec<_> = lines.iter().map(|line| line.split_once("] ").unwrap().1).collect();
    assert_eq!(
        tails[..2],
        [
            r#""GET /F?\x22 HTTP/1.1" 206 4 "r" "\xC3\xA9\x22 x""#,
            r#""HEAD /F HTTP/1.1" 200 0 "-" "-""#
        ]
    );
    assert!(tails[2].starts_with(r#""-" 400 "#));

    fs::rename(server.beside("log"), server.beside("log.1")).unwrap();
    server.daemon.signal(Signal::USR1);
    eventually("it is reopened", || fs::exists(server.beside("log")).unwrap());
    server.get("/after", &[]);
    assert!(logged(&server, "log", 1)[0].contains("/after"));
}

#[test]
fn the_json_log_has_the_bytes_that_were_really_sent() {
    let site = Site::new();
    site.write("large", vec![0; 16 << 20]);
    pagepass_testkit::age(&site.path("large"));
    let server = site.serve(&["--access-log", "log", "--log-format", "json"]);
    Client::narrow(server.address).begin("GET", "/large", &[]).bytes(100_000);
    let line: serde_json::Value = serde_json::from_str(&logged(&server, "log", 1)[0]).unwrap();
    assert_eq!(
        (&line["client"], &line["target"], &line["status"]),
        (&"127.0.0.1".into(), &"/large".into(), &200.into())
    );
    assert_eq!(line["bytes"], server.sent_by("sendfile"));
    assert!((99_000..1 << 20).contains(&line["bytes"].as_u64().unwrap()));
}

#[test]
fn log_lines_that_a_slow_reader_missed_are_counted_and_reported() {
    let (site, agent) = (Site::new(), format!("User-Agent: {}", "x".repeat(30_000)));
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut command =
        site.command(&["root", "--listen=0", "--metrics=0", "--access-log=/dev/stdout"]);
    let mut server = site.start(command.stdout(writer));
    drop(command);
    let mut client = server.connect();
    (0..800).for_each(|_| assert_eq!(client.ask("GET", "/F", &[&agent], b"").body, F));
    server.daemon.line("log lines have been lost");
    let page = Client::connect(server.daemon.address("metrics at")).get("/metrics").text();
    assert!(
        page.contains("\npagepass_log_dropped_lines_total ") && !page.contains("lines_total 0\n")
    );

    // The reader stays stalled through the exit, which loses what was still waiting.
    drop(client);
    server.daemon.signal(Signal::TERM);
    assert!(server.daemon.wait().success());
    let arrived = std::io::read_to_string(&mut reader).unwrap().matches('\n').count();
    server.daemon.line(&format!(" {} log lines have been lost in all", 800 - arrived));
}
