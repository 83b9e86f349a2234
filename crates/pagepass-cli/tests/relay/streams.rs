//! Bytes, half-closes and resets.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use pagepass_testkit::{assert_same, bytes, eventually, skip};
use rustix::net::{SendFlags, sockopt};

use crate::harness::*;

fn write_unevenly(mut stream: &TcpStream, mut data: &[u8], rng: &mut Rng) {
    while !data.is_empty() {
        let most = 1 << rng.u32(4..19);
        let (piece, rest) = data.split_at(rng.usize(1..=most).min(data.len()));
        stream.write_all(piece).unwrap();
        data = rest;
    }
}

fn read_slowly(mut stream: &TcpStream, rng: &mut Rng) -> (Vec<u8>, Option<ErrorKind>) {
    let (mut all, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        if rng.u8(..8) == 0 {
            thread::sleep(Duration::from_millis(rng.u64(..4)));
        }
        match stream.read(&mut buffer[..rng.usize(1..1 << 16)]) {
            Ok(0) => return (all, None),
            Ok(len) => all.extend_from_slice(&buffer[..len]),
            Err(error) => return (all, Some(error.kind())),
        }
    }
}

/// Sends `data` one way while the other way may be busy too, and ends it cleanly.
fn stream_one_way(from: &TcpStream, to: &TcpStream, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let most = 1 << rng.u32(..22);
    let (data, mut reader_rng) = (bytes(seed, rng.usize(..most)), rng.fork());
    let (arrived, error) = thread::scope(|scope| {
        let reader = scope.spawn(|| read_slowly(to, &mut reader_rng));
        write_unevenly(from, &data, &mut rng);
        from.shutdown(Shutdown::Write).unwrap();
        reader.join().unwrap()
    });
    assert_eq!((blake3::hash(&arrived), error), (blake3::hash(&data), None), "seed {seed}");
}

fn break_off(from: TcpStream, to: &TcpStream, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (data, mut reader_rng) = (bytes(seed, rng.usize(..1 << 20)), rng.fork());
    let (arrived, error) = thread::scope(|scope| {
        let reader = scope.spawn(|| read_slowly(to, &mut reader_rng));
        write_unevenly(&from, &data, &mut rng);
        reset(from);
        reader.join().unwrap()
    });
    assert_eq!(error, Some(ErrorKind::ConnectionReset), "seed {seed}");
    assert_same(&arrived, &data[..arrived.len()]);
}

#[test]
fn seeded_streams_arrive_whole_and_end_as_they_ended() {
    for method in METHODS {
        let backend = Backend::new();
        let relay = Relay::start(&format!("--to {backend} --method {method}"));
        thread::scope(|scope| {
            for seed in 0..40 {
                let (a, b) = relay.pair(&backend);
                let (a, b) = if seed % 2 == 0 { (a, b) } else { (b, a) };
                scope.spawn(move || match seed % 5 {
                    0 => break_off(a, &b, seed),
                    // The answer starts only after the question's end.
                    1 | 2 => {
                        stream_one_way(&a, &b, seed);
                        stream_one_way(&b, &a, !seed);
                    }
                    _ => thread::scope(|scope| {
                        scope.spawn(|| stream_one_way(&a, &b, seed));
                        stream_one_way(&b, &a, !seed);
                    }),
                });
            }
        });
        relay.await_metric("closed_total reason=\"closed\"", 32);
        relay.await_metric("closed_total reason=\"reset\"", 8);
        let used =
            ["splice", "read-write"].map(|by| relay.metric(&format!("bytes_total {by}")) > 0);
        assert_eq!(used, [method != "copy", method != "splice"], "{method}");
    }
}

/// The bytes that `stream` has written and its peer has not acknowledged.
fn unacknowledged(stream: &TcpStream) -> u64 {
    let ports = [stream.local_addr(), stream.peer_addr()].map(|end| end.unwrap().port());
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let wanted = format!(":{:04X} 0100007F:{:04X} 01 ", ports[0], ports[1]);
    // The table is not a snapshot, and can leave a socket out.
    table.split_once(&wanted).map_or(1, |(_, rest)| u64::from_str_radix(&rest[..8], 16).unwrap())
}

#[test]
fn a_slow_reader_gets_the_whole_reply_and_then_the_reset() {
    let reply = bytes(1, 60_000);
    for (method, keeps_writing) in METHODS.into_iter().flat_map(|m| [(m, false), (m, true)]) {
        let backend = Backend::new();
        let relay = Relay::start(&format!("--to {backend} --method {method}"));
        let small = |socket: &_| sockopt::set_socket_recv_buffer_size(socket, 4096).unwrap();
        let mut client = connect_from(1, relay.address(), small).unwrap();
        let mut server = backend.accept();
        server.write_all(&reply).unwrap();
        eventually("the relay has the reply", || unacknowledged(&server) == 0);
        reset(server);
        if keeps_writing {
            client.write_all(&vec![0; 16 << 20]).unwrap();
        }
        thread::sleep(Duration::from_millis(50));
        let (arrived, error) = read_rest(client);
        assert_same(&arrived, &reply);
        assert_eq!(error, Some(ErrorKind::ConnectionReset));
        assert_eq!(relay.logged("\"reset\"")["closed_by"], "backend");
    }
}

#[test]
fn writing_to_a_closed_backend_fails_after_its_clean_end() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend}"));
    let (mut client, mut server) = relay.pair(&backend);
    server.write_all(b"bye").unwrap();
    drop(server);
    assert_eq!(read_rest(&client), (b"bye".to_vec(), None));
    eventually("a write fails", || client.write_all(b"more").is_err());
    relay.await_metric("relay_open_connections", 0);
}

#[test]
fn small_segments_and_a_slow_reader_lose_nothing() {
    let (backend, data) = (Backend::new(), bytes(2, 1448 * 4000));
    let relay = Relay::start(&format!("--to {backend} --method splice"));
    let (mut client, server) = relay.pair(&backend);
    thread::scope(|scope| {
        scope.spawn(|| {
            data.chunks(1448).for_each(|segment| client.write_all(segment).unwrap());
            client.shutdown(Shutdown::Write).unwrap();
        });
        thread::sleep(Duration::from_millis(200));
        assert_same(&read_slowly(&server, &mut Rng::with_seed(2)).0, &data);
    });
}

#[test]
fn a_peer_that_does_not_read_holds_the_other_back() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend}"));
    let (client, server) = relay.pair(&backend);
    for (mut from, to) in [(&client, &server), (&server, &client)] {
        from.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        let (block, mut sent) = (vec![7; 1 << 16], 0);
        while let Ok(len) = from.write(&block) {
            sent += len;
            assert!(sent < 200 << 20, "the relay buffers without limit");
        }
        expect(to, &vec![7; sent]);
    }
}

#[test]
fn bytes_after_an_urgent_byte_arrive() {
    for (method, ends) in METHODS.into_iter().flat_map(|m| [(m, false), (m, true)]) {
        let backend = Backend::new();
        let relay = Relay::start(&format!("--to {backend} --method {method}"));
        let (mut client, server) = relay.pair(&backend);
        // Corked, so that the relay finds them all queued at once.
        sockopt::set_tcp_cork(&client, true).unwrap();
        rustix::net::send(&client, b"a!", SendFlags::OOB).unwrap();
        client.write_all(b"b").unwrap();
        sockopt::set_tcp_cork(&client, false).unwrap();
        if ends {
            client.shutdown(Shutdown::Write).unwrap();
        }
        expect(server, b"ab");
    }
}

#[test]
fn one_byte_ping_pong_is_counted_live_and_logged() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend}"));
    let (mut client, mut server) = relay.pair(&backend);
    for _ in 0..500 {
        client.write_all(b"?").unwrap();
        expect(&server, b"?");
        server.write_all(b"!!").unwrap();
        expect(&client, b"!!");
    }
    relay.await_metric("bytes_total from=\"backend\"", 1000);
    assert_eq!(relay.metric("relay_open_connections"), 1);

    let address = client.local_addr().unwrap().to_string();
    drop(client);
    assert_eq!(read_rest(server), (vec![], None));
    let line = relay.logged("closed_by");
    assert_eq!((&line["from_client"], &line["from_backend"]), (&500.into(), &1000.into()));
    let texts = ["client", "backend", "method", "closed_by", "reason"].map(|key| line[key].clone());
    assert_eq!(texts, [&address, &backend.to_string(), "read-write", "client", "closed"]);
}

#[test]
fn ipv6_works_on_both_sides() {
    if TcpListener::bind("[::1]:0").is_err() {
        skip!("loopback has no IPv6 address");
    }
    let backend = Backend::at("[::1]:0").named('6');
    let relay = Relay::launch(Command::new(PAGEPASS), &format!("-l [::1]:0 -t {backend}"), "");
    assert_eq!(name_of(&relay.connect()), '6');
}

#[test]
fn unix_sockets_work_on_both_sides_and_only_a_stale_file_is_replaced() {
    let (folder, data) = (tempfile::tempdir().unwrap(), bytes(3, 1 << 20));
    let (front, back) = (folder.path().join("front"), folder.path().join("back"));
    drop(UnixListener::bind(&front).unwrap());
    let backend = UnixListener::bind(&back).unwrap();
    let flags = format!("--listen unix:{} --to {}", front.display(), back.display());
    let _relay = Relay::launch(Command::new(PAGEPASS), &flags, "");

    let mut client = UnixStream::connect(&front).unwrap();
    let (mut server, _) = backend.accept().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| client.write_all(&data).and_then(|()| client.shutdown(Shutdown::Write)));
        assert_same(&read_rest(&server).0, &data);
    });
    server.write_all(b"thanks").unwrap();
    drop(server);
    assert_eq!(read_rest(client), (b"thanks".to_vec(), None));

    let second = Command::new(PAGEPASS).arg("relay").args(flags.split(' ')).output().unwrap();
    assert_eq!(second.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&second.stderr).contains("already in use"));
}
