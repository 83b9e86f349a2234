//! Making folders and renaming.

use std::fs;
use std::os::unix::fs::symlink;

use pagepass_testkit::eventually;

use super::{ask, listed, shared};
use crate::support::{F, Server, Site};
use crate::uploads::names;

fn rename(server: &Server, user: &str, from: &str, to: &str) -> u16 {
    ask(server, user, "MOVE", from, &[&format!("Destination: {to}")]).status
}

#[test]
fn a_writer_makes_folders_and_renames_and_nothing_is_replaced() {
    let server = shared(Site::new(), &["--access-log", "log"]);
    let make = |path| ask(&server, "ann", "MKCOL", path, &[]).status;
    assert_eq!(["/a/b/", "/a/b", "/", "/F", "/.git"].map(make), [201, 405, 405, 409, 403]);
    assert_eq!(server.get("/F", &[]).body, F);
    for (from, to, status) in [
        ("/F", "http://test/a/G", 201),
        ("/a/G", "n%C3%A9", 201),
        ("/a/", "/c/", 201),
        ("/c/né", "b", 412),
        ("/F", "x", 404),
        ("/c", "/c/b/c", 409),
        ("/c", "/no/c", 409),
        ("/c", "/.c", 403),
        ("/c", "../../c", 400),
        ("/c", "http://example.org/d", 400),
        ("/", "/d", 403),
    ] {
        assert_eq!(rename(&server, "ann", &from.replace('é', "%C3%A9"), to), status, "{from} {to}");
    }
    assert_eq!(
        (server.get("/F", &[]).status, server.get("/c/n%C3%A9", &[]).outcome()),
        (404, (200, F))
    );
    eventually("the log says who moved what where", || {
        let log = fs::read_to_string(server.beside("log")).unwrap();
        log.lines().any(|it| {
            it.contains(" ann [") && it.contains("MOVE /F ") && it.ends_with("destination=/a/G")
        })
    });
    server.write("c/b/.pagepass-upload-1-00", "a part that nobody can see");
    assert_eq!(ask(&server, "ann", "DELETE", "/c/b", &[]).status, 204);
}

#[test]
fn a_rename_takes_nothing_out_from_under_a_rule_or_a_site() {
    let site = Site::new();
    for name in ["d/deep/pay", "e/x", "old/gone/x", "holds/site/x", "elsewhere/root/x"] {
        site.write(name, "x");
    }
    symlink("d", site.path("alias")).unwrap();
    let config = "[[serve.site]]\npath = '/holds/site'\n[[serve.site]]\npath = '/m'\nroot = 'root/elsewhere/root'";
    site.write_beside("c.toml", config);
    let flags = [
        "--config",
        "c.toml",
        "--readers",
        "/d/deep/pay=ann",
        "--writers",
        "/f/x=ann",
        "--reply",
        "/old/gone/* 410",
    ];
    let server = shared(site, &flags);
    let before = names(&server, "");
    for (from, to) in [
        ("/d/deep/pay", "/mine"),
        ("/d", "/mine"),
        ("/alias/deep", "/mine"),
        ("/e", "/f"),
        ("/old", "/mine"),
        ("/holds", "/mine"),
        ("/elsewhere", "/mine"),
        ("/F", "/holds/site/F"),
        ("/holds/site/x", "/mine"),
    ] {
        assert_eq!(rename(&server, "bob", from, to), 403, "{from} {to}");
    }
    // Not even its reader opens a file to all by a slip.
    assert_eq!(["/d", "/d/deep/pay"].map(|from| rename(&server, "ann", from, "other")), [403; 2]);
    assert_eq!(names(&server, ""), before);
    assert_eq!(rename(&server, "ann", "/e", "/f"), 201);
}

#[test]
fn an_uploaded_index_leaves_writers_their_listing() {
    let server = shared(Site::new(), &["--writers", "ann"]);
    ask(&server, "ann", "PUT", "/index.html", &[]);
    assert_eq!(ask(&server, "ann", "GET", "/", &[]).text(), "new");
    assert_eq!(super::statuses(&server, "GET", "/?list"), [401, 200, 403]);
    let [anns, bobs] = ["ann", "bob"].map(|user| {
        let cookie = ask(&server, user, "POST", "/?sign-in", &[]).echo("set-cookie", "Cookie");
        server.get("/?json", &[cookie.split(';').next().unwrap()])
    });
    assert_eq!((bobs.text(), bobs.field("vary")), ("new".into(), Some("Cookie")));
    assert_eq!(listed(anns), ["F", "index.html"]);
}
