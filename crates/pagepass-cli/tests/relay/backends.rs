//! Balancing, retries, caps and health checks.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::harness::*;

fn names(relay: &Relay, count: usize) -> String {
    (0..count).map(|_| name_of(&relay.connect())).collect()
}

fn two() -> (Backend, Backend) {
    (Backend::new().named('a'), Backend::new().named('b'))
}

#[test]
fn round_robin_follows_weights_smoothly() {
    let (a, b) = two();
    assert_eq!(names(&Relay::start(&format!("--to {a},weight=2 {b}")), 9), "abaabaaba");
}

#[test]
fn least_connections_fills_the_emptier_backend() {
    let (a, b) = two();
    let relay = Relay::start(&format!("--to {a} --to {b} --balance least-connections"));
    let mut clients: Vec<_> = (0..6).map(|_| relay.connect()).map(|c| (name_of(&c), c)).collect();
    clients.retain(|(name, _)| *name == 'a');
    relay.await_metric("backend_open", 3);
    for _ in 0..3 {
        let client = relay.connect();
        assert_eq!(name_of(&client), 'b');
        clients.push(('b', client));
    }
}

#[test]
fn source_hash_keeps_each_client_on_one_backend() {
    let (a, b) = two();
    let flags = format!("--to {a} {b} --balance source-hash");
    let spread = |relay: Relay| -> Vec<_> {
        (1..40).map(|host| name_of(&connect_from(host, relay.address(), |_| {}).unwrap())).collect()
    };
    let first = spread(Relay::start(&flags));
    assert_eq!(first, spread(Relay::start(&flags)));
    assert_eq!(first.iter().collect::<HashSet<_>>().len(), 2);
}

#[test]
fn a_refused_or_silent_backend_is_retried_on_the_next_with_no_byte_lost() {
    let (refusing, silent, good) = (Backend::down(), Backend::down(), Backend::echo());
    // With its backlog full, it ignores further attempts.
    silent.listen(0);
    let _filler = connect(silent.address);
    let relay =
        Relay::start(&format!("--to {refusing} {silent} --backup {good} --connect-timeout 500ms"));
    round_trip(&relay.connect(), b"sent before any backend answered");
    assert_eq!(relay.metric("backend_failures"), 2);
}

#[test]
fn with_no_backend_the_client_is_reset_and_the_log_says_why() {
    let backend = Backend::down();
    let relay = Relay::start(&format!("--to {backend}"));
    assert_turned_away(relay.address());
    let line = relay.logged("connect-failed");
    assert_eq!(
        (&line["closed_by"], &line["error"]),
        (&"relay".into(), &"connection refused".into())
    );
    backend.listen(8);
    let _backend = backend.named('a');
    assert_eq!(names(&relay, 1), "a");
}

#[test]
fn a_backup_serves_only_while_the_tcp_check_fails() {
    let (primary, backup) = (Backend::down(), Backend::new().named('b'));
    let relay = Relay::start(&format!(
        "--to {primary} --backup {backup} --health TCP --health-interval 20ms"
    ));
    relay.daemon.line("is down: connection refused");
    assert_eq!((names(&relay, 3), relay.metric("backend_failures")), ("bbb".into(), 0));
    primary.listen(128);
    let _primary = primary.named('a');
    relay.await_metric("backend_up", 2);
    assert_eq!(names(&relay, 3), "aaa");
}

#[test]
fn an_http_check_follows_the_status() {
    let status = Arc::new(AtomicU16::new(503));
    let current = Arc::clone(&status);
    let backend = Backend::new().serving(move |mut stream| {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status = if head[0] == "GET /healthz HTTP/1.1" { current.load(Relaxed) } else { 404 };
        let _ = write!(stream, "HTTP/1.1 {status} Status\r\nServer: test\r\n\r\n");
    });
    let relay = Relay::start(&format!("--to {backend} --health /healthz --health-interval 20ms"));
    relay.daemon.line("is down: /healthz gave status 503");
    assert_turned_away(relay.address());
    relay.logged("no-backend");
    status.store(204, Relaxed);
    relay.daemon.line("is up");
}

#[test]
fn a_full_backend_queues_clients_in_order() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend},max=1 --queue 4"));
    let mut served = relay.pair(&backend);
    let waiting = [1, 2, 3, 4].map(|number| {
        let mut client = relay.connect();
        client.write_all(&[number]).unwrap();
        relay.await_metric("queued", number.into());
        (number, client)
    });
    assert_turned_away(relay.address());
    relay.logged("queue-full");
    for (number, client) in waiting {
        assert_eq!(relay.metric("backend_connections_total"), u64::from(number));
        drop(served);
        served = (client, backend.accept());
        expect(&served.1, &[number]);
        relay.await_metric("backend_connections_total", u64::from(number) + 1);
    }
}

#[test]
fn a_queued_client_times_out() {
    let backend = Backend::new();
    let relay = Relay::start(&format!("--to {backend},max=1 --queue-timeout 100ms"));
    let _served = relay.pair(&backend);
    assert_turned_away(relay.address());
    relay.logged("queue-timeout");
}
