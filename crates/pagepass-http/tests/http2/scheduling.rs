//! Which stream sends next.

use crate::client::*;

const LARGE: u64 = 100 << 20;

fn downloading(priorities: &[Option<&str>]) -> Client {
    let mut client = Client::wide_open();
    for (stream, priority) in (1..).step_by(2).zip(priorities) {
        client.download(stream, *priority, LARGE);
    }
    client
}

#[test]
fn streams_without_a_priority_take_turns() {
    assert_eq!(downloading(&[None; 3]).turns(7), [1, 3, 5, 1, 3, 5, 1]);
}

#[test]
fn a_small_asset_waits_one_turn_behind_an_equal_download() {
    let mut client = downloading(&[None]);
    client.turns(3);
    client.download(3, None, 100);
    assert_eq!(client.turns(3), [1, 3, 1]);
}

#[test]
fn the_more_urgent_goes_first() {
    let mut client = downloading(&[Some("u=5, i"), Some("u=1, i"), Some("u=1, i")]);
    assert_eq!(client.turns(4), [3, 5, 3, 5]);
}

#[test]
fn non_incremental_streams_finish_one_by_one_beside_the_incremental() {
    let mut client = downloading(&[Some("u=3"), Some("u=3"), Some("i")]);
    assert_eq!(client.turns(6), [1, 5, 1, 5, 1, 5]);
}

#[test]
fn the_least_urgent_is_not_starved() {
    let turns = downloading(&[Some("u=0"), Some("u=7")]).turns(170);
    assert_eq!(turns.iter().filter(|&&stream| stream == 3).count(), 10);
}

#[test]
fn a_priority_update_applies_even_ahead_of_its_request() {
    let mut client = downloading(&[None, None]);
    client.send(frame(PRIORITY_UPDATE, 0, 0, b"\0\0\0\x03u=1")).unwrap();
    assert_eq!(client.turns(2), [3, 3]);
    client.send(frame(PRIORITY_UPDATE, 0, 0, b"\0\0\0\x05u=0")).unwrap();
    client.download(5, Some("u=7"), LARGE);
    assert_eq!(client.turns(2), [5, 5]);
}

#[test]
fn a_paused_or_blocked_stream_holds_up_no_other() {
    let mut client = downloading(&[Some("u=0"), Some("u=0")]);
    client.server.pause(1);
    assert_eq!(client.turns(2), [3, 3]);
    client.server.resume(1);
    assert_eq!(client.turns(1), [1]);
    client.send(setting(INITIAL_WINDOW_SIZE, 0)).unwrap();
    client.send(number(WINDOW_UPDATE, 3, 1 << 20)).unwrap();
    assert_eq!(client.turns(1), [3]);
}
