//! Who may connect, whom the relay runs as, and how it is replaced.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pagepass_testkit::{is_root, skip};

use crate::harness::*;

#[test]
fn allow_and_deny_keep_clients_from_the_backend() {
    let backend = Backend::new().named('a');
    for (flags, is_admitted) in [
        ("--allow 127.0.0.0/8", true),
        ("--deny 10.0.0.0/8", true),
        ("--allow 10.0.0.0/8,::1", false),
        ("--allow 127.0.0.0/8 --deny 127.0.0.1", false),
    ] {
        let relay = Relay::start(&format!("--to {backend} {flags}"));
        if is_admitted {
            assert_eq!(name_of(&relay.connect()), 'a');
        } else {
            assert_turned_away(relay.address());
            relay.logged("\"denied\"");
            assert_eq!(relay.metric("backend_connections_total"), 0);
        }
    }
}

#[test]
fn a_new_relay_takes_over_without_refusing_or_cutting_a_connection() {
    let (folder, [a, b]) =
        (tempfile::tempdir().unwrap(), ['a', 'b'].map(|name| Backend::new().named(name)));
    let socket = folder.path().join("upgrade");
    let start = |to| Relay::start(&format!("--to {to} --upgrade-socket {}", socket.display()));
    let mut old = start(&a);
    let (address, session, is_over) = (old.address(), old.connect(), AtomicBool::new(false));
    assert_eq!(name_of(&session), 'a');
    let new = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                name_of(&connect(address));
            }
        });
        let new = start(&b);
        old.daemon.line("draining; another signal");
        is_over.store(true, Relaxed);
        new
    });
    assert_eq!(new.address(), address);
    ping(&session);
    drop(session);
    assert!(old.daemon.wait().success());
    assert_eq!(name_of(&connect(address)), 'b');
    assert!(new.metric("relay_connections_total") > 0);
}

#[test]
fn the_relay_gives_up_root_once_its_sockets_have_their_mode_and_group() {
    if !is_root() {
        skip!("changing the user needs root");
    }
    let backend = Backend::new().named('a');
    let flags = format!(
        "--listen 0 --listen unix:s --to {backend} --socket-mode 660 --socket-group 4242 --user 65534:65534"
    );
    let relay = Relay::launch(Command::new(PAGEPASS), &flags, "");
    let socket = relay.path("s").metadata().unwrap();
    assert_eq!((socket.mode() & 0o777, socket.gid()), (0o660, 4242));
    let status = std::fs::read_to_string(format!("/proc/{}/status", relay.daemon.pid())).unwrap();
    assert!(status.contains("Uid:\t65534\t65534\t65534"), "{status}");
    assert_eq!(name_of(&relay.connect()), 'a');
}
