//! PUT and DELETE, and the secrets that guard them.

use std::fs;
use std::net::Shutdown;
use std::os::unix::fs::{PermissionsExt, symlink};

use base64::Engine;
use pagepass_testkit::{Signal, assert_same, bytes, eventually, need, skip};

use crate::support::{Client, F, Mount, Reply, Server, Site};

pub const TOKEN: &str = "a-token-that-is-long-enough";
pub const BEARER: &str = "Authorization: Bearer a-token-that-is-long-enough";

pub fn writable(site: Site, flags: &[&str]) -> Server {
    let token = site.write_beside("token", format!("\u{feff}{TOKEN}\r\n"));
    site.serve(&[&["--upload", "--token-file", &token], flags].concat())
}

pub fn put(server: &Server, path: &str, fields: &[&str], body: &[u8]) -> Reply {
    server.connect().ask("PUT", path, &[&[BEARER], fields].concat(), body)
}

/// Begins a PUT of `len` bytes, and sends the first of them.
pub fn half_put(server: &Server, path: &str, fields: &[&str], len: usize, first: &[u8]) -> Client {
    let (mut client, before) = (server.connect(), received(server));
    client
        .begin("PUT", path, &[&[BEARER, &format!("Content-Length: {len}")], fields].concat())
        .send(first);
    eventually("they are written", || received(server) == before + first.len() as u64);
    client
}

pub fn received_by(server: &Server, method: &str) -> u64 {
    server.metric(&format!("received_bytes_total{{method=\"{method}\"}}"))
}

fn received(server: &Server) -> u64 {
    received_by(server, "splice") + received_by(server, "read-write")
}

pub fn names(site: &Site, directory: &str) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(site.path(directory))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_file_is_spliced_in_and_served_to_the_next_request_in_the_pipeline() {
    let (server, content) = (writable(Site::new(), &[]), bytes(1, 5 << 20));
    let mut client = server.connect();
    client
        .begin("PUT", "/a/b/new", &[BEARER, &format!("Content-Length: {}", content.len())])
        .send(&content)
        .begin("GET", "/a/b/new", &[]);
    let (created, got) = (client.reply(), client.reply());
    assert_eq!((created.status, created.field("etag")), (201, got.field("etag")));
    assert_same(&got.body, &content);
    assert!(received_by(&server, "splice") > 4 << 20);

    fs::set_permissions(server.path("F"), fs::Permissions::from_mode(0o640)).unwrap();
    assert_eq!(client.get("/F").body, F);
    assert_eq!(client.ask("PUT", "/F", &[BEARER, "Content-Length: 0"], b"").status, 204);
    assert_eq!(client.get("/F").outcome(), (200, &b""[..]));
    assert_eq!(fs::metadata(server.path("F")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn chunks_of_any_size_cut_anywhere_arrive_whole() {
    let server = writable(Site::new(), &[]);
    let (mut random, mut client) = (fastrand::Rng::with_seed(2), server.connect());
    for round in 0..12 {
        let (mut content, mut wire) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(..8) {
            let chunk = bytes(random.u64(..), 1 + random.usize(..[10, 300_000][round % 2]));
            wire.extend(
                [format!("{:X};a=b\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat(),
            );
            content.extend(chunk);
        }
        wire.extend(b"0\r\nTrailer: x\r\n\r\nGET /F HTTP/1.1\r\nHost: a\r\n\r\n");
        assert_eq!(
            client
                .begin("PUT", "/F", &[BEARER, "Transfer-Encoding: chunked", "Expect: 100-continue"])
                .reply()
                .status,
            100
        );
        wire.chunks(1 + random.usize(..wire.len())).for_each(|piece| _ = client.send(piece));
        assert_eq!(client.reply().status, 204);
        assert_same(&client.reply().body, &content);
    }
}

#[test]
fn a_hang_up_bad_framing_or_a_kill_leaves_the_old_file_and_nothing_else() {
    let mut server = writable(Site::new(), &[]);
    for path in ["/F", "/new/dir/x"] {
        let mut client = half_put(&server, path, &[], 100, &[b'x'; 50]);
        client.0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.reply().status, 400);
    }
    let mut client = server.connect();
    client
        .begin("PUT", "/F", &[BEARER, "Transfer-Encoding: chunked", "Expect: 100-continue"])
        .reply();
    assert_eq!(client.send("1\r\nxy\r\n0\r\n\r\n").reply().status, 400);
    let _cut = half_put(&server, "/F", &[], 1 << 20, &[b'x'; 300_000]);
    assert_eq!(server.get("/F", &[]).body, F);
    server.daemon.signal(Signal::KILL);
    server.daemon.wait();
    assert_eq!(
        (names(&server, ""), fs::read(server.path("F")).unwrap()),
        (vec!["F".into()], F.into())
    );
}

#[test]
fn an_upload_in_parts_resumes_after_a_kill() {
    let (mut server, content) = (writable(Site::new(), &["--hidden"]), bytes(3, 1_000_000));
    let part = |server: &Server, range: std::ops::Range<usize>| {
        put(
            server,
            "/F?upload=v1",
            &[&format!("Content-Range: bytes {}-{}/1000000", range.start, range.end - 1)],
            &content[range],
        )
    };
    let offset = |reply: Reply| {
        (reply.status, reply.field("upload-offset").unwrap().parse::<u64>().unwrap())
    };
    assert_eq!(offset(part(&server, 0..1000)), (202, 1000));
    let _cut = half_put(
        &server,
        "/F?upload=v1",
        &["Content-Range: bytes 1000-999999/1000000"],
        999_000,
        &content[1000..400_000],
    );
    assert_eq!(part(&server, 0..1000).status, 409);
    let staged = names(&server, "").remove(0);
    assert!(
        server.get(&format!("/{staged}"), &[]).status == 404
            && !server.get("/", &[]).text().contains(&staged)
    );
    server.daemon.signal(Signal::KILL);
    server.daemon.wait();

    let server = writable(server.site, &[]);
    assert_eq!(
        offset(put(&server, "/F?upload=v1", &["Content-Range: bytes */1000000"], b"")),
        (202, 400_000)
    );
    assert_eq!(
        offset(put(&server, "/F?upload=other", &["Content-Range: bytes */1000000"], b"")),
        (202, 0)
    );
    assert_eq!(offset(part(&server, 400_001..400_002)), (409, 400_000));
    assert_eq!(server.get("/F", &[]).body, F);
    assert_eq!(part(&server, 399_000..1_000_000).status, 204);
    assert_same(&server.get("/F", &[]).body, &content);
    assert_eq!(names(&server, ""), ["F"]);
}

#[test]
fn preconditions_hold_at_the_moment_of_publishing() {
    let server = writable(Site::new(), &[]);
    let same = server.get("/F", &[]).echo("etag", "If-Match");
    assert_eq!(put(&server, "/F", &["If-None-Match: *"], b"x").status, 412);
    assert_eq!(put(&server, "/new", &["If-Match: *"], b"x").status, 412);
    for (path, condition) in [("/F", &*same), ("/new", "If-None-Match: *")] {
        let mut slow = half_put(&server, path, &[condition], 4, b"sl");
        assert!(put(&server, path, &[condition], b"quick").status < 300);
        assert_eq!(slow.send("ow").reply().status, 412);
        assert_eq!(server.get(path, &[]).text(), "quick");
    }
}

#[test]
fn delete_removes_files_and_empty_directories() {
    let server = writable(Site::new(), &[]);
    server.write("d/x", "x");
    let delete = |path, fields: &[&str]| {
        server.connect().ask("DELETE", path, &[&[BEARER], fields].concat(), b"").status
    };
    assert_eq!(delete("/F", &["If-Match: \"other\""]), 412);
    assert_eq!(
        ["/", "/d", "/F/", "/d/x", "/d/x", "/d/", "/F"].map(|path| delete(path, &[])),
        [403, 409, 404, 204, 404, 204, 204]
    );
    assert_eq!(names(&server, ""), [""; 0]);
}

#[test]
fn writes_stay_inside_the_root_and_off_hidden_names() {
    let site = Site::new();
    let outside = site.write_beside("outside/x", "outside");
    symlink("../outside", site.path("out")).unwrap();
    symlink(&outside, site.path("link")).unwrap();
    site.write("d/x", "");
    let server = writable(site, &[]);
    let long = format!("/{}", "n".repeat(256));
    for (path, status) in [
        ("/../x", 400),
        ("/out/x", 403),
        ("/out/a/b", 403),
        ("/link", 403),
        ("/.env", 403),
        ("/F/x", 409),
        ("/d", 409),
        ("/e/", 409),
        (&long, 414),
    ] {
        assert_eq!(put(&server, path, &[], b"evil").status, status, "{path}");
    }
    assert_eq!(server.connect().ask("DELETE", "/out/x", &[BEARER], b"").status, 403);
    assert_eq!(put(&server, "/F", &["Content-Encoding: gzip"], b"x").status, 415);
    assert_eq!(
        (names(&server, "../outside"), fs::read_to_string(outside).unwrap()),
        (vec!["x".into()], "outside".into())
    );
}

#[test]
fn the_size_limit_is_applied_before_the_body_and_during_it() {
    let server = writable(Site::new(), &["--max-upload", "1K"]);
    assert_eq!(
        server
            .connect()
            .begin("PUT", "/F", &[BEARER, "Content-Length: 1025", "Expect: 100-continue"])
            .reply()
            .status,
        413
    );
    assert_eq!(put(&server, "/F", &["Content-Range: bytes 0-0/1025"], b"x").status, 413);
    let chunk = format!("200\r\n{}\r\n", "x".repeat(512));
    assert_eq!(
        server
            .connect()
            .begin("PUT", "/F", &[BEARER, "Transfer-Encoding: chunked"])
            .send(chunk.repeat(3) + "0\r\n\r\n")
            .reply()
            .status,
        413
    );
    assert_eq!(server.get("/F", &[]).body, F);
    assert_eq!(put(&server, "/F", &[], &[0; 1024]).status, 204);
}

#[test]
fn a_full_disk_gives_507_and_loses_nothing() {
    let site = Site::new();
    let Some(_mount) =
        Mount::new(&["mount", "-t", "tmpfs", "-o", "size=1m", "none"], &site.path("d"))
    else {
        skip!("cannot mount tmpfs")
    };
    site.write("d/F", F);
    let server = writable(site, &[]);
    assert_eq!(put(&server, "/d/F", &[], &vec![1; 2 << 20]).status, 507);
    let chunked = [&b"200000\r\n"[..], &vec![1; 2 << 20], b"\r\n0\r\n\r\n"].concat();
    assert_eq!(
        server
            .connect()
            .begin("PUT", "/d/F", &[BEARER, "Transfer-Encoding: chunked"])
            .send(chunked)
            .reply()
            .status,
        507
    );
    assert_eq!((names(&server, "d"), server.get("/d/F", &[]).body), (vec!["F".into()], F.into()));
    eventually("the space is back", || {
        put(&server, "/d/F", &[], &vec![1; 900 << 10]).status == 204
    });
}

#[test]
fn without_unnamed_files_a_hidden_one_stands_in() {
    need!("bindfs");
    let site = Site::new();
    site.write_beside("backing/F", F);
    let Some(_mount) = Mount::new(&["bindfs", &site.beside("backing")], &site.path("d")) else {
        skip!("cannot mount FUSE")
    };
    let (server, content) = (writable(site, &[]), bytes(4, 1 << 20));
    drop(half_put(&server, "/d/F", &[], 100, &[b'x'; 50]));
    eventually("nothing is left", || names(&server, "d") == ["F"]);
    assert_eq!(["/d/F", "/d/new"].map(|path| put(&server, path, &[], &content).status), [204, 201]);
    assert_same(&server.get("/d/new", &[]).body, &content);
}

#[test]
fn writes_need_a_secret_and_reads_can_too() {
    let site = Site::new();
    let hash = bcrypt::hash("hashed pass", 4).unwrap().replacen("$2b$", "$2y$", 1);
    let passwords = site
        .write_beside("passwords", format!("\u{feff}# users\r\nann:pa:ss\r\n\r\nbob:{hash}\r\n"));
    let server = writable(site, &["--password-file", &passwords]);
    let basic = |pair: &str| {
        format!("Authorization: basic {}", base64::engine::general_purpose::STANDARD.encode(pair))
    };
    let status = |field: &str| server.connect().ask("PUT", "/F", &[field], F).status;
    let good = [
        basic("ann:pa:ss"),
        basic("bob:hashed pass"),
        basic("bob:hashed pass"),
        basic(&format!("anyone:{TOKEN}")),
    ];
    assert_eq!(good.each_ref().map(|field| status(field)), [204; 4]);
    for bad in [
        "A: b",
        "Authorization: Bearer",
        &BEARER[..BEARER.len() - 1],
        &basic("ann:pa"),
        &basic("eve:hashed pass"),
        &basic(&format!("bob:{hash}")),
        &basic(":"),
    ] {
        assert_eq!(status(bad), 401, "{bad}");
    }
    assert_eq!(server.connect().ask("DELETE", "/F", &[], b"").status, 401);
    assert_eq!(server.get("/F", &[]).body, F);

    let server = server.site.serve(&["--password-file", &passwords]);
    assert_eq!(["/F", "/", "/?tar", "/missing"].map(|path| server.get(path, &[]).status), [401; 4]);
    assert_eq!(server.get("/F", &[&good[0]]).body, F);

    server.write_beside("passwords", "ann:$apr1$salt$hash");
    assert!(server.reload().contains(
        "passwords:1: this kind of hash is not supported (set the password again with htpasswd -B)"
    ));
}
