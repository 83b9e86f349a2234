//! Access rules in front of an upstream.

use std::process::Command;

use pagepass_testkit::{need, run};

use super::upstream::*;
use crate::support::Site;
use crate::tls::secure;

#[test]
fn no_spelling_of_a_path_gets_around_a_stricter_site() {
    let upstream = Upstream::named("app");
    let table = format!(
        "proxy = ['/api={upstream}', '/open/up={upstream}']\n\
         [[serve.site]]\npath = '/api/admin'\nproxy = '{upstream}'\nallow = '10.0.0.0/8'"
    );
    let server = configured(Site::new(), &table);
    for path in [
        "/api/admin",
        "/api/%61dmin/x",
        "/api//admin",
        "/api/admin%2Fx",
        "/api/admin/../x",
        "/api/admin/%2e%2e/x",
        "/api/admin%2F..%2Fx",
        "/api/x/..;/admin",
        "/api/admin;a=b/x",
        "/api/;/admin",
        "/api/ADMIN/x",
        "/api/admin\\x",
        "/api/x\\..\\admin",
        "/api/admin#x",
        "/open%2Fup/x",
        "//open/up",
        "/open/up%2Fx",
    ] {
        let status = server.get(path, &[]).status;
        assert!(matches!(status, 400 | 403), "{path}: {status}");
    }
    for path in ["/api/administrator", "/api/a%2Fadmin", "/api/.well/..x;y", "/open/up//x"] {
        assert_eq!(server.get(path, &[]).text(), "app", "{path}");
    }
    assert_eq!(server.get("/F", &[]).status, 404);
}

#[test]
fn a_rule_holds_for_an_upstream_which_sees_no_session() {
    let (site, upstream) = (Site::new(), Upstream::echo());
    site.write_beside("users", "ann:pw");
    let proxy = format!("--proxy=/api={upstream}");
    let server = site.serve(&[
        &*proxy,
        "--password-file=users",
        "--private=false",
        "--readers=/api/admin=ann",
    ]);
    for path in ["/api/admin", "/api/%61dmin/x", "/api/admin;a=b/x", "/api/ADMIN", "/api/admin\\x"]
    {
        assert_eq!(server.get(path, &[]).status, 401, "{path}");
    }
    let secret = "Authorization: Basic YW5uOnB3";
    let signed_in = server.connect().ask("POST", "/?sign-in", &[secret], b"");
    let cookie = signed_in.field("set-cookie").unwrap().split(';').next().unwrap();
    let cookies = format!("Cookie: a=1; {cookie}; b=2");
    assert_eq!(server.get("/api/admin", &[&cookies]).status, 401);
    let seen = server.get("/api/admin", &[&cookies, secret]).text();
    assert!(seen.contains("a=1; b=2") && !seen.contains("YW5u"), "{seen}");
}

#[test]
fn a_password_guards_every_method_and_stays_with_pagepass() {
    let (site, upstream) = (Site::new(), Upstream::echo());
    site.write_beside("users", format!("ann:{}", bcrypt::hash("pw", 4).unwrap()));
    let proxy = format!("--proxy=/api={upstream}");
    let flags = ["--password-file=users", "--proxy-header=X-User: $remote_user", "--access-log=-"];
    let server = site.serve(&[&[&*proxy], &flags[..]].concat());
    for method in ["GET", "OPTIONS", "POST"] {
        assert_eq!(server.connect().ask(method, "/api", &["X-User: ann"], b"").status, 401);
    }
    // The first is checked on another thread, and the second on the loop.
    for nth in 0..2 {
        let text = server
            .connect()
            .ask("POST", "/api", &["Authorization: Basic YW5uOnB3"], b"body")
            .text();
        assert!(
            text.contains("x-user: ann\n") && text.ends_with("body") && !text.contains("YW5u"),
            "{text}"
        );
        server.daemon.nth_line(nth, "127.0.0.1 - ann [");
    }
}

#[test]
fn each_client_has_its_own_rate_which_a_reload_does_not_refill() {
    let flags =
        ["--request-rate=1/h", "--request-burst=3", "--trusted-proxy=127.0.0.1", "--workers", "2"];
    let server = Site::new().serve(&flags);
    let statuses = |client| [(); 2].map(|()| server.get("/F", &[client]).status);
    assert_eq!(statuses("X-Forwarded-For: 10.0.0.1"), [200, 200]);
    server.reload();
    assert_eq!(statuses("X-Forwarded-For: 10.0.0.1"), [200, 429]);
    assert_eq!(statuses("X-Forwarded-For: 10.0.0.2"), [200, 200]);
    let refused = server.get("/F", &["X-Forwarded-For: 10.0.0.1"]);
    assert!((3500..=3600).contains(&refused.field("retry-after").unwrap().parse().unwrap()));
}

#[test]
fn a_fixed_reply_comes_before_files_and_upstreams() {
    let site = Site::new();
    site.write("gone.html", "gone");
    site.write("old/a", "still here");
    let table = "root = 'root'\nproxy = '/api=http://127.0.0.1:1'\nerror-page = '410=/gone.html'\n\
        reply = ['/old/* 410', '/api/* 503 Back at noon', '/api/ping 200 pong', '/tea 418']";
    let server = configured(site, table);
    for (path, status, body) in [
        ("/old/a", 410, "gone"),
        ("/api/x", 503, "Back at noon\n"),
        ("/api/ping", 200, "pong\n"),
        ("/tea", 418, "418 \n"),
    ] {
        assert_eq!(server.get(path, &[]).outcome(), (status, body.as_bytes()));
    }
}

#[test]
fn a_client_certificate_is_verified_and_passed_on() {
    need!("openssl", "curl");
    let (site, upstream) = (Site::new(), Upstream::echo());
    let script = "key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.pem
        for name in ann bob; do
            openssl req -x509 $key -subj /CN=$name -CA ca.pem -CAkey ca.key \\
                -addext basicConstraints=CA:FALSE -keyout $name.pem -out $name.pem
        done
        openssl req -x509 $key -subj /CN=ann -addext basicConstraints=CA:FALSE -keyout eve.pem -out eve.pem
        printf '[ca]\\ndefault_ca=c\\n[c]\\ndatabase=index\\ndefault_md=sha256\\ncrlnumber=number\\n' >ca.cnf
        touch index; echo 01 >number
        ca='openssl ca -config ca.cnf -cert ca.pem -keyfile ca.key'
        $ca -revoke bob.pem; $ca -gencrl -crldays 1 -out crl.pem";
    run(Command::new("sh").args(["-ec", script]).current_dir(site.beside("")));
    let proxy = format!("--proxy=/api={upstream}");
    let server =
        secure(site, &[&proxy, "--tls-client-ca=ca.pem", "--proxy-header=X-User: $remote_user"]);
    let url = format!("https://localhost:{}/api", server.address.port());
    let fetch = |flags: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-qs", "--noproxy", "*", "--cacert", "site.pem", &url])
            .args(flags.split_whitespace());
        String::from_utf8(curl.current_dir(server.beside("")).output().unwrap().stdout).unwrap()
    };
    for flags in ["--cert ann.pem", "--cert ann.pem --http1.1 --tls-max 1.2"] {
        let text = fetch(flags);
        assert!(text.contains("x-user: ann\n") && text.contains("client-cert: :MII"), "{text}");
        assert!(text.contains("x-forwarded-proto: https\n"));
    }
    assert!(fetch("").starts_with("403 Forbidden: this site needs a client certificate"));
    assert_eq!(fetch("--cert eve.pem"), "");
    server.daemon.line("a handshake failed: invalid peer certificate");

    assert!(fetch("--cert bob.pem").contains("x-user: bob\n"));
    let both = ["ca.pem", "crl.pem"].map(|name| std::fs::read(server.beside(name)).unwrap());
    server.write_beside("ca.pem", both.concat());
    server.reload();
    assert_eq!(fetch("--cert bob.pem"), "");

    // A gateway can be that client.
    let flags = [
        ("proxy", format!("/api={url}")),
        ("proxy-cacert", server.beside("site.pem")),
        ("proxy-cert", server.beside("ann.pem")),
    ];
    let flags = flags.map(|(name, value)| format!("--{name}={value}"));
    let outer = Site::new().serve(&flags.each_ref().map(String::as_str));
    assert!(outer.get("/api", &[]).text().contains("x-user: ann\n"));
}
