//! Captures, read back by tshark.

use std::fs;
use std::io::Write;
use std::net::Shutdown;
use std::path::Path;
use std::process::Command;

use pagepass_testkit::{assert_same, bytes, eventually, need, run};

use crate::harness::*;

fn tshark(file: &Path, arguments: &[&str]) -> String {
    let checks = ["-o", "tcp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE"];
    let mut command = Command::new("tshark");
    String::from_utf8(run(command.args(checks).arg("-nr").arg(file).args(arguments)).stdout)
        .unwrap()
}

/// The two directions of the first connection, as tshark reassembles them.
fn follow(file: &Path) -> [Vec<u8>; 2] {
    let mut directions = [Vec::new(), Vec::new()];
    for line in tshark(file, &["-qz", "follow,tcp,raw,0"]).lines() {
        if line.trim().bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let pairs = line.trim().as_bytes().chunks(2).map(|pair| str::from_utf8(pair).unwrap());
            let bytes = pairs.map(|pair| u8::from_str_radix(pair, 16).unwrap());
            directions[usize::from(line.starts_with('\t'))].extend(bytes);
        }
    }
    directions
}

#[test]
fn tshark_reassembles_both_directions() {
    need!("tshark");
    let (backend, question, answer) = (Backend::new(), bytes(1, 70_001), bytes(2, 99_999));
    let mut relay =
        Relay::start(&format!("--to {backend} --capture c.pcapng --accept-proxy 127.0.0.1"));
    let mut client = relay.connect();
    client.write_all(&[b"PROXY UNKNOWN\r\n", &question[..]].concat()).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let mut server = backend.accept();
    assert_same(&read_rest(&server).0, &question);
    server.write_all(&answer).unwrap();
    drop(server);
    assert_same(&read_rest(client).0, &answer);
    // The next connection may go to the other worker, whose batch could be written first.
    eventually("the first packets are written", || relay.metric("capture_packets written") > 0);

    let mut client = relay.connect();
    client.write_all(b"PROXY TCP6 2001:db8::1 2001:db8::2 1 2\r\nx").unwrap();
    let server = backend.accept();
    expect(&server, b"x");
    reset(server);
    assert_reset(client);
    relay.stop();

    let file = relay.path("c.pcapng");
    let [sent, received] = follow(&file);
    assert_same(&sent, &question);
    assert_same(&received, &answer);
    let odd = "tcp.analysis.flags || tcp.checksum.status != 1 || ip.checksum.status == 0 \
        || tcp.flags.fin == 1 || tcp.flags.reset == 1";
    let found = tshark(&file, &["-Y", odd, "-T", "fields", "-e", "tcp.flags", "-e", "ipv6.dst"]);
    assert_eq!(found, "0x0011\t\n0x0011\t\n0x0014\t2001:db8::1\n");
}

#[test]
fn files_rotate_at_the_cap_and_an_earlier_capture_is_kept() {
    need!("tshark");
    let (backend, folder) = (Backend::echo(), tempfile::tempdir().unwrap());
    let file = |suffix| folder.path().join(format!("c{suffix}"));
    fs::write(file(""), "earlier").unwrap();
    let flags = format!(
        "--to {backend} --capture {} --capture-size 200K --capture-keep 2",
        file("").display()
    );
    let mut relay = Relay::start(&flags);
    assert_eq!(fs::read(file(".1")).unwrap(), b"earlier");
    round_trip(&relay.connect(), &bytes(3, 1 << 20));
    relay.stop();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
    assert!(["", ".1", ".2"].iter().all(|name| file(name).metadata().unwrap().len() <= 200 << 10));
    assert!(!tshark(&file(".2"), &["-Y", "tcp.len > 0"]).is_empty());
}

#[test]
fn a_stalled_disk_drops_packets_and_no_traffic() {
    let (backend, folder) = (Backend::echo(), tempfile::tempdir().unwrap());
    let fifo = folder.path().join("unread");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, 0o600.into()).unwrap();
    let relay = Relay::start(&format!("--to {backend} --capture {}", fifo.display()));
    round_trip(&relay.connect(), &bytes(4, 20 << 20));
    assert!(relay.metric("capture_packets dropped") > 0);
    assert_eq!(relay.metric("capture_packets written"), 0);
}

#[test]
fn a_full_disk_leaves_a_readable_file() {
    need!("tshark", "prlimit");
    let backend = Backend::echo();
    let mut limited = Command::new("prlimit");
    limited.args(["--fsize=100000", PAGEPASS]);
    let mut relay = Relay::launch(limited, &format!("--listen 0 --to {backend} --capture c"), "");
    let client = relay.connect();
    ping(&client);
    eventually("the ping is written", || relay.metric("capture_packets written") == 5);
    round_trip(&client, &bytes(5, 1 << 20));
    relay.daemon.line("packets are lost");
    relay.stop();
    assert!(follow(&relay.path("c"))[0].starts_with(b"ping"));
}
