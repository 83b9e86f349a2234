//! Other people's clients and servers, through the relay.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use pagepass_testkit::{Daemon, assert_same, bytes, eventually, free_address, need, run};

use crate::harness::*;

fn command(folder: &Path, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(folder);
    command
}

fn output(folder: &Path, line: &str) -> Vec<u8> {
    run(&mut command(folder, line)).stdout
}

#[test]
fn iperf3_runs_both_ways_at_once() {
    need!("iperf3");
    let (here, address) = (Path::new("."), free_address());
    let line = format!("iperf3 -s -B {} -p {} --forceflush", address.ip(), address.port());
    let said = tempfile::NamedTempFile::new().unwrap();
    let _server = Daemon::start(command(here, &line).stdout(said.reopen().unwrap()));
    eventually("iperf3 listens", || fs::read_to_string(&said).unwrap().contains("listening"));
    let relay = Relay::start(&format!("--to {address}"));
    let line = format!(
        "iperf3 -c 127.0.0.1 -p {} --bidir -P 2 -l 64K -t 1 -b 100M -J",
        relay.address().port()
    );
    let report: serde_json::Value = serde_json::from_slice(&output(here, &line)).unwrap();
    for (key, from) in [("sum_received", "client"), ("sum_received_bidir_reverse", "backend")] {
        let received = report["end"][key]["bytes"].as_u64().unwrap();
        assert!(received > 0 && relay.metric(&format!("bytes_total from=\"{from}\"")) >= received);
    }
}

#[test]
fn curl_verifies_tls_through_a_route_chosen_by_name() {
    need!("curl", "openssl");
    let (folder, address, body) = (tempfile::tempdir().unwrap(), free_address(), bytes(1, 2 << 20));
    let here = folder.path();
    fs::write(here.join("body"), &body).unwrap();
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key";
    output(here, &format!("openssl req -x509 {key} -subj /CN=db.test -out cert"));
    let line = format!("openssl s_server -quiet -WWW -cert cert -key key -accept {address}");
    let _server = Daemon::start(&mut command(here, &line));
    eventually("openssl listens", || TcpStream::connect(address).is_ok());

    let relay = Relay::start(&format!("--sni db.test={address}"));
    let port = relay.address().port();
    let place = format!("--noproxy * --resolve db.test:{port}:127.0.0.1");
    assert_same(
        &output(here, &format!("curl -sS --cacert cert {place} https://db.test:{port}/body")),
        &body,
    );
    assert_eq!(relay.logged("closed_by")["route"], "db.test");
}

#[test]
fn haproxy_understands_our_proxy_headers_and_we_understand_its() {
    need!("haproxy");
    let folder = tempfile::tempdir().unwrap();
    let (middle, backend) = (folder.path().join("middle").display().to_string(), Backend::new());
    let last = Relay::start(&format!("--to {backend} --accept-proxy 127.0.0.1"));
    let config = format!(
        "listen middle\n mode tcp\n bind {middle} accept-proxy\n server last {} send-proxy-v2\n",
        last.address()
    );
    fs::write(folder.path().join("haproxy.cfg"), config).unwrap();
    let _haproxy = Daemon::start(&mut command(folder.path(), "haproxy -db -n 50 -f haproxy.cfg"));
    eventually("haproxy listens", || std::os::unix::net::UnixStream::connect(&middle).is_ok());
    for (version, host) in [("v1", 11), ("v2", 12)] {
        let first = Relay::start(&format!("--to {middle} --send-proxy {version}"));
        let client = connect_from(host, first.address(), |_| {}).unwrap();
        let address = client.local_addr().unwrap().to_string();
        drop((backend.accept(), client));
        assert_eq!(last.logged(&address)["client"], address);
    }
}

#[test]
fn a_mirrored_redis_ends_with_the_same_data() {
    need!("redis-server", "redis-cli", "redis-benchmark");
    let folder = tempfile::tempdir().unwrap();
    let here = folder.path();
    let _servers = ["main", "twin"].map(|name| {
        let line = format!("redis-server --port 0 --unixsocket {name} --enable-debug-command yes");
        let server = Daemon::start(command(here, &line).stdout(Stdio::null()));
        eventually("redis listens", || here.join(name).exists());
        server
    });
    let relay = Relay::start(&format!("--to {0}/main --mirror {0}/twin", here.display()));
    let benchmark = format!("redis-benchmark -q -p {} -r 5000", relay.address().port());
    // Commands whose order across connections does not matter, small and large.
    output(here, &format!("{benchmark} -c 8 -n 5000 -t incr,sadd"));
    output(here, &format!("{benchmark} -c 4 -n 100 -P 4 -d 50000 -t set"));
    let accepted = relay.metric("relay_connections_total");
    relay.await_metric("mirrors_total complete", accepted);

    let ask = |name, question| output(here, &format!("redis-cli -s {name} {question}"));
    let keys: u32 = String::from_utf8(ask("twin", "dbsize")).unwrap().trim().parse().unwrap();
    assert!(keys > 2000);
    assert_eq!(ask("twin", "debug digest"), ask("main", "debug digest"));
}
