//! The pump and the tee, on real sockets, pipes and files.

#![cfg(zero_copy)]

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use pagepass::relay::{Chunk, Pump, Tee};
use pagepass::{Method, Side, Stop};
use pagepass_testkit::{PATIENCE, assert_same, bytes, eventually};
use rustix::net::{SendFlags, sockopt};

fn pumps() -> [Pump; 3] {
    [Pump::new(), Pump::starting_at(Method::Splice), Pump::starting_at(Method::ReadWrite)]
}

/// The peer's blocking end, and our non-blocking one.
fn tcp() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (ours, _) = listener.accept().unwrap();
    ours.set_nonblocking(true).unwrap();
    (peer, ours)
}

fn read_all(mut from: impl Read) -> Vec<u8> {
    let mut all = Vec::new();
    from.read_to_end(&mut all).unwrap();
    all
}

/// A socket that gives `data` and then ends.
fn feeding(data: &[u8]) -> TcpStream {
    let ((mut peer, source), data) = (tcp(), data.to_vec());
    thread::spawn(move || peer.write_all(&data));
    source
}

#[test]
fn every_method_delivers_through_a_small_sink() {
    let data = bytes(1, 3 << 20);
    let methods = [Method::Splice, Method::Splice, Method::ReadWrite];
    for (mut pump, method) in pumps().into_iter().zip(methods) {
        let (sink, peer) = UnixStream::pair().unwrap();
        sink.set_nonblocking(true).unwrap();
        sockopt::set_socket_send_buffer_size(&sink, 4096).unwrap();
        let reader = thread::spawn(|| read_all(peer));
        pump.push(&data[..7]).unwrap();
        let moved = pump.run_to_end(feeding(&data[7..]), sink, Some(PATIENCE)).unwrap();
        assert_same(&reader.join().unwrap(), &data);
        assert_eq!((moved, pump.method(), pump.pending()), (3 << 20, method, 0));
    }
}

#[test]
fn small_messages_are_copied_unless_splice_is_forced() {
    for (mut pump, spliced) in pumps().into_iter().zip([0, 2, 0]) {
        let (_peer, sink) = tcp();
        pump.run_to_end(feeding(b"hi"), sink, None).unwrap();
        assert_eq!((pump.moved(), pump.moved_by(Method::Splice)), (2, spliced));
    }
}

#[test]
fn a_length_and_an_offset_place_parts_of_a_stream_in_a_file() {
    let data = bytes(2, 500_000);
    for mut pump in pumps() {
        let (source, file) = (feeding(&data), tempfile::tempfile().unwrap());
        pump.set_len(300_000).set_offset(100_000).run_to_end(&source, &file, None).unwrap();
        pump.set_len(100_000).set_offset(0).run_to_end(&source, &file, None).unwrap();
        assert_same(&read_all(&file), &[&data[300_000..400_000], &data[..300_000]].concat());

        let error = pump.set_len(100_001).run_to_end(&source, &file, None).unwrap_err();
        assert_eq!((error.side(), error.moved()), (Side::Source, 100_000));
        assert_eq!(error.cause().kind(), ErrorKind::UnexpectedEof);
    }
}

#[test]
fn an_end_that_refuses_splice_gets_the_same_bytes() {
    let (data, file) = (bytes(3, 400_000), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, b"old").unwrap();
    let appending = File::options().append(true).open(&file).unwrap();
    let mut pump = Pump::starting_at(Method::Splice);
    pump.run_to_end(feeding(&data), appending, None).unwrap();
    assert_same(&fs::read(&file).unwrap(), &[b"old", &data[..]].concat());
    assert_eq!(pump.refusal().unwrap().kind(), ErrorKind::InvalidInput);

    let (reader, writer) = io::pipe().unwrap();
    let status = File::open("/proc/self/status").unwrap();
    Pump::starting_at(Method::Splice).run_to_end(status, writer, None).unwrap();
    assert!(read_all(reader).starts_with(b"Name:"));
}

#[test]
fn bytes_after_an_urgent_byte_arrive() {
    for ends in [false, true] {
        for mut pump in pumps() {
            let ((mut client, source), (server, sink)) = (tcp(), tcp());
            client.write_all(b"a").unwrap();
            rustix::net::send(&client, b"!", SendFlags::OOB).unwrap();
            client.write_all(b"b").unwrap();
            if ends {
                client.shutdown(Shutdown::Write).unwrap();
            } else {
                pump.set_len(2);
            }
            pump.run_to_end(source, sink, Some(PATIENCE)).unwrap();
            assert_eq!(read_all(server), b"ab");
        }
    }
}

#[test]
fn a_reset_comes_after_the_bytes_before_it() {
    for mut pump in pumps() {
        let ((mut client, source), (_server, sink)) = (tcp(), tcp());
        client.write_all(b"last").unwrap();
        sockopt::set_socket_linger(&client, Some(Duration::ZERO)).unwrap();
        drop(client);
        let error = pump.run_to_end(source, sink, None).unwrap_err();
        assert_eq!((error.side(), error.moved()), (Side::Source, 4));
        assert_eq!(error.cause().kind(), ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_budget_bounds_a_turn_and_idleness_bounds_a_wait() {
    for mut pump in pumps() {
        let ((mut client, source), (_server, sink)) = (tcp(), tcp());
        client.write_all(b"0123456789").unwrap();
        eventually("the bytes arrive", || source.peek(&mut [0]).is_ok());
        let progress = pump.run(&source, &sink, 4).unwrap();
        assert_eq!((progress.bytes, progress.stop), (4, Stop::BudgetSpent));
        let error = pump.run_to_end(source, sink, Some(Duration::from_millis(10))).unwrap_err();
        assert_eq!((error.moved(), error.cause().kind()), (6, ErrorKind::TimedOut));
    }
}

#[test]
fn of_three_tees_the_stalled_one_is_cut_at_a_prefix() {
    let data = bytes(4, 2 << 20);
    for (mut pump, teed) in pumps().into_iter().zip([true, true, false]) {
        let source = feeding(&data);
        let files = [(); 3].map(|()| tempfile::NamedTempFile::new().unwrap());
        let appending = File::options().append(true).open(&files[2]).unwrap();
        let (stalled, observer) = UnixStream::pair().unwrap();
        stalled.set_nonblocking(true).unwrap();
        let (mut tees, mut errors) = ([0, 300_000, 0].map(Tee::new), Vec::new());
        let mut tap = |chunk: &mut Chunk<'_>| {
            tees[0].send(chunk, &files[1]).unwrap();
            errors.extend(tees[1].send(chunk, &stalled).err());
            tees[2].send(chunk, &appending).unwrap();
        };
        while pump.run_tapped(&source, &files[0], 100_000, &mut tap).unwrap().stop != Stop::Done {}

        drop(stalled);
        assert_same(&read_all(observer), &data[..tees[1].moved() as usize]);
        assert_eq!(errors[0].cause().kind(), ErrorKind::QuotaExceeded);
        assert_eq!(tees[0].moved_by(Method::Splice) > 0, teed);
        for file in files {
            assert_same(&fs::read(file).unwrap(), &data);
        }
    }
}
