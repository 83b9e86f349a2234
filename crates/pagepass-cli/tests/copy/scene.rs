//! A directory to run commands in, and file systems to mount there.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pagepass_testkit::{is_root, run};
use serde_json::Value;
use tempfile::TempDir;

pub const PAGEPASS: &str = env!("CARGO_BIN_EXE_pagepass");
pub const MIB: usize = 1 << 20;
const NOBODY: u32 = 65534;

pub struct Scene {
    dir: TempDir,
    mounts: Vec<PathBuf>,
    /// Commands run as this user instead of root.
    user: Option<u32>,
}

impl Scene {
    pub fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), mounts: Vec::new(), user: None }
    }

    /// A scene in which permissions count.
    pub fn unprivileged() -> Self {
        let mut scene = Self::new();
        if is_root() {
            // The build directory may be closed to others.
            let binary = scene.path(".bin");
            if fs::hard_link(PAGEPASS, &binary).is_err() {
                run(Command::new("cp").arg(PAGEPASS).arg(binary));
            }
            fs::set_permissions(scene.path(""), fs::Permissions::from_mode(0o777)).unwrap();
            scene.user = Some(NOBODY);
        }
        scene
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.dir.path());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    /// `pagepass copy` with `args`, which are split at spaces.
    pub fn command(&self, args: &str) -> Command {
        let binary = if self.user.is_some() { self.path(".bin") } else { PAGEPASS.into() };
        let mut command = self.program(binary);
        command.arg("copy").args(args.split_whitespace());
        command
    }

    /// A copy that must succeed; returns its totals.
    #[track_caller]
    pub fn copy(&self, args: &str) -> Value {
        totals(&mut self.command(args))
    }

    /// A copy that must exit with `code`, saying `text`.
    #[track_caller]
    pub fn fails(&self, args: &str, code: i32, text: &str) {
        fails(&mut self.command(args), code, text);
    }

    /// A shell script that must succeed, with the binary as `$P`; returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output =
            run(self.program("bash").env("P", PAGEPASS).args(["-euo", "pipefail", "-c", script]));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Flips one byte, and puts the modification time back.
    pub fn tamper(&self, name: &str, offset: u64) {
        let file = File::options().read(true).write(true).open(self.path(name)).unwrap();
        let (modified, mut byte) = (file.metadata().unwrap().modified().unwrap(), [0]);
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[!byte[0]], offset).unwrap();
        file.set_modified(modified).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn meta(&self, name: &str) -> fs::Metadata {
        fs::symlink_metadata(self.path(name)).unwrap()
    }

    /// The bytes that a file takes on the disk.
    pub fn stored(&self, name: &str) -> u64 {
        self.meta(name).blocks() * 512
    }

    /// Every path below `name`, hidden ones too, sorted and joined by spaces.
    pub fn list(&self, name: &str) -> String {
        let listing =
            self.sh(&format!("cd '{name}'; find . -mindepth 1 -printf '%P\\n' | LC_ALL=C sort"));
        listing.lines().collect::<Vec<_>>().join(" ")
    }

    /// Mounts a tmpfs of `size`. `false` if the machine does not allow that.
    #[must_use]
    pub fn mount_tmpfs(&mut self, name: &str, size: &str) -> bool {
        self.mount(name, &["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"])
    }

    /// Mounts a new image, which is `NAME.img`.
    #[must_use]
    pub fn mount_image(&mut self, name: &str, kind: &str) -> bool {
        self.sh(&format!("truncate -s 320M {name}.img; mkfs.{kind} -q {name}.img"));
        self.mount(name, &["-o", "loop", &format!("{name}.img")])
    }

    /// Mounts the directory `NAME.real` through bindfs, which refuses what `options` say.
    #[must_use]
    pub fn mount_bindfs(&mut self, name: &str, options: &str) -> bool {
        self.sh(&format!("mkdir -p {name}.real"));
        let mut bindfs = Command::new("bindfs");
        bindfs.args(options.split(' ')).args([self.path(&format!("{name}.real")), self.path(name)]);
        fs::create_dir_all(self.path(name)).unwrap();
        let mounted = bindfs.output().unwrap().status.success();
        self.mounts.extend(mounted.then(|| self.path(name)));
        mounted
    }

    fn mount(&mut self, name: &str, args: &[&str]) -> bool {
        fs::create_dir_all(self.path(name)).unwrap();
        let mounted = self.program("mount").args(args).arg(name).output().unwrap().status.success();
        self.mounts.extend(mounted.then(|| self.path(name)));
        mounted
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        for mount in self.mounts.iter().rev() {
            let _ = Command::new("umount").arg("--lazy").arg(mount).status();
        }
        if !is_root() {
            let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(self.dir.path()).status();
        }
    }
}

#[track_caller]
pub fn totals(command: &mut Command) -> Value {
    serde_json::from_slice(&run(command.arg("--json")).stdout).unwrap()
}

#[track_caller]
pub fn fails(command: &mut Command, code: i32, text: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{command:?}: {stderr}");
    assert!(stderr.contains(text), "{command:?} did not say {text:?}: {stderr}");
}

/// The methods that ran, joined by spaces.
pub fn methods(totals: &Value) -> String {
    totals["methods"].as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
}

#[track_caller]
pub fn number(totals: &Value, key: &str) -> usize {
    totals[key].as_u64().unwrap() as usize
}
