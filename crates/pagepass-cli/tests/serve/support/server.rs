use std::ffi::OsStr;
use std::fs;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use pagepass_testkit::{Daemon, Signal};
use tempfile::TempDir;

use super::{Client, F, Reply};

/// A temporary directory whose `root/` is to be served. It starts with the file `F`.
pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        site.write("F", F);
        site
    }

    /// A path under the root.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join("root").join(name)
    }

    /// A path beside the root, for what must not be served.
    pub fn beside(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// Writes a file under the root, and the directories that it needs.
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Writes a file beside the root, and returns its path.
    pub fn write_beside(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.beside(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Renames a new file over `name`.
    pub fn replace(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::rename(self.write_beside("next", content), self.path(name)).unwrap();
    }

    /// `pagepass serve` with only these arguments, run from beside the root.
    pub fn command(&self, args: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pagepass"));
        command.current_dir(self.0.path()).arg("serve").args(args);
        command
    }

    /// Serves the root on a free port, with metrics, and one worker unless `flags` say otherwise.
    pub fn serve(self, flags: &[&str]) -> Server {
        let mut command = self.command(&["root", "--listen", "0", "--metrics", "0"]);
        if !flags.contains(&"--workers") {
            command.args(["--workers", "1"]);
        }
        self.start(command.args(flags))
    }

    pub fn start(self, command: &mut Command) -> Server {
        let daemon = Daemon::start(command);
        Server { address: daemon.address("serving"), daemon, site: self }
    }
}

pub struct Server {
    pub daemon: Daemon,
    /// The first listener's.
    pub address: SocketAddr,
    pub site: Site,
}

impl Server {
    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// One GET on a new connection.
    pub fn get(&self, path: &str, fields: &[&str]) -> Reply {
        self.connect().ask("GET", path, fields, b"")
    }

    /// The sample that starts with `pagepass_serve_` and `name`, labels included.
    pub fn metric(&self, name: &str) -> u64 {
        self.daemon.settle();
        let page = Client::connect(self.daemon.address("metrics at")).get("/metrics").text();
        let start = format!("pagepass_serve_{name} ");
        let value = page.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {name} in\n{page}")).parse().unwrap()
    }

    pub fn sent_by(&self, method: &str) -> u64 {
        self.metric(&format!("sent_bytes_total{{method=\"{method}\"}}"))
    }

    /// Sends SIGHUP, and returns the line that says how it went.
    pub fn reload(&self) -> String {
        let outcomes = || {
            let mut lines = self.daemon.lines();
            lines.retain(|line| {
                line.ends_with("reloaded") || line.contains("the old settings stay")
            });
            lines
        };
        let before = outcomes().len();
        self.daemon.signal(Signal::HUP);
        pagepass_testkit::eventually("the reload ends", || outcomes().len() > before);
        outcomes().remove(before)
    }
}

impl Deref for Server {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}
