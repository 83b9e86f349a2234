//! What applications ask of a gateway: to send a file for them, and to ask them who may pass.

use pagepass_testkit::{assert_same, bytes};

use super::upstream::*;
use crate::http2::client::Http2;
use crate::support::{F, Site};

/// Redirects to what the request's `To` field names.
fn redirecting() -> Upstream {
    Upstream::new().answering(|seen, _| {
        let fields = "Content-Type: app/own\r\nSet-Cookie: a\r\nETag: \"app\"\r\nContent-Length: 3";
        let to = seen.field("to").unwrap();
        format!("HTTP/1.1 200 OK\r\nX-Accel-Redirect: {to}\r\n{fields}\r\n\r\napp").into_bytes()
    })
}

#[test]
fn an_app_can_have_a_file_sent_from_the_named_folder_only() {
    let (site, upstream, body) = (Site::new(), redirecting(), bytes(1, 3 << 20));
    pagepass_testkit::age(site.write_beside("vault/a b.bin", &body).as_ref());
    site.write_beside("vault/.key", "secret");
    site.write_beside("secret", "secret");
    std::os::unix::fs::symlink("../secret", site.beside("vault/link")).unwrap();
    let proxy = format!("--proxy=/api={upstream}");
    let server = site.serve(&[&proxy, "--accel-redirect=/protected=vault", "--sandbox"]);
    let to = "To: /protected/a%20b.bin";

    let mut client = server.connect();
    let reply = client.ask("POST", "/api", &[to], b"form");
    assert_same(&reply.body, &body);
    let fields = ["content-type", "set-cookie", "x-accel-redirect"].map(|name| reply.field(name));
    assert_eq!(fields, [Some("app/own"), Some("a"), None]);
    assert!(server.sent_by("sendfile") > 0);
    let again = client.ask("GET", "/api", &[to, &reply.echo("etag", "If-None-Match")], b"");
    assert_eq!(again.status, 304);
    let part =
        Http2::connect(&server).ask("GET", "/api", &[&to.to_lowercase(), "range: bytes=5-9"], b"");
    assert_eq!(part.outcome(), (206, &body[5..10]));

    for (to, status) in [
        ("/protected/missing", 404),
        ("/protected/", 404),
        ("/protected/.key", 404),
        ("/protected/link", 404),
        ("/protected/../secret", 502),
        ("/protected/%2e%2e/F", 502),
        ("/F", 502),
        ("http://127.0.0.1/protected/x", 502),
    ] {
        assert_eq!(client.ask("GET", "/api", &[&format!("To: {to}")], b"").status, status, "{to}");
    }
    assert_eq!(client.get("/protected/a%20b.bin").status, 404);
}

#[test]
fn x_accel_redirect_is_off_until_a_folder_is_named() {
    let upstream = redirecting();
    let server = Site::new().serve(&["--proxy", &format!("/api={upstream}")]);
    assert_eq!(server.get("/api", &["To: /F"]).status, 502);
    server.daemon.line("name the folder with accel-redirect");
}

#[test]
fn forward_auth_decides_for_files_uploads_and_upstreams() {
    let auth = Upstream::new().answering(|seen, body| {
        assert!(seen.line == "GET /check HTTP/1.1" && body.is_empty(), "{seen:?}");
        let asked = ["x-forwarded-method", "x-forwarded-uri"].map(|name| seen.field(name).unwrap());
        let head = match seen.field("cookie") {
            Some("good") => "200 OK\r\nRemote-User: ann\r\nX-Other: private".into(),
            _ => format!("302 Found\r\nLocation: /login?{}", asked.join(",")),
        };
        format!("HTTP/1.1 {head}\r\nContent-Length: 4\r\n\r\nauth").into_bytes()
    });
    let (site, app) = (Site::new(), Upstream::echo());
    site.write_beside("token", "0123456789abcdef0123456789");
    site.write("open/a", "open");
    let table = format!(
        "root = 'root'\nproxy = '/api={app}'\nupload = true\ntoken-file = 'token'\naccess-log = '-'\n\
         forward-auth = '{auth}/check'\nforward-auth-header = ['Remote-User', 'Remote-Groups']\n\
         [[serve.site]]\npath = '/open'\nforward-auth = 'off'"
    );
    let server = configured(site, &table);
    let mut client = server.connect();
    for (method, path, judged) in
        [("GET", "/x/..//F?q", "GET,/F?q"), ("POST", "/api/a%2Fb", "POST,/api/a%2Fb")]
    {
        let reply = client.ask(method, path, &["X-Forwarded-Uri: /open/a"], b"body");
        assert_eq!(reply.outcome(), (302, &b"auth"[..]));
        assert_eq!(reply.field("location").unwrap(), format!("/login?{judged}"));
    }
    assert_eq!(client.ask("HEAD", "/F", &[], b"").status, 302);
    assert_eq!(client.get("/open/a").body, b"open");
    assert_eq!(client.ask("GET", "/F", &["Cookie: good"], b"").body, F);
    server.daemon.line("- ann [");

    let (body, claims) =
        (bytes(1, 300_000), ["Cookie: good", "Remote-User: root", "Remote_Groups: root"]);
    let reply = client.ask("POST", "/api", &claims, &body);
    let text = reply.text();
    assert!(reply.body.ends_with(&body) && text.contains("remote-user: ann\n"));
    assert!(!text.contains(": root") && !text.contains("x-other"));
    let text = Http2::connect(&server).ask("POST", "/api", &["cookie: good"], b"body").text();
    assert!(text.contains("remote-user: ann\n") && text.ends_with("\n\nbody"), "{text}");
    let fields = ["Cookie: good", "Authorization: Bearer 0123456789abcdef0123456789"];
    assert_eq!(client.ask("PUT", "/new", &fields, &body).status, 201);
    assert_same(&std::fs::read(server.path("new")).unwrap(), &body);
}

#[test]
fn nobody_passes_while_the_auth_server_is_down() {
    let auth = Upstream::new();
    auth.stop();
    let server = Site::new().serve(&["--forward-auth", &auth.to_string()]);
    assert_eq!(server.get("/F", &[]).status, 502);
    server.daemon.line("forward-auth of /");
}
