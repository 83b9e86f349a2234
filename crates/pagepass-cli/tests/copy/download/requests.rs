//! What is sent, to whom, and what the result is called.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::Folder;
use super::mock::{Mock, redirect, response};

/// The published test vectors for `abc`.
const SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
const SHA1: &str = "a9993e364706816aba3e25717850c26c9cd0d89d";

fn abc() -> Mock {
    let fields = "Last-Modified: Sun, 09 Sep 2001 01:46:40 GMT\r\n\
        Content-Disposition: attachment; filename=\"../chosen\"\r\n";
    Mock::new(|request| match request.target() {
        "/missing" => response("404 Not Found", "", b""),
        _ => response("200 OK", fields, b"abc"),
    })
}

#[test]
fn a_checksum_decides_whether_the_file_gets_its_name() {
    let (folder, url) = (Folder::new(), abc().url("/f"));
    let blake3 = format!("blake3:{}", blake3::hash(b"abc"));
    folder.fails(1, &[&url, ".", "--checksum", &SHA256.replace('b', "c")], SHA256);
    assert!(folder.names().is_empty());
    for hash in [SHA256, SHA1, &blake3] {
        let _ = fs::remove_file(folder.path("f"));
        assert_eq!(folder.download(&[&url, ".", "--checksum", hash])["verified"], 1);
    }
    folder.fails(1, &[&url, "/dev/stdout", "--checksum", SHA256], "before they are hashed");
    folder.download(&[&url, ".", "--manifest=sums"]);
    assert!(folder.read("sums").starts_with(&blake3.as_bytes()[7..]));
}

#[test]
fn a_file_that_is_there_is_judged_by_the_checksum() {
    let (folder, mock) = (Folder::new(), abc());
    let args = [&*mock.url("/f"), ".", "--checksum", SHA256];
    fs::write(folder.path("f"), "abd").unwrap();
    for flag in ["-n", "-u"] {
        folder.fails(1, &[&args[..], &[flag]].concat(), "does not have the checksum");
        assert_eq!(folder.read("f"), b"abd");
    }
    folder.download(&args);
    let asked = mock.requests().len();
    for flag in ["-n", "-f"] {
        assert_eq!(folder.download(&[&args[..], &[flag]].concat())["skipped"], 1);
    }
    assert_eq!((folder.read("f"), mock.requests().len()), (b"abc".to_vec(), asked));
}

#[test]
fn the_page_of_a_folder_is_never_taken_for_the_folder() {
    let mock = Mock::new(|request| match request.target() {
        "/d" => redirect("/d/"),
        _ => response("200 OK", "", b"<a href=f>f</a>"),
    });
    let folder = Folder::new();
    folder.fails(2, &["-r", &mock.url("/d/"), "out"], "is a folder");
    folder.fails(1, &["-a", &mock.url("/d"), "."], "not a file");
    assert!(folder.names().is_empty());
}

#[test]
fn the_name_comes_from_the_typed_url_and_stays_in_the_folder() {
    let (folder, mock) = (Folder::new(), abc());
    let moved = Mock::new({
        let url = mock.url("/other");
        move |_| redirect(&url)
    });
    let urls = [mock.url("/d/a b+é%21?q=1#x"), mock.url("/missing"), moved.url("/typed")];
    folder.fails(1, &[&urls[0], &urls[1], &urls[2], "."], "404");
    assert_eq!(mock.requests()[0].target(), "/d/a%20b+%C3%A9%21?q=1");
    for nameless in ["/", "/d/", "/..%2Fout", "/%2E%2E", "/a%00"] {
        folder.fails(1, &[&mock.url(nameless), "."], "give a file as the destination");
    }
    folder.download(&[&mock.url("/"), "index"]);
    assert_eq!(folder.names(), ["a b+é!", "index", "typed"]);
}

#[test]
fn secrets_go_only_to_the_first_server_and_never_into_a_message() {
    let (folder, other) = (Folder::new(), abc());
    let first = Mock::new({
        let url = other.url("/missing");
        move |request| redirect(if request.number == 0 { "/again" } else { &url })
    });
    fs::write(folder.path("fields"), "\u{feff}X-Key:  s3cret \r\n\r\n").unwrap();
    let url = format!("http://me:s3cret@{}/f?signature=s3cret", first.address);
    let stderr = folder.fails(1, &[&url, ".", "--header=@fields", "--header=Cookie: a=b"], "404");
    assert!(!stderr.contains("s3cret"), "{stderr}");
    let secrets = |mock: &Mock, number: usize| {
        let request = &mock.requests()[number];
        ["Authorization", "X-Key", "Cookie"].map(|name| request.field(name).map(str::to_owned))
    };
    assert_eq!(secrets(&first, 1), ["Basic bWU6czNjcmV0", "s3cret", "a=b"].map(|s| Some(s.into())));
    assert_eq!(secrets(&other, 0), [None, None, None]);
}

#[test]
fn the_flags_of_a_local_copy_apply() {
    let (folder, mock) = (Folder::new(), abc());
    let url = mock.url("/f");
    folder.download(&[&url, ".", "--dry-run"]);
    assert!(folder.names().is_empty());
    fs::write(folder.path("f"), "old").unwrap();
    fs::set_permissions(folder.path("f"), PermissionsExt::from_mode(0o640)).unwrap();
    assert_eq!(folder.download(&[&url, ".", "-n"])["skipped"], 1);
    assert!(mock.requests().is_empty());
    assert_eq!(folder.download(&[&url, ".", "-u"])["skipped"], 1);
    assert_eq!(folder.download(&[&url, ".", "-u", "--dry-run"])["files"], 0);
    assert_eq!(folder.read("f"), b"old");

    folder.download(&[&url, ".", "-a", "--sync"]);
    let made = fs::metadata(folder.path("f")).unwrap();
    assert_eq!((made.len(), made.mtime(), made.mode() & 0o777), (3, 1_000_000_000, 0o640));
}

#[test]
fn a_proxy_gets_the_whole_url_and_its_own_credentials() {
    let (folder, proxy) = (Folder::new(), abc());
    let mut command = folder.command(&["http://files.test/f", "."]);
    pagepass_testkit::run(command.env("http_proxy", format!("me:pw@{}", proxy.address)));
    let request = &proxy.requests()[0];
    assert_eq!(
        (request.target(), request.field("Host")),
        ("http://files.test/f", Some("files.test"))
    );
    assert_eq!(request.field("Proxy-Authorization"), Some("Basic bWU6cHc="));
    assert_eq!(folder.read("f"), b"abc");
}

#[test]
fn wrong_usage_sends_nothing() {
    let (folder, mock) = (Folder::new(), abc());
    let url = &*mock.url("/f");
    for (args, expected) in [
        (&["a", url][..], "cannot be the destination"),
        (&[url, "a", "."], "mixed"),
        (&[url, &mock.url("/other/f"), "."], "would get the same name"),
        (&[url, ".", "--verify"], "give --checksum"),
        (&[url, url, ".", "--checksum", SHA256], "one URL"),
        (&[url, ".", "--checksum=sha256:abc"], "64 hexadecimal digits"),
        (&["a", "b", "--checksum", SHA256], "http(s):// source"),
        (&[url, ".", "--header=A: b\r\nC: d"], "one line"),
        (&[url, ".", "--header=range: bytes=1-"], "cannot set range"),
        (&["http://localhost:99999/f", "."], "above 65535"),
    ] {
        folder.fails(2, args, expected);
    }
    assert!(mock.requests().is_empty());
}
