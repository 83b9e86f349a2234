//! Each limit holds exactly where it is stated, and honest clients stay below it.

use std::time::Duration;

use pagepass_http::http2::hpack::DecodeError;
use pagepass_http::http2::{Violation, limits};

use crate::client::*;

type Act = fn(&mut Client, u32) -> Result<Vec<Seen>, Violation>;

/// How often `act` is allowed, and what ends it.
fn flood(client: &mut Client, act: Act) -> (u32, Violation) {
    (0..100_000).find_map(|count| Some((count, act(client, count).err()?))).expect("no limit")
}

fn cancel(client: &mut Client, count: u32) -> Result<Vec<Seen>, Violation> {
    client.get(count * 2 + 1, &[]);
    client.send(number(RST_STREAM, count * 2 + 1, 8))
}

#[test]
fn floods_end_the_connection_at_their_limits() {
    let empty = (limits::EMPTY_FRAMES.burst, Violation::TooManyEmptyFrames);
    let resets = (limits::RESETS.burst, Violation::TooManyResets);
    let floods: [(Act, _); 9] = [
        (cancel, resets),
        (|client, n| client.headers(n * 2 + 1, END_STREAM, &GET[..1]), resets),
        (
            |client, n| {
                client.get(n * 2 + 1, &[]);
                client.send(frame(DATA, 0, n * 2 + 1, b"after the end"))
            },
            resets,
        ),
        (
            |client, _| client.send(frame(PING, 0, 0, &[0; 8])),
            (limits::PINGS.burst, Violation::TooManyPings),
        ),
        (
            |client, _| client.send(frame(SETTINGS, 0, 0, b"")),
            (limits::SETTINGS.burst - 1, Violation::TooManySettings),
        ),
        (|client, _| client.send(number(WINDOW_UPDATE, 0, 1)), empty),
        (|client, _| client.send(frame(0xee, 0, 0, b"")), empty),
        (|client, _| client.send(frame(PRIORITY_UPDATE, 0, 0, b"\0\0\0\x01i")), empty),
        (
            |client, n| {
                if n == 0 {
                    client.upload(1, &[]);
                }
                client.send(frame(DATA, 0, 1, b""))
            },
            empty,
        ),
    ];
    for (place, (act, expected)) in floods.into_iter().enumerate() {
        let mut client = Client::new();
        assert_eq!(flood(&mut client, act), expected, "flood {place}");
        let goaway = client.frames().pop().unwrap();
        assert_eq!((goaway.kind, goaway.payload[7]), (GOAWAY, 11), "flood {place}");
        assert!(client.server.is_finished());
    }
}

#[test]
fn an_allowance_comes_back_with_time_up_to_its_burst() {
    for (seconds, allowed) in [(2, 2 * limits::RESETS.per_second), (3600, limits::RESETS.burst)] {
        let mut client = Client::new();
        (0..limits::RESETS.burst).for_each(|count| drop(cancel(&mut client, count).unwrap()));
        client.now += Duration::from_secs(seconds);
        let (count, _) = flood(&mut client, |client, n| cancel(client, limits::RESETS.burst + n));
        assert_eq!(count, allowed);
    }
}

#[test]
fn a_download_pays_for_its_window_updates_and_pings() {
    let mut client = Client::new();
    client.send(setting(INITIAL_WINDOW_SIZE, 13)).unwrap();
    client.download(1, None, 13 * 20_000);
    for _ in 0..20_000 {
        assert_eq!(client.read_all(), [13]);
        client.send(number(WINDOW_UPDATE, 1, 13)).unwrap();
        client.send(number(WINDOW_UPDATE, 0, 13)).unwrap();
        client.send(frame(PING, 0, 0, &[0; 8])).unwrap();
    }
}

#[test]
fn one_stream_too_many_is_refused_and_may_be_retried() {
    let mut client = Client::new();
    let beyond = limits::STREAMS as u32 * 2 + 1;
    (1..beyond).step_by(2).for_each(|stream| client.upload(stream, &[]));
    assert_eq!(client.get(beyond, &[]), []);
    assert_eq!(client.frames(), [number(RST_STREAM, beyond, 7)]);
    client.send(number(RST_STREAM, 1, 8)).unwrap();
    assert_eq!(client.get(beyond + 2, &[]), [Seen::Request(beyond + 2)]);
}

#[test]
fn a_block_cannot_go_on_for_ever() {
    let empty: Act = |client, _| client.send(frame(CONTINUATION, 0, 1, b""));
    let full: Act = |client, _| client.send(frame(CONTINUATION, 0, 1, &[0; 16_384]));
    for (act, expected) in [
        (empty, (limits::CONTINUATIONS as u32, Violation::TooManyContinuations)),
        (full, (limits::HEADER_BLOCK as u32 / 16_384, Violation::BlockTooLarge)),
    ] {
        let mut client = Client::new();
        client.send(frame(HEADERS, 0, 1, b"")).unwrap();
        assert_eq!(flood(&mut client, act), expected);
    }
}

#[test]
fn a_block_that_expands_enormously_is_not_decoded() {
    let mut client = Client::new();
    let mut block = client.encode(&[("x", &"y".repeat(4000))]);
    block.resize(16_384, 0xbe);
    let result = client.send(frame(HEADERS, END_HEADERS, 1, &block));
    assert_eq!(result, Err(Violation::Hpack(DecodeError::TooLarge)));
}
