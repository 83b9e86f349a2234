//! `serve`, and other servers.

use std::fs::File;
use std::net::SocketAddr;

use axum::extract::ConnectInfo;
use axum::extract::ws::{WebSocket, WebSocketUpgrade};
use axum::http::Request;
use axum::routing::get;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use pagepass_testkit::{assert_same, bytes};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::site::*;

/// Writes the requests at once.
async fn send<S: AsyncRead + AsyncWrite + Unpin>(mut socket: S, lines: &[&str]) -> BufReader<S> {
    let requests: String =
        lines.iter().map(|line| format!("{line} HTTP/1.1\r\nHost: test\r\n\r\n")).collect();
    socket.write_all(requests.as_bytes()).await.unwrap();
    BufReader::new(socket)
}

/// Reads one head, and returns its status and its `Content-Length`.
async fn head(socket: &mut BufReader<impl AsyncRead + Unpin>) -> (u16, usize) {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert!(socket.read_line(&mut head).await.unwrap() > 0);
    }
    let len = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    (head[9..12].parse().unwrap(), len.unwrap_or(0))
}

async fn expect(socket: &mut (impl AsyncRead + Unpin), expected: &[u8]) {
    let mut body = vec![0; expected.len()];
    socket.read_exact(&mut body).await.unwrap();
    assert_same(&body, expected);
}

async fn connect(address: SocketAddr) -> TcpStream {
    TcpStream::connect(address).await.unwrap()
}

#[tokio::test]
async fn pipelined_requests_and_heads_are_answered_in_order() {
    let (mut site, huge) = (Site::new(), bytes(2, (17 << 20) + 1));
    site.write("huge", &huge);
    let lines = [
        "GET /huge",
        "HEAD /big.txt",
        "GET /ten.txt",
        "HEAD /missing",
        "GET /big.txt",
        "GET /big.txt",
    ];
    let mut socket = send(connect(site.start().await).await, &lines).await;
    let big = (200, 300_000, &site.big[..]);
    for (status, len, body) in [
        (200, huge.len(), &huge[..]),
        (200, 300_000, b""),
        (200, 10, b"0123456789"),
        (404, 0, b""),
        big,
        big,
    ] {
        assert_eq!(head(&mut socket).await, (status, len));
        expect(&mut socket, body).await;
    }
    for (method, len) in
        [(FAST, huge.len()), (None, 0), (READ, 10), (FAST, 300_000), (FAST, 300_000)]
    {
        let report = site.report().await;
        assert_eq!(
            (report.method(), report.bytes(), report.is_complete()),
            (method, len as u64, true)
        );
    }
}

#[tokio::test]
async fn a_truncated_file_ends_the_connection_short() {
    let (mut site, huge) = (Site::new(), bytes(3, 32 << 20));
    site.write("huge", &huge);
    let mut socket = send(connect(site.start().await).await, &["GET /huge", "GET /ten.txt"]).await;
    head(&mut socket).await;
    File::create(site.path("huge")).unwrap();
    let mut arrived = Vec::new();
    let _ = socket.read_to_end(&mut arrived).await;
    assert!(arrived.len() < huge.len());
    assert_same(&arrived, &huge[..arrived.len()]);
    assert!(!site.report().await.is_complete());
}

#[tokio::test]
async fn a_client_that_leaves_is_reported() {
    let mut site = Site::new();
    File::create(site.path("huge")).unwrap().set_len(1 << 30).unwrap();
    pagepass_testkit::age(&site.path("huge"));
    let mut socket = send(connect(site.start().await).await, &["GET /huge"]).await;
    head(&mut socket).await;
    expect(&mut socket, &[0; 100_000]).await;
    drop(socket);
    let report = site.report().await;
    assert!(report.bytes() >= 100_000 && !report.is_complete());
    assert_eq!(report.method(), FAST);
}

#[tokio::test]
async fn graceful_shutdown_finishes_a_download_and_connection_info_works() {
    let (site, huge, (listener, address)) = (Site::new(), bytes(4, 16 << 20), listen().await);
    site.write("huge", &huge);
    let who = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string();
    let app = site
        .router
        .clone()
        .route("/who", get(who))
        .into_make_service_with_connect_info::<SocketAddr>();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server =
        pagepass_hyper::serve(listener, app).with_graceful_shutdown(async { _ = stopped.await });
    let server = tokio::spawn(server.into_future());

    let mut socket = send(connect(address).await, &["GET /who", "GET /huge"]).await;
    let ours = socket.get_ref().local_addr().unwrap().to_string();
    head(&mut socket).await;
    expect(&mut socket, ours.as_bytes()).await;
    head(&mut socket).await;
    drop(stop);
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    assert!(!server.is_finished());
    expect(&mut socket, &huge).await;
    server.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_connection_upgrades_to_a_websocket_after_a_file() {
    let site = Site::new();
    let echo = async |mut socket: WebSocket| {
        let message = socket.recv().await.unwrap().unwrap();
        socket.send(message).await.unwrap();
    };
    let upgrade = async move |upgrade: WebSocketUpgrade| upgrade.on_upgrade(echo);
    let address = start(site.router.clone().route("/ws", get(upgrade))).await;
    let mut socket = send(connect(address).await, &["GET /big.txt"]).await;
    let fields = "Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    socket
        .write_all(format!("GET /ws HTTP/1.1\r\nHost: test\r\n{fields}\r\n\r\n").as_bytes())
        .await
        .unwrap();
    head(&mut socket).await;
    expect(&mut socket, &site.big).await;
    assert_eq!(head(&mut socket).await.0, 101);
    socket.write_all(b"\x81\x82\0\0\0\0hi").await.unwrap();
    expect(&mut socket, b"\x81\x02hi").await;
}

#[cfg(unix)]
#[tokio::test]
async fn a_unix_listener_gets_sendfile_too() {
    let mut site = Site::new();
    let listener = tokio::net::UnixListener::bind(site.path("socket")).unwrap();
    tokio::spawn(pagepass_hyper::serve(listener, site.router.clone()).into_future());
    let socket = tokio::net::UnixStream::connect(site.path("socket")).await.unwrap();
    let mut socket = send(socket, &["GET /big.txt"]).await;
    head(&mut socket).await;
    expect(&mut socket, &site.big).await;
    assert_eq!(site.report().await.method(), FAST);
}

#[tokio::test]
async fn a_file_that_is_overwritten_on_its_way_ends_the_connection_short() {
    use std::{fs::File, io::Write};
    let (site, len) = (Site::new(), 20 << 20);
    let (listener, ordinary) = listen().await;
    tokio::spawn(axum::serve(listener, site.router.clone()).into_future());
    for address in [site.start().await, ordinary] {
        site.write("f", &vec![1; len]);
        let mut socket = send(connect(address).await, &["GET /f"]).await;
        assert_eq!(head(&mut socket).await, (200, len));
        expect(&mut socket, &[1]).await;
        File::options().write(true).open(site.path("f")).unwrap().write_all(&vec![2; len]).unwrap();
        let mut rest = Vec::new();
        socket.read_to_end(&mut rest).await.unwrap();
        assert!(1 + rest.len() < len);
    }
}

#[tokio::test]
async fn http2_gets_ordinary_reads() {
    let mut site = Site::new();
    let socket = TokioIo::new(connect(site.start().await).await);
    let (mut client, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    let response =
        client.send_request(Request::get("http://test/big.txt").body(String::new()).unwrap()).await;
    assert_same(&response.unwrap().collect().await.unwrap().to_bytes(), &site.big);
    assert_eq!(site.report().await.method(), READ);
}

#[tokio::test]
async fn another_server_gets_ordinary_reads() {
    let (mut site, (listener, address)) = (Site::new(), listen().await);
    tokio::spawn(axum::serve(listener, site.router.clone()).into_future());
    assert_same(ask(address, "GET /big.txt", &[]).await.body(), &site.big);
    assert_eq!(site.report().await.method(), READ);
}
