//! `--manifest`: hashes in the format of `b3sum`, in a file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use crate::base::failure::Failure;
use crate::fs::publish::Staged;
use crate::fs::transfer::entry::c_string;
use crate::fs::transfer::landing::split;
use crate::fs::transfer::names::part_name;

pub struct Manifest {
    path: PathBuf,
    /// Where it is written first. `None` for a device or link, such as `/dev/stdout`.
    part: Option<Staged>,
    out: BufWriter<File>,
    failed: Option<io::Error>,
}

impl Manifest {
    pub fn create(at: &Path) -> Result<Self, Failure> {
        let is_plain = fs::symlink_metadata(at).map_or(true, |meta| meta.is_file());
        let part = is_plain.then(|| Staged::beside(at, part_name(&c_string(split(at).1)), 0o666));
        let part = part.transpose().map_err(|error| failure(at, error))?;
        let file = part.as_ref().map_or_else(|| File::create(at), |part| part.file.try_clone());
        let out = BufWriter::new(file.map_err(|error| failure(at, error))?);
        Ok(Self { path: at.to_owned(), part, out, failed: None })
    }

    pub fn add(&mut self, path: &Path, hash: &blake3::Hash) {
        if let Err(error) = self.out.write_all(line(path, hash).as_bytes()) {
            self.failed.get_or_insert(error);
        }
    }

    /// Takes back all lines, unless they have gone to a device or link.
    pub fn clear(&mut self) {
        if self.part.is_some() {
            self.failed = self.out.rewind().and_then(|()| self.out.get_ref().set_len(0)).err();
        }
    }

    pub fn publish(&mut self) -> Result<(), Failure> {
        self.store().map_err(|error| failure(&self.path, error))
    }

    fn store(&mut self) -> io::Result<()> {
        self.failed.take().map_or_else(|| self.out.flush(), Err)?;
        self.part.take().map_or(Ok(()), |mut part| part.replace(&self.path))
    }
}

fn failure(path: &Path, error: io::Error) -> Failure {
    Failure::cannot(format_args!("write the manifest '{}'", path.display()), error)
}

/// As in b3sum, a leading backslash marks a name with escapes, and what is not UTF-8 is lost.
fn line(path: &Path, hash: &blake3::Hash) -> String {
    let name = path.to_string_lossy();
    let escaped = name.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
    let mark = if escaped == name { "" } else { "\\" };
    format!("{mark}{hash}  {escaped}\n")
}
