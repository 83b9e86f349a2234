//! Connections that switch protocols.

use std::io::{Read, Write};
use std::net::Shutdown;

use pagepass_testkit::{assert_same, bytes, eventually};

use super::upstream::*;
use crate::support::{Client, Server};

fn open(server: &Server, upstream: &Upstream) -> (Client, Peer) {
    let mut client = server.connect();
    client.begin("GET", "/api", &["Connection: keep-alive, Upgrade", "Upgrade: websocket"]);
    let (mut peer, seen) = upstream.next();
    assert_eq!(
        [seen.field("upgrade"), seen.field("connection")],
        [Some("websocket"), Some("Upgrade")]
    );
    peer.send("HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: upgrade\r\nA: b\r\n\r\nhi");
    let reply = client.head();
    let fields = ["upgrade", "connection", "a"].map(|name| reply.field(name).unwrap());
    assert_eq!((reply.status, fields), (101, ["websocket", "Upgrade", "b"]));
    assert_eq!(client.bytes(2), b"hi");
    (client, peer)
}

#[test]
fn bytes_pass_both_ways_and_each_end_is_passed_on() {
    let body = bytes(1, 8 << 20);
    for (flag, splices) in [("--method=sendfile", true), ("--method=read-write", false)] {
        let (server, upstream) = gateway(&[flag, "--access-log=-"]);
        let (mut client, mut peer) = open(&server, &upstream);
        let mut sender = client.0.get_ref().try_clone().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                sender.write_all(&body).unwrap();
                sender.shutdown(Shutdown::Write).unwrap();
            });
            scope.spawn(move || {
                let mut back = peer.0.0.get_ref().try_clone().unwrap();
                std::io::copy(&mut peer.0.0, &mut back).unwrap();
                peer.send("bye");
            });
            assert_same(&client.rest(), &[&body[..], b"bye"].concat());
        });
        server.daemon.line(&format!("\" 101 {} ", body.len() + 5));
        let up = server.metric("forwarded_bytes_total{method=\"splice\"}");
        assert_eq!([up > 0, server.sent_by("splice") > 0], [splices; 2]);
    }
}

#[test]
fn an_idle_tunnel_holds_no_pipe_and_outlives_a_reload() {
    let (server, upstream) = gateway(&["--idle-timeout=50ms", "--stall-timeout=50ms"]);
    let mut tunnels: Vec<_> = (0..20).map(|_| open(&server, &upstream)).collect();
    for (client, peer) in &mut tunnels {
        peer.send([7; 40_000]);
        client.bytes(40_000);
    }
    let pipes = server.daemon.descriptors().iter().filter(|it| it.starts_with("pipe:")).count();
    assert!(pipes < 14, "{pipes}");
    server.reload();
    std::thread::sleep(std::time::Duration::from_millis(200));
    for (client, peer) in &mut tunnels {
        client.send("a");
        assert_eq!(peer.0.bytes(1), b"a");
    }
}

#[test]
fn a_reset_is_passed_on_and_silence_ends_a_tunnel() {
    let (server, upstream) = gateway(&["--stream-timeout=1s"]);
    let (mut client, peer) = open(&server, &upstream);
    peer.reset();
    assert!(client.0.read(&mut [0]).is_err());
    let (_client, mut peer) = open(&server, &upstream);
    assert!(peer.is_closed());
    eventually("both are gone", || server.metric("connections{worker=\"0\"}") == 0);
}

#[test]
fn a_switch_that_is_declined_or_would_hide_requests_leaves_plain_http() {
    let (server, upstream) = gateway(&[]);
    let mut client = server.connect();
    client.begin("GET", "/api", &["Connection: Upgrade", "Upgrade: websocket"]).begin(
        "GET",
        "/F",
        &[],
    );
    let (mut peer, _) = upstream.next();
    peer.send(OK);
    assert_eq!([client.reply().text(), client.reply().text()], ["ok", "0123456789"]);
    client.begin("GET", "/api", &["Connection: Upgrade", "Upgrade: h2c"]);
    assert_eq!(peer.head().field("upgrade"), None);
    peer.send("HTTP/1.1 101 Go\r\nUpgrade: h2c\r\n\r\n");
    assert_eq!(client.reply().status, 502);
}
