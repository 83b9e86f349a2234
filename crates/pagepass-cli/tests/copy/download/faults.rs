//! Whatever the server does, the file is right or it is not there.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use pagepass_testkit::{assert_same, bytes};

use super::Folder;
use super::mock::{Mock, Request, cut, partial, redirect, response};

const LEN: usize = 2 << 20;

/// Downloads from a server that has `bytes(1, LEN)`, and returns what the server was asked.
#[track_caller]
fn survives(answer: impl Fn(&Request, &[u8]) -> Vec<u8> + Send + Sync + 'static) -> Vec<Request> {
    let (folder, content) = (Folder::new(), bytes(1, LEN));
    let mock = Mock::new(move |request| answer(request, &content));
    folder.download(&[&mock.url("/f"), ".", "--jobs=1"]);
    assert_same(&folder.read("f"), &bytes(1, LEN));
    assert_eq!(folder.names(), ["f"]);
    mock.requests()
}

#[test]
fn a_cut_connection_goes_on_from_its_last_byte_with_if_range() {
    // More cuts than retries, since each one makes progress.
    let requests = survives(|request, content| cut(request.answer(content, "a"), 300_000));
    assert_eq!(requests.len(), 7);
    assert!(requests[1..].iter().all(|request| request.field("If-Range") == Some("\"a\"")));
}

#[test]
fn a_file_that_changes_is_never_mixed_even_if_the_server_ignores_if_range() {
    for honours_if_range in [true, false] {
        survives(move |request, new| match (request.number, request.range(LEN)) {
            (0, _) => cut(request.answer(&bytes(2, LEN), "old"), LEN / 2),
            (_, Some((first, last))) if !honours_if_range => {
                partial(new, first, last, "ETag: \"new\"\r\n")
            }
            _ => request.answer(new, "new"),
        });
    }
}

#[test]
fn a_date_stands_in_for_a_tag_but_a_weak_tag_or_a_fresh_date_does_not() {
    let date = "Sun, 06 Nov 1994 08:49:37 GMT";
    for (fields, resumes) in [
        (format!("Last-Modified: {date}\r\nDate: Mon, 07 Nov 1994 08:49:37 GMT\r\n"), true),
        (format!("Last-Modified: {date}\r\nDate: {date}\r\n"), false),
        ("ETag: W/\"a\"\r\n".to_owned(), false),
        (
            format!(
                "ETag: W/\"a\"\r\nLast-Modified: {date}\r\nDate: Mon, 07 Nov 1994 08:49:37 GMT\r\n"
            ),
            true,
        ),
    ] {
        let sends_date = resumes && !fields.contains("ETag");
        let requests = survives(move |request, content| {
            let (first, last) = request.range(LEN).unwrap();
            cut(partial(content, first, last, &fields), LEN / 2 + request.number * LEN)
        });
        assert_eq!(requests[1].field("If-Range"), sends_date.then_some(date));
        assert_eq!(requests[1].field("Range") != Some("bytes=0-"), resumes);
    }
}

#[test]
fn a_server_without_ranges_gets_one_stream_and_a_new_start() {
    for fields in ["", "ETag: \"a\"\r\nAccept-Ranges: bytes\r\n"] {
        survives(move |request, content| {
            cut(response("200 OK", fields, content), LEN / 2 + request.number * LEN)
        });
    }
}

#[test]
fn wrong_short_and_refused_ranges_are_worked_around() {
    let tag = "ETag: \"a\"\r\n";
    survives(move |request, content| match request.range(LEN) {
        Some((first, last)) => partial(content, first, last.min(first + 500_000), tag),
        None => unreachable!("short ranges are enough"),
    });
    survives(move |request, content| match request.range(LEN) {
        Some((first, last)) => cut(partial(content, first.saturating_sub(7), last, tag), LEN / 2),
        None => response("200 OK", tag, content),
    });
    survives(|request, content| match request.range(LEN) {
        Some(_) => response("416 Range Not Satisfiable", "", b""),
        None => response("200 OK", "", content),
    });
    survives(|request, content| match request.range(LEN) {
        Some(_) => response("403 Forbidden", "", b""),
        None => response("200 OK", "", content),
    });
    // Servers behind one name, each with a tag of its own.
    survives(|request, content| match request.range(LEN) {
        Some(_) => cut(request.answer(content, &request.number.to_string()), LEN / 2),
        None => response("200 OK", "", content),
    });
}

#[test]
fn chunked_and_unframed_bodies_arrive_after_interim_responses() {
    survives(|_, content| {
        let mut out = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: Chunked\r\n\r\n".to_vec();
        let (small, large) = content.split_at(1000);
        for chunk in small.chunks(7).chain(large.chunks(300_000)) {
            out.extend([format!("{:X};x=y\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        [&out, &b"0\r\nTrailer: x\r\n\r\n"[..]].concat()
    });
    survives(|_, content| {
        let head = "HTTP/1.1  200 OK\r\nno colon\r\nTransfer-Encoding : chunked\r\n\r\n";
        [format!("{head}{LEN:x}  \r\n").as_bytes(), content, b"\n0 \n\n"].concat()
    });
    survives(|_, content| [b"HTTP/1.0 200 OK\r\n\r\n", content].concat());
}

#[test]
fn a_busy_server_is_asked_again_when_it_says() {
    let start = Instant::now();
    survives(|request, content| match request.number {
        0 => response("503 Service Unavailable", "Retry-After: 1\r\n", b"busy"),
        _ => request.answer(content, "a"),
    });
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn an_expired_redirect_is_followed_anew() {
    survives(|request, content| match (request.target(), request.number) {
        ("/f", number) => redirect(&format!("/signed?n={number}")),
        ("/signed?n=0", 1) => cut(request.answer(content, "a"), LEN / 2),
        ("/signed?n=0", _) => response("403 Forbidden", "", b""),
        _ => request.answer(content, "a"),
    });
}

#[test]
fn a_silent_server_is_left_and_asked_again() {
    for method in ["splice", "read-write"] {
        let folder = Folder::new();
        let mock = Mock::with_socket(|request, mut socket| {
            let answer = cut(request.answer(&bytes(1, LEN), "a"), LEN / 2 + request.number * LEN);
            let _ = socket.write_all(&answer).and_then(|()| socket.read(&mut [0]));
        });
        folder.download(&[
            &mock.url("/f"),
            ".",
            "--stall-timeout=300ms",
            "--method",
            method,
            "-j1",
        ]);
        assert_same(&folder.read("f"), &bytes(1, LEN));
    }
}

#[test]
fn a_failure_is_named_and_leaves_the_old_file() {
    let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (answer, expected) in [
        (response("404 Not Found", "", b"gone"), "answered 404 Not Found"),
        (response("401 Unauthorized", "", b""), "--header"),
        (response("500 Oops", "", b""), "answered 500 Oops"),
        (cut(response("200 OK", "", &[7; 99]), 80), "closed the connection early"),
        (format!("{chunked}5\r\nhello\r\n").into(), "closed the connection early"),
        (format!("{chunked}zz\r\n").into(), "chunked encoding is malformed"),
        (response("200 OK", "Content-Length: 3\r\n", b"four"), "Content-Length"),
        (partial(b"0123456789", 2, 5, ""), "only a part"),
        (b"SSH-2.0-OpenSSH\r\n".into(), "not HTTP"),
        (redirect("/f"), "more than 20 times"),
        (redirect("ftp://localhost/f"), "not http or https"),
    ] {
        let (folder, mock) = (Folder::new(), Mock::new(move |_| answer.clone()));
        std::fs::write(folder.path("f"), "old").unwrap();
        folder.fails(1, &[&mock.url("/f"), ".", "--retries=0"], expected);
        assert_eq!((folder.read("f"), folder.names().len()), (b"old".to_vec(), 1), "{expected}");
    }
}

#[test]
fn the_next_run_resumes_only_the_same_edition() {
    for (tag, seed) in [("a", 1), ("b", 2)] {
        let folder = Folder::new();
        let mock = Mock::new(move |request| match request.number {
            0 => cut(request.answer(&bytes(1, LEN), "a"), LEN / 2),
            _ => request.answer(&bytes(seed, LEN), tag),
        });
        folder.fails(1, &[&mock.url("/f"), ".", "--retries=0"], "closed the connection early");
        assert!(!folder.path("f").exists());
        let resumed = folder.download(&[&mock.url("/f"), "."])["resumed_bytes"].as_u64().unwrap();
        assert_eq!(resumed > LEN as u64 / 2 - 200, tag == "a", "{resumed}");
        assert_same(&folder.read("f"), &bytes(seed, LEN));
        assert_eq!(folder.names(), ["f"]);
    }
}

#[test]
fn a_pipe_resumes_in_order_but_never_starts_again() {
    let mock = Mock::new(|request| match request.target() {
        "/ranges" => cut(request.answer(&bytes(1, LEN), "a"), LEN / 3),
        _ => cut(response("200 OK", "", &bytes(1, LEN)), LEN / 3),
    });
    let piped = |path| Folder::new().command(&[&mock.url(path), "/dev/stdout"]).output().unwrap();
    let resumed = piped("/ranges");
    assert!(resumed.status.success(), "{}", String::from_utf8_lossy(&resumed.stderr));
    assert_same(&resumed.stdout, &bytes(1, LEN));
    let broken = piped("/whole");
    assert!(!broken.status.success() && bytes(1, LEN).starts_with(&broken.stdout));
}

#[test]
fn a_file_too_large_for_the_disk_is_refused_before_it_is_fetched() {
    let mock =
        Mock::new(|_| b"HTTP/1.1 200 OK\r\nContent-Length: 4000000000000000000\r\n\r\n".into());
    let folder = Folder::new();
    folder.fails(1, &[&mock.url("/f"), "."], "cannot write");
    assert_eq!((folder.names().len(), mock.requests().len()), (0, 1));
}
