//! What an operator sees and does: logs, metrics, health, ETags, reloads and drains.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pagepass_testkit::{Signal, eventually};
use serde_json::Value;

use super::upstream::*;
use crate::support::{Client, Site};

#[test]
fn reloads_under_load_lose_no_request() {
    let upstreams = [(); 2].map(|()| Upstream::new().answering(|_, body| ok(&body)));
    let table = |at: usize| format!("proxy = '{}'", upstreams[at % 2]);
    let (server, is_over) = (configured(Site::new(), &table(0)), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (mut client, is_over) = (server.connect(), &is_over);
            scope.spawn(move || {
                let body = pagepass_testkit::bytes(seed, 10 << (5 * seed));
                while !is_over.load(Relaxed) {
                    assert_eq!(client.ask("POST", "/", &[], &body).outcome(), (200, &body[..]));
                }
            });
        }
        let reloaded = (1..=20).all(|at| {
            server.write_beside("config.toml", format!("[serve]\n{}", table(at)));
            std::thread::sleep(std::time::Duration::from_millis(10));
            server.reload().ends_with("reloaded")
        });
        is_over.store(true, Relaxed);
        assert!(reloaded);
    });
    server.write_beside("config.toml", "[serve]\nproxy = 'nowhere'");
    server.reload();
    let page = Client::connect(server.daemon.address("metrics at")).get("/metrics").text();
    for line in [
        "reloads_total{outcome=\"done\"} 20\n",
        "{outcome=\"failed\"} 1\n",
        "last_reload_failed 1\n",
    ] {
        assert!(page.contains(line), "{line} in {page}");
    }
}

#[test]
fn a_drain_waits_for_the_upstream() {
    let (mut server, upstream) = gateway(&[]);
    let mut client = server.connect();
    client.begin("GET", "/api", &[]);
    let (mut peer, _) = upstream.next();
    server.daemon.signal(Signal::TERM);
    eventually("it drains", || std::net::TcpStream::connect(server.address).is_err());
    peer.send(OK);
    assert_eq!(client.reply().body, b"ok");
    drop(client);
    assert!(server.daemon.wait().success());
}

#[test]
fn the_access_log_has_the_upstream_the_timings_and_the_requests_id() {
    let (server, upstream) = gateway(&["--access-log=-", "--log-format=json"]);
    let mut client = server.connect();
    client.begin("GET", "/api", &[]);
    let (mut peer, seen) = upstream.next();
    std::thread::sleep(std::time::Duration::from_millis(50));
    peer.send(OK);
    let line: Value = serde_json::from_str(&server.daemon.line("upstream_status")).unwrap();
    assert_eq!(line["request_id"], seen.field("x-request-id").unwrap());
    assert_eq!(
        (&line["upstream"], &line["bytes"]),
        (&upstream.address.to_string().into(), &2.into())
    );
    let [connect, head, all] =
        ["connect_seconds", "upstream_seconds", "seconds"].map(|key| line[key].as_f64().unwrap());
    assert!(connect <= head && 0.049 <= head && head <= all, "{line}");
    assert_eq!(server.metric("site_responses_total{site=\"/api\",status=\"2xx\"}"), 1);
    assert_eq!(server.metric("request_seconds_bucket{le=\"0.025\"}"), 0);
    assert_eq!(server.metric("upstream_seconds_bucket{le=\"+Inf\"}"), 1);

    for (format, end) in
        [("combined", "\"-\" status=200 request_id=mine"), ("text", "Z status=200 request_id=mine")]
    {
        let server = Site::new().serve(&[
            "--access-log=-",
            "--log-format",
            format,
            "--log-fields=status,request_id",
        ]);
        server.get("/F", &["X-Request-Id: mine"]);
        assert!(server.daemon.line("status=").ends_with(end));
    }
}

#[test]
fn the_error_log_tells_of_refused_links_and_cut_transfers_and_limits_repeats() {
    let site = Site::new();
    site.write("large", vec![0; 32 << 20]);
    (0..20).for_each(|at| {
        std::os::unix::fs::symlink("/etc/passwd", site.path(format!("link{at}"))).unwrap()
    });
    let mut server = site.serve(&["--error-log=errors"]);
    (0..20).for_each(|at| assert_eq!(server.get(&format!("/link{at}"), &[]).status, 404));
    Client::narrow(server.address).begin("GET", "/large", &[]).head();
    let log = server.beside("errors");
    let read = || std::fs::read_to_string(&log).unwrap();
    eventually("the cut is logged", || read().contains("a client left during a transfer"));
    server.daemon.signal(Signal::TERM);
    server.daemon.wait();
    let text = read();
    assert_eq!(text.matches(" path=/link").count(), 5, "{text}");
    assert!(
        text.contains("a symlink leads out of the root") && text.contains(" repeats=15\n"),
        "{text}"
    );
}

#[test]
fn health_fails_while_a_root_is_gone() {
    let server = Site::new().serve(&["--health=/healthz", "--proxy=/api=http://127.0.0.1:1"]);
    assert_eq!(server.get("/healthz", &[]).status, 200);
    std::fs::rename(server.beside("root"), server.beside("away")).unwrap();
    assert_eq!(server.get("/healthz", &[]).status, 503);
    server.daemon.line("cannot open the root");
    std::fs::rename(server.beside("away"), server.beside("root")).unwrap();
    assert_eq!(server.get("/healthz", &[]).status, 200);
}

#[test]
fn the_metrics_say_when_a_certificate_ends() {
    let server = crate::tls::secure(Site::new(), &[]);
    let end = server.metric("certificate_expiry_seconds{name=\"localhost\",number=\"0\"}");
    assert!(end > std::time::UNIX_EPOCH.elapsed().unwrap().as_secs());
}

#[test]
fn replicas_agree_on_etags_only_when_told_to() {
    let tag = |flag, seconds| {
        let site = Site::new();
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
        std::fs::File::open(site.path("F")).unwrap().set_modified(time).unwrap();
        site.serve(&[flag]).get("/F", &[]).field("etag").unwrap().to_owned()
    };
    assert_eq!(tag("--etag=mtime", 1000), tag("--etag=mtime", 1000));
    assert_ne!(tag("--etag=mtime", 1000), tag("--etag=mtime", 1001));
    assert_ne!(tag("--etag=inode", 1000), tag("--etag=inode", 1000));
}
