//! `copy` from a URL: from a real nginx, and from servers that misbehave on cue.

mod faults;
mod hosts;
pub mod mock;
mod nginx;
mod requests;
mod tls;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// An empty folder to download into.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// With no environment, so that no proxy of the machine is used.
    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pagepass"));
        command.arg("copy").args(args).current_dir(&self.0).env_clear();
        command
    }

    /// Returns the totals.
    #[track_caller]
    fn download(&self, args: &[&str]) -> Value {
        let output = pagepass_testkit::run(self.command(args).arg("--json"));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Returns stderr.
    #[track_caller]
    fn fails(&self, code: i32, args: &[&str], expected: &str) -> String {
        let output = self.command(args).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(code) && stderr.contains(expected),
            "{args:?}: {stderr}"
        );
        stderr
    }
}
