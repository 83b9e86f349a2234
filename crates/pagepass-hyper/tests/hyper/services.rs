//! `ServeDir` and `ServeFile`.

use axum::Router;
use axum::routing::any;
use pagepass_hyper::{ServeDir, ServeFile};
use pagepass_testkit::assert_same;

use crate::site::*;

async fn serve(service: ServeDir) -> std::net::SocketAddr {
    start(Router::new().fallback_service(service)).await
}

#[tokio::test]
async fn it_answers_as_tower_http_does() {
    let site = Site::new();
    site.write("d/index.html", b"index");
    site.write("a+b c%.js", b"name");
    site.write("bare/x", b"");
    let theirs = tower_http::services::ServeDir::new(site.path(""));
    let servers = [
        serve(ServeDir::new(site.path(""))).await,
        start(Router::new().fallback_service(theirs)).await,
    ];
    let targets = "/big.txt /ten.txt?x /d/ /d /bare/ /a+b%20c%25.js /missing /ten.txt/ /ten.txt/x //ten.txt \
        /./ten.txt /d/../ten.txt /d/%2E%2e%2ften.txt /../ten.txt /ten.txt%00";
    let gets = targets.split(' ').map(|target| format!("GET {target}"));
    for line in gets.chain(["HEAD /big.txt".into(), "POST /ten.txt".into()]) {
        let (ours, theirs) = (ask(servers[0], &line, &[]).await, ask(servers[1], &line, &[]).await);
        assert_eq!(ours.status(), theirs.status(), "{line}");
        assert_same(ours.body(), theirs.body());
    }
}

#[tokio::test]
async fn a_redirect_keeps_the_prefix_and_the_query() {
    let site = Site::new();
    site.write("d/index.html", b"index");
    site.write("about.html", b"about");
    let service = ServeDir::new(site.path("")).html_as_default_extension(true);
    let address = start(Router::new().nest_service("/static", service.clone())).await;
    assert_eq!(field(&ask(address, "GET /static/d?x=1", &[]).await, "location"), "./d/?x=1");
    assert_eq!(gist(&ask(address, "GET /static/about", &[]).await), (200, "about"));
    let address = serve(service.append_index_html_on_directories(false)).await;
    for line in ["GET /d", "GET /d/"] {
        assert_eq!(ask(address, line, &[]).await.status(), 404);
    }
}

#[tokio::test]
async fn a_precompressed_sibling_has_its_own_bytes_and_the_originals_type() {
    let site = Site::new();
    for (name, content) in
        [("a.js", "plain"), ("a.js.br", "br"), ("a.js.gz", "gzip"), ("b.js.gz", "gzip")]
    {
        site.write(name, content.as_bytes());
    }
    let address = serve(
        ServeDir::new(site.path("")).precompressed_br().precompressed_gzip().precompressed_zstd(),
    )
    .await;
    let mut etags = std::collections::HashSet::new();
    for (name, accepted, body) in [
        ("a", "gzip, br", "br"),
        ("a", "zstd, gzip;q=0.5", "gzip"),
        ("a", "deflate", "plain"),
        ("b", "*", "gzip"),
    ] {
        let response =
            ask(address, &format!("GET /{name}.js"), &[("accept-encoding", accepted)]).await;
        assert_eq!((gist(&response), field(&response, "vary")), ((200, body), "accept-encoding"));
        assert!(field(&response, "content-type").starts_with("text/javascript"));
        let coding = response.headers().get("content-encoding");
        assert_eq!(coding.map_or("plain", |coding| coding.to_str().unwrap()), body);
        assert!(etags.insert(field(&response, "etag").to_owned()));
    }
    let unchanged = ask(address, "GET /a.js", &[("if-none-match", "*")]).await;
    assert_eq!((gist(&unchanged), field(&unchanged, "vary")), ((304, ""), "accept-encoding"));
    let archive = ask(address, "GET /a.js.gz", &[]).await;
    assert!(!archive.headers().contains_key("content-encoding"));
}

#[tokio::test]
async fn fallbacks_take_what_is_not_found() {
    let site = Site::new();
    let (files, page) = (ServeDir::new(site.path("")), ServeFile::new(site.path("ten.txt")));
    let address = serve(files.clone().fallback(page.clone())).await;
    assert_eq!(gist(&ask(address, "GET /app/route", &[]).await), (200, "0123456789"));
    assert_eq!(ask(address, "POST /app/route", &[]).await.status(), 405);

    let address = serve(files.clone().not_found_service(page)).await;
    assert_eq!(gist(&ask(address, "GET /x", &[("range", "bytes=1-2")]).await), (404, "0123456789"));

    let address =
        serve(files.fallback(any(async || "api")).call_fallback_on_method_not_allowed(true)).await;
    assert_eq!(gist(&ask(address, "POST /ten.txt", &[]).await), (200, "api"));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn odd_names_a_fifo_and_a_swapped_root() {
    use std::os::unix::{ffi::OsStrExt, fs::symlink};

    let site = Site::new();
    site.write("v1/back\\slash", b"one");
    site.write("v2/back\\slash", b"two");
    std::fs::write(site.path("v1").join(std::ffi::OsStr::from_bytes(b"\xff")), "latin").unwrap();
    pagepass_testkit::run(std::process::Command::new("mkfifo").arg(site.path("v1/fifo")));
    symlink("v1", site.path("root")).unwrap();
    let address = serve(ServeDir::new(site.path("root"))).await;
    // Twice, because the first opens are the pool's and later ones are made in place.
    for _ in 0..2 {
        assert_eq!(ask(address, "GET /fifo", &[]).await.status(), 404);
        assert_eq!(gist(&ask(address, "GET /%FF", &[]).await), (200, "latin"));
        assert_eq!(gist(&ask(address, "GET /back%5Cslash", &[]).await), (200, "one"));
    }
    symlink("v2", site.path("next")).unwrap();
    std::fs::rename(site.path("next"), site.path("root")).unwrap();
    assert_eq!(gist(&ask(address, "GET /back%5Cslash", &[]).await), (200, "two"));
}
