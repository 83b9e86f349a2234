//! What an upstream is asked, and what its client is told.

use std::net::Shutdown;

use super::upstream::*;
use crate::support::{F, Site};

#[test]
fn a_request_and_its_response_pass_on_one_reused_connection() {
    let (server, upstream) = gateway(&["--spa=/F"]);
    let mut client = server.connect();
    client.begin("PROPFIND", "/api/a%2Fb//c?x=%zz&y", &["Accept: a", "Accept: b"]);
    let (mut peer, seen) = upstream.next();
    assert_eq!(seen.line, "PROPFIND /api/a%2Fb//c?x=%zz&y HTTP/1.1");
    assert_eq!(seen.fields.iter().filter(|(name, _)| name == "accept").count(), 2);
    for (name, value) in [
        ("host", "test"),
        ("x-forwarded-for", "127.0.0.1"),
        ("x-forwarded-proto", "http"),
        ("x-forwarded-host", "test"),
        ("via", "1.1 pagepass"),
    ] {
        assert_eq!(seen.field(name), Some(value));
    }
    peer.send("HTTP/1.1 299 Odd\r\nSet-Cookie: a\r\nSet-Cookie: b\r\nKeep-Alive: 5\r\n");
    peer.send("Connection: X-Hop\r\nX-Hop: 1\r\nContent-Length: 2\r\n\r\nok");
    let reply = client.reply();
    assert_eq!(reply.outcome(), (299, &b"ok"[..]));
    let names: Vec<_> = reply.fields.iter().map(|(name, _)| &**name).collect();
    assert_eq!(names, ["set-cookie", "set-cookie", "date", "content-length"]);

    // The files are still served, in order, and another client gets the same connection.
    let mut other = server.connect();
    other.send("GET /api HTTP/1.1\r\nHost: a\r\n\r\nGET /apiary HTTP/1.1\r\nHost: a\r\n\r\n");
    assert_eq!(peer.head().line, "GET /api HTTP/1.1");
    peer.send(OK);
    assert_eq!([other.reply().body, other.reply().body], [b"ok", F]);
    assert!(upstream.is_untouched());
}

#[test]
fn a_path_in_the_url_replaces_the_prefix() {
    let upstream = Upstream::echo();
    let rules = [("a", "/"), ("b", "/v1"), ("c/", "/v1/")];
    let rules = rules.map(|(from, to)| format!("--proxy=/{from}={upstream}{to}"));
    let server = Site::new().serve(&rules.each_ref().map(String::as_str));
    for (asked, sent) in [
        ("/a", "/"),
        ("/a?q", "/?q"),
        ("/a/x%2Fy", "/x%2Fy"),
        ("/%61/x", "/x"),
        ("/b", "/v1"),
        ("/b/", "/v1/"),
        ("/c", "/v1/"),
        ("/c/x?y=/../", "/v1/x?y=/../"),
    ] {
        let text = server.get(asked, &[]).text();
        assert_eq!(text.lines().next().unwrap(), format!("GET {sent} HTTP/1.1"), "{asked}");
    }
}

#[test]
fn a_backends_own_address_is_taken_out_of_a_redirect() {
    let upstream = Upstream::new();
    let server = Site::new().serve(&["--proxy", &format!("/app={upstream}/v1/")]);
    for (sent, got) in [
        (format!("{upstream}/v1/login?x"), "/app/login?x".to_owned()),
        (format!("{upstream}/v10"), format!("{upstream}/v10")),
        ("https://example.test/v1/".into(), "https://example.test/v1/".into()),
    ] {
        let mut client = server.connect();
        client.begin("GET", "/app", &[]);
        upstream.next().0.send(format!("HTTP/1.0 302 F\r\nLocation: {sent}\r\n\r\n"));
        assert_eq!(client.reply().field("location"), Some(&*got));
    }
}

#[test]
fn only_a_trusted_proxy_says_who_the_client_is() {
    let claims = [
        "X-Forwarded-For: 10.1.1.1",
        "X-Forwarded-Proto: https",
        "X_Forwarded_Host: evil",
        "Forwarded: for=evil",
        "X-Real-IP: 10.1.1.1",
        "Client-Cert: :AA==:",
        "Proxy: evil",
        "Proxy-Authorization: evil",
        "Connection: X-Forwarded-For, X-Own",
        "X-Own: evil",
    ];
    let upstream = Upstream::echo();
    let proxy = format!("--proxy=/={upstream}");
    let text = Site::new().serve(&[&proxy]).get("/x", &claims).text();
    assert!(
        text.contains("x-forwarded-for: 127.0.0.1\n") && text.contains("proto: http\n"),
        "{text}"
    );
    assert!(!["evil", "10.1", "AA==", "https"].iter().any(|it| text.contains(it)), "{text}");
    let text = Site::new().serve(&[&proxy, "--trusted-proxy=127.0.0.1"]).get("/x", &claims).text();
    assert!(text.contains("x-forwarded-for: 10.1.1.1, 127.0.0.1\n"), "{text}");
    assert!(text.contains("proto: https\n") && !text.contains("proto: http\n"), "{text}");
    assert!(!text.contains("host: evil"), "{text}");
}

#[test]
fn rules_set_and_remove_the_fields_of_requests_and_responses() {
    let (server, upstream) = gateway(&[
        "--proxy-header=X-Real-IP: $remote_addr, US$5",
        "--proxy-header=Host: inner",
        "--proxy-header=/api/open/** Cookie:",
        "--header=Server:",
        "--header=Cache-Control: public",
        "--header=+Link: <a>",
        "--header=+Link: <b>",
    ]);
    let mut client = server.connect();
    client.begin("GET", "/api/open/x", &["Cookie: c", "X_Real_IP: evil"]);
    let (mut peer, seen) = upstream.next();
    let fields = ["x-real-ip", "x_real_ip", "host", "cookie"].map(|name| seen.field(name));
    assert_eq!(fields, [Some("127.0.0.1, US$5"), None, Some("inner"), None]);
    peer.send("HTTP/1.1 204 N\r\nServer: app\r\nCache-Control: private\r\nLink: <app>\r\n\r\n");
    let values = |reply: &crate::support::Reply, name: &str| {
        let named = reply.fields.iter().filter(|(own, _)| own == name);
        named.map(|(_, value)| value.clone()).collect::<Vec<_>>().join(" ")
    };
    let reply = client.reply();
    let found = ["server", "cache-control", "link"].map(|name| values(&reply, name));
    assert_eq!(found, ["", "private", "<app> <a> <b>"]);
    assert_eq!(values(&client.get("/F"), "link"), "<a> <b>");
}

#[test]
fn interim_responses_pass_and_a_body_waits_for_continue() {
    let (server, upstream) = gateway(&[]);
    let mut client = server.connect();
    client.begin("POST", "/api", &["Expect: 100-continue", "Content-Length: 4"]);
    let (mut peer, seen) = upstream.next();
    assert_eq!(seen.field("expect"), Some("100-continue"));
    peer.send("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n");
    assert_eq!(client.head().field("link"), Some("</a>"));
    assert_eq!(client.head().status, 100);
    client.send("body");
    assert_eq!(peer.body(&seen), b"body");
    peer.send(OK);
    assert_eq!(client.reply().field("connection"), None);

    // HTTP/1.0 has neither interim responses nor chunks.
    client.send("GET /api HTTP/1.0\r\n\r\n");
    assert_eq!(peer.head().field("host"), Some(&*upstream.address.to_string()));
    peer.send("HTTP/1.1 102 P\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    peer.send(chunked(b"whole", &[2]));
    assert_eq!(client.reply().outcome(), (200, &b"whole"[..]));
}

#[test]
fn responses_without_a_body_keep_their_framing() {
    let (server, upstream) = gateway(&[]);
    let mut client = server.connect();
    for (method, head, len) in [
        ("HEAD", "200 OK\r\nContent-Length: 7", Some("7")),
        ("GET", "304 Same\r\nContent-Length: 7", None),
        ("GET", "204 None\r\nConnection: close", None),
    ] {
        client.begin(method, "/api", &[]);
        let (mut peer, _) = upstream.next();
        peer.send(format!("HTTP/1.1 {head}\r\n\r\n"));
        let reply = client.head();
        assert_eq!((reply.field("content-length"), reply.field("transfer-encoding")), (len, None));
        // A body that came after all must reach nobody.
        assert!(peer.is_closed());
    }
    assert_eq!(client.get("/F").body, F);
}

#[test]
fn what_must_not_be_passed_on_is_answered_here() {
    let (server, upstream) = gateway(&["--max-upload=10"]);
    for (method, field, status) in [
        ("TRACE", "A: b", 501),
        ("OPTIONS", "Max-Forwards: 0", 204),
        ("POST", "Content-Length: 11", 413),
        ("GET", &format!("Via: {}", "1.1 a, ".repeat(17)), 508),
    ] {
        assert_eq!(server.connect().begin(method, "/api", &[field]).head().status, status);
    }
    assert!(upstream.is_untouched());
    let mut client = server.connect();
    client.begin("OPTIONS", "/api", &["Max-Forwards: 3"]);
    assert_eq!(upstream.next().1.field("max-forwards"), Some("2"));
}

#[test]
fn a_client_that_has_only_stopped_sending_is_answered_and_one_that_has_left_frees_the_upstream() {
    let (server, upstream) = gateway(&["--access-log=-"]);
    let mut client = server.connect();
    client.begin("GET", "/api", &[]).0.get_ref().shutdown(Shutdown::Write).unwrap();
    let (mut peer, _) = upstream.next();
    peer.send(OK);
    assert_eq!(client.reply().body, b"ok");

    server.connect().begin("GET", "/api/poll", &[]);
    peer.head();
    assert!(peer.is_closed());
    server.daemon.line("/api/poll HTTP/1.1\" 499 ");
}

#[test]
fn a_site_with_a_root_and_an_upstream_tries_its_files_first() {
    let (site, upstream) = (Site::new(), Upstream::named("app"));
    site.write("docs/index.html", "page");
    site.write("empty/.env", "secret");
    let server = site.serve(&["--proxy", &upstream.to_string()]);
    for (method, path, body) in [
        ("GET", "/F", F),
        ("GET", "/docs/", b"page"),
        ("POST", "/F", b"app"),
        ("GET", "/missing", b"app"),
        ("GET", "/empty/", b"app"),
        ("GET", "/empty/.env", b"app"),
    ] {
        assert_eq!(server.connect().ask(method, path, &[], b"").body, body, "{method} {path}");
    }
}
