//! Which files a path reaches, and which it must not.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::support::{F, Site};

#[test]
fn names_are_bytes_and_are_decoded_once() {
    let server = Site::new().serve(&[]);
    for (name, path) in [
        (&b"a\\b"[..], "/a%5Cb"),
        (b"a\\c", "/a\\c"),
        (b"a+b", "/a+b"),
        (b"\xff\xfe", "/%ff%FE"),
        (b"%41", "/%2541"),
        ("é x".as_bytes(), "/é%20x"),
    ] {
        server.write(OsStr::from_bytes(name), name);
        assert_eq!(server.get(path, &[]).outcome(), (200, name), "{path}");
    }
    assert_eq!(server.get("//x/.././F", &[]).body, F);
}

#[test]
fn nothing_outside_the_root_is_served() {
    let site = Site::new();
    let secret = site.write_beside("secret", "secret");
    symlink(&secret, site.path("absolute")).unwrap();
    symlink("../secret", site.path("relative")).unwrap();
    symlink("..", site.path("up")).unwrap();
    symlink("loop", site.path("loop")).unwrap();
    symlink(&secret, site.path("F.gz")).unwrap();
    let server = site.serve(&[]);
    for path in
        ["/../secret", "/%2e%2e/secret", "/..%2fsecret", "/x/../../secret", "/F%00", "/F%", "/F%zz"]
    {
        assert_eq!(server.get(path, &[]).status, 400, "{path}");
    }
    for path in [
        "/absolute",
        "/relative",
        "/up/secret",
        "/up/",
        "/loop",
        "/F/x",
        "/F/",
        &format!("/{secret}"),
        &format!("/{}", "x".repeat(9000)),
    ] {
        assert_eq!([(); 4].map(|()| server.get(path, &[]).status), [404; 4], "{path:.50}");
    }
    assert_eq!(server.get("/F", &["Accept-Encoding: gzip"]).body, F);

    let server = server.site.serve(&["--follow-symlinks"]);
    assert_eq!(
        ["/absolute", "/relative", "/up/secret"].map(|path| server.get(path, &[]).text()),
        ["secret"; 3]
    );
    assert_eq!(server.get("/../secret", &[]).status, 400);
}

#[test]
fn links_that_end_inside_the_root_are_followed() {
    let site = Site::new();
    site.write("d/x", "x");
    symlink("../F", site.path("d/relative")).unwrap();
    symlink(site.path("d"), site.path("absolute")).unwrap();
    symlink("../root/F", site.path("around")).unwrap();
    let server = site.serve(&[]);
    for path in ["/d/relative", "/absolute/relative", "/around"] {
        assert_eq!(server.get(path, &[]).outcome(), (200, F), "{path}");
    }
}

#[test]
fn dot_files_are_hidden_unless_asked_for() {
    let site = Site::new();
    [".env", ".git/config", ".well-known/a", ".well-known/.b"]
        .iter()
        .for_each(|name| site.write(name, "x"));
    let paths = ["/.env", "/%2egit/config", "/.git", "/.well-known/a", "/.well-known/.b"];
    let server = site.serve(&[]);
    assert_eq!(paths.map(|path| server.get(path, &[]).status), [404, 404, 404, 200, 404]);
    let server = server.site.serve(&["--hidden"]);
    assert_eq!(paths.map(|path| server.get(path, &[]).status), [200, 200, 301, 200, 200]);
}

#[test]
fn a_fifo_and_a_socket_are_refused_at_once() {
    let site = Site::new();
    mknodat(CWD, site.path("fifo"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(site.path("socket")).unwrap();
    let server = site.serve(&[]);
    assert_eq!(["/fifo", "/socket"].map(|path| server.get(path, &[]).status), [404; 2]);
}

#[test]
fn a_directory_redirects_within_the_site_and_serves_its_index() {
    let site = Site::new();
    site.write("d/index.html", "index");
    site.write("\\a b\r\n/x", "");
    let server = site.serve(&[]);
    for (path, location) in [
        ("/d?x=1", "/d/?x=1"),
        ("//d", "/d/"),
        ("//other.example/../d", "/d/"),
        ("/\\a%20b%0d%0a", "/%5Ca%20b%0D%0A/"),
    ] {
        let reply = server.get(path, &[]);
        assert_eq!((reply.status, reply.field("location")), (301, Some(location)));
    }
    let reply = server.get("/d/", &[]);
    assert_eq!(
        (reply.text().as_str(), reply.field("content-type")),
        ("index", Some("text/html; charset=utf-8"))
    );
}

#[test]
fn download_names_the_file_exactly() {
    let site = Site::new();
    site.write("d/naïve \"1\".txt", "x");
    let server = site.serve(&[]);
    assert_eq!(
        server.get("/F?download", &[]).field("content-disposition"),
        Some("attachment; filename=\"F\"")
    );
    assert_eq!(
        server.get("/d/na%C3%AFve%20%221%22.txt?a=b&download=1", &[]).field("content-disposition"),
        Some("attachment; filename=\"na_ve _1_.txt\"; filename*=UTF-8''na%C3%AFve%20%221%22.txt")
    );
    assert_eq!(server.get("/F?downloads", &[]).field("content-disposition"), None);
}
