//! Uploads that are large enough to be written around the page cache.

use std::fs::{self, File};
use std::net::Shutdown;

use pagepass::internal::page_cache::is_cached;
use pagepass_testkit::{assert_same, bytes, eventually, skip};

use crate::support::{Mount, Site};
use crate::uploads::{BEARER, half_put, put, received_by, writable};

const LEN: usize = (21 << 20) + 777;

/// Whether the site is on ext4 or XFS.
fn writes_directly(site: &Site) -> bool {
    [0xef53, 0x5846_5342].contains(&rustix::fs::statfs(site.path("")).unwrap().f_type)
}

#[test]
fn they_arrive_whole_and_stay_out_of_the_cache_with_or_without_a_length() {
    let (server, content) = (writable(Site::new(), &[]), bytes(1, LEN));
    if !writes_directly(&server) {
        skip!("the temporary folder is on neither ext4 nor XFS");
    }
    let sum = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &content);
    let sum = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, sum);
    let digest = format!("Repr-Digest: sha-256=:{sum}:");
    assert_eq!(put(&server, "/checked", &[&digest], &content).status, 201);
    assert_eq!(put(&server, "/sized", &[], &content).status, 201);
    assert_eq!(received_by(&server, "splice"), 0);

    let mut client = server.connect();
    client.begin("PUT", "/chunked", &[BEARER, "Transfer-Encoding: chunked"]);
    for chunk in content.chunks(100_003).chain([&[][..]]) {
        client.send([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    assert_eq!(client.reply().status, 201);
    for name in ["sized", "chunked"] {
        assert_eq!(is_cached(File::open(server.path(name)).unwrap(), 20 << 20, 4096), Some(false));
    }
    for name in ["/checked", "/sized", "/chunked"] {
        assert_same(&server.get(name, &[]).body, &content);
    }
}

#[test]
fn a_part_that_is_cut_keeps_every_byte_and_resumes_at_an_odd_offset() {
    let (server, content, cut) = (writable(Site::new(), &[]), bytes(2, LEN), (4 << 20) + 12_345);
    let range = |from| format!("Content-Range: bytes {from}-{}/{LEN}", LEN - 1);
    let mut client = half_put(&server, "/big?upload=1", &[&range(0)], LEN, &content[..cut]);
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.reply().status, 400);
    eventually("the server holds what arrived", || {
        let asked = put(&server, "/big?upload=1", &[&format!("Content-Range: bytes */{LEN}")], b"");
        asked.field("upload-offset") == Some(&cut.to_string())
    });
    assert_eq!(put(&server, "/big?upload=1", &[&range(cut)], &content[cut..]).status, 201);
    assert_same(&fs::read(server.path("big")).unwrap(), &content);
}

#[test]
fn on_another_file_system_they_are_spliced() {
    let site = Site::new();
    let Some(_mount) = Mount::new(&["mount", "-t", "tmpfs", "none"], &site.path("d")) else {
        skip!("cannot mount tmpfs")
    };
    let (server, content) = (writable(site, &[]), bytes(3, LEN));
    assert_eq!(put(&server, "/d/big", &[], &content).status, 201);
    assert!(received_by(&server, "splice") > 20 << 20);
    assert_same(&fs::read(server.path("d/big")).unwrap(), &content);
}
