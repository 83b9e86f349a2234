//! Checks that know more than whether a port is open, and real databases that change roles.

use std::fs;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pagepass_testkit::{Daemon, Signal, eventually, free_address, is_root, need, run, skip};

use crate::harness::*;

const QUICK: &str = "--health-interval 20ms";

/// A backend that says its name, and the switch that a check of `PING` finds it well by.
fn switchable(name: char) -> (Backend, Arc<AtomicBool>) {
    let is_well = Arc::new(AtomicBool::new(true));
    let seen = Arc::clone(&is_well);
    let backend = Backend::new().serving(move |mut stream| {
        let mut asked = [0; 6];
        let _ = stream.write_all(&[name as u8]).and_then(|()| stream.read_exact(&mut asked));
        if asked == *b"PING\r\n" && seen.load(Relaxed) {
            let _ = stream.write_all(b"+PONG\r\n");
        }
    });
    (backend, is_well)
}

#[test]
fn failing_back_and_closing_sessions_are_choices() {
    for (flags, after, closes) in
        [("", 'a', false), ("--failback=false --close-on-down", 'b', true)]
    {
        let ((a, a_is_well), (b, b_is_well)) = (switchable('a'), switchable('b'));
        let check = r"--health tcp --health-send PING\r\x0a --health-expect +PONG";
        let relay = Relay::start(&format!("--to {a} --backup {b} {check} {QUICK} {flags}"));
        let mut session = relay.connect();
        assert_eq!(name_of(&session), 'a');
        a_is_well.store(false, Relaxed);
        relay.daemon.line("is down: its reply does not hold the expected text");
        assert_eq!(name_of(&relay.connect()), 'b');
        a_is_well.store(!closes, Relaxed);
        if closes {
            assert!(session.read(&mut [0]).is_err());
            relay.logged("backend-down");
            a_is_well.store(true, Relaxed);
        } else {
            session.write_all(b"PING\r\n").unwrap();
            session.read_exact(&mut [0; 7]).unwrap();
        }
        relay.daemon.line(&format!("backend {a} is up"));
        assert_eq!(name_of(&relay.connect()), after);
        b_is_well.store(false, Relaxed);
        relay.daemon.line(&format!("backend {b} is down"));
        assert_eq!(name_of(&relay.connect()), 'a');
    }
}

#[test]
fn an_http_check_can_ask_another_port_and_read_the_body() {
    let agent = Backend::new().serving(|mut stream| {
        let _ = stream.read(&mut [0; 1024]);
        let _ = stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nrole=replica");
    });
    let (backend, port) = (Backend::new().named('a'), agent.address.port());
    let flags =
        format!("--to {backend} --health /role --health-port {port} {QUICK} --health-expect");
    let [wrong, right] =
        ["role=primary", "role=replica"].map(|text| Relay::start(&format!("{flags} {text}")));
    wrong.daemon.line("is down: its reply does not hold the expected text");
    assert_turned_away(wrong.address());
    assert_eq!(name_of(&right.connect()), 'a');
}

fn text_of(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap().trim().into()
}

#[test]
fn writes_follow_redis_through_a_switchover() {
    need!("redis-server", "redis-cli");
    let (folder, [one, two]) = (tempfile::tempdir().unwrap(), [free_address(), free_address()]);
    let ask = |at: SocketAddr, words: &str| {
        let mut cli = Command::new("redis-cli");
        cli.args(["-h", &at.ip().to_string(), "-p", &at.port().to_string()]);
        text_of(cli.env("REDISCLI_AUTH", "pw").args(words.split(' ')))
    };
    let _servers = [one, two].map(|at| {
        let flags = format!(
            "--bind {} --port {} --requirepass pw --masterauth pw --repl-diskless-sync-delay 0",
            at.ip(),
            at.port()
        );
        let mut command = Command::new("redis-server");
        let server = Daemon::start(
            command.args(flags.split(' ')).current_dir(&folder).stdout(std::process::Stdio::null()),
        );
        eventually("Redis answers", || ask(at, "ping") == "PONG");
        server
    });
    let follow = |replica, primary: SocketAddr| {
        ask(replica, &format!("replicaof {} {}", primary.ip(), primary.port()))
    };
    follow(one, two);
    let password = folder.path().join("password");
    fs::write(&password, "\u{feff}pw\r\n").unwrap();
    let start = |check| {
        Relay::start(&format!(
            "--to {one} {two} --health {check} --health-password-file {} {QUICK}",
            password.display()
        ))
    };
    let (writes, reads) = (start("redis"), start("redis:replica"));

    // The very first client already goes to the primary, though it is listed second.
    assert_eq!([(); 2].map(|()| ask(writes.address(), "incr n")), ["1", "2"]);
    eventually("the replica is read", || ask(reads.address(), "get n") == "2");
    assert!(ask(reads.address(), "incr n").starts_with("READONLY"));
    let mut session = writes.connect();
    ask(one, "replicaof no one");
    follow(two, one);
    assert!(session.read(&mut [0]).is_err());
    eventually("writes go on", || ask(writes.address(), "incr n") == "3");
    assert_eq!(ask(one, "get n"), "3");
}

/// PostgreSQL's programs, run as a user that they accept.
struct Postgres {
    programs: PathBuf,
    folder: tempfile::TempDir,
}

impl Postgres {
    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(self.programs.join(words.next().unwrap()));
        if is_root() {
            std::os::unix::process::CommandExt::uid(&mut command, 65534);
        }
        command
            .args(words)
            .current_dir(&self.folder)
            .env("PGPASSWORD", "pw")
            .env("PGUSER", "postgres");
        command
    }

    fn start(&self, data: &str, at: SocketAddr) -> Daemon {
        let line = format!("postgres -D {data} -h {} -p {} -k . -F", at.ip(), at.port());
        let server = Daemon::start(&mut self.command(&line));
        server.line("ready to accept");
        server
    }

    fn ask(&self, at: SocketAddr, query: &str) -> String {
        text_of(self.command(&format!("psql -XAtq -h {} -p {} -c", at.ip(), at.port())).arg(query))
    }
}

#[test]
fn writes_never_return_to_a_postgres_primary_that_comes_back_after_a_failover() {
    need!("openssl");
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let Some(programs) =
        versions.map(|it| it.path().join("bin")).find(|it| it.join("initdb").exists())
    else {
        assert!(std::env::var_os("PAGEPASS_TEST_TOOLS").is_none(), "PostgreSQL is missing");
        skip!("PostgreSQL is not installed (scripts/test installs it)");
    };
    let (postgres, [one, two]) = (
        Postgres { programs, folder: tempfile::tempdir().unwrap() },
        [free_address(), free_address()],
    );
    let path = |name: &str| postgres.folder.path().join(name);
    let own =
        |path: &Path| is_root().then(|| std::os::unix::fs::chown(path, Some(65534), None).unwrap());
    own(&path(""));
    fs::write(path("password"), "pw\n").unwrap();
    run(&mut postgres.command(
        "initdb -D one -U postgres -A scram-sha-256 --pwfile password -N --wal-segsize 1",
    ));
    let mut primary = postgres.start("one", one);
    run(&mut postgres.command(&format!(
        "pg_basebackup -h {} -p {} -D two -R -N -c fast",
        one.ip(),
        one.port()
    )));
    // One of the two speaks TLS.
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout server.key -out server.crt";
    run(Command::new("openssl").args(request.split(' ')).current_dir(path("two")));
    own(&path("two/server.key"));
    let mut standby = postgres.start("two -l", two);

    let flags = format!("--to {one} {two} --health postgres --health-interval 100ms");
    Relay::start(&flags).daemon.line("it wants a password (add health-password-file)");
    let relay =
        Relay::start(&format!("{flags} --health-password-file {}", path("password").display()));
    relay.daemon.line(&format!("backend {two} is down: it is a replica"));
    let port = || postgres.ask(relay.address(), "create temp table t (); show port");
    assert_eq!([port(), port()], [(); 2].map(|()| one.port().to_string()));

    primary.signal(Signal::QUIT);
    primary.wait();
    postgres.ask(two, "select pg_promote()");
    eventually("the standby takes writes", || port() == two.port().to_string());
    // It still takes itself for the primary.
    let mut primary = postgres.start("one", one);
    relay.daemon.line(&format!("backend {one} is up"));
    relay.daemon.signal(Signal::HUP);
    relay.daemon.line("reloaded");
    assert_eq!([port(), port()], [(); 2].map(|()| two.port().to_string()));
    for server in [&mut primary, &mut standby] {
        server.signal(Signal::QUIT);
        server.wait();
    }
}
