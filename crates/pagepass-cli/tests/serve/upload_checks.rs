//! What is stored is what was sent: digests, parts of one version, and clients that do not stay.

use std::fs;
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    path_beneath_rules,
};
use pagepass_testkit::http2::{DATA, END_STREAM};
use pagepass_testkit::{assert_same, bytes, eventually, need, run, skip};

use crate::http2::client::Http2;
use crate::support::{Client, F, Mount, Site};
use crate::uploads::{BEARER, names, put, writable};

fn sha256(field: &str, content: &[u8]) -> String {
    format!(
        "{field}: sha-256=:{}:",
        base64::engine::general_purpose::STANDARD.encode(digest(&SHA256, content))
    )
}

/// Closes with a reset, as a client does that leaves replies unread.
fn reset(client: Client) {
    rustix::net::sockopt::set_socket_linger(client.0.get_ref(), Some(Duration::ZERO)).unwrap();
}

#[test]
fn every_digest_that_is_sent_is_checked() {
    let server = writable(Site::new(), &[]);
    // Those of `hello`, by openssl.
    for field in [
        "Content-MD5: XUFAKrxLKna5cZ2REBfFkg==",
        "Content-Digest: unknown=:AA==:, SHA-256=:LPJNul+wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ=:",
        "Repr-Digest: sha-512=:m3HSJL1i83hdltRq0+o9czGb+8KJDKra4t/3JRlnPKcjI8PZm6XBHXx6zG4UuMXaDEZjR1wuXDre9G9zvN7AQw==:",
        "Digest: SHA=qvTGHdzF6KLavt4PO0gs2a6pQ00=",
    ] {
        server.write("F", F);
        assert_eq!(put(&server, "/F", &[field], b"jello").status, 400, "{field}");
        assert_eq!(server.get("/F", &[]).body, F);
        assert_eq!(put(&server, "/F", &[field], b"hello").status, 204, "{field}");
    }
    for field in [
        "Content-Digest: unknown=:AA==:",
        "Content-MD5: !",
        "Content-Digest: sha-256",
        "Trailer: Content-Digest",
    ] {
        assert_eq!(put(&server, "/new", &[field], b"hello").status, 400, "{field}");
    }
    let large = bytes(1, (1 << 20) + 1);
    assert_eq!(put(&server, "/F", &[&sha256("Content-Digest", &large)], &large).status, 204);
    assert_eq!(names(&server, ""), ["F"]);
}

#[test]
fn parts_join_only_when_they_are_known_to_be_of_one_version() {
    let server = writable(Site::new(), &[]);
    let (first, second, question) =
        ("Content-Range: bytes 0-2/6", "Content-Range: bytes 3-5/6", "Content-Range: bytes */6");
    let held = |path, fields: &[&str]| {
        put(&server, path, &[&[question], fields].concat(), b"")
            .field("upload-offset")
            .unwrap()
            .to_owned()
    };
    assert_eq!(put(&server, "/f", &[first], b"AAA").status, 202);
    assert_eq!((held("/f", &[]), put(&server, "/f", &[second], b"BBB").status), ("0".into(), 428));

    let of_b = sha256("Repr-Digest", b"BBBBBB");
    assert_eq!(
        (held("/f", &[&of_b]), put(&server, "/f", &[second, &of_b], b"BBB").status),
        ("3".into(), 400)
    );
    assert_eq!((held("/f", &[&of_b]), names(&server, "")), ("0".into(), vec!["F".into()]));

    assert_eq!(put(&server, "/f?upload=b", &[first], b"BBB").status, 202);
    assert_eq!(
        put(&server, "/f?upload=b", &[second, &sha256("Content-Digest", b"BBB")], b"BBx").status,
        400
    );
    assert_eq!(held("/f?upload=b", &[]), "3");
    assert_eq!(put(&server, "/f?upload=b", &[second], b"BBB").status, 201);
    assert_eq!(server.get("/f", &[]).text(), "BBBBBB");
}

#[test]
fn parts_kept_by_the_first_release_are_finished_with_a_digest() {
    let server = writable(Site::new(), &[]);
    // As commit 413cf90 left it, after the first part of /f.
    server.write(".pagepass-upload-1-16814a12223fca914a8ea77186ccca7c", "old");
    let fields = ["Content-Range: bytes 3-5/6", &sha256("Repr-Digest", b"oldnew")];
    assert_eq!(put(&server, "/f", &fields, b"new").status, 201);
    assert_eq!(
        (server.get("/f", &[]).text(), names(&server, "")),
        ("oldnew".into(), vec!["F".into(), "f".into()])
    );
}

#[test]
fn puts_that_arrived_whole_are_stored_in_order_after_a_reset() {
    let server = writable(Site::new(), &[]);
    let mut requests = Vec::new();
    for n in 0..20 {
        for (path, body) in
            [(format!("/{n}.ts"), "x".repeat(1000)), ("/list".into(), n.to_string())]
        {
            let head = format!(
                "PUT {path} HTTP/1.1\r\nHost: a\r\n{BEARER}\r\nTransfer-Encoding: chunked\r\n\r\n"
            );
            write!(
                requests,
                "{head}{:x}\r\n{body}\r\n0\r\n\r\nGET /?tar HTTP/1.1\r\nHost: a\r\n\r\n",
                body.len()
            )
            .unwrap();
        }
    }
    write!(requests, "PUT /cut HTTP/1.1\r\nHost: a\r\n{BEARER}\r\nContent-Length: 9\r\n\r\nhalf")
        .unwrap();
    let mut client = server.connect();
    client.send(requests);
    eventually("it has all arrived", || {
        pagepass::internal::unacknowledged(client.0.get_ref()) == 0
    });
    reset(client);
    eventually("the connection ends", || {
        server.metric("connections_total") == 1 && server.metric("connections{worker=\"0\"}") == 0
    });
    assert_eq!(
        (names(&server, "").len(), fs::read_to_string(server.path("list")).unwrap()),
        (22, "19".into())
    );

    let mut client = Http2::connect(&server);
    for n in 0..20 {
        let stream = client.begin("PUT", &format!("/two/{n}"), &[BEARER], 0);
        client.send(DATA, END_STREAM, stream, b"whole");
    }
    eventually("it has all arrived", || {
        pagepass::internal::unacknowledged(client.socket.0.get_ref()) == 0
    });
    reset(client.socket);
    eventually("the connection ends", || server.metric("connections{worker=\"0\"}") == 0);
    assert_eq!(names(&server, "two").len(), 20);
}

#[test]
fn uploads_still_in_the_send_buffer_of_a_client_that_reads_no_reply_are_stored() {
    let (server, body) = (writable(Site::new(), &[]), bytes(1, 500_000));
    let head = |n| {
        format!("PUT /{n}.ts HTTP/1.1\r\nHost: a\r\n{BEARER}\r\nContent-Length: 500000\r\n\r\n")
    };
    let requests: Vec<_> = (0..12).map(|n| [head(n).as_bytes(), &body].concat()).collect();
    server.connect().send(requests.concat());
    eventually("the connection ends", || server.metric("connections{worker=\"0\"}") == 0);
    assert_eq!(names(&server, "").len(), 13);
    // One that does read gets every reply.
    let mut client = server.connect();
    client.send(requests[..3].concat());
    assert_eq!([(); 3].map(|()| client.reply().status), [204; 3]);
}

#[test]
fn a_put_into_a_new_folder_works_where_no_link_may_cross_folders() {
    // A ruleset that does not know of such links refuses them all, as Landlock did before Linux 5.19.
    let start = || {
        let all = AccessFs::from_all(ABI::V1);
        let ruleset = Ruleset::default().handle_access(all).unwrap().create().unwrap();
        let status =
            ruleset.add_rules(path_beneath_rules(["/"], all)).unwrap().restrict_self().unwrap();
        (status.ruleset == RulesetStatus::FullyEnforced).then(|| writable(Site::new(), &[]))
    };
    let check = move || {
        let Some(server) = start() else { skip!("this kernel has no Landlock") };
        assert_eq!(put(&server, "/new/deep/f", &[], b"stored").status, 201);
        assert_eq!(
            (server.get("/new/deep/f", &[]).text(), names(&server, "new/deep")),
            ("stored".into(), vec!["f".into()])
        );
    };
    std::thread::spawn(check).join().unwrap();
}

#[test]
fn a_file_is_replaced_where_chmod_is_refused() {
    need!("bindfs");
    let site = Site::new();
    let behind = site.write_beside("behind/f", "old");
    let command =
        ["bindfs", "--chmod-deny", "--chown-deny", "--xattr-none", &site.beside("behind")];
    let Some(_mount) = Mount::new(&command, &site.path("m")) else {
        skip!("FUSE cannot be mounted here")
    };
    let server = writable(site, &[]);
    assert_eq!(put(&server, "/m/f", &[], b"new").status, 204);
    assert_eq!(fs::read_to_string(behind).unwrap(), "new");
}

#[test]
fn wget_mirrors_a_listing_without_its_archive() {
    need!("wget");
    let (site, content) = (Site::new(), bytes(1, 100_000));
    site.write("d/e/f", &content);
    let server = site.serve(&[]);
    let flags = [
        "--no-config",
        "--no-proxy",
        "-qr",
        "-np",
        "-nH",
        "-P",
        &server.beside("got"),
        &server.url("/d/"),
    ];
    run(Command::new("wget").args(flags));
    assert_same(&fs::read(server.beside("got/d/e/f")).unwrap(), &content);
    assert!(server.sent_by("memory") + server.sent_by("sendfile") < 200_000);
}
