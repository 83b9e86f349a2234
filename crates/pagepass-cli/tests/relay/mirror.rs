use std::io::{ErrorKind, Read, Write};
use std::thread;

use pagepass_testkit::{assert_same, bytes};

use crate::harness::*;

#[test]
fn the_mirror_gets_what_the_client_sent_and_its_replies_go_nowhere() {
    let data = bytes(1, 3 << 20);
    for method in METHODS {
        let (backend, mirror) = (Backend::echo(), Backend::new());
        let relay = Relay::start(&format!("--to {backend} --mirror {mirror} --method {method}"));
        let client = relay.connect();
        let mut observer = mirror.accept();
        observer.write_all(&vec![b'x'; 8 << 20]).unwrap();
        ping(&client);
        expect(&observer, b"ping");

        // Only read once the client has gone: a mirror outlives its connection.
        round_trip(&client, &data);
        relay.await_metric("relay_open_connections", 0);
        let (mirrored, error) = read_rest(observer);
        assert_eq!(error, None);
        assert_same(&mirrored, &data);
        relay.await_metric("mirrors_total complete", 1);
        assert_eq!(relay.metric("mirror_bytes_total"), 4 + (3 << 20));
    }
}

#[test]
fn a_mirror_that_stops_reading_is_cut_at_a_prefix() {
    let data = bytes(2, 12 << 20);
    for method in METHODS {
        let (backend, mirror) = (Backend::echo(), Backend::new());
        let relay = Relay::start(&format!("--to {backend} --mirror {mirror} --method {method}"));
        let client = relay.connect();
        let observer = mirror.accept();
        round_trip(&client, &data);
        assert_eq!(relay.metric("mirrors_total slow"), 1);
        let (mirrored, error) = read_rest(observer);
        assert_eq!(error, Some(ErrorKind::ConnectionReset));
        assert_same(&mirrored, &data[..mirrored.len()]);
    }
}

#[test]
fn a_mirror_that_is_down_is_counted_and_tried_again() {
    let (backend, mirror) = (Backend::echo(), Backend::down());
    let relay = Relay::start(&format!("--to {backend} --mirror {mirror}"));
    (0..5).for_each(|_| round_trip(&relay.connect(), b"hello"));
    relay.await_metric("mirrors_total", 5);
    assert!(relay.metric("mirrors_total failed") > 0);

    mirror.listen(8);
    let observer = thread::spawn(move || read_rest(mirror.accept()));
    pagepass_testkit::eventually("the mirror is used", || {
        round_trip(&relay.connect(), b"again");
        observer.is_finished()
    });
    assert_eq!(observer.join().unwrap(), (b"again".to_vec(), None));
}

#[test]
fn a_share_of_connections_is_mirrored() {
    let (backend, mirror) = (Backend::echo(), Backend::echo());
    let relay = Relay::start(&format!("--to {backend} --mirror {mirror} --mirror-share 25%"));
    (0..20).for_each(|_| round_trip(&relay.connect(), b"x"));
    relay.await_metric("mirrors_total complete", 5);
    assert_eq!(relay.metric("mirror_bytes_total"), 5);
}

#[test]
fn a_clients_reset_reaches_the_mirror_after_its_bytes() {
    let (backend, mirror) = (Backend::echo(), Backend::new());
    let relay = Relay::start(&format!("--to {backend} --mirror {mirror}"));
    let client = relay.connect();
    ping(&client);
    reset(client);
    assert_eq!(read_rest(mirror.accept()), (b"ping".to_vec(), Some(ErrorKind::ConnectionReset)));
}

#[test]
fn a_mirror_gets_the_second_message_only_once_it_has_answered_the_first() {
    let (backend, mirror) = (Backend::echo(), Backend::new());
    let relay = Relay::start(&format!("--to {backend} --mirror {mirror}"));
    let client = relay.connect();
    let mut observer = mirror.accept();
    (0..3).for_each(|_| ping(&client));
    drop(client);
    for _ in 0..3 {
        let mut message = [0; 100];
        assert_eq!(observer.read(&mut message).unwrap(), 4);
        observer.write_all(b"pong").unwrap();
    }
    assert_eq!(read_rest(observer), (Vec::new(), None));
    relay.await_metric("mirrors_total complete", 1);
}

#[test]
fn a_mirror_that_hangs_up_early_is_not_counted_as_complete() {
    let (backend, mirror) = (Backend::echo(), Backend::new());
    let relay = Relay::start(&format!("--to {backend} --mirror {mirror}"));
    let client = relay.connect();
    drop(mirror.accept());
    round_trip(&client, b"hello");
    relay.await_metric("mirrors_total", 1);
    assert_eq!(relay.metric("mirrors_total failed"), 1);
}
