//! Peers that are not this build: one written from docs/wire.md alone, and ones that do not fit.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use pagepass_testkit::{Daemon, PATIENCE, run};

use crate::rig::{Rig, TOKEN, stderr};

pub struct Peer(TcpStream);

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

impl Peer {
    /// The handshake in the clear, and `Hello`. The error is the collector's reason.
    pub fn connect(address: SocketAddr, host: &str) -> Result<Self, String> {
        let mut peer = Self(TcpStream::connect(address).unwrap());
        peer.0.set_read_timeout(Some(PATIENCE)).unwrap();
        let ours = [&b"PAGEPASS\0\x01\x02\0"[..], &[7; 32]].concat();
        peer.0.write_all(&ours).unwrap();
        let theirs = peer.take(44);
        let key = blake3::derive_key("pagepass wire 1 token", TOKEN.as_bytes());
        let proof =
            |role: &[u8]| blake3::keyed_hash(&key, &[role, &ours, &theirs, &[0; 32]].concat());
        peer.0.write_all(proof(b"C").as_bytes()).unwrap();
        assert_eq!(peer.take(33), [&[0], &proof(b"A").as_bytes()[..]].concat());
        peer.send(1, &[&[9; 8][..], &counted(host.as_bytes())].concat(), b"");
        peer.expect(1).map(|_| peer)
    }

    /// Sends bytes of source 0, and waits until the collector has written them.
    pub fn chunk(&mut self, bytes: &[u8]) {
        self.send(3, &[&[0; 8][..], &counted(b"cursor")].concat(), bytes);
        self.send(4, &[0; 8], b"an offer, for its answer");
        self.expect(3).unwrap();
    }

    pub fn sync(&mut self) {
        self.send(8, b"", b"");
        self.expect(4).unwrap();
    }

    fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn send(&mut self, kind: u8, head: &[u8], payload: &[u8]) {
        let lens = [&(head.len() as u16).to_be_bytes()[..], &(payload.len() as u32).to_be_bytes()];
        self.0.write_all(&[&[kind, 0], lens[0], lens[1], head, payload].concat()).unwrap();
    }

    /// The head and payload of the next frame, or the reason for an abort.
    fn expect(&mut self, kind: u8) -> Result<Vec<u8>, String> {
        let [found, 0, a, b, c, d, e, f] = self.take(8)[..] else { panic!("not a frame") };
        let len =
            usize::from(u16::from_be_bytes([a, b])) + u32::from_be_bytes([c, d, e, f]) as usize;
        let rest = self.take(len);
        if found == 0 {
            return Err(String::from_utf8(rest).unwrap());
        }
        assert_eq!(found, kind);
        Ok(rest)
    }

    /// Opens a source as number 0, and returns the answer.
    pub fn open(&mut self, path: &[u8]) -> Vec<u8> {
        self.send(2, b"", &[&[0; 8][..], &counted(path)].concat());
        self.expect(2).unwrap()
    }
}

#[test]
fn an_offer_is_invisible_until_it_is_committed_and_the_cursor_comes_back() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&["--sync-interval", "1h"]);
    let collected = || fs::read(rig.path("out/web/a.log")).unwrap();
    let mut peer = Peer::connect(address, "web").unwrap();
    assert_eq!(peer.open(b"/a.log"), [1, 0, 0, 0, 0]);
    for offer in [&b"withdrawn\n"[..], b"kept\n"] {
        peer.send(4, &[0; 8], offer);
        peer.expect(3).unwrap();
        assert_eq!(collected(), b"");
    }
    peer.send(5, &counted(b"first"), b"");
    peer.send(3, &[&[0; 8][..], &counted(b"second")].concat(), b"small\n");
    peer.send(8, b"", b"");
    assert_eq!(peer.expect(4).unwrap(), 2_u64.to_be_bytes());
    assert_eq!(collected(), b"kept\nsmall\n");

    let mut again = Peer::connect(address, "web").unwrap();
    assert_eq!(again.open(b"/a.log"), [&[1], &counted(b"second")[..]].concat());
    peer.send(3, &[&[0; 8][..], &counted(b"stale")].concat(), b"from the old connection\n");
    assert!(peer.expect(4).unwrap_err().contains("taken over"));
    assert_eq!(collected(), b"kept\nsmall\n");
}

#[test]
fn names_that_would_leave_the_directory_are_refused() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    for host in ["..", "../x", "a/b", ".pagepass", "", "a\nb"] {
        assert!(Peer::connect(address, host).err().unwrap().contains("cannot name a host"));
    }
    let mut peer = Peer::connect(address, "web").unwrap();
    let long = "/a".repeat(3000);
    for path in ["/../../x", "/a/../../../x", "x", "/", "//x", "/a\0b", &long] {
        assert_eq!(peer.open(path.as_bytes())[0], 0, "{path}");
    }
    assert_eq!(fs::read_dir(rig.path("out")).unwrap().count(), 1);
    assert!(!rig.path("x").exists());
}

#[test]
fn a_frame_out_of_place_ends_only_its_connection() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    let unopened = [&[0; 8][..], &counted(b"")].concat();
    for (kind, head) in [(3, &unopened[..]), (5, &counted(b"")), (4, b"short"), (99, b"")] {
        let mut peer = Peer::connect(address, "web").unwrap();
        peer.send(kind, head, b"");
        assert!(peer.expect(0).unwrap_err().contains("broke the wire format"));
    }
    rig.append("app.log", b"one\n");
    run(&mut rig.shipper("app.log", address, &["--once"]));
}

#[test]
fn a_wrong_token_is_named_at_both_ends_and_nothing_is_written() {
    let rig = Rig::new();
    rig.append("app.log", b"secret\n");
    let (collector, address) = rig.collect(&[]);
    fs::write(rig.path("token"), "another token altogether").unwrap();
    for flags in [&[][..], &["--plain"]] {
        let output = rig.shipper("app.log", address, flags).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(stderr(&output).contains("wrong token"));
    }
    collector.line("wrong token");
    assert!(!rig.path("out/web").exists());
    fs::write(rig.path("token"), format!("\u{feff}{TOKEN}\r\n")).unwrap();
    run(&mut rig.shipper("app.log", address, &["--once"]));
    assert_eq!(rig.collected("app.log"), b"secret\n");
}

#[test]
fn a_peer_of_another_version_is_named_by_either_end() {
    let rig = Rig::new();
    let (collector, address) = rig.collect(&[]);
    let mut newer = TcpStream::connect(address).unwrap();
    newer.write_all(&[&b"PAGEPASS\0\x02"[..], &[0; 100]].concat()).unwrap();
    let mut answer = Vec::new();
    newer.read_to_end(&mut answer).unwrap();
    assert!(answer.starts_with(b"PAGEPASS\0\x01\x01"));
    collector.line("speaks version 2 of the wire format and this end version 1");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut follower =
        Daemon::start(&mut rig.shipper("app.log", listener.local_addr().unwrap(), &[]));
    let mut newer = listener.accept().unwrap().0;
    newer.write_all(b"PAGEPASS\0\x02").unwrap();
    assert_eq!(follower.wait().code(), Some(1));
    follower.line("install the same release");
}
