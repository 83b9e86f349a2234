//! What object stores, model hubs, GitHub and mirror redirectors do.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use pagepass_testkit::{assert_same, bytes};

use super::Folder;
use super::mock::{Mock, cut, partial, redirect, response};

const MIB: usize = 1 << 20;

/// Sends 128 KiB at a time, with a pause before each.
fn trickle(mut socket: TcpStream, answer: &[u8], millis: u64) {
    let _ = answer.chunks(128 << 10).try_for_each(|chunk| {
        std::thread::sleep(Duration::from_millis(millis));
        socket.write_all(chunk)
    });
}

fn checksum(content: &[u8]) -> String {
    format!("--checksum=blake3:{}", blake3::hash(content))
}

/// The link works for this many requests. `answer` gives the pause of each, and where it breaks.
fn signed_link(uses: usize, answer: fn(usize) -> (u64, usize)) {
    let (folder, content) = (Folder::new(), bytes(1, 12 * MIB));
    let mock = Mock::with_socket(move |request, socket| match request.number {
        number if number < uses => {
            let (millis, len) = answer(number);
            trickle(socket, &cut(request.answer(&content, "a"), len), millis);
        }
        _ => trickle(socket, &response("403 Forbidden", "", b"Request has expired"), 150),
    });
    let totals = folder.download(&[&mock.url("/f?X-Amz-Signature=1"), "."]);
    assert_same(&folder.read("f"), &bytes(1, 12 * MIB));
    assert_eq!(totals["bytes"], 12 * MIB);
    assert!(mock.requests().len() > uses, "nothing was refused");
}

#[test]
fn a_link_that_works_once_is_read_to_its_end() {
    signed_link(1, |_| (16, usize::MAX));
}

#[test]
fn a_link_that_expires_under_ranges_of_unequal_speed_is_finished() {
    signed_link(2, |number| ([20, 0][number], usize::MAX));
}

#[test]
fn the_first_response_makes_up_for_a_later_one_that_breaks() {
    signed_link(2, |number| [(16, usize::MAX), (150, MIB)][number]);
}

#[test]
fn a_new_link_that_works_once_resumes_under_a_checksum() {
    let (folder, content) = (Folder::new(), bytes(2, 2 * MIB));
    let checksum = checksum(&content);
    let mock = Mock::new(move |request| match request.number {
        0 => cut(request.answer(&content, "a"), MIB),
        1 => request.answer(&content, "a"),
        _ => response("403 Forbidden", "", b""),
    });
    folder.fails(1, &[&mock.url("/f?key=1"), ".", &checksum, "--retries=0"], "closed");
    let totals = folder.download(&[&mock.url("/f?key=2"), ".", &checksum]);
    assert!(totals["resumed_bytes"].as_u64() > Some(MIB as u64 - 200));
}

/// A redirector whose first mirror breaks off, and whose second does not. Each has a seed.
fn mirrors(seeds: [u64; 2]) -> Mock {
    let first = Mock::new(move |request| match request.number {
        0 => cut(request.answer(&bytes(seeds[0], 2 * MIB), "first"), MIB),
        _ => response("404 Not Found", "", b""),
    });
    let second = Mock::new(move |request| request.answer(&bytes(seeds[1], 2 * MIB), "second"));
    Mock::new(move |request| redirect(&[&first, &second][request.number.min(1)].url("/f")))
}

#[test]
fn mirrors_with_other_tags_are_joined_only_under_a_checksum() {
    let content = bytes(3, 2 * MIB);
    let (checksum, len) = (checksum(&content), content.len() as u64);
    // In one run.
    for (seeds, flag, is_joined) in
        [([3, 3], &*checksum, true), ([4, 3], &checksum, false), ([4, 3], "-q", false)]
    {
        let folder = Folder::new();
        let totals = folder.download(&[&mirrors(seeds).url("/f"), ".", flag]);
        assert_same(&folder.read("f"), &content);
        assert_eq!(totals["bytes"] == len, is_joined, "{totals}");
    }
    // In two.
    for (seeds, is_joined) in [([3, 3], true), ([4, 3], false)] {
        let (folder, url) = (Folder::new(), mirrors(seeds).url("/f"));
        folder.fails(1, &[&url, ".", &checksum, "--retries=0"], "closed");
        let totals = folder.download(&[&url, ".", &checksum]);
        assert_same(&folder.read("f"), &content);
        assert_eq!(totals["bytes"].as_u64() < Some(len), is_joined, "{totals}");
    }
}

#[test]
fn a_redirect_keeps_the_password_and_its_cookies_stay_in_their_chain() {
    let mock = Mock::new(|request| {
        let here = request.field("Host").unwrap();
        match (request.target(), request.field("Authorization"), request.field("Cookie")) {
            (_, None, _) => response("401 Unauthorized", "", b""),
            ("/f", ..) => {
                let fields =
                    format!("Set-Cookie: key=1; HttpOnly\r\nLocation: http://{here}/real\r\n");
                response("302 Found", &fields, b"")
            }
            ("/real", _, Some("own=2; key=1")) => {
                cut(request.answer(&bytes(5, 2 * MIB), "a"), 3 * MIB / 2)
            }
            ("/g", _, Some("own=2")) => response("200 OK", "", b"g"),
            _ => response("403 Forbidden", "", b""),
        }
    });
    let (folder, url) = (Folder::new(), |name| format!("http://me:pw@{}/{name}", mock.address));
    folder.download(&[&url("f"), &url("g"), ".", "--header=Cookie: own=2"]);
    assert_same(&folder.read("f"), &bytes(5, 2 * MIB));
    assert_eq!(mock.requests().len(), 4);
}

#[test]
fn each_way_to_say_slow_down_is_waited_for() {
    let date = "Date: Sun, 09 Sep 2001 01:46:40 GMT\r\n";
    let answers = [
        ("429 Too Many Requests", "RateLimit: \"day\";r=9;t=200, \"api\";r=0;t=1\r\n".into()),
        ("429 Too Many Requests", "RateLimit-Reset: 1\r\n".into()),
        (
            "403 Forbidden",
            format!("{date}X-RateLimit-Remaining: 0\r\nX-RateLimit-Reset: 1000000001\r\n"),
        ),
        ("503 Slow Down", format!("{date}Retry-After: Sun, 09 Sep 2001 01:46:41 GMT\r\n")),
    ];
    std::thread::scope(|scope| {
        // The first request of all, and one for the rest of a file, behind a redirect.
        for ((status, fields), refused) in
            answers.iter().flat_map(|a| [(a.clone(), 1), (a.clone(), 2)])
        {
            scope.spawn(move || {
                let (refused_at, was_hasty) =
                    (std::sync::OnceLock::new(), Arc::new(AtomicBool::new(false)));
                let seen = Arc::clone(&was_hasty);
                let mock = Mock::new(move |request| {
                    let is_hasty = |at: &Instant| at.elapsed() < Duration::from_secs(1);
                    seen.fetch_or(refused_at.get().is_some_and(is_hasty), SeqCst);
                    match (request.target(), request.number) {
                        (_, number) if number == refused => {
                            refused_at.get_or_init(Instant::now);
                            response(status, &fields, b"")
                        }
                        ("/f", _) => redirect("/real"),
                        _ => cut(request.answer(&bytes(6, 2 * MIB), "a"), 3 * MIB / 2),
                    }
                });
                let (folder, start) = (Folder::new(), Instant::now());
                folder.download(&[&mock.url("/f"), "."]);
                assert!(!was_hasty.load(SeqCst) && start.elapsed().as_secs() < 200, "{status}");
                assert_same(&folder.read("f"), &bytes(6, 2 * MIB));
            });
        }
    });
}

#[test]
fn a_busy_proxy_is_asked_again_when_it_says() {
    let proxy = Mock::new(|request| match request.number {
        0 => response("503 Service Unavailable", "Retry-After: 1\r\n", b""),
        _ => response("407 Proxy Authentication Required", "", b""),
    });
    let (folder, start) = (Folder::new(), Instant::now());
    let mut command = folder.command(&["https://files.test/f", "."]);
    crate::scene::fails(command.env("https_proxy", proxy.url("")), 1, "the proxy answered 407");
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_eq!(proxy.requests().len(), 2);
}

#[test]
fn partial_downloads_of_the_first_release_resume() {
    let content: String = (0..1 << 17).map(|number| format!("{number:07}\n")).collect();
    let checksum = checksum(content.as_bytes());
    for (notes, flag) in [
        (&include_bytes!("../fixtures/download.notes")[..], "-q"),
        (include_bytes!("../fixtures/download-checksum.notes"), &checksum),
    ] {
        let (folder, served) = (Folder::new(), content.clone());
        std::fs::write(folder.path(".f.pagepass-log"), notes).unwrap();
        std::fs::write(
            folder.path(".f.pagepass-part"),
            include_bytes!("../fixtures/download.part"),
        )
        .unwrap();
        let proxy = Mock::new(move |request| {
            let (first, last) = request.range(MIB).unwrap();
            let fields = "ETag: \"a\"\r\nLast-Modified: Sun, 09 Sep 2001 01:46:40 GMT\r\n";
            partial(served.as_bytes(), first, last, fields)
        });
        let mut command = folder.command(&["http://files.test/f", ".", flag]);
        let totals = crate::scene::totals(command.env("http_proxy", proxy.url("")));
        // That much was synced, which is all that counts after a reboot.
        assert!(totals["resumed_bytes"].as_u64() >= Some(10_240), "{totals}");
        assert_same(&folder.read("f"), content.as_bytes());
        assert_eq!(folder.names(), ["f"]);
    }
}
