//! Files without a name.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// An empty file in `directory` that is gone once it is closed.
pub fn scratch_file(directory: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options.clone().custom_flags(libc::O_TMPFILE).open(directory).or_else(|_| {
        // Not every file system has O_TMPFILE.
        let path = directory.join(format!("scratch-{:016x}", fastrand::u64(..)));
        let file = options.create_new(true).open(&path)?;
        fs::remove_file(path).map(|()| file)
    })
}
