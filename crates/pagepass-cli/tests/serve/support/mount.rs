use std::path::{Path, PathBuf};
use std::process::Command;

/// A file system that is unmounted on drop.
pub struct Mount(PathBuf);

impl Mount {
    /// Runs `command` with `at` as its last argument. `None` if this machine does not allow it.
    pub fn new(command: &[&str], at: &Path) -> Option<Self> {
        std::fs::create_dir_all(at).unwrap();
        let output = Command::new(command[0]).args(&command[1..]).arg(at).output().ok()?;
        output.status.success().then(|| Self(at.into()))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).output();
    }
}
