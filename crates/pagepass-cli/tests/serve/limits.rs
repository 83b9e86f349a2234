//! Timeouts, and the limits on connections, rates and descriptors.

use std::io::Read;
use std::process::Command;
use std::time::{Duration, Instant};

use pagepass_testkit::{assert_same, bytes, eventually};

use crate::support::{Client, F, Server, Site};

fn open_connections(server: &Server, worker: usize) -> u64 {
    server.metric(&format!("connections{{worker=\"{worker}\"}}"))
}

#[test]
fn a_trickled_head_gets_408_and_an_idle_connection_is_closed() {
    let server = Site::new().serve(&["--header-timeout", "1s", "--idle-timeout", "200ms"]);
    let (mut slow, mut idle, mut silent) = (server.connect(), server.connect(), server.connect());
    slow.send("GET /F HTTP/1.1\r\nA: ");
    assert_eq!(idle.get("/F").body, F);
    eventually("the server gives up", || {
        slow.send("a");
        server.metric("responses_total{status=\"4xx\"}") > 0
    });
    assert_eq!(slow.reply().status, 408);
    assert_eq!((idle.rest(), silent.rest()), (vec![], vec![]));
}

#[test]
fn a_stalled_reader_is_dropped() {
    let site = Site::new();
    site.write("large", vec![0; 4 << 20]);
    let server = site.serve(&["--stall-timeout", "200ms"]);
    let mut client = Client::narrow(server.address);
    client.begin("GET", "/large", &[]).head();
    eventually("it is dropped", || open_connections(&server, 0) == 0);
    assert_eq!(server.metric("timeouts_total"), 1);
    assert!(client.0.read_to_end(&mut Vec::new()).unwrap_or(0) < 4 << 20);
}

#[test]
fn connections_are_spread_evenly() {
    let server = Site::new().serve(&["--workers", "4"]);
    let clients: Vec<_> = (0..32)
        .map(|_| {
            let mut client = server.connect();
            assert_eq!(client.get("/F").body, F);
            client
        })
        .collect();
    let counts = [0, 1, 2, 3].map(|worker| open_connections(&server, worker));
    assert!(counts.iter().all(|count| (7..=9).contains(count)), "{counts:?} of {}", clients.len());
}

#[test]
fn connections_beyond_a_limit_are_told_so_until_there_is_room() {
    for (flag, status) in [("--max-connections", 503), ("--max-connections-per-client", 429)] {
        let server = Site::new().serve(&[flag, "2"]);
        let mut held = [server.connect(), server.connect()];
        assert!(held.iter_mut().all(|client| client.get("/F").body == F));
        let refused = server.get("/F", &[]);
        assert_eq!((refused.status, refused.field("retry-after")), (status, Some("1")));
        drop(held);
        eventually("there is room", || server.get("/F", &[]).status == 200);
    }
}

#[test]
fn a_rate_limit_is_never_beaten() {
    let (site, content) = (Site::new(), bytes(1, 600 << 10));
    site.write("large", &content);
    let server = site.serve(&["--rate-limit", "1MiB/s"]);
    let start = Instant::now();
    assert_same(&server.get("/large", &[]).body, &content);
    assert!(start.elapsed() > Duration::from_millis(500));
}

#[test]
fn out_of_descriptors_the_server_waits_quietly_and_serves_everyone() {
    let (site, content) = (Site::new(), bytes(2, 100_000));
    (0..40).for_each(|n| site.write(n.to_string(), &content));
    let mut command = Command::new("sh");
    command.args([
        "-c",
        "ulimit -n 64; exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_pagepass"),
        "serve",
        "--listen",
        "0",
        "--workers",
        "1",
    ]);
    command.arg(site.path(""));
    let server = site.start(&mut command);
    let cached =
        || server.daemon.descriptors().iter().filter(|path| path.contains("/root/")).count();
    (0..80).for_each(|n| assert_eq!(server.get(&format!("/{}", n / 2), &[]).status, 200));
    assert!(cached() > 0);

    let mut clients: Vec<_> = (0..200).map(|_| server.connect()).collect();
    server.daemon.line("raise ulimit -n");
    assert_eq!(cached(), 0);
    let before = server.daemon.cpu_time();
    std::thread::sleep(Duration::from_millis(500));
    assert!(server.daemon.cpu_time() - before < Duration::from_millis(100), "it spins");

    clients
        .iter_mut()
        .zip(0..)
        .for_each(|(client, n)| _ = client.begin("GET", &format!("/{}", n % 40), &[]));
    std::thread::scope(|scope| {
        for mut client in clients {
            let content = &content;
            scope.spawn(move || assert_same(&client.reply().body, content));
        }
    });
    assert_eq!(server.daemon.lines().iter().filter(|line| line.contains("cannot")).count(), 1);
}
