//! `FileSender` and `SendQueue` against real sockets with shrunken buffers.

#![cfg(zero_copy)]

use std::cell::Cell;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use pagepass::internal::{QueuedFile, SendQueue, page_cache};
use pagepass::{FileSender, Method, Side, Stop};
use pagepass_testkit::{assert_same, bytes, seeded, skip};
use proptest::prelude::*;
use rustix::net::sockopt::set_socket_send_buffer_size;

fn file_of(content: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(content).unwrap();
    file
}

fn narrow_pair() -> (UnixStream, UnixStream) {
    let (sink, peer) = UnixStream::pair().unwrap();
    set_socket_send_buffer_size(&sink, 1).unwrap();
    sink.set_nonblocking(true).unwrap();
    peer.set_nonblocking(true).unwrap();
    (sink, peer)
}

fn receive(mut peer: &UnixStream, received: &mut Vec<u8>) {
    assert_eq!(peer.read_to_end(received).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn every_method_sends_an_unaligned_range_over_tcp() {
    let content = bytes(1, 3 << 20);
    let file = file_of(&content);
    for &method in FileSender::METHODS {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sink = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let reader = std::thread::spawn(move || {
            let mut received = Vec::new();
            listener.accept().unwrap().0.read_to_end(&mut received).map(|_| received)
        });
        let mut sender = FileSender::starting_at(method);
        let progress = sender.send(&file, sink, 4097, 2_500_001).unwrap();
        assert_eq!((progress.bytes, progress.stop), (2_500_001, Stop::Done));
        assert_eq!(sender.method(), method);
        assert_same(&reader.join().unwrap().unwrap(), &content[4097..][..2_500_001]);
    }
}

#[test]
fn a_sink_opened_for_append_falls_back_to_mmap() {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, "old ").unwrap();
    let sink = OpenOptions::new().append(true).open(&path).unwrap();
    let mut sender = FileSender::new();
    assert_eq!(sender.send(file_of(b"new"), sink, 0, 3).unwrap().stop, Stop::Done);
    assert_eq!(sender.method(), Method::Mmap);
    assert_eq!(sender.refusal().unwrap().kind(), ErrorKind::InvalidInput);
    assert_eq!(std::fs::read(&path).unwrap(), b"old new");
}

#[test]
fn a_source_that_cannot_be_spliced_or_mapped_falls_back_to_reading() {
    let (sink, peer) = narrow_pair();
    let (mut sender, mut received) = (FileSender::new(), Vec::new());
    let progress = sender.send(File::open("/proc/self/status").unwrap(), &sink, 0, 5).unwrap();
    receive(&peer, &mut received);
    assert_eq!((progress.stop, sender.method()), (Stop::Done, Method::ReadWrite));
    assert_eq!(received, b"Name:");
}

#[test]
fn a_file_that_shrank_is_an_error_and_nothing_after_it_is_sent() {
    for &method in FileSender::METHODS {
        let (sink, peer) = narrow_pair();
        let file = Arc::new(file_of(b"0123456789"));
        let mut queue: SendQueue = SendQueue::new();
        queue.set_method(method);
        queue.push_bytes(b"<");
        queue.push_file(Arc::clone(&file), 0, 10);
        queue.push_bytes(b">");
        file.set_len(4).unwrap();
        let error = queue.send(&sink, u64::MAX).unwrap_err();
        assert_eq!((error.side(), error.moved()), (Side::Source, 5), "{method}");
        assert_eq!(error.cause().kind(), ErrorKind::UnexpectedEof);
        let mut received = Vec::new();
        receive(&peer, &mut received);
        assert_eq!(received, b"<0123", "{method}");
    }
}

#[test]
fn a_closed_peer_is_an_error_of_the_sink() {
    for &method in FileSender::METHODS {
        let (sink, _) = narrow_pair();
        let error = FileSender::starting_at(method).send(file_of(b"x"), sink, 0, 1).unwrap_err();
        assert_eq!((error.side(), error.cause().kind()), (Side::Sink, ErrorKind::BrokenPipe));
    }
}

struct Gated(File, Cell<bool>);

impl AsFd for Gated {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl QueuedFile for Gated {
    fn available(&self, _: u64, len: u64) -> io::Result<u64> {
        Ok(if self.1.get() { len } else { 0 })
    }
}

#[test]
fn a_cold_range_stops_the_queue_until_it_is_supplied_or_loaded() {
    let (sink, peer) = narrow_pair();
    let file = Gated(file_of(b"0123456789"), Cell::new(false));
    let mut queue = SendQueue::<&[u8], &Gated>::new();
    queue.push_bytes(b"<");
    queue.push_file(&file, 2, 6);
    assert_eq!(queue.send(&sink, u64::MAX).unwrap().stop, Stop::SourceEmpty);
    queue.supply_front(b"23");
    assert_eq!(queue.send(&sink, u64::MAX).unwrap().stop, Stop::SourceEmpty);
    assert!(matches!(queue.front_file(), Some((_, 4, 4))));
    file.1.set(true);
    assert_eq!(queue.send(&sink, u64::MAX).unwrap().stop, Stop::Done);
    let mut received = Vec::new();
    receive(&peer, &mut received);
    assert_eq!(received, b"<234567");
}

#[test]
fn the_probe_sees_eviction_and_loading() {
    let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.write_all(&bytes(2, 6 << 20)).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    if rustix::fs::fstatfs(&file).unwrap().f_type == libc::TMPFS_MAGIC {
        skip!("tmpfs cannot evict pages");
    }
    match page_cache::is_cached(&file, 0, 6 << 20) {
        None => skip!("this kernel has neither cachestat nor RWF_NOWAIT here"),
        Some(cached) => assert!(!cached),
    }
    page_cache::load(&file, 0, u64::MAX).unwrap();
    assert_eq!(page_cache::is_cached(&file, 0, 6 << 20), Some(true));
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn any_mix_of_pieces_survives_short_writes_and_budgets(
        pieces in prop::collection::vec((0..3, 0..20_000_usize, 0..20_000_usize), 0..40),
        method in prop::sample::select(FileSender::METHODS),
        budget in 1..30_000_u64,
        frame in 1..30_000_u64,
        by_reading: bool,
    ) {
        let content: Arc<[u8]> = bytes(3, 40_000).into();
        let file = Arc::new(file_of(&content));
        let (mut body, mut queue): (SendQueue, SendQueue) = Default::default();
        let (mut expected, mut from_files) = (Vec::new(), 0);
        for (kind, start, len) in pieces {
            expected.extend(&content[start..start + len]);
            match kind {
                0 => body.push_bytes(&content[start..start + len]),
                1 => body.push_shared(Arc::clone(&content), start..start + len),
                _ => {
                    body.push_file(Arc::clone(&file), start as u64, len as u64);
                    from_files += len as u64;
                }
            }
        }
        queue.set_method(method);
        let ((sink, peer), mut received) = (narrow_pair(), Vec::new());
        while !(body.is_empty() && queue.is_empty()) {
            body.move_to(&mut queue, frame);
            if by_reading {
                let mut buffer = vec![0; budget as usize];
                let count = queue.read(&mut buffer).unwrap().bytes;
                received.extend(&buffer[..count as usize]);
            } else {
                prop_assert!(queue.send(&sink, budget).unwrap().bytes <= budget);
                receive(&peer, &mut received);
            }
        }
        assert_same(&received, &expected);
        let tally = queue.take_tally();
        let counted = match method {
            Method::Sendfile if !by_reading => tally.sendfile,
            Method::Mmap if !by_reading => tally.mmap,
            _ => tally.read_write,
        };
        prop_assert_eq!((counted, tally.memory), (from_files, expected.len() as u64 - from_files));
    }
}
