//! The blocking copy: every rung against every kind of end.

#![cfg(zero_copy)]

use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use pagepass::copy::{Copier, Pages, PipeWriter, Reason, Span, copy};
use pagepass::{Method, Side};
use pagepass_testkit::{assert_same, bytes, seeded};
use proptest::prelude::*;
use rustix::net::{SendFlags, send};

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    File,
    Pipe,
    Tcp,
    Unix,
}

fn file_of(content: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(content, 0).unwrap();
    file
}

fn content(mut file: &File) -> Vec<u8> {
    file.rewind().unwrap();
    read_all(file)
}

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut all = Vec::new();
    reader.read_to_end(&mut all).unwrap();
    all
}

fn tcp_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (listener.accept().unwrap().0, client)
}

/// A reading and a writing end.
fn stream(kind: End) -> (File, File) {
    fn files((a, b): (impl Into<OwnedFd>, impl Into<OwnedFd>)) -> (File, File) {
        (a.into().into(), b.into().into())
    }
    match kind {
        End::Pipe => files(std::io::pipe().unwrap()),
        End::Tcp => files(tcp_pair()),
        End::Unix => files(UnixStream::pair().unwrap()),
        End::File => unreachable!(),
    }
}

/// Copies `data` between two kinds of end, checks what arrives, and returns the method that ran.
fn pass(data: &[u8], from: End, to: End, mut copier: Copier, blocking: bool) -> Method {
    thread::scope(|scope| {
        let source = if from == End::File {
            file_of(data)
        } else {
            let (reader, mut writer) = stream(from);
            scope.spawn(move || writer.write_all(data).unwrap());
            reader
        };
        let (sink, received) = if to == End::File {
            (file_of(b""), None)
        } else {
            let (reader, writer) = stream(to);
            (writer, Some(scope.spawn(|| read_all(reader))))
        };
        for end in [&source, &sink] {
            rustix::io::ioctl_fionbio(end, !blocking).unwrap();
        }
        let copied = copier.copy(&source, &sink, Span::all()).unwrap();
        let arrived = match received {
            None => content(&sink),
            Some(reader) => {
                drop(sink);
                reader.join().unwrap()
            }
        };
        assert_same(&arrived, data);
        assert_eq!(copied.bytes(), data.len() as u64);
        let method = copied.method().unwrap();
        let skipped: Vec<_> = copied.skipped().map(|(method, _)| method).collect();
        assert_eq!(skipped, Method::ALL[..method as usize], "each cheaper rung has its reason");
        method
    })
}

#[test]
fn every_rung_gives_the_same_bytes_between_all_kinds_of_end() {
    let data = bytes(1, 700_001);
    let kinds = [End::File, End::Pipe, End::Tcp, End::Unix];
    for (from, to) in kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to))) {
        for &start in &Method::ALL[1..] {
            let expected = match (start, from, to) {
                (Method::CopyFileRange, End::File, End::File) => Some(start),
                (Method::CopyFileRange, End::File, _) => Some(Method::Sendfile),
                (_, End::File, _) | (Method::Splice | Method::ReadWrite, ..) => Some(start),
                (Method::Mmap, ..) => Some(Method::ReadWrite),
                // Whether sendfile reads a socket depends on the kernel.
                (_, End::Tcp | End::Unix, End::Pipe) => None,
                _ => Some(Method::Splice),
            };
            for blocking in [true, false] {
                let ran =
                    pass(&data, from, to, Copier::new().immutable().starting_at(start), blocking);
                assert_eq!(ran, expected.unwrap_or(ran), "{from:?} to {to:?} from {start}");
            }
        }
        pass(&data, from, to, Copier::new(), true);
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_span_moves_its_bytes_and_only_unpinned_positions(
        rung in 0..Method::ALL.len(),
        (from, to, len) in (0..9000usize, 0..9000usize, 0..9000usize),
        (pin_source, pin_sink, step) in (any::<bool>(), any::<bool>(), 100..20_000usize),
    ) {
        let (data, mut expected) = (bytes(2, 18_000), bytes(3, 18_000));
        let (mut source, mut sink) = (file_of(&data), file_of(&expected));
        let mut span = Span::exactly(len as u64);
        match pin_source {
            true => span = span.source_offset(from as u64),
            false => drop(source.seek(SeekFrom::Start(from as u64))?),
        }
        match pin_sink {
            true => span = span.sink_offset(to as u64),
            false => drop(sink.seek(SeekFrom::Start(to as u64))?),
        }
        Copier::new().starting_at(Method::ALL[rung]).step(step).copy(&source, &sink, span)?;
        prop_assert_eq!(source.stream_position()?, if pin_source { 0 } else { from + len } as u64);
        prop_assert_eq!(sink.stream_position()?, if pin_sink { 0 } else { to + len } as u64);
        expected[to..to + len].copy_from_slice(&data[from..from + len]);
        assert_same(&content(&sink), &expected);
    }
}

#[test]
fn virtual_files_and_appending_sinks_work_from_every_rung() {
    for &start in Method::ALL {
        for path in ["/proc/version", "/proc/self/cmdline", "/sys/devices/system/cpu/online"] {
            let named = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&named, "old").unwrap();
            let sink = OpenOptions::new().append(true).open(&named).unwrap();
            let mut copier = Copier::new().starting_at(start);
            copier.copy(File::open(path).unwrap(), sink, Span::all()).unwrap();
            let expected = [b"old".to_vec(), std::fs::read(path).unwrap()].concat();
            assert_same(&std::fs::read(&named).unwrap(), &expected);
        }
    }
}

#[test]
fn a_forced_method_that_does_not_apply_says_why() {
    let mut copier = Copier::new().only(Method::Mmap);
    let error = copier.copy(stream(End::Pipe).0, file_of(b""), Span::all()).unwrap_err();
    assert_eq!(error.cause().kind(), ErrorKind::Unsupported);
    assert_eq!(error.cause().to_string(), format!("mmap is not possible: {}", Reason::NotAFile));
}

#[test]
fn a_short_source_is_an_error_only_for_an_exact_span() {
    for &start in Method::ALL {
        let mut copier = Copier::new().starting_at(start);
        let copied = copier.copy(file_of(b"abc"), file_of(b""), Span::at_most(9)).unwrap();
        assert_eq!(copied.bytes(), 3);
        let error = copier.copy(file_of(b"abc"), file_of(b""), Span::exactly(9)).unwrap_err();
        assert_eq!((error.side(), error.moved()), (Side::Source, 3));
        assert_eq!(error.cause().kind(), ErrorKind::UnexpectedEof);
    }
}

#[test]
fn truncation_under_the_mapping_is_an_error() {
    const LEN: u64 = 1 << 20;
    for cut in [0, 300_000, LEN - 1] {
        let source = file_of(&bytes(4, LEN as usize));
        let (mut reader, writer) = stream(End::Pipe);
        let error = thread::scope(|scope| {
            // The pipe holds less than the window, so the cut comes in the middle of the write.
            scope.spawn(|| {
                reader.read_exact(&mut [0]).unwrap();
                source.set_len(cut).unwrap();
                read_all(reader)
            });
            Copier::new().only(Method::Mmap).copy(&source, writer, Span::all()).unwrap_err()
        });
        assert_eq!((error.side(), error.cause().kind()), (Side::Source, ErrorKind::UnexpectedEof));
    }
}

#[test]
fn errors_name_the_end_that_failed() {
    for &start in Method::ALL {
        let side = |source: File, sink: File| {
            Copier::new().starting_at(start).copy(source, sink, Span::all()).unwrap_err().side()
        };
        let full = OpenOptions::new().write(true).open("/dev/full").unwrap();
        assert_eq!(side(file_of(b"abc"), full), Side::Sink);
        let (_, unread) = stream(End::Pipe);
        assert_eq!(side(file_of(b"abc"), unread), Side::Sink);
        assert_eq!(side(File::open("/").unwrap(), file_of(b"")), Side::Source);
        assert_eq!(side(File::open("/proc/self/mem").unwrap(), file_of(b"")), Side::Source);
    }
}

#[test]
fn a_cancelled_copy_carries_on_exactly() {
    let data = bytes(5, 50_000);
    for &start in &Method::ALL[1..] {
        let (source, sink) = (file_of(&data), file_of(b""));
        let mut copier = Copier::new().starting_at(start).step(4096);
        let first = copier.copy_with(&source, &sink, Span::all(), |_| Break(())).unwrap();
        assert_eq!((first.is_cancelled(), first.bytes()), (true, 4096));
        let mut reported = 0;
        let rest = copier.copy_with(&source, &sink, Span::all(), |step| {
            reported += step.bytes;
            Continue(())
        });
        assert_eq!((rest.unwrap().is_cancelled(), reported), (false, 50_000 - 4096));
        assert_same(&content(&sink), &data);
    }
}

#[test]
fn a_silent_source_can_be_cancelled_or_time_out() {
    let (source, _peer) = tcp_pair();
    source.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    assert_eq!(copy(&source, file_of(b"")).unwrap_err().cause().kind(), ErrorKind::TimedOut);
    source.set_nonblocking(true).unwrap();
    let copied = Copier::new().copy_with(&source, file_of(b""), Span::all(), |_| Break(()));
    assert!(copied.unwrap().is_cancelled());
}

#[test]
fn bytes_after_an_urgent_mark_arrive() {
    for closes in [true, false] {
        let ((source, mut peer), sink) = (tcp_pair(), file_of(b""));
        peer.write_all(b"a").unwrap();
        send(&peer, b"!", SendFlags::OOB).unwrap();
        peer.write_all(b"b").unwrap();
        source.set_nonblocking(true).unwrap();
        let _open = (!closes).then_some(peer);
        Copier::new().copy(&source, &sink, Span::exactly(2)).unwrap();
        assert_eq!(content(&sink), b"ab");
    }
}

fn sealed(content: &[u8]) -> pagepass::copy::SealedPages {
    let mut pages = Pages::new(content.len() + 100).unwrap();
    pages.truncate(content.len());
    pages.copy_from_slice(content);
    pages.seal().unwrap()
}

#[test]
fn lent_pages_outlive_their_owner() {
    let (reader, writer) = stream(End::Pipe);
    let mut writer = PipeWriter::new(writer);
    for byte in 0..8 {
        writer.write_all(&sealed(&[byte; 4096])).unwrap();
    }
    assert!(writer.is_zero_copy());
    drop(writer);
    assert_same(&read_all(reader), &(0..8).flat_map(|byte| [byte; 4096]).collect::<Vec<_>>());
}

#[test]
fn pages_reach_full_pipes_and_other_sinks() {
    let data = bytes(6, 1_000_003);
    for kind in [End::Pipe, End::Unix] {
        let (reader, writer) = stream(kind);
        rustix::io::ioctl_fionbio(&writer, true).unwrap();
        let received = thread::spawn(|| read_all(reader));
        let mut writer = PipeWriter::new(writer);
        writer.write_all(&sealed(&data)).unwrap();
        assert_eq!(writer.is_zero_copy(), kind == End::Pipe);
        drop(writer);
        assert_same(&received.join().unwrap(), &data);
    }
}

#[test]
fn a_pipes_reading_end_cannot_change_sealed_pages() {
    let (reader, mut writer) = stream(End::Pipe);
    writer.write_all(b"new").unwrap();
    let pages = sealed(b"old");
    assert!(PipeWriter::new(reader).write_all(&pages).is_err());
    assert_eq!(&pages[..], b"old");
}
