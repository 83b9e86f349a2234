//! How a connection opens, how streams close, and how it ends.

use pagepass_http::http2::hpack::{Effort, encode_field};
use pagepass_http::http2::{ErrorCode, PREFACE, Violation};

use crate::client::*;

fn goaway(last: u32) -> Frame {
    frame(GOAWAY, 0, 0, &[last.to_be_bytes(), [0; 4]].concat())
}

#[test]
fn the_preface_and_settings_must_come_first() {
    assert_eq!(Client::silent().send_bytes(&PREFACE[..10]), Ok(vec![]));
    assert_eq!(Client::silent().send_bytes(b"GET"), Err(Violation::BadPreface));
    let mut client = Client::silent();
    client.send_bytes(PREFACE).unwrap();
    assert_eq!(client.send(frame(PING, 0, 0, &[0; 8])), Err(Violation::BadPreface));
}

#[test]
fn each_bad_frame_is_named() {
    for (bad, violation) in [
        (frame(DATA, 0, 1, &[0; 16_385]), Violation::FrameTooLarge),
        (frame(PING, 0, 0, b"short"), Violation::WrongLength),
        (frame(DATA, 0, 0, b""), Violation::WrongStream),
        (frame(DATA, PADDED, 5, b"\x01"), Violation::TooMuchPadding),
        (frame(5, 0, 5, b""), Violation::PushFromClient),
        (setting(MAX_FRAME_SIZE, 16_383), Violation::BadSetting),
        (frame(DATA, 0, 7, b""), Violation::IdleStream),
        (frame(HEADERS, END_HEADERS, 3, b"\x82"), Violation::StreamOutOfOrder),
        (frame(HEADERS, END_HEADERS, 6, b"\x82"), Violation::StreamOutOfOrder),
        (frame(HEADERS, END_HEADERS, 1, b"\x82"), Violation::StreamReused),
        (frame(CONTINUATION, 0, 5, b""), Violation::StrayContinuation),
        (number(WINDOW_UPDATE, 0, 0), Violation::ZeroIncrement),
        (number(WINDOW_UPDATE, 0, i32::MAX as u32), Violation::WindowOverflow),
    ] {
        let mut client = Client::new();
        client.get(1, &[]);
        client.answer(1);
        client.upload(5, &[]);
        assert_eq!(client.send(bad), Err(violation));
        let last = client.frames().pop().unwrap();
        let numbers = [5, violation.code() as u32].map(u32::to_be_bytes).concat();
        assert_eq!(last.payload, [numbers, violation.to_string().into_bytes()].concat());
        assert_eq!(client.server.abandon().collect::<Vec<_>>(), [5]);
    }
}

#[test]
fn a_drain_answers_requests_that_were_in_flight() {
    let mut client = Client::new();
    client.server.drain(&mut client.out);
    let [warning, ping] = client.frames().try_into().unwrap();
    assert_eq!(warning, goaway(i32::MAX as u32));
    assert_eq!(client.get(1, &[]), [Seen::Request(1)]);
    client.send(frame(PING, ACK, 0, &ping.payload)).unwrap();
    assert_eq!(client.frames(), [goaway(1)]);

    assert_eq!(client.headers(3, 0, &GET), Ok(vec![]));
    assert_eq!(client.send(frame(DATA, END_STREAM, 3, b"")), Ok(vec![]));
    assert!(!client.server.is_finished());
    client.answer(1);
    assert!(client.server.is_finished());
}

#[test]
fn frames_that_cross_our_reset_are_ignored_and_still_decoded() {
    let mut client = Client::new();
    client.upload(1, &[]);
    assert_eq!(client.server.reset(1, ErrorCode::Internal, &mut client.out), Some(1));
    assert_eq!(client.send(frame(DATA, 0, 1, b"late")), Ok(vec![]));
    assert_eq!(client.headers(1, END_STREAM, &[("x-sum", "1")]), Ok(vec![]));
    assert_eq!(client.get(3, &[("x-sum", "1")]), [Seen::Request(3)]);
    assert_eq!(client.frames().iter().filter(|frame| frame.kind == RST_STREAM).count(), 1);
}

#[test]
fn after_an_early_reply_a_short_body_may_end_and_a_long_one_is_stopped() {
    let stop = |stream| number(RST_STREAM, stream, 0);
    let mut client = Client::new();
    client.upload(1, &[]);
    client.answer(1);
    assert_eq!(client.send(frame(DATA, END_STREAM, 1, b"short")), Ok(vec![]));
    assert!(!client.frames().contains(&stop(1)));

    client.upload(3, &[]);
    client.answer(3);
    let is_stopped = |_: &_| {
        assert_eq!(client.send(frame(DATA, 0, 3, &[0; 16_384])), Ok(vec![]));
        client.frames().contains(&stop(3))
    };
    assert_eq!((1..100).find(is_stopped), Some(64));
}

#[test]
fn a_long_response_block_is_continued() {
    let (mut client, value) = (Client::new(), vec![b'v'; 40_000]);
    client.get(1, &[]);
    let fields = |out: &mut Vec<u8>| encode_field(b"link", &value, Effort::Quick, out);
    client.server.respond(1, 200, true, &mut client.out, fields);
    let frames = client.frames();
    let shape: Vec<_> = frames.iter().map(|frame| (frame.kind, frame.flags)).collect();
    assert_eq!(shape, [(HEADERS, END_STREAM), (CONTINUATION, 0), (CONTINUATION, END_HEADERS)]);
    let block: Vec<u8> = frames.into_iter().flat_map(|frame| frame.payload).collect();
    assert_eq!(loona_hpack::Decoder::new().decode(&block).unwrap()[1].1, value);
}

#[test]
fn a_smaller_header_table_is_confirmed_once() {
    let mut client = Client::new();
    client.send(setting(1, 100)).unwrap();
    client.frames();
    let blocks = [1, 3].map(|stream| {
        client.get(stream, &[]);
        client.answer(stream);
        client.frames().remove(0).payload
    });
    assert_eq!(blocks, [b"\x20\x89".as_slice(), b"\x89"]);
}
