//! What a site takes from the sites around it, and what `--check` says of that.

use std::os::unix::fs::PermissionsExt;

use pagepass_testkit::{is_root, run};

use crate::lifecycle::{configured, refusal};
use crate::support::{Server, Site};

const READER: &str = "Authorization: Basic cmVhZGVyOnNlY3JldA==";
const WRITER: &str = "Authorization: Bearer the token of the writers";

fn site() -> Site {
    let site = Site::new();
    site.write_beside("users", "reader:secret");
    site.write_beside("token", "the token of the writers");
    for root in ["root", "host", "other"] {
        for name in ["F", "in/F", "in/.F", "in/deep/F"] {
            site.write_beside(&format!("{root}/{name}"), format!("{root}/{name}"));
        }
    }
    site
}

/// `sites` has a site in each part, with `;` between its keys.
fn config(top: &str, sites: &[&str]) -> String {
    let sites: String = sites.iter().map(|site| format!("\n[[serve.site]]\n{site}")).collect();
    format!("[serve]\nroot = 'root'\nlisten = 0\n{top}{sites}").replace("; ", "\n")
}

fn serve(top: &str, sites: &[&str]) -> Server {
    configured(site(), config(top, sites))
}

#[test]
fn allowing_writes_opens_no_reads_that_a_password_had_closed() {
    let upload = "path = '/in'; upload = true";
    for (top, sites, anonymous) in [
        ("password-file = 'users'", &[upload][..], 401),
        ("password-file = 'users'", &["path = '/in'; upload = true; token-file = 'token'"], 401),
        ("", &["path = '/in'; password-file = 'users'", "path = '/in/deep'; upload = true"], 401),
        ("upload = true; token-file = 'token'", &["path = '/in'; password-file = 'users'"], 401),
        ("password-file = 'users'", &["path = '/in'; upload = true; private = false"], 200),
        ("upload = true; token-file = 'token'", &["path = '/in'"], 200),
        ("", &["path = '/in'; upload = true; token-file = 'token'", "path = '/in/deep'"], 200),
    ] {
        let server = serve(top, sites);
        let statuses = [&[][..], &[READER]].map(|fields| server.get("/in/deep/F", fields).status);
        assert_eq!(statuses, [anonymous, 200], "{top} {sites:?}");
    }
    let site = site();
    let file = site.write_beside("c.toml", config("password-file = 'users'", &[]));
    let mut command = site.command(&["--config", &file, "--upload"]);
    assert_eq!(site.start(&mut command).get("/F", &[]).status, 401);
}

#[test]
fn a_site_takes_the_root_and_the_password_of_the_site_around_it_on_each_host() {
    let server = serve(
        "",
        &[
            "hosts = ['a.test', 'b.test', 'c.wild.test']; path = '/in'",
            "hosts = ['A.test', '*.wild.test']; root = 'host'; password-file = 'users'",
            "hosts = 'b.test'; root = 'other'",
        ],
    );
    for (host, anonymous, body) in [
        ("a.test", 401, "host/in/F"),
        ("c.wild.test", 401, "host/in/F"),
        ("b.test", 200, "other/in/F"),
    ] {
        let host = format!("Host: {host}");
        assert_eq!(server.get("/in/F", &[&host]).status, anonymous, "{host}");
        assert_eq!(server.get("/in/F", &[&host, READER]).text(), body, "{host}");
    }
}

#[test]
fn restrictions_are_inherited_from_a_site_and_permissions_are_not() {
    let inner = "hosts = 'a.test'; path = '/in'";
    let status = |top, outer: &str, inner, method, path| {
        let server = serve(top, &[&format!("hosts = 'a.test'; root = 'host'; {outer}"), inner]);
        server.connect().ask(method, path, &["Host: a.test", WRITER], b"").status
    };
    assert_eq!(status("", "allow = '192.0.2.0/24'", inner, "GET", "/in/F"), 403);
    let denying = "hosts = 'a.test'; path = '/in'; deny = '192.0.2.1'";
    assert_eq!(status("", "deny = '127.0.0.1'", denying, "GET", "/in/F"), 403);
    assert_eq!(status("", "listing = false", inner, "GET", "/in/"), 404);
    assert_eq!(status("hidden = true", "hidden = false", inner, "GET", "/in/.F"), 404);
    assert_eq!(status("hidden = true", "", inner, "GET", "/in/.F"), 200);
    assert_eq!(status("", "hidden = true", inner, "GET", "/in/.F"), 404);
    assert_eq!(status("", "upload = true; token-file = 'token'", inner, "DELETE", "/in/F"), 405);
    let own = "hosts = 'a.test'; path = '/in'; password-file = 'users'";
    assert_eq!(status("", "token-file = 'token'", own, "GET", "/in/F"), 401);
}

#[test]
fn check_prints_each_root_and_who_may_read_and_write() {
    let site = site();
    let sites = ["path = '/in'; upload = true; token-file = 'token'; allow = '10.0.0.0/8'"];
    site.write_beside("c.toml", config("", &sites));
    let printed = run(&mut site.command(&["--config", "c.toml", "--check"])).stdout;
    let root = site.beside("root");
    let expected = format!(
        "/ on any other host\n  root   {root}\n  read   anyone\n  write  nobody\n\
         /in/ on any other host\n  root   {root}/in\n  read   anyone, only from 10.0.0.0/8\n  \
         write  clients with the token in token, only from 10.0.0.0/8\n"
    );
    assert_eq!(String::from_utf8(printed).unwrap(), expected);
}

#[test]
fn check_refuses_what_a_start_refuses() {
    let site = site();
    std::fs::set_permissions(site.beside(""), PermissionsExt::from_mode(0o755)).unwrap();
    let acme = ["--acme=a.test", "--acme-directory=https://127.0.0.1:1/dir"];
    site.write_beside("damaged/v1/127.0.0.1-1-dir/account.der", "no key");
    let as_nobody = ["--user=65534:65534", "--upload", "--token-file=token"];
    let cases = [
        (&["--workers=8000000"][..], "the limit is 1024"),
        (&["--access-log=missing/log"], "a folder that exists"),
        (&["--access-log=root"], "is a directory"),
        (&["--error-page=404=/missing.html"], "create it"),
        (&["--redirect=/gone 410"], "a status in place of its target"),
        (&["--redirect=/b/* /n/$1"], "end both paths with a *"),
        (&["--redirect=/b/* /n/:splat"], "end both paths with a *"),
        (&["--redirect=/b?x=1 /n"], "can never match"),
        (&["--listen=unix:missing/socket"], "a directory that exists"),
        (&["--listen=unix:users"], "another path"),
        (&["--listen=unix:twice", "--metrics=unix:twice"], "unix:twice"),
        (&[acme[0], acme[1], "--acme-state=state", "--acme-cacert=missing"], "cannot read missing"),
        (&[acme[0], acme[1], "--acme-state=damaged"], "is no P-256 key"),
    ];
    let of_root = is_root().then_some((&as_nobody[..], "give the server's user the right"));
    for (flags, expected) in cases.into_iter().chain(of_root) {
        for check in [&["--check"][..], &[]] {
            let output =
                site.command(&[&["root", "--listen=0"], flags, check].concat()).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                !output.status.success() && said.contains(expected),
                "{flags:?} {check:?}: {said}"
            );
        }
    }
    assert_eq!(refusal(&site, &["root", "--check", "--access-log=new"]).0, 0);
    assert!(!std::fs::exists(site.beside("new")).unwrap());
}
