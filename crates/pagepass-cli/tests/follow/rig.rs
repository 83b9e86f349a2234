//! A directory of logs, and the processes that ship and collect it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Instant;

use pagepass_testkit::{Daemon, PATIENCE, Signal, assert_same, eventually};
use tempfile::TempDir;

pub const TOKEN: &str = "a token of enough characters";

pub fn pagepass() -> Command {
    Command::new(env!("CARGO_BIN_EXE_pagepass"))
}

/// Numbered lines, all different.
pub fn lines(numbers: Range<u64>) -> Vec<u8> {
    let mut text = Vec::new();
    numbers.for_each(|number| writeln!(text, "line {number} of the log").unwrap());
    text
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub fn stop(mut process: Daemon) {
    process.signal(Signal::TERM);
    assert!(process.wait().success(), "{:?}", process.lines());
}

/// The sample that starts with `pagepass_` and then `name`.
pub fn metric(process: &Daemon, name: &str) -> u64 {
    process.settle();
    let mut client = TcpStream::connect(process.address("metrics on")).unwrap();
    client.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    let mut page = String::new();
    client.read_to_string(&mut page).unwrap();
    let line = page.lines().find(|line| line.starts_with(&format!("pagepass_{name}")));
    line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}

#[track_caller]
pub fn await_metric(process: &Daemon, name: &str, value: u64) {
    eventually(&format!("{name} is {value}"), || metric(process, name) == value);
}

/// Waits until `actual` gives as many bytes as are expected, and compares them.
#[track_caller]
pub fn await_same(expected: &[u8], mut actual: impl FnMut() -> Vec<u8>) {
    let start = Instant::now();
    eventually("the bytes arrive", || {
        actual().len() >= expected.len() || start.elapsed() > PATIENCE / 2
    });
    assert_same(&actual(), expected);
}

pub struct Rig {
    root: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        let rig = Self { root: tempfile::tempdir().unwrap() };
        fs::create_dir(rig.log("")).unwrap();
        fs::write(rig.path("token"), format!("{TOKEN}\n")).unwrap();
        fs::write(rig.path("read-token"), "another token, only for reading").unwrap();
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn log(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path("logs").join(name)
    }

    pub fn writer(&self, name: impl AsRef<Path>) -> File {
        File::options().append(true).create(true).open(self.log(name)).unwrap()
    }

    pub fn append(&self, name: impl AsRef<Path>, bytes: &[u8]) {
        self.writer(name).write_all(bytes).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.log(from), self.log(to)).unwrap();
    }

    pub fn truncate(&self, name: &str, len: u64) {
        self.writer(name).set_len(len).unwrap();
    }

    pub fn collector(&self, listen: &str, flags: &[&str]) -> Command {
        let mut command = pagepass();
        command.arg("collect").arg(self.path("out")).args(["--listen", listen, "--metrics", "0"]);
        command.arg("--token-file").arg(self.path("token"));
        command.arg("--read-token-file").arg(self.path("read-token"));
        if !flags.contains(&"--sync-interval") {
            command.args(["--sync-interval", "10ms"]);
        }
        command.args(flags);
        command
    }

    /// A collector on a free port.
    pub fn collect(&self, flags: &[&str]) -> (Daemon, SocketAddr) {
        let collector = Daemon::start(&mut self.collector("0", flags));
        let address = collector.address("listening on");
        (collector, address)
    }

    /// The socket on which a collector can come back under the same address.
    pub fn socket(&self) -> String {
        self.path("socket").to_str().unwrap().to_owned()
    }

    pub fn collect_on_socket(&self, flags: &[&str]) -> Daemon {
        let collector = Daemon::start(&mut self.collector(&self.socket(), flags));
        collector.line("listening on");
        collector
    }

    /// `follow`, with no receiver named yet.
    pub fn follower(&self, pattern: &str, flags: &[&str]) -> Command {
        let mut command = pagepass();
        command.arg("follow").arg(self.log(pattern)).arg("--state").arg(self.path("state"));
        command.args(["--metrics", "0"]).args(flags);
        command
    }

    pub fn shipper(&self, pattern: &str, to: impl ToString, flags: &[&str]) -> Command {
        let mut command = self.follower(pattern, flags);
        command
            .args(["--to", &to.to_string(), "--host", "web", "--token-file"])
            .arg(self.path("token"));
        command
    }

    /// A follower that ships to a collector, once it has looked at its files.
    pub fn follow(&self, pattern: &str, to: impl ToString, flags: &[&str]) -> Daemon {
        let follower = Daemon::start(&mut self.shipper(pattern, to, flags));
        follower.line("following");
        follower
    }

    /// Ships what is there to the collector on the socket.
    pub fn ship(&self) {
        pagepass_testkit::run(&mut self.shipper("*.log", self.socket(), &["--once"]));
    }

    /// `tail`, with its state in the folder `place` if that is not empty.
    pub fn consumer(&self, from: impl ToString, place: &str, flags: &[&str]) -> Command {
        let mut command = pagepass();
        command.args(["tail", &from.to_string(), "--token-file"]).arg(self.path("read-token"));
        if !place.is_empty() {
            command.arg("--state").arg(self.path(place));
        }
        command.args(flags);
        command
    }

    /// One run of `tail` against the collector on the socket.
    #[track_caller]
    pub fn read(&self, place: &str, flags: &[&str]) -> Output {
        pagepass_testkit::run(self.consumer(self.socket(), place, flags).arg("--once"))
    }

    /// Where the collector keeps a log.
    pub fn copy_of(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path("out/web").join(self.log(name).strip_prefix("/").unwrap())
    }

    /// The rotated segments of a collected log and then its current file.
    pub fn segments(&self, name: &str) -> Vec<Vec<u8>> {
        let read = |name: String| fs::read(self.copy_of(name)).ok();
        let rotated = (1..).map_while(|number| read(format!("{name}.{number:06}")));
        rotated.chain(std::iter::once_with(|| read(name.to_owned())).flatten()).collect()
    }

    pub fn collected(&self, name: &str) -> Vec<u8> {
        self.segments(name).concat()
    }

    #[track_caller]
    pub fn expect(&self, name: &str, expected: &[u8]) {
        await_same(expected, || self.collected(name));
    }

    /// Everything that the collector has beside this log, itself included.
    pub fn collected_names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.copy_of("")).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned())
            .collect();
        names.sort();
        names
    }

    /// Runs logrotate on `app.log` with these directives.
    pub fn logrotate(&self, directives: &str) {
        let rules = directives.replace(", ", "\n");
        let config = format!("{} {{\nrotate 9\n{rules}\n}}\n", self.log("app.log").display());
        fs::write(self.path("logrotate.conf"), config).unwrap();
        let mut command = Command::new("logrotate");
        command.arg("--force").arg("--state").arg(self.path("logrotate.state"));
        pagepass_testkit::run(command.arg(self.path("logrotate.conf")));
    }
}
