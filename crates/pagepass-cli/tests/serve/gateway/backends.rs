//! Choosing a backend, and sending a request again only where that is safe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use pagepass_testkit::eventually;

use super::upstream::*;
use crate::support::{Server, Site};
use crate::tls::{certify, secure};

fn balanced(urls: &[String], flags: &[&str]) -> Server {
    let rules: Vec<_> = urls.iter().map(|url| format!("--proxy=/api={url}")).collect();
    Site::new().serve(&[&rules.iter().map(String::as_str).collect::<Vec<_>>(), flags].concat())
}

fn names(server: &Server, count: usize) -> String {
    (0..count).map(|_| server.get("/api", &[]).text()).collect()
}

#[test]
fn backends_share_the_requests_and_a_dead_one_loses_none() {
    let [a, b, c, dead] = ["a", "b", "c", "x"].map(Upstream::named);
    dead.stop();
    let urls = [format!("{a},weight=2"), b.to_string(), format!("{c},backup")];
    assert_eq!(names(&balanced(&urls, &[]), 6), "abaaba");
    let server = balanced(&[dead.to_string(), format!("{c},backup")], &[]);
    assert_eq!(server.connect().ask("POST", "/api", &[], b"body").text(), "c");
    server.daemon.line(&format!("backend {}: cannot connect: connection refused", dead.address));
}

#[test]
fn failures_get_502_or_503_and_the_sites_error_page() {
    let (site, dead) = (Site::new(), Upstream::new());
    dead.stop();
    site.write("down.html", "sorry");
    let proxy = format!("--proxy=/api={dead}");
    let server = site.serve(&[&proxy, "--error-page=502=/down.html"]);
    assert_eq!(server.connect().ask("POST", "/api/x", &[], b"a").outcome(), (502, &b"sorry"[..]));
    assert_eq!(server.metric("upstream_faults_total{status=\"502\"}"), 1);

    let server = Site::new().serve(&[&proxy, "--proxy-health=tcp", "--proxy-health-interval=10ms"]);
    server.daemon.line("is down: connection refused");
    assert_eq!(server.get("/api", &[]).status, 503);
    server.daemon.line("every backend is down");
}

#[test]
fn a_health_check_takes_a_backend_out() {
    let good = Upstream::named("a");
    let sick = Upstream::new().answering(|seen, _| match seen.line.contains("/healthz") {
        true => b"HTTP/1.1 500 Sick\r\n\r\n".to_vec(),
        false => ok(b"b"),
    });
    let flags = ["--proxy-health=/healthz", "--proxy-health-interval=10ms"];
    let server = balanced(&[good.to_string(), sick.to_string()], &flags);
    server.daemon.line("is down: /healthz gave status 500");
    assert_eq!(names(&server, 4), "aaaa");
}

#[test]
fn a_request_is_sent_again_only_if_that_is_safe() {
    for (method, body, said, is_repeated) in [
        ("GET", "", "", true),
        ("PUT", "body", "", true),
        ("POST", "", "", false),
        ("PATCH", "body", "", false),
        ("GET", "", "HTTP/1.1 2", false),
    ] {
        let (server, upstream) = gateway(&[]);
        let mut client = server.connect();
        client.begin("GET", "/api", &[]);
        let (mut peer, _) = upstream.next();
        peer.send(OK);
        client.reply();
        let length = format!("Content-Length: {}", body.len());
        client.begin(method, "/api", &[&length]).send(body);
        let seen = peer.head();
        peer.body(&seen);
        peer.send(said);
        drop(peer);
        if is_repeated {
            let (mut peer, again) = upstream.next();
            assert_eq!((peer.body(&again), &again.fields), (body.into(), &seen.fields));
            peer.send(OK);
        }
        assert_eq!(client.reply().status, if is_repeated { 200 } else { 502 }, "{method} {said}");
        assert!(upstream.is_untouched());
    }
}

#[test]
fn a_request_that_kills_its_backends_stops_at_the_third() {
    let all = [(); 4].map(|()| Upstream::new());
    let server = balanced(&all.each_ref().map(Upstream::to_string), &[]);
    let mut client = server.connect();
    client.begin("GET", "/api", &[]);
    let mut killed = 0;
    eventually("three are tried", || {
        killed += all.iter().filter(|upstream| !upstream.is_untouched()).count();
        killed == 3
    });
    assert_eq!(client.reply().status, 502);
    assert!(all.iter().all(Upstream::is_untouched));
}

#[test]
fn requests_beyond_a_backends_max_wait_for_its_connection() {
    let upstream = Upstream::new();
    let server = balanced(&[format!("{upstream},max=1")], &[]);
    let mut clients = [(); 3].map(|()| server.connect());
    clients[0].begin("GET", "/api/0", &[]);
    let (mut peer, _) = upstream.next();
    for (at, client) in clients.iter_mut().enumerate().skip(1) {
        client.begin("GET", &format!("/api/{at}"), &[]);
        eventually("it waits", || server.metric("queued_requests{site=\"/api\"}") == at as u64);
    }
    for (at, client) in clients.iter_mut().enumerate() {
        assert!(at == 0 || peer.head().line == format!("GET /api/{at} HTTP/1.1"));
        peer.send(OK);
        assert_eq!(client.reply().body, b"ok");
    }
}

#[test]
fn an_upstream_may_be_on_a_unix_socket_which_may_have_a_mode() {
    let site = Site::new();
    let listener = UnixListener::bind(site.beside("app.sock")).unwrap();
    let flags =
        ["--proxy=/api=http://unix:app.sock:/v1", "--listen=unix:own.sock", "--socket-mode=606"];
    let server = site.serve(&flags);
    let mode = std::fs::metadata(server.beside("own.sock")).unwrap().permissions();
    assert_eq!(std::os::unix::fs::PermissionsExt::mode(&mode) & 0o777, 0o606);
    let mut client = server.connect();
    client.begin("GET", "/api/x", &[]);
    let mut socket = BufReader::new(listener.accept().unwrap().0);
    let head: Vec<_> =
        (&mut socket).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
    assert_eq!(head[0], "GET /v1/x HTTP/1.1");
    let body = pagepass_testkit::bytes(1, 1 << 20);
    std::thread::scope(|scope| {
        scope.spawn(|| socket.get_mut().write_all(&ok(&body)).unwrap());
        pagepass_testkit::assert_same(&client.reply().body, &body);
    });
}

#[test]
fn an_upstream_under_tls_is_verified() {
    let (site, body) = (Site::new(), pagepass_testkit::bytes(1, 3 << 20));
    site.write("large", &body);
    site.write_beside("token", "0123456789abcdef0123456789");
    let inner =
        secure(site, &["--upload", "--token-file=token", "--access-log=-", "--log-format=text"]);
    let (port, trusted) = (inner.address.port(), inner.beside("site.pem"));
    let stranger = certify(&inner, "stranger", &["localhost"]);
    for scheme in ["https", "h2"] {
        let through = |host: &str, cacert: &str, more: &[&str]| {
            let proxy = format!("--proxy=/api={scheme}://{host}:{port}/");
            Site::new().serve(&[&[&proxy, "--proxy-cacert", cacert], more].concat())
        };
        let server = through("localhost", &trusted, &["--sandbox"]);
        let mut client = server.connect();
        let fields = ["Authorization: Bearer 0123456789abcdef0123456789"];
        assert!(client.ask("PUT", "/api/copy", &fields, &body).status < 300);
        for path in ["/api/large", "/api/copy"] {
            pagepass_testkit::assert_same(&client.get(path).body, &body);
        }
        inner.daemon.line(&format!("host=localhost:{port} method=PUT"));
        assert!(server.reload().ends_with("reloaded"));
        assert_eq!(server.get("/api/F", &[]).status, 200);

        let named = through("127.0.0.1", &trusted, &["--proxy-tls-name=localhost"]);
        assert_eq!(named.get("/api/F", &[]).status, 200);
        for server in [through("127.0.0.1", &trusted, &[]), through("localhost", &stranger, &[])] {
            assert_eq!(server.get("/api/F", &[]).status, 502);
            server.daemon.line("cannot agree on TLS");
        }
    }
    inner.daemon.line("event=tls");
}
