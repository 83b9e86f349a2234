//! A name gives its own bytes, whatever lies beside it and however it is compressed.

use std::io::Write;
use std::process::Command;

use pagepass_testkit::{age, assert_same, bytes, need, run};

use crate::support::{Server, Site};
use crate::uploads::{put, writable};

const GZIP: &str = "Accept-Encoding: gzip";

/// `content` in the coding that has this suffix.
pub fn pack(suffix: &str, content: impl AsRef<[u8]>) -> Vec<u8> {
    let content = content.as_ref();
    match suffix {
        "gz" => {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(content).unwrap();
            encoder.finish().unwrap()
        }
        "br" => {
            let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 1, 22);
            encoder.write_all(content).unwrap();
            encoder.into_inner()
        }
        _ => zstd::encode_all(content, 1).unwrap(),
    }
}

fn coding(server: &Server, path: &str, fields: &[&str]) -> Option<String> {
    server.get(path, fields).field("content-encoding").map(Into::into)
}

#[test]
fn a_sibling_is_sent_only_if_it_decodes_to_its_file() {
    let (server, large) = (Site::new().serve(&[]), bytes(1, 300_000));
    for (suffix, name) in [("gz", "gzip"), ("br", "br"), ("zst", "zstd")] {
        let (sibling, field) = (format!("f.{suffix}"), format!("Accept-Encoding: {name}"));
        for content in [&b"some text"[..], &large] {
            let whole = pack(suffix, content);
            server.replace("f", content);
            let mut edited = content.to_vec();
            *edited.last_mut().unwrap() ^= 1;
            let longer = [content, b"!"].concat();
            let false_ones = [&edited[..], &content[1..], &content[..content.len() - 1], &longer]
                .map(|other| pack(suffix, other));
            for false_one in false_ones.iter().map(Vec::as_slice).chain([
                &whole[..whole.len() / 2],
                content,
                b"",
            ]) {
                server.replace(&sibling, false_one);
                let reply = server.get("/f", &[&field]);
                assert_eq!(reply.field("content-encoding"), None);
                assert_same(&reply.body, content);
            }
            server.replace(&sibling, &whole);
            assert_same(&server.get("/f", &[&field]).body, &whole);
            // An edit within the same second, to the same size.
            server.write("f", &edited);
            assert_same(&server.get("/f", &[&field]).body, &edited);
        }
    }
}

#[test]
fn what_the_usual_tools_make_is_accepted_and_checked_once() {
    need!("gzip", "brotli", "zstd");
    let site = Site::new();
    site.write("a.js", "let text;\n".repeat(50_000));
    age(&site.path("a.js"));
    for tool in ["gzip -9k", "brotli -k", "zstd -19q"] {
        run(Command::new("sh").args(["-c", &format!("{tool} a.js")]).current_dir(site.path("")));
    }
    let server = site.serve(&[]);
    let fetch_all = || {
        for name in ["gzip", "br", "zstd"] {
            assert_eq!(
                coding(&server, "/a.js", &[&format!("Accept-Encoding: {name}")]).as_deref(),
                Some(name)
            );
        }
        server.metric("jobs_total")
    };
    let jobs = fetch_all();
    assert!(jobs >= 3);
    assert_eq!(fetch_all(), jobs);
    // What browsers refuse or disagree about: a window of 16 MiB, and a second frame.
    for script in ["cat a.js | zstd --long=24", "zstd <a.js; zstd </dev/null"] {
        let packed = run(Command::new("sh").args(["-c", script]).current_dir(server.path("")));
        server.replace("a.js.zst", &packed.stdout);
        assert_eq!(coding(&server, "/a.js", &["Accept-Encoding: zstd"]), None);
    }
    server.write("a.js.br", "not Brotli");
    assert_eq!(coding(&server, "/a.js", &["Accept-Encoding: br, gzip"]).as_deref(), Some("gzip"));
}

#[test]
fn a_range_is_of_the_plain_bytes_and_never_joins_a_compressed_start() {
    let (site, text) = (Site::new(), "1,2,3\n".repeat(1000));
    [
        ("data.csv", text.clone().into()),
        ("data.csv.gz", pack("gz", &text)),
        ("live.csv", text.clone().into()),
    ]
    .into_iter()
    .for_each(|(name, content): (_, Vec<u8>)| {
        site.write(name, content);
        age(&site.path(name));
    });
    let server = site.serve(&["--compress"]);
    for path in ["/data.csv", "/live.csv"] {
        let (coded, plain) = (server.get(path, &[GZIP]), server.get(path, &[]));
        assert_eq!(coded.field("content-encoding"), Some("gzip"));
        let range = |fields: &[&str]| server.get(path, &[&["Range: bytes=6-10"], fields].concat());
        assert_eq!(range(&[GZIP]).outcome(), (206, &b"1,2,3"[..]));
        assert_eq!(range(&[GZIP, &plain.echo("etag", "If-Range")]).status, 206);
        for validator in ["etag", "last-modified"] {
            for accepted in [GZIP, "Accept-Encoding: identity"] {
                assert_eq!(
                    range(&[accepted, &coded.echo(validator, "If-Range")]).outcome(),
                    (200, text.as_bytes())
                );
            }
        }
    }
}

#[test]
fn the_etag_of_a_compressed_form_names_the_version_in_a_put() {
    let (server, text) = (writable(Site::new(), &["--compress"]), "text ".repeat(1000));
    server.write("b.txt.gz", pack("gz", &text));
    for name in ["a.txt", "b.txt"] {
        server.write(name, &text);
        let path = format!("/{name}");
        let reply = server.get(&path, &[GZIP]);
        assert_eq!(reply.field("content-encoding"), Some("gzip"));
        let condition = reply.echo("etag", "If-Match");
        assert_eq!(
            [b"one", b"two"].map(|body| put(&server, &path, &[&condition], body).status),
            [204, 412]
        );
    }
}

#[test]
fn an_app_page_that_depends_on_accept_says_so() {
    let site = Site::new();
    site.write("index.html", "app");
    let server = site.serve(&["--spa"]);
    for (accept, status) in [("Accept: text/html", 200), ("Accept: */*", 404)] {
        let reply = server.get("/missing.js", &[accept]);
        assert_eq!((reply.status, reply.field("vary")), (status, Some("Accept")));
    }
}
