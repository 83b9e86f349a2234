//! Following a file that another program writes.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;

use pagepass_testkit::{Signal, age, assert_same, bytes};

use super::{Ending, Viewer, append, serve};
use crate::support::{Client, F, Site};

#[test]
fn a_file_is_followed_from_its_start_an_offset_or_its_end() {
    let server = serve(&[]);
    let starts = [("", 0), ("=start", 0), ("=4", 4), ("=10", 10), ("=END", 10), ("=-3", 7)];
    let viewers =
        starts.map(|(value, at)| (Viewer::new(&server, &format!("/F?follow{value}"), &[]), at));
    append(&server, "F", "abc");
    for (mut viewer, offset) in viewers {
        assert_eq!((viewer.head.status, viewer.offset()), (200, offset));
        assert_eq!(viewer.head.field("cache-control"), Some("no-store"));
        viewer.expect(&F[offset..]).expect("abc");
    }
    for (path, status) in [("/F?follow=14", 416), ("/F?follow=x", 400), ("/no?follow", 404)] {
        assert_eq!(server.get(path, &[]).status, status, "{path}");
    }
    assert_eq!(server.get("/F", &[]).body, b"0123456789abc");
    assert_eq!(Site::new().serve(&[]).get("/F?follow", &[]).outcome(), (200, F));
}

#[test]
fn the_open_ranges_of_rfc_8673_follow() {
    let server = serve(&[]);
    let so_far = server.connect().ask("HEAD", "/F?follow", &["Range: bytes=0-"], b"");
    assert_eq!((so_far.status, so_far.field("content-range")), (206, Some("bytes 0-9/*")));
    let mut open = Viewer::new(&server, "/F", &["Range: bytes=8-9007199254740991"]);
    assert_eq!(open.head.status, 206);
    assert_eq!(open.head.field("content-range"), Some("bytes 8-9007199254740991/*"));
    let mut closed = Viewer::new(&server, "/F?follow", &["Range: bytes=8-11"]);
    let mut resumed = Viewer::new(&server, "/F?follow", &["Range: bytes=10-"]);
    append(&server, "F", "abc");
    open.expect("89abc");
    closed.expect("89ab").ends(Ending::Whole);
    resumed.expect("abc");
    assert_eq!(server.get("/F?follow", &["Range: bytes=1-2"]).outcome(), (206, &b"12"[..]));
    // A download tool's way to say "the rest" must not wait.
    assert_eq!(server.get("/F", &["Range: bytes=10-9223372036854775807"]).body, b"abc");
}

#[test]
fn a_rotation_ends_the_response_after_the_old_files_last_bytes() {
    let server = serve(&[]);
    let mut viewer = Viewer::new(&server, "/F?follow", &[]);
    fs::rename(server.path("F"), server.path("F.1")).unwrap();
    server.write("F", F);
    append(&server, "F.1", "late");
    viewer.expect(F).expect("late").ends(Ending::Whole);
    let tag = viewer.head.echo("etag", "If-Match");
    assert_eq!(server.get("/F?follow=10", &[&tag]).status, 412);
    Viewer::new(&server, "/F.1?follow=10", &[&tag]).expect("late");
    let tag = viewer.head.echo("etag", "If-Range");
    let mut again = Viewer::new(&server, "/F?follow", &[&tag, "Range: bytes=4-"]);
    assert_eq!(again.expect(F).head.status, 200);
}

#[test]
fn a_reader_resumes_after_the_server_is_killed_unless_the_file_was_truncated() {
    let server = serve(&[]);
    server.write("G", F);
    let mut viewers = ["/F?follow", "/G?follow"].map(|path| Viewer::new(&server, path, &[]));
    viewers.iter_mut().for_each(|viewer| _ = viewer.expect(F));
    drop(server.daemon);
    viewers.iter_mut().for_each(|viewer| viewer.ends(Ending::Cut));
    append(&server.site, "F", "more");
    server.site.write("G", "another file, and longer");
    let server = server.site.serve(&["--live"]);
    let [kept, lost] = viewers.map(|viewer| viewer.head.echo("etag", "If-Match"));
    Viewer::new(&server, "/F?follow=10", &[&kept]).expect("more");
    assert_eq!(server.get("/G?follow=10", &[&lost]).status, 412);
}

#[test]
fn the_tag_of_a_file_that_was_empty_still_tells_of_a_truncation() {
    let server = serve(&[]);
    server.write("log", "");
    let mut viewer = Viewer::new(&server, "/log?follow", &[]);
    append(&server, "log", "one\n");
    let tag = viewer.expect("one\n").head.echo("etag", "If-Match");
    drop(viewer);
    append(&server, "log", "two\n");
    Viewer::new(&server, "/log?follow=4", &[&tag]).expect("two\n");
    server.write("log", "uno\ndos\ntres\n");
    assert_eq!(server.get("/log?follow=4", &[&tag]).status, 412);
}

#[test]
fn no_change_but_an_append_gets_a_wrong_byte_to_a_reader() {
    const LEN: u64 = 4 << 20;
    let changes: [fn(&fs::File); 5] = [
        |file| file.set_len(LEN / 2 + 100).unwrap(),
        |file| file.set_len(100).and_then(|()| file.set_len(2 * LEN)).unwrap(),
        // As after copytruncate, from a writer without O_APPEND.
        |file| file.set_len(0).and_then(|()| file.write_all_at(b"line\n", LEN)).unwrap(),
        |file| file.write_all_at(&bytes(2, 5 << 20), 0).unwrap(),
        |file| file.write_all_at(&[0; 9000], LEN / 2).unwrap(),
    ];
    let (server, old) = (serve(&[]), bytes(1, LEN as usize));
    for (index, change) in changes.into_iter().enumerate() {
        let (name, path) = (index.to_string(), format!("/{index}?follow"));
        server.write(&name, &old);
        age(&server.path(&name));
        let mut slow = Viewer::on(Client::narrow(server.address), &path, &[]);
        let mut quick = Viewer::new(&server, &path, &[]);
        quick.expect(&old);
        change(&OpenOptions::new().write(true).open(server.path(&name)).unwrap());
        quick.ends(Ending::Cut);
        let (got, ending) = slow.rest();
        assert_eq!(ending, Ending::Cut, "{index}");
        assert_same(&got, &old[..got.len()]);
        assert_eq!(server.get(&path, &[&slow.head.echo("etag", "If-Match")]).status, 412);
    }
}

#[test]
fn touch_cuts_no_reader_and_hides_no_overwrite() {
    let server = serve(&[]);
    let mut viewer = Viewer::new(&server, "/F?follow", &[]);
    append(&server, "F", bytes(1, 20_000));
    viewer.expect(F).expect(bytes(1, 20_000));
    let touch = || pagepass_testkit::run(std::process::Command::new("touch").arg(server.path("F")));
    // Each new reader makes the server look at the file.
    for _ in 0..2 {
        Viewer::new(&server, "/F?follow=end", &[]);
        touch();
    }
    Viewer::new(&server, "/F?follow=end", &[]);
    append(&server, "F", "more");
    viewer.expect("more");

    server.daemon.freeze();
    let file = OpenOptions::new().write(true).open(server.path("F")).unwrap();
    file.write_all_at(b"other", 10_000).unwrap();
    touch();
    server.daemon.signal(Signal::CONT);
    viewer.ends(Ending::Cut);
}

#[test]
fn appends_of_every_size_arrive_in_order() {
    let (server, all) = (serve(&["--workers", "2"]), bytes(3, 3 << 20));
    server.write("log", "");
    let viewers = [(); 3].map(|()| Viewer::new(&server, "/log?follow", &[]));
    std::thread::scope(|scope| {
        for mut viewer in viewers {
            let all = &all;
            scope.spawn(move || _ = viewer.expect(all));
        }
        let (mut rng, mut rest) = (fastrand::Rng::with_seed(20), &all[..]);
        while !rest.is_empty() {
            let len = (1 << rng.u32(..20)).min(rest.len());
            append(&server, "log", rest.split_off(..len).unwrap());
            std::thread::sleep(std::time::Duration::from_micros(rng.u64(..3000)));
        }
    });
}
