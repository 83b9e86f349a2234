//! A client past a limit is cut off, and others do not notice.

use std::io::Write;
use std::time::Duration;

use pagepass_testkit::{bytes, eventually};

use super::client::*;
use crate::support::{Client, F, Server, Site};

const ENHANCE_YOUR_CALM: u32 = 11;

/// The frames that go with a stream's number.
type Flood = fn(u32) -> Vec<u8>;

/// A figure of `/proc/PID/status`, in bytes.
fn memory(server: &Server, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.daemon.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap() << 10
}

fn get(stream: u32, path: &str) -> Vec<u8> {
    encode(HEADERS, END_STREAM | END_HEADERS, stream, &block("GET", path, &[]))
}

#[test]
fn each_flood_is_told_why_it_ends() {
    let site = Site::new();
    site.write("large", bytes(1, 1 << 20));
    let server = site.serve(&[]);
    let mut bystander = Http2::connect(&server);
    let floods: [(Flood, &str); 7] = [
        (|id| [get(id, "/large"), encode(RST_STREAM, 0, id, &[0; 4])].concat(), "reset"),
        (|id| [get(id, "/"), encode(RST_STREAM, 0, id, &[0; 4])].concat(), "reset"),
        (|id| get(id, "/large"), "reset"),
        (|_| encode(PING, 0, 0, &[0; 8]), "PING"),
        (|_| encode(SETTINGS, 0, 0, b""), "SETTINGS"),
        (|id| encode(if id == 1 { HEADERS } else { CONTINUATION }, 0, 1, b""), "CONTINUATION"),
        (
            |id| match id {
                1 => encode(HEADERS, END_HEADERS, 1, &block("GET", "/large", &[])),
                _ => encode(DATA, 0, 1, b""),
            },
            "carry nothing",
        ),
    ];
    for (flood, cause) in floods {
        let mut client = Http2::open(server.connect(), &[(INITIAL_WINDOW_SIZE, 0)]);
        let mut socket = client.socket.0.get_ref().try_clone().unwrap();
        // Read meanwhile: a client that does not is closed without the GOAWAY.
        let flooding = std::thread::spawn(move || {
            drop(socket.write_all(&(1..10_000).step_by(2).flat_map(flood).collect::<Vec<_>>()));
        });
        assert_eq!(bystander.get("/F").body, F);
        let goaway = client.rest().pop().unwrap();
        assert_eq!((goaway.kind, goaway.number(4)), (GOAWAY, ENHANCE_YOUR_CALM), "{cause}");
        assert!(String::from_utf8_lossy(&goaway.payload).contains(cause), "{goaway:?}");
        flooding.join().unwrap();
    }
    assert_eq!(bystander.get("/F").body, F);
}

#[test]
fn a_client_that_asks_and_never_reads_fills_only_its_socket() {
    let server = Site::new().serve(&["--header", &format!("X-Long: {}", "~".repeat(2000))]);
    let client = Http2::open(Client::narrow(server.address), &[]);
    let (before, mut socket) = (memory(&server, "VmHWM"), client.socket.0.into_inner());
    socket.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    let head = block("HEAD", "/F", &[]);
    let mut requests = (1..2_000_000).step_by(2);
    let refused = requests.any(|id| socket.write_all(&encode(HEADERS, 5, id, &head)).is_err());
    assert!(refused, "the server read a million requests");
    assert!(memory(&server, "VmHWM") - before < 8 << 20);
    assert_eq!(Http2::connect(&server).get("/F").body, F);
}

#[test]
fn oversized_fields_get_431_and_the_connection_goes_on() {
    let server = Site::new().serve(&[]);
    let mut client = Http2::connect(&server);
    let cookie = |len| format!("Cookie: {}", "~".repeat(len));
    assert_eq!(client.ask("GET", "/F", &[&cookie(32_000)], b"").status, 200);
    assert_eq!(client.ask("GET", "/F", &[&cookie(33_000)], b"").status, 431);
    assert_eq!(client.get("/F").body, F);
}

#[test]
fn connections_that_come_and_go_leave_nothing_open() {
    let site = Site::new();
    site.write("large", bytes(1, 1 << 20));
    let server = site.serve(&["--cache-size", "0"]);
    for _ in 0..20 {
        let mut client = Http2::open(server.connect(), &[]);
        (0..20).for_each(|_| _ = client.request("/large", &[]));
        client.until(DATA);
    }
    let is_held = |target: &String| target.ends_with("/large");
    eventually("the files are closed", || !server.daemon.descriptors().iter().any(is_held));
}
