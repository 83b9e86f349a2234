//! The cases that take an [`Offload`] run again in `kernel`.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread::{scope, spawn};
use std::time::Duration;

use pagepass::internal::{SendQueue, Tally};
use pagepass::{Side, Stop};
use pagepass_testkit::{assert_same, bytes};
use pagepass_tls::{Client, Offload, Server, Session, Stream, is_plain_http};
use rustix::event::{PollFd, PollFlags, poll};
use rustls::{AlertDescription, ServerConnection, SupportedCipherSuite};

use crate::peer::{Peer, Site, connect, sockets, suites, tls12, tls13};

pub fn accept(site: &Site, offload: Offload, socket: TcpStream) -> Stream<TcpStream> {
    let mut session = site.server.accept().unwrap();
    session.offload(offload);
    Stream::new(session, socket).unwrap()
}

pub fn file_of(content: &[u8]) -> Arc<File> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(content).unwrap();
    Arc::new(file)
}

fn wait_writable(socket: &TcpStream) {
    poll(&mut [PollFd::new(socket, PollFlags::OUT)], None).unwrap();
}

/// Sends the queue as an event loop would, and ends the connection at once.
fn flush_and_close(session: &mut Session, socket: TcpStream, queue: &mut SendQueue) -> usize {
    socket.set_nonblocking(true).unwrap();
    let (mut total, mut waits, len) = (0, 0, queue.len());
    loop {
        let progress = session.flush(&socket, queue, 100_000).unwrap();
        assert!(progress.bytes <= 100_000);
        total += progress.bytes;
        match progress.stop {
            Stop::Done => break,
            Stop::SinkFull => (waits, ()) = (waits + 1, wait_writable(&socket)),
            stop => assert_eq!(stop, Stop::BudgetSpent),
        }
    }
    assert_eq!(total, len);
    while let Err(error) = session.close(&socket) {
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        wait_writable(&socket);
    }
    assert!(!session.wants_write());
    socket.shutdown(Shutdown::Write).unwrap();
    waits
}

/// Memory and file ranges through a small socket buffer to a slow reader, in every cipher.
pub fn a_queue_arrives_whole(offload: Offload) -> Vec<Tally> {
    let (site, content) = (Site::new(), bytes(1, 700_001));
    let expected = [b"head", &content[3..], b"middle", &content[..10]].concat();
    let run = |suite| {
        let (near, far) = sockets();
        rustix::net::sockopt::set_socket_send_buffer_size(&far, 32 << 10).unwrap();
        let mut client = site.client(suite, near);
        let reader = spawn(move || {
            let (mut all, mut buffer) = (Vec::new(), [0; 16_384]);
            // rustls gives 0 only after close_notify.
            while let len @ 1.. = client.read(&mut buffer).unwrap() {
                all.extend_from_slice(&buffer[..len]);
                std::thread::sleep(Duration::from_millis(if all.len() == len { 200 } else { 2 }));
            }
            all
        });
        let Stream { mut session, socket } = accept(&site, offload, far);
        let (mut queue, file) = (SendQueue::new(), file_of(&content));
        queue.push_bytes(b"head");
        queue.push_file(Arc::clone(&file), 3, content.len() as u64 - 3);
        queue.push_bytes(b"middle");
        queue.push_file(file, 0, 10);
        let waits = flush_and_close(&mut session, socket, &mut queue);
        assert_same(&reader.join().unwrap(), &expected);
        assert!(waits > 0, "the socket never filled up");
        queue.take_tally()
    };
    suites().map(run).collect()
}

#[test]
fn a_queue_arrives_whole_in_every_cipher() {
    let tallies = a_queue_arrives_whole(Offload::None);
    assert_eq!(tallies.len(), 6);
    assert!(tallies.iter().all(|tally| tally.read_write == 700_008 && tally.sendfile == 0));
}

/// The peer writes in odd sizes, changing its key in between where it can; we read in odd sizes.
pub fn reads_survive_key_updates(offload: Offload, suite: SupportedCipherSuite) {
    let (site, content, (near, far)) = (Site::new(), bytes(2, 400_000), sockets());
    let mut client = site.client(suite, near);
    scope(|scope| {
        scope.spawn(|| {
            let (mut rng, mut rest) = (fastrand::Rng::with_seed(3), &content[..]);
            while let Some(piece) = rest.split_off(..rng.usize(1..40_000).min(rest.len())) {
                client.write_all(piece).unwrap();
                if suite.tls13().is_some() {
                    client.conn.refresh_traffic_keys().unwrap();
                }
                if rest.is_empty() {
                    break;
                }
            }
            client.conn.send_close_notify();
            client.flush().unwrap();
            let mut answer = String::new();
            client.read_to_string(&mut answer).unwrap();
            assert_eq!(answer, "firstthanks");
        });
        let mut server = accept(&site, offload, far);
        server.write_all(b"first").unwrap();
        let (mut rng, mut all) = (fastrand::Rng::with_seed(4), Vec::new());
        loop {
            let mut buffer = vec![0; rng.choice([1, 3, 500, 16_384, 16_385, 200_000]).unwrap()];
            match server.read(&mut buffer).unwrap() {
                0 => break,
                len => all.extend_from_slice(&buffer[..len]),
            }
        }
        assert_same(&all, &content);
        server.write_all(b"thanks").unwrap();
        server.close().unwrap();
    });
}

#[test]
fn reads_of_any_size_survive_key_updates() {
    suites().for_each(|suite| reads_survive_key_updates(Offload::None, suite));
}

/// Sends 1 MiB under a limit of eight records. Returns how much the peer got before an error.
pub fn send_past_the_record_limit(offload: Offload, suite: SupportedCipherSuite) -> Option<usize> {
    let (site, content, (near, far)) = (Site::new(), bytes(5, 1 << 20), sockets());
    let mut config = site.client_config(suite);
    config.enable_secret_extraction = true;
    let mut client = connect(&Arc::new(config), near);
    let reader = spawn(move || {
        let mut all = Vec::new();
        let ended = client.read_to_end(&mut all);
        let records_under_last_key = client.conn.dangerous_extract_secrets().unwrap().rx.0;
        (all, ended, records_under_last_key)
    });
    let mut server = accept(&site, offload, far);
    server.session.limit_records(8);
    let sent = server.write_all(&content).and_then(|()| server.close());
    drop(server);
    let (all, ended, records) = reader.join().unwrap();
    assert_same(&all, &content[..all.len()]);
    assert!(records <= 20, "one key sealed {records} records");
    match sent {
        Ok(()) => assert_eq!(ended.unwrap(), content.len()),
        Err(error) => {
            assert!(error.to_string().contains("as many records as is safe"), "{error}");
            assert_eq!(ended.unwrap_err().kind(), ErrorKind::UnexpectedEof);
            return Some(all.len());
        }
    }
    None
}

#[test]
fn at_the_record_limit_tls13_changes_its_key_and_tls12_stops() {
    assert_eq!(send_past_the_record_limit(Offload::None, tls13()), None);
    assert!(send_past_the_record_limit(Offload::None, tls12()).is_some_and(|len| len > 0));
}

/// Returns whether the peer's request made us change our key.
pub fn answers_a_key_update_request(offload: Offload) -> bool {
    let (site, (near, far)) = (Site::new(), sockets());
    let mut config = site.client_config(tls13());
    config.enable_secret_extraction = true;
    let mut client = connect(&Arc::new(config), near);
    let echo = spawn(move || {
        let (mut server, mut byte) = (accept(&site, offload, far), [0]);
        for _ in 0..10 {
            server.read_exact(&mut byte).unwrap();
            server.write_all(&byte).unwrap();
        }
    });
    for sent in 0..10 {
        if sent == 9 {
            client.conn.refresh_traffic_keys().unwrap();
        }
        let mut echoed = [0];
        client.write_all(&[sent]).unwrap();
        client.read_exact(&mut echoed).unwrap();
        assert_eq!(echoed, [sent]);
    }
    echo.join().unwrap();
    client.conn.dangerous_extract_secrets().unwrap().rx.0 == 1
}

#[test]
fn a_requested_key_update_comes_before_the_next_data() {
    assert!(answers_a_key_update_request(Offload::None));
}

/// Data, then `ending` on the raw socket. Returns our error, and what the peer reads next.
pub fn end_with(offload: Offload, ending: &[u8]) -> (std::io::Error, std::io::Error) {
    let (site, (near, far)) = (Site::new(), sockets());
    let mut client = site.client(tls13(), near);
    scope(|scope| {
        let peer = scope.spawn(|| {
            client.read_exact(&mut [0; 2]).unwrap();
            client.write_all(b"good").unwrap();
            client.sock.write_all(ending).unwrap();
            client.sock.shutdown(Shutdown::Write).unwrap();
            client.read(&mut [0]).unwrap_err()
        });
        let (mut server, mut all) = (accept(&site, offload, far), Vec::new());
        server.write_all(b"go").unwrap();
        let error = server.read_to_end(&mut all).unwrap_err();
        assert_eq!(all, b"good");
        assert!(server.read(&mut [0]).is_err(), "the error stays");
        server.socket.shutdown(Shutdown::Write).unwrap();
        (error, peer.join().unwrap())
    })
}

pub fn forged_record() -> Vec<u8> {
    [&[23, 3, 3, 0, 40][..], &bytes(6, 40)].concat()
}

pub fn alert_in(error: &std::io::Error) -> Option<AlertDescription> {
    match error.get_ref()?.downcast_ref()? {
        rustls::Error::AlertReceived(alert) => Some(*alert),
        _ => None,
    }
}

#[test]
fn a_cut_a_damaged_record_and_a_long_record_are_errors_after_the_good_data() {
    assert_eq!(end_with(Offload::None, b"").0.kind(), ErrorKind::UnexpectedEof);
    assert_eq!(end_with(Offload::None, &forged_record()[..20]).0.kind(), ErrorKind::UnexpectedEof);
    let (ours, theirs) = end_with(Offload::None, &forged_record());
    assert!(ours.to_string().contains("damaged"));
    assert_eq!(alert_in(&theirs), Some(AlertDescription::BadRecordMac));
    let (_, theirs) = end_with(Offload::None, &[23, 3, 3, 0xff, 0xff]);
    assert_eq!(alert_in(&theirs), Some(AlertDescription::RecordOverflow));
}

#[test]
fn what_precedes_a_shrunken_file_is_delivered_and_nothing_after_it() {
    let (site, (near, far)) = (Site::new(), sockets());
    let mut client = site.client(tls13(), near);
    let reader = spawn(move || {
        let mut all = Vec::new();
        (client.read_to_end(&mut all).unwrap_err().kind(), all)
    });
    let (mut server, mut queue) = (accept(&site, Offload::None, far), <SendQueue>::new());
    queue.push_bytes(b"head ");
    queue.push_file(file_of(b"short"), 0, 100);
    queue.push_bytes(b"next");
    let error = server.session.flush(&server.socket, &mut queue, u64::MAX).unwrap_err();
    assert_eq!((error.side(), error.moved()), (Side::Source, 10));
    drop(server);
    assert_eq!(reader.join().unwrap(), (ErrorKind::UnexpectedEof, b"head short".to_vec()));
}

#[test]
fn a_handshake_and_a_request_may_arrive_one_byte_at_a_time() {
    for suite in [tls12(), tls13()] {
        let (site, (near, far)) = (Site::new(), sockets());
        let mut config = site.client_config(suite);
        config.max_fragment_size = Some(64);
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec()];
        let Peer { mut conn, mut sock } = connect(&Arc::new(config), near);
        conn.writer().write_all(b"request").unwrap();
        far.set_nonblocking(true).unwrap();
        let (mut session, mut all) = (site.server.accept().unwrap(), Vec::new());
        while all != b"request" {
            let mut flight = Vec::new();
            while conn.write_tls(&mut flight).unwrap() > 0 {}
            if flight.is_empty() {
                conn.read_tls(&mut sock).unwrap();
                conn.process_new_packets().unwrap();
            }
            for byte in flight {
                sock.write_all(&[byte]).unwrap();
                poll(&mut [PollFd::new(&far, PollFlags::IN)], None).unwrap();
                let mut buffer = [0; 100];
                match session.read(&far, &mut buffer) {
                    Ok(len) => all.extend_from_slice(&buffer[..len]),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
                }
            }
        }
        assert_eq!(session.alpn(), Some(&b"h2"[..]));
        assert!(!session.has_input());
    }
}

#[test]
fn a_second_connection_resumes_in_both_roles_and_versions() {
    for suite in [tls12(), tls13()] {
        let site = Site::new();
        let config = Arc::new(site.client_config(suite));
        let mut trusted = tempfile::NamedTempFile::new().unwrap();
        trusted.write_all(site.pem.as_bytes()).unwrap();
        let (ours, theirs) = (Client::trusting(trusted.path()).unwrap(), site.rustls_server(suite));
        for resumed in [false, true] {
            let (near, far) = sockets();
            let mut client = connect(&config, near);
            let reader = spawn(move || client.read_exact(&mut [0]).unwrap());
            let mut server = accept(&site, Offload::None, far);
            server.write_all(b"x").unwrap();
            reader.join().unwrap();
            assert_eq!(server.session.is_resumed(), resumed);

            let (near, far) = sockets();
            let mut server = Peer::new(ServerConnection::new(Arc::clone(&theirs)).unwrap(), far);
            let writer = spawn(move || server.write_all(b"x").unwrap());
            let mut client = Stream::new(ours.connect("localhost").unwrap(), near).unwrap();
            client.read_exact(&mut [0]).unwrap();
            writer.join().unwrap();
            assert_eq!(client.session.is_resumed(), resumed);
        }
    }
}

#[test]
fn exported_keying_material_is_what_rustls_derives() {
    for suite in suites().filter(|suite| suite.tls13().is_some()) {
        let (site, (near, far)) = (Site::new(), sockets());
        let mut server = Peer::new(ServerConnection::new(site.rustls_server(suite)).unwrap(), far);
        let theirs = spawn(move || {
            server.write_all(b"x").unwrap();
            server.conn.export_keying_material([0; 50], b"label", None).unwrap()
        });
        let session = Client::pinned(site.identity.fingerprint()).connect("any").unwrap();
        let (client, mut ours) = (Stream::new(session, near).unwrap(), [0; 50]);
        client.session.export(b"label", &mut ours).unwrap();
        assert_eq!(ours, theirs.join().unwrap());
    }
}

/// Both ends are ours, and each has a thread per direction.
pub fn halves_run_at_once(offload: Offload) {
    let (site, content, (near, far)) = (Site::new(), bytes(7, 3 << 20), sockets());
    let run = |mut session: Session, socket: TcpStream| {
        let mut exported = [0; 32];
        session.offload(offload);
        session.handshake(&socket).unwrap();
        session.export(b"label", &mut exported).unwrap();
        let (mut receiver, mut sender) = session.split().unwrap();
        scope(|scope| {
            scope.spawn(|| {
                sender.write_all(&socket, &content).unwrap();
                sender.close(&socket).unwrap();
            });
            let (mut all, mut buffer) = (Vec::new(), vec![0; 100_000]);
            while let len @ 1.. = receiver.read(&socket, &mut buffer).unwrap() {
                all.extend_from_slice(&buffer[..len]);
            }
            assert_same(&all, &content);
        });
        exported
    };
    scope(|scope| {
        let server = Server::private(site.identity.clone()).accept().unwrap();
        let server = scope.spawn(|| run(server, far));
        let exported = run(Client::unverified().connect("any").unwrap(), near);
        assert_eq!(exported, server.join().unwrap());
    });
}

#[test]
fn halves_run_at_once_on_two_threads() {
    halves_run_at_once(Offload::None);
}

#[test]
fn plain_http_and_noise_end_the_handshake_at_once() {
    let site = Site::new();
    for (hello, plain) in [(&b"GET / HTTP/1.1\r\n\r\n"[..], true), (&[0x80, 9, 1, 3, 1, 0], false)]
    {
        let (mut near, far) = sockets();
        near.write_all(hello).unwrap();
        let error = site.server.accept().unwrap().handshake(&far).unwrap_err();
        assert_eq!((error.kind(), is_plain_http(&error)), (ErrorKind::InvalidData, plain));
    }
}
