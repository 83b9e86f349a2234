//! Ranges, preconditions and content codings.

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use crate::siblings::pack;
use crate::support::{F, Site};

const OLD: &str = "Sat, 01 Jan 2000 00:00:00 GMT";

fn pin_mtime(site: &Site, name: &str, millis: u64) {
    File::open(site.path(name))
        .unwrap()
        .set_modified(UNIX_EPOCH + Duration::from_millis(millis))
        .unwrap();
}

#[test]
fn single_ranges_by_every_method() {
    for flags in
        [&[][..], &["--method", "sendfile"], &["--method", "mmap"], &["--method", "read-write"]]
    {
        let site = Site::new();
        site.write("empty", "");
        let server = site.serve(flags);
        for (asked, status, range, body) in [
            ("bytes=0-3145727", 206, Some("bytes 0-9/10"), F),
            ("bytes=-4", 206, Some("bytes 6-9/10"), b"6789"),
            ("bytes=-99", 206, Some("bytes 0-9/10"), F),
            ("BYTES=9-99999999999999999999999", 206, Some("bytes 9-9/10"), b"9"),
            ("bytes=50-60, 2-2", 206, Some("bytes 2-2/10"), b"2"),
            ("bytes=5-4", 200, None, F),
            ("lines=1-2", 200, None, F),
            ("bytes=0-,0-,0-", 200, None, F),
            ("bytes=10-", 416, Some("bytes */10"), b"416 Range Not Satisfiable\n"),
            ("bytes=-0", 416, Some("bytes */10"), b"416 Range Not Satisfiable\n"),
        ] {
            let reply = server.get("/F", &[&format!("Range: {asked}")]);
            assert_eq!(
                (reply.outcome(), reply.field("content-range")),
                ((status, body), range),
                "{asked}"
            );
        }
        assert_eq!(server.get("/empty", &["Range: bytes=0-"]).outcome(), (200, &b""[..]));
    }
}

#[test]
fn several_ranges_come_as_asked_and_unmerged() {
    for flags in [&[][..], &["--method", "sendfile"]] {
        let reply = Site::new().serve(flags).get("/F", &["Range: bytes=4-5,2-3"]);
        let boundary = reply
            .field("content-type")
            .unwrap()
            .strip_prefix("multipart/byteranges; boundary=")
            .unwrap();
        let part = |range, bytes| {
            format!(
                "\r\n--{boundary}\r\nContent-Type: application/octet-stream\r\nContent-Range: bytes {range}/10\r\n\r\n{bytes}"
            )
        };
        assert_eq!(reply.status, 206);
        assert_eq!(
            reply.text(),
            format!("{}{}\r\n--{boundary}--\r\n", part("4-5", "45"), part("2-3", "23"))
        );
    }
}

#[test]
fn past_the_limit_on_ranges_the_whole_file_is_sent() {
    let site = Site::new();
    site.write("k", [7; 1000]);
    let server = site.serve(&[]);
    let status = |count| {
        let ranges: Vec<_> = (0..count).map(|n| format!("{n}-{n}")).collect();
        server.get("/k", &[&format!("Range: bytes={}", ranges.join(","))]).status
    };
    assert_eq!((status(256), status(257)), (206, 200));
}

#[test]
fn if_range_gives_the_whole_file_unless_it_is_the_same() {
    let site = Site::new();
    pin_mtime(&site, "F", 1_700_000_000_000);
    let server = site.serve(&[]);
    let old = server.get("/F", &[]);
    let resume = |validator: &str| server.get("/F", &["Range: bytes=5-", validator]);
    assert_eq!(resume(&old.echo("etag", "If-Range")).body, b"56789");
    assert_eq!(resume(&old.echo("last-modified", "If-Range")).body, b"56789");
    assert_eq!(resume(&format!("If-Range: W/{}", old.field("etag").unwrap())).outcome(), (200, F));
    server.replace("F", "abcdefghij");
    assert_eq!(resume(&old.echo("etag", "If-Range")).outcome(), (200, &b"abcdefghij"[..]));
    assert_eq!(resume(&old.echo("last-modified", "If-Range")).status, 200);
}

#[test]
fn preconditions_are_taken_in_the_order_of_the_standard() {
    let site = Site::new();
    pin_mtime(&site, "F", 1_700_000_000_500);
    let server = site.serve(&[]);
    let reply = server.get("/F", &[]);
    let (tag, date) = (reply.field("etag").unwrap(), reply.field("last-modified").unwrap());
    for (fields, status) in [
        (format!("If-None-Match: {tag}|If-Modified-Since: {OLD}"), 304),
        (format!("If-None-Match: \"other\"|If-Modified-Since: {date}"), 200),
        (format!("If-None-Match: \"a,b\"|If-None-Match: \"c\", W/{tag}"), 304),
        ("If-None-Match: *|Range: bytes=0-1".into(), 304),
        (format!("If-Modified-Since: {date}"), 304),
        ("If-Modified-Since: Tuesday, 14-Nov-23 22:13:20 GMT".into(), 304),
        (format!("If-Modified-Since: {OLD}"), 200),
        ("If-Modified-Since: yesterday".into(), 200),
        (format!("If-Match: {tag}|If-Unmodified-Since: {OLD}"), 200),
        (format!("If-Match: W/{tag}"), 412),
        (format!("If-Match: \"other\"|If-None-Match: {tag}"), 412),
        (format!("If-Unmodified-Since: {OLD}"), 412),
        (format!("If-Unmodified-Since: {date}"), 200),
    ] {
        assert_eq!(
            server.get("/F", &fields.split('|').collect::<Vec<_>>()).status,
            status,
            "{fields}"
        );
    }
}

#[test]
fn a_look_alike_with_the_same_size_and_mtime_has_another_etag() {
    let site = Site::new();
    pin_mtime(&site, "F", 1000);
    let server = site.serve(&[]);
    let old = server.get("/F", &[]);
    server.replace("F", "abcdefghij");
    pin_mtime(&server, "F", 1000);
    assert_eq!(
        server.get("/F", &[&old.echo("etag", "If-None-Match")]).outcome(),
        (200, &b"abcdefghij"[..])
    );
}

#[test]
fn an_mtime_in_the_future_is_not_sent() {
    let site = Site::new();
    pin_mtime(&site, "F", 4_000_000_000_000);
    let reply = site.serve(&[]).get("/F", &[]);
    let time = |name| httpdate::parse_http_date(reply.field(name).unwrap()).unwrap();
    assert!(time("last-modified") <= time("date"));
}

#[test]
fn a_sibling_is_sent_with_its_own_length_and_etag_and_the_files_type() {
    let site = Site::new();
    site.write("a.js", "plain text");
    let packed = |coding| {
        pack(
            match coding {
                "gzip" => "gz",
                other => other,
            },
            "plain text",
        )
    };
    for (name, coding) in [("a.js.br", "br"), ("a.js.zst", "zstd"), ("a.js.gz", "gzip")] {
        site.write(name, packed(coding));
    }
    let server = site.serve(&[]);
    let plain = server.get("/a.js", &[]);
    assert_eq!((plain.text().as_str(), plain.field("content-encoding")), ("plain text", None));
    let unchanged = server.get("/a.js", &[&plain.echo("etag", "If-None-Match")]);
    assert_eq!(
        (unchanged.status, unchanged.field("vary"), plain.field("vary")),
        (304, Some("Accept-Encoding"), Some("Accept-Encoding"))
    );
    for (accepted, coding) in [
        ("gzip, br", "br"),
        ("GZIP, zstd", "zstd"),
        ("br;q=0.2, gzip; q=0.9", "gzip"),
        ("*, br;q=0", "zstd"),
    ] {
        let field = format!("Accept-Encoding: {accepted}");
        let (reply, head) =
            (server.get("/a.js", &[&field]), server.connect().ask("HEAD", "/a.js", &[&field], b""));
        assert_eq!((&reply.body, reply.field("content-encoding")), (&packed(coding), Some(coding)));
        assert_eq!(reply.field("content-type"), Some("text/javascript; charset=utf-8"));
        assert_ne!(reply.field("etag"), plain.field("etag"));
        assert_eq!(head.fields[1..], reply.fields[1..]);
    }
    assert_eq!(server.get("/a.js", &["Accept-Encoding: gzip;q=0, deflate"]).text(), "plain text");

    // Siblings that were made from an earlier version are passed over.
    server.write("a.js", "edited");
    assert_eq!(server.get("/a.js", &["Accept-Encoding: br"]).text(), "edited");
    server.write("a.js.br", pack("br", "edited"));
    assert_eq!(server.get("/a.js", &["Accept-Encoding: br"]).body, pack("br", "edited"));
}

#[test]
fn types_follow_the_extension_in_any_case() {
    let server = Site::new().serve(&[]);
    for (name, kind) in [
        ("x.xml.gz", "application/gzip"),
        ("A.JPG", "image/jpeg"),
        ("m.wasm", "application/wasm"),
        ("m.mjs", "text/javascript; charset=utf-8"),
        ("a.css/x", "application/octet-stream"),
    ] {
        server.write(name, "x");
        let reply = server.get(&format!("/{name}"), &["Accept-Encoding: gzip"]);
        assert_eq!(
            (reply.field("content-type"), reply.field("content-encoding")),
            (Some(kind), None)
        );
    }
}

#[test]
fn text_is_compressed_once_and_again_when_it_changes() {
    use std::io::Read;
    let server = Site::new().serve(&["--compress"]);
    for (version, lines) in [("first", 100), ("second", 20_000)] {
        let text = format!("the {version} version\n").repeat(lines);
        server.replace("a.txt", &text);
        let mut decoded = [String::new(), String::new()];
        let [gzip, br] = ["gzip", "gzip, br"]
            .map(|list| server.get("/a.txt", &[&format!("Accept-Encoding: {list}")]));
        flate2::read::GzDecoder::new(&gzip.body[..]).read_to_string(&mut decoded[0]).unwrap();
        brotli::Decompressor::new(&br.body[..], 4096).read_to_string(&mut decoded[1]).unwrap();
        assert!(decoded.iter().all(|decoded| *decoded == text) && br.body.len() < text.len() / 10);
        assert_eq!(
            (br.field("content-encoding"), br.field("vary")),
            (Some("br"), Some("Accept-Encoding"))
        );

        let jobs = server.metric("jobs_total");
        assert_eq!(
            server
                .get("/a.txt", &["Accept-Encoding: br", &br.echo("etag", "If-None-Match")])
                .status,
            304
        );
        assert_eq!(server.get("/a.txt", &["Accept-Encoding: gzip"]).body, gzip.body);
        assert_eq!(server.metric("jobs_total"), jobs);
        assert_eq!(server.get("/a.txt", &[]).text(), text);
    }
}
