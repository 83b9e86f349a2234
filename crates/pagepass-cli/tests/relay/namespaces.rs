//! Tests that need their own network and their own `/etc/hosts`.

use std::fs;
use std::process::Command;

use pagepass_testkit::{eventually, need, run, skip};

use crate::harness::*;

const INSIDE: &str = "PAGEPASS_TEST_NAMESPACE";

/// Runs the calling test again in new network and mount namespaces, where it runs `body`.
fn isolated(body: impl FnOnce()) {
    need!("unshare", "ip");
    if std::env::var_os(INSIDE).is_some() {
        run(Command::new("ip").args(["link", "set", "lo", "up"]));
        return body();
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount"]);
        command.args((!pagepass_testkit::is_root()).then_some("--map-root-user"));
        command
    };
    if !unshare().arg("true").status().unwrap().success() {
        skip!("namespaces cannot be made here");
    }
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let output =
        run(unshare().arg(program).args(["--exact", thread.name().unwrap()]).env(INSIDE, "1"));
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"));
    let _ = std::io::Write::write_all(&mut std::io::stderr(), &output.stderr);
}

#[test]
fn a_redirected_connection_reaches_its_original_destination() {
    need!("nft");
    isolated(|| {
        let rules = "table inet sidecar { chain out { type nat hook output priority -100; \
            meta mark != 7 tcp dport 5000-5001 redirect to :15001; }; }";
        let loaded = Command::new("nft").arg(rules).output().unwrap();
        if !loaded.status.success() {
            skip!("the kernel cannot redirect: {}", String::from_utf8_lossy(&loaded.stderr));
        }
        let relay =
            Relay::launch(Command::new(PAGEPASS), "--listen :15001 --transparent --mark 7", "");
        for (address, name) in
            [("127.0.0.5:5000", 'a'), ("127.0.0.6:5001", 'b'), ("[::1]:5000", 'c')]
        {
            let backend = Backend::at(address).named(name);
            assert_eq!(name_of(&connect(backend.address)), name);
            relay.logged(&format!("\"backend\":\"{address}\""));
        }
        assert_turned_away(([127, 0, 0, 1], 15001).into());
        relay.logged("not-redirected");
    });
}

#[test]
fn a_connection_from_tproxy_reaches_its_destination_from_the_clients_address() {
    need!("nft");
    isolated(|| {
        let rules = "table ip sidecar { chain in { type filter hook prerouting priority -150; \
            meta mark != 7 tcp dport 5000 tproxy to :15001; }; }";
        let loaded = Command::new("nft").arg(rules).output().unwrap();
        if !loaded.status.success() {
            skip!("the kernel has no TPROXY: {}", String::from_utf8_lossy(&loaded.stderr));
        }
        let flags = "--listen 0.0.0.0:15001 --tproxy --keep-source --mark 7";
        let relay = Relay::launch(Command::new(PAGEPASS), flags, "");
        let backend = Backend::at("127.0.0.5:5000");
        let client = bound(([127, 0, 0, 9], 0).into());
        rustix::net::connect(&client, &backend.address).unwrap();
        let source = backend.accept().peer_addr().unwrap();
        drop(client);
        assert_eq!(source.ip().to_string(), "127.0.0.9");
        relay.logged("\"backend\":\"127.0.0.5:5000\"");
        assert_turned_away(([127, 0, 0, 1], 15001).into());
        relay.logged("not-redirected");
    });
}

#[test]
fn new_connections_follow_a_name_as_it_moves() {
    isolated(|| {
        let hosts = tempfile::NamedTempFile::new().unwrap();
        run(Command::new("mount").arg("--bind").arg(hosts.path()).arg("/etc/hosts"));
        let _backends =
            [Backend::at("127.0.0.2:80").named('a'), Backend::at("127.0.0.3:80").named('b')];
        let relay = Relay::start("--to db.test:80 --resolve-interval 20ms");
        relay.daemon.line("cannot resolve db.test:80");
        assert_turned_away(relay.address());

        // Nothing listens on the first of these.
        fs::write(&hosts, "127.0.0.1 db.test\n127.0.0.2 db.test\n").unwrap();
        relay.await_metric("backend_up", 1);
        let first = relay.connect();
        assert_eq!(name_of(&first), 'a');
        fs::write(&hosts, "127.0.0.3 db.test\n").unwrap();
        eventually("the new address is used", || name_of(&relay.connect()) == 'b');
        ping(&first);
    });
}
