//! Flow control in both directions.

use pagepass_http::http2::Violation;
use pagepass_http::http2::limits::RECEIVE_WINDOW;

use crate::client::*;

#[test]
fn a_body_stops_at_the_smaller_window_and_goes_on_when_it_opens() {
    let mut client = Client::new();
    client.download(1, None, 70_000);
    assert_eq!(client.read_all(), [16_384, 16_384, 16_384, 16_383]);
    client.send(number(WINDOW_UPDATE, 1, 100_000)).unwrap();
    assert_eq!(client.read_all(), [], "the connection's window is still shut");
    client.send(number(WINDOW_UPDATE, 0, 13)).unwrap();
    assert_eq!(client.read_all(), [13]);
    client.send(number(WINDOW_UPDATE, 0, 100_000)).unwrap();
    assert_eq!(client.read_all(), [4452]);
    assert!(client.server.is_idle());
}

#[test]
fn a_smaller_initial_window_puts_open_streams_in_debt() {
    let mut client = Client::new();
    client.send(setting(INITIAL_WINDOW_SIZE, 10)).unwrap();
    client.download(1, None, 100);
    assert_eq!(client.read_all(), [10]);
    client.send(setting(INITIAL_WINDOW_SIZE, 4)).unwrap();
    client.send(number(WINDOW_UPDATE, 1, 6)).unwrap();
    assert_eq!(client.read_all(), []);
    client.send(number(WINDOW_UPDATE, 1, 1)).unwrap();
    assert_eq!(client.read_all(), [1]);
}

#[test]
fn frames_are_as_long_as_the_client_allows() {
    let mut client = Client::wide_open();
    client.send(setting(MAX_FRAME_SIZE, 200_000)).unwrap();
    client.download(1, None, 450_000);
    assert_eq!(client.read_all(), [200_000, 200_000, 50_000]);
}

#[test]
fn a_body_in_pieces_can_end_with_a_shut_window() {
    let mut client = Client::new();
    client.send(setting(INITIAL_WINDOW_SIZE, 5)).unwrap();
    client.get(1, &[]);
    client.server.offer(1, 5, false);
    assert_eq!(client.read_all(), [5]);
    client.server.offer(1, 0, true);
    assert_eq!(client.read_all(), [0]);
    assert!(client.server.is_idle());
}

#[test]
fn an_upload_gets_more_window_only_as_it_is_consumed() {
    let mut client = Client::new();
    client.upload(1, &[]);
    client.send(frame(DATA, 0, 1, &[7; 1000])).unwrap();
    assert_eq!(client.frames(), []);
    client.server.release(1, 400, &mut client.out);
    let increment = RECEIVE_WINDOW - 65_535 + 400;
    assert_eq!(client.frames(), [1, 0].map(|stream| number(WINDOW_UPDATE, stream, increment)));
}

#[test]
fn padding_is_counted_and_not_delivered() {
    let mut client = Client::new();
    client.upload(1, &[("content-length", "2")]);
    let seen = client.send(frame(DATA, PADDED | END_STREAM, 1, b"\x03hi\0\0\0"));
    assert_eq!(seen, Ok(vec![Seen::Body(b"hi".to_vec(), true)]));
    assert!(client.frames().contains(&number(WINDOW_UPDATE, 0, RECEIVE_WINDOW - 65_535 + 4)));
}

#[test]
fn overrunning_the_connections_window_ends_it() {
    let mut client = Client::new();
    client.upload(1, &[]);
    let results = [(); 4].map(|()| client.send(frame(DATA, 0, 1, &[0; 16_384])).err());
    assert_eq!(results, [None, None, None, Some(Violation::WindowExceeded)]);
}

#[test]
fn overrunning_a_streams_window_resets_only_that_stream() {
    let mut client = Client::new();
    client.upload(1, &[]);
    client.upload(3, &[]);
    client.send(frame(DATA, 0, 3, b"x")).unwrap();
    client.server.release(3, 1, &mut client.out);
    let seen = [(); 4].map(|()| client.send(frame(DATA, 0, 1, &[0; 16_384])).unwrap());
    assert_eq!(seen[3], [Seen::Reset(1)]);
    assert_eq!(client.frames().last(), Some(&number(RST_STREAM, 1, 3)));
}

#[test]
fn what_a_cancelled_upload_held_returns_to_the_connection() {
    let mut client = Client::new();
    client.upload(1, &[]);
    client.send(frame(DATA, 0, 1, &[0; 1000])).unwrap();
    assert_eq!(client.send(number(RST_STREAM, 1, 8)), Ok(vec![Seen::Reset(1)]));
    assert_eq!(client.frames(), [number(WINDOW_UPDATE, 0, RECEIVE_WINDOW - 65_535 + 1000)]);
}
