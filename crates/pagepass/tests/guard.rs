//! One version or an error, and no new wait for a reader. The command's tests have the trials of
//! every kind of change.

#![cfg(zero_copy)]

use std::fs::{File, FileTimes};
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use pagepass::copy::{Copier, Reason, Span, copy};
use pagepass::guard::{Guard, Next, Tail, Version, has_drained};
use pagepass::{Method, Side};
use pagepass_testkit::{age_file, assert_same, bytes, eventually};

fn at_rest(content: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(content, 0).unwrap();
    age_file(&file);
    file
}

fn touch(file: &File) {
    let now = SystemTime::now();
    file.set_times(FileTimes::new().set_accessed(now).set_modified(now)).unwrap();
}

fn tcp_pair(address: &str, connect_to: &str) -> Option<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind(address).ok()?;
    let client = TcpStream::connect((connect_to, listener.local_addr().unwrap().port())).ok()?;
    Some((listener.accept().unwrap().0, client))
}

#[test]
fn the_last_byte_is_given_only_after_the_drain_and_the_check() {
    let changes: [(fn(&File), _); 5] = [
        (|_| {}, None),
        (touch, None),
        (|file| file.write_all_at(b"x", 0).unwrap(), Some(ErrorKind::InvalidData)),
        (
            |file| [file.write_all_at(b"x", 0).unwrap(), touch(file)][0],
            Some(ErrorKind::InvalidData),
        ),
        (|file| file.set_len(5).unwrap(), Some(ErrorKind::UnexpectedEof)),
    ];
    for (change, failure) in changes {
        let file = at_rest(&[7; 1 << 20]);
        let mut guard = Guard::new(Version::of(&file).unwrap(), Some(0..1 << 20), Tail::Len(1000));
        assert_eq!(guard.next(&file).unwrap(), Next::Lend { offset: 0, len: (1 << 20) - 1000 });
        assert_eq!(guard.next(&file).unwrap(), Next::Write([7; 999].into()));
        assert_eq!((guard.next(&file).unwrap(), guard.remaining()), (Next::Drain(999), 1));
        change(&file);
        let last = std::iter::repeat_with(|| guard.next(&file))
            .find(|next| !matches!(next, Ok(Next::Sleep(_))));
        let last = last.unwrap().map_err(|error| (error.side(), error.cause().kind()));
        assert_eq!(
            last,
            failure.map_or(Ok(Next::Write([7].into())), |kind| Err((Side::Source, kind)))
        );
    }
}

#[test]
fn what_a_peer_on_this_host_has_not_read_counts_as_queued() {
    for (address, to) in [("127.0.0.1:0", "127.0.0.1"), ("[::1]:0", "::1"), ("[::]:0", "127.0.0.1")]
    {
        let Some((mut socket, mut peer)) = tcp_pair(address, to) else {
            pagepass_testkit::skip!("there is no IPv6")
        };
        socket.write_all(&[0; 1000]).unwrap();
        eventually("it is acknowledged", || pagepass::internal::unacknowledged(&socket) == 0);
        assert_eq!([999, 1000].map(|len| has_drained(&socket, len)), [false, true], "{address}");
        peer.read_exact(&mut [0; 400]).unwrap();
        assert_eq!([599, 600].map(|len| has_drained(&socket, len)), [false, true]);
        drop(peer);
        eventually("a reader that has left holds nothing", || has_drained(&socket, 0));
    }
}

#[test]
fn a_copy_that_fits_in_its_sink_returns_before_anything_is_read() {
    let content = bytes(1, 1 << 20);
    let (socket, mut peer) = tcp_pair("127.0.0.1:0", "127.0.0.1").unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(10))).unwrap();
    let file = at_rest(&content);
    let copied = copy(&file, socket).unwrap();
    assert_eq!(copied.skipped().last(), Some((Method::Mmap, Reason::MayChange)));
    file.write_all_at(&vec![0; 1 << 20], 0).unwrap();
    let mut received = Vec::new();
    peer.read_to_end(&mut received).unwrap();
    assert_same(&received, &content);
}

#[test]
fn most_of_a_large_file_is_lent_and_all_of_one_that_goes_to_a_file() {
    let file = at_rest(&vec![1; 24 << 20]);
    let (mut reader, writer) = std::io::pipe().unwrap();
    let reader =
        std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()).unwrap());
    let copied = Copier::new().copy(&file, writer, Span::all().source_offset(0)).unwrap();
    assert_eq!(
        (copied.bytes_by(Method::Sendfile), reader.join().unwrap()),
        ((16 << 20) - (64 << 10), 24 << 20)
    );
    assert_eq!(copy(&file, tempfile::tempfile().unwrap()).unwrap().bytes_by(Method::ReadWrite), 0);
}

#[test]
fn a_copy_to_a_file_fails_if_its_source_is_written_meanwhile() {
    for is_fresh in [false, true] {
        let file = at_rest(&[1; 1 << 20]);
        is_fresh.then(|| touch(&file));
        let mut copier = Copier::new().without(Method::Reflink).step(4096);
        let copied = copier.copy_with(&file, tempfile::tempfile().unwrap(), Span::all(), |step| {
            (step.bytes > 0).then(|| file.write_all_at(b"2", 1_000_000).unwrap());
            Continue(())
        });
        assert_eq!(copied.unwrap_err().cause().kind(), ErrorKind::InvalidData);
    }
}

#[cfg(feature = "tokio")]
#[test]
fn send_file_waits_for_its_reader_without_the_runtimes_timer_and_ends_short_after_a_change() {
    use pagepass::tokio::Transfer;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    for is_changed in [false, true] {
        let (file, (socket, mut peer)) = (
            std::sync::Arc::new(at_rest(&[1; 1 << 20])),
            tcp_pair("127.0.0.1:0", "127.0.0.1").unwrap(),
        );
        let (transfer, writer) = (Transfer::new().peer_reads(), std::sync::Arc::clone(&file));
        let watcher = transfer.clone();
        let reader = std::thread::spawn(move || {
            eventually("all but a byte is queued", || watcher.forward().bytes() == (1 << 20) - 1);
            is_changed.then(|| writer.write_all_at(b"2", 500_000).unwrap());
            std::io::copy(&mut peer, &mut std::io::sink()).unwrap()
        });
        socket.set_nonblocking(true).unwrap();
        let sent = runtime.block_on(async {
            transfer
                .send_file(file, &mut tokio::net::TcpStream::from_std(socket).unwrap(), ..)
                .await
        });
        assert_eq!(
            (sent.is_err(), reader.join().unwrap()),
            (is_changed, (1 << 20) - u64::from(is_changed))
        );
    }
}
