//! Readers, writers, tokens and sessions, and the ways around a rule that must stay shut.

use std::fs;
use std::os::unix::fs::symlink;

use pagepass_testkit::eventually;

use super::{ask, contains, listed, shared, statuses};
use crate::support::Site;

#[test]
fn readers_and_writers_share_a_folder() {
    let server = shared(Site::new(), &["--private", "--writers", "ann"]);
    assert_eq!(statuses(&server, "GET", "/F"), [401, 200, 200]);
    assert_eq!(statuses(&server, "PUT", "/new"), [401, 201, 403]);
    assert_eq!(statuses(&server, "MKCOL", "/d"), [401, 201, 403]);
    assert_eq!(ask(&server, "bob", "DELETE", "/F", &[]).status, 403);
}

#[test]
fn a_hashed_password_is_checked_for_a_listing_that_needs_none() {
    let site = Site::new();
    site.write_beside("hashed", format!("ann:{}", bcrypt::hash("ann", 4).unwrap()));
    let server = site.serve(&["--upload", "--password-file", "hashed", "--readers", "/F=ann"]);
    let names = ["bob", "ann"].map(|user| listed(ask(&server, user, "GET", "/?json", &[])));
    assert_eq!(names, [vec![], vec!["F"]]);
}

#[test]
fn check_points_out_a_mistyped_name_or_path() {
    let site = Site::new();
    site.write_beside("users", "ann:ann");
    let flags =
        ["root", "--check", "--password-file=users", "--readers=/F=ann", "--readers=root/F=anne"];
    let report =
        String::from_utf8(pagepass_testkit::run(&mut site.command(&flags)).stdout).unwrap();
    let expected =
        "users\n         /F: ann\n         root/F (not there now): anne (no such user)\n";
    assert!(report.contains(expected), "{report}");
}

#[test]
fn this_network_or_a_password() {
    let flags = ["--trusted-proxy", "127.0.0.1", "--readers", "10.0.0.0/8", "--readers", "users"];
    let server = shared(Site::new(), &flags);
    let inside = server.get("/F", &["X-Forwarded-For: 10.1.2.3"]);
    assert_eq!((inside.status, inside.field("cache-control")), (200, Some("private")));
    assert_eq!(statuses(&server, "GET", "/F"), [401, 200, 200]);
}

#[test]
fn no_other_name_listing_or_archive_gets_around_a_rule() {
    let site = Site::new();
    for name in ["d/pay.txt", "d/pay.txt.gz", "d/hr/x", "d/page.html", "i/index.html"] {
        site.write(name, "SECRET");
    }
    site.write("d/open", "open");
    for (target, name) in [("d/pay.txt", "link"), ("d", "alias"), ("d/open", "fine")] {
        symlink(target, site.path(name)).unwrap();
    }
    let rules = ["/d/pay.txt=ann", "hr=ann", "*.html=ann"].map(|rule| ["--readers", rule]);
    let server = shared(site, &[rules.as_flattened(), &["--clean-urls"]].concat());
    for path in [
        "/d/pay.txt",
        "//d/./x/../%70ay.txt",
        "/d%2Fpay.txt",
        "/d/pay.txt.gz",
        "/d/hr/",
        "/d/hr/x",
        "/alias/hr/x",
        "/d/page",
        "/i/",
    ] {
        assert_eq!(statuses(&server, "GET", path), [401, 200, 403], "{path}");
    }
    assert_eq!(statuses(&server, "GET", "/d/PAY.txt"), [401, 404, 403]);
    for path in ["/link", "/alias/pay.txt"] {
        assert_eq!(statuses(&server, "GET", path), [404; 3], "{path}");
    }
    assert_eq!(["/fine", "/alias/open"].map(|path| server.get(path, &[]).text()), ["open"; 2]);
    for path in ["/d/?json", "/alias/?json"] {
        assert_eq!(listed(ask(&server, "bob", "GET", path, &[])), ["open"], "{path}");
    }
    for path in ["/?tar", "/?zip", "/d/?zip&only=hr", "/d/?tar&only=pay.txt", "/i/?list&zip"] {
        let sees = |user| contains(&ask(&server, user, "GET", path, &[]), "SECRET");
        assert_eq!(["", "ann", "bob"].map(sees), [false, true, false], "{path}");
    }
    for path in ["/d/pay.txt", "/link", "/alias/hr/new", "/alias/pay.txt.br", "/alias/new"] {
        assert_eq!(ask(&server, "bob", "PUT", path, &[]).status, 403, "{path}");
    }
}

#[test]
fn an_inner_site_inherits_what_rules_forbid_but_is_not_opened_by_them() {
    let site = Site::new();
    for name in ["a.pdf", "same/a.pdf", "same/a.key", "own/a.pdf", "own/a.key"] {
        site.write(name, "x");
    }
    site.write_beside("inner", "bob:bob");
    symlink("../F", site.path("same/F.pdf")).unwrap();
    symlink("F", site.path("F.pdf")).unwrap();
    let config = "[serve]\nprivate = true\nfollow-symlinks = true\nreaders = ['*.pdf=anyone', '*.key=ann']\n\
        [[serve.site]]\npath = '/same'\n[[serve.site]]\npath = '/own'\npassword-file = 'inner'";
    site.write_beside("c.toml", config);
    let server = shared(site, &["--config", "c.toml"]);
    assert_eq!(statuses(&server, "GET", "/same/a.pdf"), [200; 3]);
    assert_eq!(statuses(&server, "GET", "/same/a.key"), [401, 200, 403]);
    assert_eq!(statuses(&server, "GET", "/own/a.pdf"), [401, 401, 200]);
    assert_eq!(statuses(&server, "GET", "/own/a.key"), [401, 401, 403]);
    assert_eq!(["/F.pdf", "/same/F.pdf"].map(|path| server.get(path, &[]).status), [404; 2]);
    let link = super::sign(&server, "http://test/own/a.pdf", &[]);
    assert_eq!(server.get(&format!("/own/a.pdf{link}"), &[]).status, 401);

    server.write_beside("c.toml", format!("{config}\nreaders = '/a.pdf=ann'"));
    assert!(server.reload().contains("covers nothing in this site"));
}

#[test]
fn a_token_is_rotated_without_a_gap_and_the_log_names_it() {
    let site = Site::new();
    site.write_beside(
        "tokens",
        "[ci]\r\nold-secret\r\nnew-secret\r\n# for the wiki\r\n[wiki]\r\nwiki-secret\r\n",
    );
    let server = site.serve(&[
        "--upload",
        "--token-file",
        "tokens",
        "--writers",
        "ci",
        "--access-log",
        "log",
    ]);
    let put = |token| {
        server.connect().ask("PUT", "/F", &[&format!("Authorization: Bearer {token}")], b"x").status
    };
    assert_eq!(["old-secret", "new-secret", "wiki-secret", "[ci]"].map(put), [204, 204, 403, 401]);
    server.write_beside("tokens", "[ci]\nnew-secret\n");
    server.reload();
    assert_eq!(["old-secret", "new-secret"].map(put), [401, 204]);
    let log = || fs::read_to_string(server.beside("log")).unwrap();
    eventually("all are logged", || log().lines().count() == 6);
    let users: Vec<_> =
        log().lines().map(|line| line.split(' ').nth(2).unwrap().to_owned()).collect();
    assert_eq!(users, ["ci", "ci", "wiki", "-", "-", "ci"]);
    assert!(!log().contains("secret"));
}

#[test]
fn a_session_ends_with_its_password_and_serves_no_other_origin() {
    let server = shared(Site::new(), &["--private"]);
    let signed_in = ask(&server, "ann", "POST", "/?sign-in", &[]);
    let (cookie, attributes) = signed_in.field("set-cookie").unwrap().split_once(';').unwrap();
    assert_eq!(attributes, " Path=/; HttpOnly; SameSite=Lax");
    let cookie = format!("Cookie: a=b; {cookie}");
    let put =
        |fields: &[&str]| ask(&server, "", "PUT", "/F", &[&[&*cookie], fields].concat()).status;
    assert_eq!(put(&["Origin: http://test"]), 204);
    assert_eq!(put(&["Origin: http://test:81"]), 403);
    assert_eq!(put(&["Origin: null", "X-Requested-With: pagepass"]), 403);
    assert_eq!(put(&["Origin: http://test", "Sec-Fetch-Site: same-site"]), 403);
    for action in ["/?sign-out", "/F?sign=read&seconds=9"] {
        let foreign = [&*cookie, "Origin: http://example.org"];
        assert_eq!(ask(&server, "", "POST", action, &foreign).status, 403);
    }
    // The name is `ann`, and then `bob`.
    assert_eq!(server.get("/F", &[&cookie.replace(".YW5u.", ".Ym9i.")]).status, 401);
    server.write_beside("users", "ann:changed\n");
    server.reload();
    assert_eq!(put(&[]), 401);
}

#[test]
fn another_origin_writes_only_with_a_secret_of_its_own() {
    let flags = ["--writers", "127.0.0.1,users", "--header", "Access-Control-Allow-Origin: *"];
    let server = shared(Site::new(), &flags);
    let put = |user, fields: &[&str]| ask(&server, user, "PUT", "/F", fields).status;
    assert_eq!(put("", &[]), 204);
    assert_eq!(put("", &["Origin: http://example.org", "X-Requested-With: pagepass"]), 403);
    assert_eq!(put("ann", &["Origin: http://example.org"]), 204);
    assert_eq!(
        put("", &["Origin: http://example.org", "Host: example.org"]),
        403,
        "a rebound name"
    );
    assert_eq!(put("", &["Origin: http://127.0.0.1", "Host: 127.0.0.1"]), 204);
}
