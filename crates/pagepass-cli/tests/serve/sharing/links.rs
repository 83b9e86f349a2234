//! Signed links.

use std::fs;

use aws_lc_rs::hmac;
use pagepass_testkit::eventually;

use super::{KEY, ask, contains, listed, shared, sign};
use crate::support::{F, Site};

/// As the manual tells an app to.
fn signed_by_an_app(terms: &str, path: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, KEY.as_bytes());
    let tag = hmac::sign(&key, format!("{terms}\ntest\n{path}").as_bytes());
    let hex: String = tag.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{path}?link={terms}.{hex}")
}

#[test]
fn a_link_reads_one_file_until_it_expires_or_its_key_goes() {
    let site = Site::new();
    site.write("né 1+1", "x");
    let server = shared(site, &["--private", "--access-log", "log"]);
    let link = sign(&server, "https://TEST.:8443/F", &[]);
    let status = |path: &str| server.get(path, &[]).status;
    let url = format!("/F{link}");
    let reply = server.get(&url, &[&format!("Referer: http://test{url}")]);
    assert_eq!((reply.outcome(), reply.field("cache-control")), ((200, F), Some("private")));
    assert_eq!(status(&format!("/n%C3%A9%201+1{}", sign(&server, "http://test/né 1+1", &[]))), 200);
    for other in [
        format!("/G{link}"),
        format!("/{link}&tar"),
        url.replace(".0..", ".1.."),
        url.replace("read", "write"),
    ] {
        assert_eq!(status(&other), 403, "{other}");
    }
    assert_eq!(server.get(&url, &["Host: other"]).status, 403);
    assert_eq!(
        ["PUT", "DELETE"].map(|method| ask(&server, "", method, &url, &[]).status),
        [403; 2]
    );
    assert_eq!(ask(&server, "", "POST", &format!("{url}&sign=read&seconds=9"), &[]).status, 401);

    assert_eq!(status(&signed_by_an_app("1.read.9999999999.0.", "/F")), 200);
    assert!(contains(&server.get(&signed_by_an_app("1.read.1000.0.", "/F"), &[]), "expired"));
    for (keys, expected) in [
        (format!("the-next-key-of-some-length\n{KEY}"), 200),
        ("the-next-key-of-some-length".into(), 403),
    ] {
        server.write_beside("key", keys);
        server.reload();
        assert_eq!(status(&url), expected);
    }
    let log = || fs::read_to_string(server.beside("log")).unwrap();
    eventually("all are logged", || log().lines().count() == 14);
    assert!(log().starts_with("127.0.0.1 - link [") && !log().contains(&link[link.len() - 16..]));
}

#[test]
fn a_link_to_a_folder_reaches_no_further_than_its_maker() {
    let site = Site::new();
    for name in ["d/a", "d/sub/index.html", "d/anns", "d/inner/x", "dd/a"] {
        site.write(name, name);
    }
    site.write_beside("c.toml", "[[serve.site]]\npath = '/d/inner'");
    let server = shared(site, &["--private", "--readers", "anns=ann", "--config", "c.toml"]);
    let make =
        |user, path| ask(&server, user, "POST", &format!("{path}?sign=read&seconds=60"), &[]);
    assert_eq!([make("", "/d/").status, make("bob", "/d/anns").status], [401, 403]);
    let [anns, bobs] = ["ann", "bob"].map(|user| make(user, "/d/").text().trim().to_owned());
    let keys = sign(&server, "http://test/d/", &[]);
    for (link, names) in
        [(&anns, &["sub", "a", "anns"][..]), (&bobs, &["sub", "a"]), (&keys, &["sub", "a"])]
    {
        let get = |path: &str, more: &str| server.get(&format!("{path}{link}{more}"), &[]);
        assert_eq!(listed(get("/d/", "&json")), names);
        assert_eq!(listed(get("/d/sub/", "&json")), ["index.html"]);
        assert!(get("/d/sub/index.html", "").field("content-disposition").is_some());
        assert_eq!(get("/d/anns", "").status == 200, link == &anns);
        assert_eq!(contains(&get("/d/", "&zip"), "anns"), link == &anns);
        for outside in ["/", "/dd/a", "/d/../F", "/d/inner/x"] {
            assert_eq!(get(outside, "").status, 403, "{outside}");
        }
    }
    server.write_beside("users", "ann:ann");
    server.reload();
    assert_eq!([anns, bobs].map(|link| server.get(&format!("/d/a{link}"), &[]).status), [200, 403]);
}

#[test]
fn a_link_for_uploads_adds_files_and_does_nothing_else() {
    let site = Site::new();
    site.write("inbox/theirs", "SECRET");
    let server = shared(site, &["--private"]);
    let link = sign(&server, "http://test/inbox/", &["--upload"]);
    let send = |method, path: &str| {
        ask(&server, "", method, &format!("{path}{link}"), &["Destination: x"]).status
    };
    assert_eq!([send("PUT", "/inbox/a/b"), send("MKCOL", "/inbox/c")], [201, 201]);
    assert_eq!(
        [send("PUT", "/inbox/theirs"), send("PUT", "/F"), send("PUT", "/inbox/.x")],
        [412, 403, 403]
    );
    assert_eq!([send("DELETE", "/inbox/theirs"), send("MOVE", "/inbox/theirs")], [403, 403]);
    for (path, more) in
        [("/inbox/", ""), ("/inbox/", "&json"), ("/inbox/", "&list&zip"), ("/inbox/theirs", "")]
    {
        let reply = server.get(&format!("{path}{link}{more}"), &[]);
        assert!(!contains(&reply, "SECRET") && !contains(&reply, "\"theirs"), "{path}{more}");
    }
    let one = format!("/F{}", sign(&server, "http://test/F", &["--upload"]));
    assert_eq!(
        ["PUT", "DELETE"].map(|method| ask(&server, "", method, &one, &[]).status),
        [204, 403]
    );
}
