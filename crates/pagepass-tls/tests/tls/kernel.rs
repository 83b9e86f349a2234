//! The session cases again with the keys in the kernel. `scripts/guest` runs them on a kernel that
//! takes key updates and on one that does not.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread::spawn;

use pagepass_testkit::{assert_same, bytes, skip};
use pagepass_tls::{Client, Offload, Stream, kernel_support};
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, pipe, splice};
use rustls::AlertDescription;

use crate::peer::{Site, sockets, suites, tls12, tls13};
use crate::session;

/// Evaluates to whether the kernel takes key updates.
macro_rules! need_kernel_tls {
    () => {
        match kernel_support() {
            Ok(support) => support.key_updates,
            Err(why) if std::env::var_os("PAGEPASS_TEST_GUEST").is_some() => panic!("{why}"),
            Err(why) => skip!("{why} (scripts/guest runs this)"),
        }
    };
}

#[test]
fn files_leave_by_sendfile_in_every_cipher() {
    need_kernel_tls!();
    for tally in session::a_queue_arrives_whole(Offload::Send) {
        assert_eq!((tally.sendfile, tally.read_write), (700_008, 0));
    }
}

#[test]
fn the_peers_key_updates_are_followed_on_either_kind_of_kernel() {
    need_kernel_tls!();
    for offload in [Offload::Send, Offload::Both] {
        suites().for_each(|suite| session::reads_survive_key_updates(offload, suite));
    }
}

#[test]
fn a_requested_key_update_is_made_if_the_kernel_can() {
    let key_updates = need_kernel_tls!();
    assert_eq!(session::answers_a_key_update_request(Offload::Both), key_updates);
}

#[test]
fn at_the_record_limit_the_key_changes_or_sending_stops() {
    let key_updates = need_kernel_tls!();
    assert_eq!(session::send_past_the_record_limit(Offload::Send, tls13()).is_none(), key_updates);
    assert!(session::send_past_the_record_limit(Offload::Send, tls12()).is_some());
}

#[test]
fn a_cut_and_a_damaged_record_are_errors_and_the_peer_gets_an_alert() {
    need_kernel_tls!();
    for offload in [Offload::Send, Offload::Both] {
        assert_eq!(session::end_with(offload, b"").0.kind(), ErrorKind::UnexpectedEof);
        let (_, theirs) = session::end_with(offload, &session::forged_record());
        assert_eq!(session::alert_in(&theirs), Some(AlertDescription::BadRecordMac));
    }
}

#[test]
fn halves_run_at_once_on_two_threads() {
    need_kernel_tls!();
    session::halves_run_at_once(Offload::Both);
}

#[test]
fn plaintext_is_spliced_until_close_notify() {
    let key_updates = need_kernel_tls!();
    for suite in [tls12(), tls13()] {
        let (site, content, (near, far)) = (Site::new(), bytes(8, 300_000), sockets());
        let (mut client, sent) = (site.client(suite, near), content.clone());
        let writer = spawn(move || {
            client.write_all(&sent).unwrap();
            client.conn.send_close_notify();
            client.flush().unwrap();
            client
        });
        let mut server = session::accept(&site, Offload::Both, far);
        let (outlet, inlet) = pipe().unwrap();
        let (mut all, mut spliced, mut buffer) = (Vec::new(), 0, [0; 8192]);
        loop {
            let moved = match server.session.is_spliceable() {
                true => splice(&server.socket, None, &inlet, None, 8192, SpliceFlags::empty()),
                false => Err(Errno::INVAL),
            };
            let len = match moved {
                Err(Errno::INVAL) => server.read(&mut buffer).unwrap(),
                moved => {
                    spliced += moved.unwrap();
                    rustix::io::read(&outlet, &mut buffer).unwrap()
                }
            };
            if len == 0 {
                break;
            }
            all.extend_from_slice(&buffer[..len]);
        }
        writer.join().unwrap();
        assert_same(&all, &content);
        assert_eq!(spliced > 200_000, key_updates || suite.tls13().is_none(), "{spliced}");
    }
}

#[test]
fn a_socket_that_the_kernel_refuses_stays_in_user_space() {
    let (site, (near, far)) = (Site::new(), UnixStream::pair().unwrap());
    let mut session = site.server.accept().unwrap();
    session.offload(Offload::Both);
    let echo = spawn(move || {
        let (mut server, mut word) = (Stream::new(session, far).unwrap(), [0; 4]);
        server.read_exact(&mut word).unwrap();
        server.write_all(&word).unwrap();
        server.session.sends_in_kernel() || server.session.is_spliceable()
    });
    let session = Client::pinned(site.identity.fingerprint()).connect("localhost").unwrap();
    let (mut client, mut word) = (Stream::new(session, near).unwrap(), [0; 4]);
    client.write_all(b"ping").unwrap();
    client.read_exact(&mut word).unwrap();
    assert_eq!((&word, echo.join().unwrap()), (b"ping", false));
}
