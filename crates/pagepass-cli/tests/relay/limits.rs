//! Timeouts, the connection cap, and running short of descriptors.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use pagepass_testkit::{bytes, eventually, need};
use rustix::net::sockopt;

use crate::harness::*;

#[test]
fn an_idle_connection_is_reset() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend} --idle-timeout 200ms"));
    let (client, server) = relay.pair(&backend);
    assert_reset(client);
    assert_reset(server);
    assert_eq!(relay.logged("idle-timeout")["closed_by"], "relay");
}

#[test]
fn a_half_closed_connection_has_its_own_timeout() {
    let backend = Backend::new();
    let relay =
        Relay::start(&format!("--to {backend} --half-closed-timeout 100ms --idle-timeout 0"));
    let (client, _server) = relay.pair(&backend);
    client.shutdown(Shutdown::Write).unwrap();
    assert_reset(client);
    relay.logged("half-closed-timeout");
}

#[test]
fn a_reader_slower_than_the_idle_timeout_is_not_idle() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend} --idle-timeout 1s"));
    let small = |socket: &_| sockopt::set_socket_recv_buffer_size(socket, 4096).unwrap();
    let mut client = connect_from(1, relay.address(), small).unwrap();
    let mut server = backend.accept();
    thread::spawn(move || server.write_all(&vec![0; 32 << 20]));
    for _ in 0..150 {
        client.read_exact(&mut [0; 1024]).unwrap();
        thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(relay.metric("relay_open_connections"), 1);
}

#[test]
fn both_sockets_get_keepalive() {
    need!("ss");
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend} --keepalive 30s"));
    let _pair = relay.pair(&backend);
    let filter = format!("src {} or dst {backend}", relay.address());
    eventually("two sockets have the timer", || {
        let sockets =
            pagepass_testkit::run(std::process::Command::new("ss").args(["-tno", &filter]));
        String::from_utf8_lossy(&sockets.stdout).matches("keepalive").count() == 2
    });
}

#[test]
fn clients_over_the_cap_wait_their_turn() {
    let backend = Backend::new().named('a');
    let relay = Relay::start(&format!("--to {backend} --max-connections 2"));
    let mut served: Vec<_> = (0..2).map(|_| relay.connect()).inspect(|c| _ = name_of(c)).collect();
    let third = relay.connect();
    thread::sleep(Duration::from_millis(100));
    assert_eq!(relay.metric("relay_connections_total"), 2);
    served.pop();
    assert_eq!(name_of(&third), 'a');
}

#[test]
fn idle_connections_hold_no_pipes() {
    need!("prlimit");
    let (backend, data) = (Backend::new(), bytes(1, 20_000));
    let relay = Relay::with_descriptors(1024, &format!("--to {backend} --method splice"));
    let use_once = |_| {
        let (mut client, server) = relay.pair(&backend);
        client.write_all(&data).unwrap();
        expect(&server, &data);
        (client, server)
    };
    let pipes =
        || relay.daemon.descriptors().iter().filter(|name| name.starts_with("pipe:")).count();
    let inherited = pipes();
    let _idle: Vec<_> = (0..300).map(use_once).collect();
    relay.await_metric("bytes_total splice", 300 * 20_000);
    assert!(pipes() - inherited <= 2 * 2, "more than the two ends of each worker's spare pipe");
}

#[test]
fn with_few_descriptors_clients_wait_quietly_and_all_are_served() {
    need!("prlimit");
    let backend = Backend::echo();
    let relay =
        Relay::with_descriptors(64, &format!("--to {backend} --method splice --access-log log"));
    let clients: Vec<_> = (0..200).map(|_| relay.connect()).collect();
    ping(&clients[0]);
    let before = relay.daemon.cpu_time();
    thread::sleep(Duration::from_millis(500));
    assert!(relay.daemon.cpu_time() - before < Duration::from_millis(100), "the relay spins");
    let data = bytes(2, 300_000);
    thread::scope(|scope| {
        clients.iter().for_each(|client| _ = scope.spawn(|| round_trip(client, &data)))
    });
    assert!(relay.daemon.lines().len() < 6);
}

#[test]
fn without_a_pipe_the_bytes_are_copied() {
    let backend = Backend::echo();
    let relay = Relay::start(&format!("--to {backend} --method splice"));
    let client = relay.connect();
    relay.await_metric("backend_connections_total", 1);
    let pid = rustix::process::Pid::from_raw(relay.daemon.pid() as i32);
    let none = rustix::process::Rlimit { current: Some(3), maximum: Some(3) };
    rustix::process::prlimit(pid, rustix::process::Resource::Nofile, none).unwrap();
    round_trip(&client, &bytes(3, 1 << 20));
    let line = relay.logged("closed_by");
    assert_eq!((&line["method"], &line["spliced"]), (&"read-write".into(), &0.into()));
}
