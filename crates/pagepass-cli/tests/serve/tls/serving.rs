//! The cases that take flags run again in `kernel`.

use std::fs;
use std::io::Read;
use std::time::Duration;

use pagepass_testkit::{assert_same, bytes, eventually, need, run};
use rustls::HandshakeKind;
use rustls::version::{TLS12, TLS13};

use super::client::{Trust, request};
use super::{curl, secure};
use crate::support::{Client, F, Server, Site};

pub const LARGE: usize = 1_500_001;

pub fn with_large_file(flags: &[&str]) -> Server {
    let site = Site::new();
    site.write("large", bytes(1, LARGE));
    pagepass_testkit::age(&site.path("large"));
    secure(site, flags)
}

/// Fetches the large file and `F` with each cipher of each version. Returns how many those were.
pub fn curl_fetches_in_every_cipher(server: &Server) -> u64 {
    let tls13 = ["AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305_SHA256"]
        .map(|cipher| format!("--tlsv1.3 --tls13-ciphers TLS_{cipher}"));
    let tls12 = ["AES128-GCM-SHA256", "AES256-GCM-SHA384", "CHACHA20-POLY1305"]
        .map(|cipher| format!("--tls-max 1.2 --ciphers ECDHE-ECDSA-{cipher}"));
    for flags in tls13.iter().chain(&tls12) {
        let fetched = run(curl(server, "/{large,F}").args(flags.split(' '))).stdout;
        assert_same(&fetched, &[&bytes(1, LARGE), F].concat());
    }
    6
}

#[test]
fn curl_fetches_in_every_cipher_of_both_versions() {
    need!("curl");
    let server = with_large_file(&[]);
    assert!(server.daemon.line("serving").contains("at https://127.0.0.1:"));
    let fetches = curl_fetches_in_every_cipher(&server);
    assert!(server.sent_by("read-write") >= fetches * (LARGE as u64 - 1));
    let range = run(curl(&server, "/large").args(["-r", "16380-49999"])).stdout;
    assert_same(&range, &bytes(1, LARGE)[16_380..50_000]);
}

#[test]
fn uploads_arrive_with_a_length_and_in_chunks() {
    need!("curl");
    let site = Site::new();
    let (token, source) = ("0123456789abcdef0123", site.write_beside("source", bytes(2, LARGE)));
    site.write_beside("token", token);
    let server = secure(site, &["--upload", "--token-file", "token"]);
    for (name, field) in [("fixed", "Expect:"), ("chunked", "Transfer-Encoding: chunked")] {
        let flags = ["-T", &source, "--oauth2-bearer", token, "-H", field];
        run(curl(&server, &format!("/{name}")).args(flags));
        assert_same(&fs::read(server.path(name)).unwrap(), &bytes(2, LARGE));
    }
}

#[test]
fn pipelined_requests_beyond_one_read_are_all_answered_in_order() {
    let server = with_large_file(&[]);
    let mut client = Trust::of(&server).connect(&server);
    let padded = request("/F", &format!("Padding: {}\r\n", "x".repeat(1000)));
    client.send(&(padded.repeat(200) + &request("/large", "") + &padded)).unwrap();
    (0..200).for_each(|_| assert_eq!(client.body().unwrap(), F));
    assert_same(&client.body().unwrap(), &bytes(1, LARGE));
    assert_eq!(client.body().unwrap(), F);
}

pub fn a_slow_reader_gets_every_byte_and_then_close_notify(server: &Server) {
    let socket = Client::narrow(server.address).0.into_inner();
    let (mut client, mut body) = (Trust::of(server).over(socket, "localhost"), vec![0; LARGE]);
    client.send(&request("/large", "Connection: close\r\n")).unwrap();
    assert_eq!(client.head().unwrap(), LARGE);
    for piece in body.chunks_mut(20_000) {
        client.0.read_exact(piece).unwrap();
        std::thread::sleep(Duration::from_millis(5));
    }
    assert_same(&body, &bytes(1, LARGE));
    assert!(client.ends_cleanly());
}

pub fn a_key_update_in_the_middle_of_a_download_loses_nothing(server: &Server) {
    let socket = Client::narrow(server.address).0.into_inner();
    let (mut client, mut body) = (Trust::of(server).over(socket, "localhost"), vec![0; LARGE]);
    client.send(&request("/large", "")).unwrap();
    client.head().unwrap();
    client.tls().refresh_traffic_keys().unwrap();
    client.send(&request("/large", "")).unwrap();
    client.0.read_exact(&mut body).unwrap();
    assert_same(&body, &bytes(1, LARGE));
    assert_same(&client.body().unwrap(), &body);
    client.tls().send_close_notify();
    client.send("").unwrap();
    assert!(client.ends_cleanly());
}

pub fn a_file_that_shrinks_ends_without_close_notify(server: &Server) {
    fs::File::create(server.path("shrinks")).unwrap().set_len(64 << 20).unwrap();
    let mut client = Trust::of(server).connect(server);
    client.send(&request("/shrinks", "")).unwrap();
    client.head().unwrap();
    server.write("shrinks", "");
    assert!(client.0.read_to_end(&mut Vec::new()).is_err());
}

#[test]
fn sessions_end_as_they_should_and_take_key_updates() {
    let server = with_large_file(&[]);
    a_slow_reader_gets_every_byte_and_then_close_notify(&server);
    a_key_update_in_the_middle_of_a_download_loses_nothing(&server);
    a_file_that_shrinks_ends_without_close_notify(&server);
}

#[test]
fn sessions_resume_on_any_worker_and_after_a_reload() {
    let server = secure(Site::new(), &["--workers", "2"]);
    for version in [&TLS12, &TLS13] {
        let trust = Trust::with_versions(&[&server.beside("site.pem")], &[version]);
        for round in 0..8 {
            let mut client = trust.connect(&server);
            assert_eq!(client.get("/F").unwrap(), F);
            assert_eq!(client.tls().handshake_kind() == Some(HandshakeKind::Resumed), round > 0);
            assert!(server.reload().ends_with("reloaded"));
        }
    }
}

#[test]
fn tls12_can_be_turned_off() {
    let server = secure(Site::new(), &["--tls-min-version", "TLSv1.3"]);
    let old = Trust::with_versions(&[&server.beside("site.pem")], &[&TLS12]);
    assert!(old.connect(&server).get("/F").unwrap_err().to_string().contains("ProtocolVersion"));
    assert_eq!(Trust::of(&server).connect(&server).get("/F").unwrap(), F);
}

#[test]
fn plain_http_on_the_https_port_is_told_so() {
    let reply = secure(Site::new(), &[]).get("/F", &[]);
    assert_eq!(reply.outcome(), (400, &b"400 Bad Request: this port speaks HTTPS\n"[..]));
}

#[test]
fn a_proxy_header_comes_before_the_handshake() {
    let flags = ["--proxy-protocol", "--trusted-proxy=127.0.0.1", "--allow=192.0.2.1"];
    let server = secure(Site::new(), &flags);
    let mut plain = server.connect();
    plain.send("PROXY TCP4 192.0.2.1 192.0.2.2 1000 443\r\n");
    assert_eq!(Trust::of(&server).over(plain.0.into_inner(), "localhost").get("/F").unwrap(), F);
}

#[test]
fn a_handshake_that_stalls_or_is_dropped_frees_its_connection() {
    let server = secure(Site::new(), &["--header-timeout", "300ms"]);
    let start_of_hello = [22, 3, 1, 1, 0, 1, 0];
    assert_eq!(server.connect().send(start_of_hello).rest(), b"");
    server.connect().send(start_of_hello);
    eventually("both are gone", || {
        (server.metric("connections_total"), server.metric("connections{worker=\"0\"}")) == (2, 0)
    });
}
