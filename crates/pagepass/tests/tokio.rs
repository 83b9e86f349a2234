//! The tokio calls. With `PAGEPASS_PORTABLE=1` the same tests run on the portable path.

#![cfg(all(feature = "tokio", unix))]

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::time::Duration;

use pagepass::tokio::{Socket, Transfer, copy_bidirectional, receive_file, send_file};
use pagepass::{Method, Side};
use pagepass_testkit::{assert_same, bytes};
use tempfile::NamedTempFile;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

/// `method` on Linux, and what every other system uses.
fn here(method: Method) -> Option<Method> {
    Some(if cfg!(zero_copy) { method } else { Method::ReadWrite })
}

async fn tcp() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

fn file_of(content: &[u8]) -> Arc<File> {
    let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.write_all(content).unwrap();
    pagepass_testkit::age_file(&file);
    file.into()
}

async fn read_all(mut from: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut all = Vec::new();
    from.read_to_end(&mut all).await.unwrap();
    all
}

async fn feed(mut socket: impl Socket, data: Vec<u8>) {
    socket.write_all(&data).await.unwrap();
}

#[tokio::test]
async fn every_method_sends_a_range() {
    let data = bytes(1, 5 << 20);
    for method in [Method::Sendfile, Method::Mmap, Method::ReadWrite] {
        let (mut socket, peer) = tcp().await;
        let (reader, transfer) =
            (tokio::spawn(read_all(peer)), Transfer::new().peer_reads().starting_at(method));
        let sent = transfer.send_file(file_of(&data), &mut socket, 3..).await.unwrap();
        drop(socket);
        assert_same(&reader.await.unwrap(), &data[3..]);
        assert_eq!((sent.method(), &sent), (here(method), &transfer.forward()));
    }
}

#[tokio::test]
async fn ranges_of_every_shape_are_sent_or_refused() {
    let (file, (mut socket, peer)) = (file_of(b"0123456789"), UnixStream::pair().unwrap());
    let sent = Transfer::new().immutable().send_file(file.clone(), &mut socket, ..).await.unwrap();
    assert_eq!(sent.method(), here(Method::Sendfile));
    send_file(file.clone(), &mut socket, 2..=4).await.unwrap();
    assert_eq!(send_file(file.clone(), &mut socket, 10..).await.unwrap().method(), None);
    for (start, end, kind) in [(5, 4, ErrorKind::InvalidInput), (8, 11, ErrorKind::UnexpectedEof)] {
        let error = send_file(file.clone(), &mut socket, start..end).await.unwrap_err();
        assert_eq!((error.side(), error.cause().kind()), (Side::Source, kind));
    }
    assert!(send_file(file.clone(), &mut socket, 11..).await.is_err());
    assert!(send_file(file, &mut socket, u64::MAX - 1..=u64::MAX).await.is_err());
    drop(socket);
    assert_eq!(read_all(peer).await, b"0123456789234");
}

#[tokio::test]
async fn a_cancelled_send_carries_on_from_its_count() {
    let data = bytes(2, 4 << 20);
    for method in [Method::Sendfile, Method::ReadWrite] {
        let (file, (mut socket, peer)) = (file_of(&data), UnixStream::pair().unwrap());
        let transfer = Transfer::new().starting_at(method);
        while transfer.forward().bytes() == 0 {
            let send = transfer.send_file(file.clone(), &mut socket, ..);
            assert!(timeout(Duration::from_millis(50), send).await.is_err());
        }
        let reader = tokio::spawn(read_all(peer));
        transfer.send_file(file, &mut socket, transfer.forward().bytes()..).await.unwrap();
        drop(socket);
        assert_same(&reader.await.unwrap(), &data);
    }
}

#[tokio::test]
async fn every_method_receives_ranges_and_leaves_the_rest_of_the_stream() {
    let data = bytes(3, 1 << 20);
    for (method, appends) in
        [(Method::Splice, false), (Method::ReadWrite, false), (Method::Splice, true)]
    {
        let ((mut socket, peer), named) = (tcp().await, NamedTempFile::new().unwrap());
        let file = Arc::new(File::options().write(true).append(appends).open(&named).unwrap());
        tokio::spawn(feed(peer, data.clone()));
        let transfer = Transfer::new().starting_at(method);
        let first = transfer.receive_file(&mut socket, file.clone(), ..700_001).await.unwrap();
        assert_eq!(first.bytes(), 700_001);
        transfer.receive_file(&mut socket, file, 700_001..).await.unwrap();
        assert_same(&fs::read(&named).unwrap(), &data);
        assert_eq!(
            transfer.forward().method(),
            here(if appends { Method::ReadWrite } else { method })
        );
    }
}

#[tokio::test]
async fn receiving_names_the_end_that_failed() {
    let (mut socket, peer) = tcp().await;
    feed(peer, b"short".to_vec()).await;
    let error =
        receive_file(&mut socket, File::open("Cargo.toml").unwrap(), ..1).await.unwrap_err();
    assert_eq!(error.side(), Side::Sink);
    let error = receive_file(&mut socket, file_of(b""), ..9).await.unwrap_err();
    assert_eq!((error.side(), error.moved()), (Side::Source, 4));
    assert_eq!(error.cause().kind(), ErrorKind::UnexpectedEof);
}

#[tokio::test]
async fn a_cancelled_receive_has_written_what_it_counted() {
    let ((mut socket, mut peer), named) = (tcp().await, NamedTempFile::new().unwrap());
    let (file, transfer) = (Arc::new(named.reopen().unwrap()), Transfer::new());
    peer.write_all(b"first ").await.unwrap();
    let counted = async {
        while transfer.forward().bytes() < 6 {
            sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::select! {
        result = transfer.receive_file(&mut socket, file.clone(), ..) => panic!("{result:?}"),
        () = counted => {}
    }
    feed(peer, b"second".to_vec()).await;
    receive_file(&mut socket, file, 6..).await.unwrap();
    assert_eq!(fs::read(&named).unwrap(), b"first second");
}

#[tokio::test]
async fn both_directions_pass_with_half_closes_and_live_counts() {
    let (question, answer) = (bytes(4, 3 << 20), bytes(5, 2 << 20));
    let forced =
        [Method::Splice, Method::ReadWrite].map(|by| (Transfer::new().starting_at(by), by));
    for (transfer, method) in forced.into_iter().chain([(Transfer::new(), Method::Splice)]) {
        let ((mut client, mut a), (mut b, mut server)) = (tcp().await, UnixStream::pair().unwrap());
        let counts = transfer.clone();
        let relay = tokio::spawn(async move { transfer.copy_bidirectional(&mut a, &mut b).await });
        let ask = async { client.write_all(&question).await.and(client.shutdown().await).unwrap() };
        assert_same(&tokio::join!(ask, read_all(&mut server)).1, &question);
        assert_eq!((counts.forward().bytes(), counts.backward().bytes()), (3 << 20, 0));
        assert_same(&tokio::join!(feed(server, answer.clone()), read_all(client)).1, &answer);
        assert_eq!(relay.await.unwrap().unwrap(), (3 << 20, 2 << 20));
        assert_eq!(counts.forward().method(), here(method));
    }
}

#[tokio::test]
async fn ping_pong_never_stalls_and_a_reset_is_an_error() {
    let ((mut client, mut a), (mut b, mut server)) = (tcp().await, tcp().await);
    let relay = tokio::spawn(async move { copy_bidirectional(&mut a, &mut b).await });
    for round in 0..=255 {
        client.write_u8(round).await.unwrap();
        let byte = server.read_u8().await.unwrap();
        server.write_u8(byte).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), round);
    }
    // Closing with a byte unread resets.
    client.write_u8(0).await.unwrap();
    server.peek(&mut [0]).await.unwrap();
    drop(server);
    assert_eq!(relay.await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_send_that_never_has_to_wait_still_yields() {
    let ((mut socket, peer), file) = (tcp().await, file_of(&vec![1; 24 << 20]));
    let peer = peer.into_std().unwrap();
    peer.set_nonblocking(false).unwrap();
    std::thread::spawn(move || std::io::copy(&mut &peer, &mut std::io::sink()));
    let (transfer, mut before) = (Transfer::new(), 0);
    let mut send = std::pin::pin!(transfer.send_file(file, &mut socket, ..));
    let watched = std::future::poll_fn(|context| {
        let poll = send.as_mut().poll(context);
        let now = transfer.forward().bytes();
        assert!(now - std::mem::replace(&mut before, now) <= 2 << 20);
        poll
    });
    assert_eq!(watched.await.unwrap().bytes(), 24 << 20);
}

#[cfg(zero_copy)]
mod linux {
    use std::process::Command;

    use pagepass_testkit::{run, skip};
    use rustix::fs::{Advice, fadvise};

    use super::*;

    #[test]
    fn a_cold_file_is_read_by_the_pool_and_a_cached_one_is_not() {
        let data = bytes(6, 100_000);
        let file = file_of(&data);
        file.sync_all().unwrap();
        let evict = || fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        evict();
        if pagepass::internal::page_cache::is_cached(&file, 0, 100_000) != Some(false) {
            skip!("this file system keeps its pages");
        }
        for is_cold in [true, false] {
            let (started, threads) = std::sync::mpsc::channel();
            let mut builder = tokio::runtime::Builder::new_current_thread();
            builder.enable_all().on_thread_start(move || started.send(()).unwrap());
            builder.build().unwrap().block_on(async {
                let (mut socket, peer) = tcp().await;
                let reader = tokio::spawn(read_all(peer));
                is_cold.then(evict);
                let transfer = Transfer::new().immutable();
                let sent = transfer.send_file(file.clone(), &mut socket, ..100_000).await.unwrap();
                drop(socket);
                assert_same(&reader.await.unwrap(), &data);
                assert_eq!(sent.method(), Some(Method::Sendfile));
                assert_eq!(threads.try_recv().is_ok(), is_cold);
            });
        }
    }

    #[tokio::test]
    async fn bytes_after_an_urgent_byte_arrive() {
        let urgent = async || {
            let (mut peer, socket) = tcp().await;
            rustix::net::send(&peer, b"a!", rustix::net::SendFlags::OOB).unwrap();
            peer.write_all(b"b").await.unwrap();
            (peer, socket)
        };
        let ((_peer, mut socket), named) = (urgent().await, NamedTempFile::new().unwrap());
        receive_file(&mut socket, named.reopen().unwrap(), ..2).await.unwrap();
        assert_eq!(fs::read(&named).unwrap(), b"ab");

        let (mut a, (mut b, server)) = (urgent().await.1, tcp().await);
        let transfer = Transfer::new().starting_at(Method::Splice);
        tokio::spawn(async move { transfer.copy_bidirectional(&mut a, &mut b).await });
        assert_eq!(read_all(server).await, b"ab");
    }

    /// Runs again in a process of its own, in which SIGPIPE kills.
    #[tokio::test]
    #[allow(unsafe_code)]
    async fn a_closed_peer_is_an_error_where_sigpipe_kills() {
        if std::env::var_os("PAGEPASS_TEST_SIGPIPE").is_none() {
            let mut again = Command::new(std::env::current_exe().unwrap());
            let output = run(again.arg("where_sigpipe_kills").env("PAGEPASS_TEST_SIGPIPE", "1"));
            return assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"));
        }
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let closed = || UnixStream::pair().unwrap().0;
        for &method in &Method::ALL[2..] {
            let transfer = Transfer::new().starting_at(method);
            let error = transfer.send_file(file_of(b"abc"), &mut closed(), ..).await.unwrap_err();
            assert_eq!((error.side(), error.cause().kind()), (Side::Sink, ErrorKind::BrokenPipe));

            let (mut client, mut a) = tcp().await;
            client.write_all(b"abc").await.unwrap();
            let error = transfer.copy_bidirectional(&mut a, &mut closed()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BrokenPipe);
        }
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        assert!(status.contains("SigBlk:\t0000000000000000"), "the mask was not put back");
    }
}
