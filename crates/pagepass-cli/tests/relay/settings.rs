//! The file, its errors, and the signals.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use pagepass_testkit::{Signal, eventually};

use crate::harness::*;

fn route(listen: &str, to: impl std::fmt::Display) -> String {
    format!("[[relay.route]]\nlisten = \"{listen}\"\nto = \"{to}\"\n")
}

/// The exit code and stderr of `--check`, with `config` in `p.toml`.
fn check(flags: &str, config: &str) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("p.toml"), config).unwrap();
    let mut command = Command::new(PAGEPASS);
    command.args(["relay", "--check"]).args(flags.split_whitespace()).current_dir(&folder);
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_manuals_example_is_valid_however_it_is_saved() {
    let manual = include_str!("../../../../docs/relay.md");
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let clean = check("--config p.toml", example);
    assert_eq!(clean.0, 0, "{}", clean.1);
    let saved =
        example.replace('\n', "\r\n").replace("listen", "Listen").replace("least-", "LEAST_");
    assert_eq!(check("--config p.toml", &format!("\u{feff}{saved}")), clean);
}

#[test]
fn faults_in_the_file_name_the_line_the_key_and_the_remedy() {
    let good = route("1", 2);
    for (more, expected) in [
        ("mirorr = \"3\"", "p.toml:4: relay.route.mirorr: unknown key (did you mean mirror?)"),
        (
            "idle-timeout = \"soon\"",
            "p.toml:4: relay.route.idle-timeout: \"soon\" is not a time (write",
        ),
        (
            "backup = [\n\"3,weight=0\"]",
            "p.toml:5: relay.route.backup: \"weight=0\" has no count (write",
        ),
        (
            "mirror-share = 50",
            "p.toml:4: relay.route.mirror-share: \"50\" is not a share (write it like 10%",
        ),
        ("name = \"\"", "p.toml:1: relay.route: name is empty (write"),
        ("mirror = \"1\"", "p.toml:1: relay.route: mirror leads back to this route (change"),
        ("[[relay.route]]\nlisten = 3", "p.toml:4: relay.route: to is missing (give"),
        (&route("1", 3), "p.toml:4: relay.route: listen repeats 127.0.0.1:1 (choose"),
    ] {
        let (code, message) = check("--config p.toml", &format!("{good}{more}"));
        assert!(code == 1 && message.contains(expected), "{code} {message}");
    }
}

#[test]
fn faults_in_flags_are_wrong_usage() {
    for (flags, expected) in [
        ("", "--listen is missing"),
        ("--listen 1", "--to is missing"),
        ("--listen 1 --to 2 --transparent", "--transparent has no backends"),
        ("--listen 1 --to 2 --method mmap", "use auto, splice or copy"),
        ("--listen 1 --to 2,3", "give each backend as its own value"),
        ("--listen 1 --to 2 --mirror-share 1%", "set mirror too"),
        ("--listen 1 --to 2 --capture c --capture-size 1K", "use 64K or more"),
        ("--listen 1 --config p.toml", "under [[relay.route]]"),
    ] {
        let (code, message) = check(flags, "");
        assert!(code == 2 && message.contains(expected), "{flags}: {code} {message}");
    }
}

#[test]
fn a_reload_drains_a_removed_backend_and_moves_listeners() {
    let (old, new) = (Backend::new().named('o'), Backend::new().named('n'));
    let relay = Relay::with_config(&(route("127.0.0.1:0", &old) + &route("127.0.0.2:0", &old)));
    let removed = relay.daemon.address("listening on 127.0.0.2");
    let open = [relay.connect(), connect(removed)];
    assert_eq!(open.each_ref().map(name_of), ['o', 'o']);

    relay.reload(&(route("127.0.0.1:0", &new) + &route("127.0.0.3:0", &new)));
    relay.daemon.line("is removed; 1 connections drain");
    eventually("new clients go to the new backend", || name_of(&relay.connect()) == 'n');
    assert_eq!(name_of(&connect(relay.daemon.address("listening on 127.0.0.3"))), 'n');
    eventually("the removed listener closes", || TcpStream::connect(removed).is_err());
    open.iter().for_each(ping);
}

#[test]
fn reloads_under_load_drop_no_connection() {
    let backend = Backend::echo();
    let relay = Relay::with_config(&route("0", &backend));
    std::thread::scope(|scope| {
        let reloader = scope.spawn(|| {
            for count in 0..20 {
                relay.daemon.signal(Signal::HUP);
                relay.daemon.nth_line(count, "reloaded");
            }
        });
        let mut served = 0;
        while !reloader.is_finished() {
            round_trip(&relay.connect(), b"still here");
            served += 1;
        }
        assert_eq!(relay.metric("relay_connections_total"), served);
    });
}

#[test]
fn a_queued_client_follows_a_reload_to_the_new_backend() {
    let (old, new) = (Backend::new(), Backend::new().named('n'));
    let relay = Relay::with_config(&route("0", format!("{old},max=1")));
    let _served = relay.pair(&old);
    let waiting = relay.connect();
    relay.await_metric("queued", 1);
    relay.reload(&route("0", &new));
    assert_eq!(name_of(&waiting), 'n');
}

#[test]
fn a_bad_file_or_a_taken_port_keeps_the_old_settings() {
    let (old, new) = (Backend::new().named('o'), Backend::new().named('n'));
    let relay = Relay::with_config(&route("0", &old));
    let taken = route("0", &new) + &route(&old.to_string(), &new);
    for (config, complaint) in [("[relay", "relay.toml:1"), (&taken, "already in use")] {
        relay.reload(config);
        assert!(relay.daemon.line(complaint).ends_with("the old settings stay"));
        assert_eq!(name_of(&relay.connect()), 'o');
    }
}

#[test]
fn sigterm_refuses_new_clients_and_waits_for_open_ones() {
    let backend = Backend::echo();
    let mut relay = Relay::start(&format!("--to {backend} --drain-timeout 5m"));
    let client = relay.connect();
    ping(&client);
    relay.daemon.signal(Signal::TERM);
    eventually("the listener closes", || TcpStream::connect(relay.address()).is_err());
    round_trip(&client, b"the rest");
    assert!(relay.daemon.wait().success());
    relay.logged("\"from_client\":12");
}

#[test]
fn a_drain_that_runs_out_of_time_resets() {
    let backend = Backend::echo();
    let mut relay = Relay::start(&format!("--to {backend} --drain-timeout 50ms"));
    let client = relay.connect();
    ping(&client);
    relay.stop();
    assert_reset(client);
    relay.logged("shutdown");
}

#[test]
fn sigusr1_reopens_the_log() {
    let backend = Backend::echo();
    let mut relay = Relay::start(&format!("--to {backend} --access-log log"));
    fs::rename(relay.path("log"), relay.path("log.1")).unwrap();
    relay.daemon.signal(Signal::USR1);
    eventually("the log is made anew", || relay.path("log").exists());
    round_trip(&relay.connect(), b"abc");
    relay.stop();
    assert!(fs::read_to_string(relay.path("log")).unwrap().contains("\"from_backend\":3,"));
}

#[test]
fn a_draining_relay_leaves_its_metrics_port_to_the_next() {
    let backend = Backend::echo();
    let mut old = Relay::start(&format!("--to {backend}"));
    let client = old.connect();
    ping(&client);
    let metrics = old.daemon.address("metrics on");
    old.daemon.signal(Signal::TERM);
    old.daemon.line("draining");
    let flags = format!("relay --listen 0 --to {backend} --metrics {metrics}");
    let new = pagepass_testkit::Daemon::start(Command::new(PAGEPASS).args(flags.split(' ')));
    assert_eq!(new.address("metrics on"), metrics);
    ping(&client);
    assert!(old.daemon.is_running());
}

#[test]
fn the_supervisor_is_told_of_the_start_a_reload_and_the_stop() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let supervisor = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
    supervisor.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
    let told = || {
        let mut notice = [0; 100];
        let len = supervisor.recv(&mut notice).unwrap();
        String::from_utf8_lossy(&notice[..len]).lines().next().unwrap().to_owned()
    };
    let flags = format!("relay --listen 0 --to {}", Backend::echo());
    let mut command = Command::new(PAGEPASS);
    let relay =
        pagepass_testkit::Daemon::start(command.args(flags.split(' ')).env("NOTIFY_SOCKET", path));
    assert_eq!(told(), "READY=1");
    relay.signal(Signal::HUP);
    assert_eq!([told(), told()], ["RELOADING=1", "READY=1"]);
    relay.signal(Signal::TERM);
    assert_eq!(told(), "STOPPING=1");
}

#[test]
fn check_refuses_what_a_start_would() {
    for (flags, expected) in [
        ("--workers 8000000", "the limit is 1024"),
        ("--access-log missing/log", "a folder that exists"),
        ("--capture missing/file", "a folder that exists"),
        ("--metrics unix:missing/socket", "a directory that exists"),
    ] {
        let (code, said) = check(&format!("--listen 0 --to 1 {flags}"), "");
        assert!(code != 0 && said.contains(expected), "{flags}: {said}");
    }
}
