//! Ranges, conditionals and names.

use std::fs::{self, File};
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use pagepass_hyper::FileResponse;
use pagepass_testkit::assert_same;

use crate::site::*;

#[tokio::test]
async fn small_files_are_read_and_ranges_are_clamped() {
    let mut site = Site::new();
    let address = site.start().await;
    for (range, status, body, content_range) in [
        ("bytes=0-3145727", 206, "0123456789", "bytes 0-9/10"),
        ("bytes=-4", 206, "6789", "bytes 6-9/10"),
        ("bytes=10-", 416, "", "bytes */10"),
    ] {
        let response = ask(address, "GET /ten.txt", &[("range", range)]).await;
        assert_eq!(
            (gist(&response), field(&response, "content-range")),
            ((status, body), content_range)
        );
        let report = site.report().await;
        assert_eq!((report.bytes(), report.is_complete()), (body.len() as u64, true));
        assert_eq!(report.method(), READ.filter(|_| status == 206));
    }
    site.write("empty", b"");
    assert_eq!(gist(&ask(address, "GET /empty", &[("range", "bytes=0-")]).await), (200, ""));
    assert_eq!(gist(&ask(address, "GET /missing", &[]).await), (404, ""));
}

#[tokio::test]
async fn large_ranges_go_by_sendfile_also_past_4_gib() {
    let mut site = Site::new();
    let (address, mut file) = (site.start().await, File::create(site.path("sparse")).unwrap());
    std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(1 << 32)).unwrap();
    std::io::Write::write_all(&mut file, &site.big).unwrap();
    pagepass_testkit::age_file(&file);
    let response = ask(address, "GET /sparse", &[("range", "bytes=4294967297-")]).await;
    assert_same(response.body(), &site.big[1..]);
    assert_eq!(site.report().await.method(), FAST);
}

#[tokio::test]
async fn many_ranges_are_framed_around_the_files_bytes() {
    let mut site = Site::new();
    let ranges: Vec<_> = (0..40).map(|part| part * 7000..part * 7000 + 6961 + part).rev().collect();
    let asked: Vec<_> =
        ranges.iter().map(|range| format!("{}-{}", range.start, range.end - 1)).collect();
    let response = ask(
        site.start().await,
        "GET /big.txt",
        &[("range", &format!("bytes={}", asked.join(",")))],
    )
    .await;
    let boundary = field(&response, "content-type").split_once("boundary=").unwrap().1;
    let mut expected = Vec::new();
    for (range, text) in ranges.into_iter().zip(asked) {
        let fields = format!(
            "Content-Type: text/plain; charset=utf-8\r\nContent-Range: bytes {text}/300000"
        );
        expected.extend(format!("\r\n--{boundary}\r\n{fields}\r\n\r\n").bytes());
        expected.extend(&site.big[range]);
    }
    expected.extend(format!("\r\n--{boundary}--\r\n").bytes());
    assert_same(response.body(), &expected);
    let report = site.report().await;
    assert_eq!((report.method(), report.is_complete()), (FAST, true));
}

#[tokio::test]
async fn conditions_follow_the_file_even_with_its_size_and_time_pinned() {
    let site = Site::new();
    let address = site.start().await;
    let first = ask(address, "GET /ten.txt", &[]).await;
    let (etag, date) = (field(&first, "etag"), field(&first, "last-modified"));
    let status =
        async |fields: &[(&str, &str)]| ask(address, "GET /ten.txt", fields).await.status();
    assert_eq!(status(&[("if-none-match", etag)]).await, 304);
    assert_eq!(status(&[("if-modified-since", date)]).await, 304);
    assert_eq!(status(&[("if-none-match", "\"other\""), ("if-modified-since", date)]).await, 200);
    assert_eq!(status(&[("range", "bytes=5-"), ("if-range", etag)]).await, 206);

    site.write("new", b"abcdefghij");
    let pinned = site.path("ten.txt").metadata().unwrap().modified().unwrap();
    File::options().write(true).open(site.path("new")).unwrap().set_modified(pinned).unwrap();
    fs::rename(site.path("new"), site.path("ten.txt")).unwrap();
    assert_eq!(status(&[("if-none-match", etag)]).await, 200);
    assert_eq!(status(&[("if-match", etag)]).await, 412);
    assert_eq!(status(&[("range", "bytes=5-"), ("if-range", etag)]).await, 200);
}

#[tokio::test]
async fn one_open_file_serves_many_under_a_name_that_stays_text() {
    let site = Site::new();
    let file = Arc::new(File::open(site.path("big.txt")).unwrap());
    let handler =
        async move || FileResponse::from_file(file).await.unwrap().download_name("é\"\r\nx: y");
    let address = start(Router::new().route("/", get(handler))).await;
    let responses = tokio::join!(ask(address, "GET /", &[]), ask(address, "GET /", &[]));
    for response in [responses.0, responses.1] {
        assert_same(response.body(), &site.big);
        let expected =
            "attachment; filename=\"____x: y\"; filename*=UTF-8''%C3%A9%22%0D%0Ax%3A%20y";
        assert_eq!(field(&response, "content-disposition"), expected);
    }
}
