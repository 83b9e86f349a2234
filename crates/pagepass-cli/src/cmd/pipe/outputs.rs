//! Stdout and the `--tee` files.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::{Args, is_stdin, open, widen};
use crate::base::failure::{Failure, say};

pub struct Output {
    pub file: File,
    /// As messages call it.
    pub name: String,
    /// For a regular file, what tells it from others.
    pub id: Option<(u64, u64)>,
}

impl Output {
    /// Opens the tees and then stdout, and counts the tees that could not be opened.
    pub fn open_all(args: &Args, inputs: &[PathBuf]) -> Result<(Vec<Self>, usize), Failure> {
        let stdout = io::stdout().as_fd().try_clone_to_owned();
        let stdout = stdout.map_err(|error| Failure::cannot("write to stdout", error))?;
        let stdout = Self::new(stdout.into(), "stdout".to_owned());
        let meta =
            |path: &PathBuf| if is_stdin(path) { open(path)?.metadata() } else { path.metadata() };
        let ids = inputs.iter().filter_map(|path| file_id(&meta(path).ok()?));
        let taken: Vec<_> = ids.chain(stdout.id).collect();

        // Before any tee is emptied.
        let id = |path: &&PathBuf| path.metadata().ok().and_then(|meta| file_id(&meta));
        if let Some(path) =
            args.tee.iter().find(|path| id(path).is_some_and(|id| taken.contains(&id)))
        {
            let message =
                format_args!("cannot tee to '{}': it is an input or stdout", path.display());
            return Err(Failure::new(message));
        }
        let mut outputs: Vec<Self> = Vec::new();
        let mut failures = 0;
        for path in &args.tee {
            let (name, mut how) = (format!("'{}'", path.display()), File::options());
            match how.write(true).create(true).append(args.append).truncate(!args.append).open(path)
            {
                Ok(file) => {
                    let output = Self::new(file, name);
                    // A file that is named twice gets the bytes once.
                    if output.id.is_none() || outputs.iter().all(|other| other.id != output.id) {
                        outputs.push(output);
                    }
                }
                Err(error) => {
                    say(Failure::cannot(format_args!("write to {name}"), error));
                    failures += 1;
                }
            }
        }
        outputs.push(stdout);
        Ok((outputs, failures))
    }

    fn new(file: File, name: String) -> Self {
        widen(&file);
        Self { id: file.metadata().ok().and_then(|meta| file_id(&meta)), file, name }
    }
}

pub fn file_id(meta: &Metadata) -> Option<(u64, u64)> {
    meta.is_file().then(|| (meta.dev(), meta.ino()))
}
