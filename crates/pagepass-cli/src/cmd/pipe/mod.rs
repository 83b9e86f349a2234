//! `pagepass pipe`: files or stdin to stdout, as `pv` and `tee` do it.

mod args;
mod flow;
mod meter;
mod outputs;
mod pace;

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

pub use args::Args;

use self::flow::{Flow, Halt};
use self::meter::Meter;
use self::outputs::{Output, file_id};
use crate::base::failure::{Failure, say};

/// The largest pipe that needs no privilege, by default. Fewer, larger steps are the whole gain.
const PIPE_SIZE: usize = 1 << 20;

pub fn run(args: Args) -> Result<(), Failure> {
    let inputs = if args.files.is_empty() { vec![PathBuf::from("-")] } else { args.files.clone() };
    let size = args
        .size
        .map(|size| size.0)
        .or_else(|| total_size(&inputs).filter(|_| !args.counts_lines()));
    let limit = match (args.stop_at_size, size) {
        (true, None) => return Err(Failure::usage("-S needs a size").remedy("add -s SIZE")),
        (true, Some(size)) => size,
        (false, _) => u64::MAX,
    };
    let (outputs, mut failures) = Output::open_all(&args, &inputs)?;
    let meter = Meter::new(&args, size, &outputs);
    let mut flow = Flow::new(&args, &outputs, &meter, limit);
    let mut closed = None;
    meter.watch(|| {
        for path in &inputs {
            match pass(path, &mut flow, &outputs) {
                Ok(()) => {}
                Err(Halt::Input(failure)) => {
                    meter.suspend(|| say(&failure));
                    failures += 1;
                }
                Err(Halt::Stdout(failure)) => return closed = Some(failure),
            }
        }
    });
    failures += flow.lost_outputs();
    match (closed, failures) {
        (Some(failure), _) => Err(failure),
        (None, 0) => Ok(()),
        (None, count) => {
            Err(Failure::new(format_args!("{count} of the inputs and outputs failed")))
        }
    }
}

fn pass(path: &Path, flow: &mut Flow<'_>, outputs: &[Output]) -> Result<(), Halt> {
    if flow.is_full() {
        return Ok(());
    }
    let name = if is_stdin(path) { "stdin".to_owned() } else { format!("'{}'", path.display()) };
    let cannot_read = |error| Halt::Input(Failure::cannot(format_args!("read {name}"), error));
    let input = open(path).map_err(cannot_read)?;
    let id = input.metadata().ok().and_then(|meta| file_id(&meta));
    if id.is_some() && outputs.iter().any(|output| output.id == id) {
        return Err(cannot_read(io::Error::other("it is also an output")));
    }
    widen(&input);
    flow.pass(input, &name)
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn open(path: &Path) -> io::Result<File> {
    if is_stdin(path) {
        Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
    } else {
        File::open(path)
    }
}

/// Enlarges `fd` if it is a pipe, as far as that is allowed.
fn widen(fd: impl AsFd) {
    use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};
    if fcntl_getpipe_size(&fd).is_ok_and(|size| size < PIPE_SIZE) {
        let _ = fcntl_setpipe_size(&fd, PIPE_SIZE);
    }
}

/// The bytes left in all inputs, if each is a file or a disk. Opening a FIFO to ask would block.
fn total_size(inputs: &[PathBuf]) -> Option<u64> {
    let size = |path: &PathBuf| {
        let meta = if is_stdin(path) { open(path).ok()?.metadata() } else { path.metadata() };
        match meta {
            Err(_) => Some(0),
            Ok(meta)
                if (meta.is_file() && meta.len() > 0) || meta.file_type().is_block_device() =>
            {
                let Ok(mut file) = open(path) else { return Some(0) };
                let start = file.stream_position().ok()?;
                let end = file.seek(io::SeekFrom::End(0)).ok()?;
                file.seek(io::SeekFrom::Start(start)).ok()?;
                Some(end.saturating_sub(start))
            }
            // The files of /proc claim to be empty, and take no blocks, like those that are.
            Ok(meta) if meta.is_file() => {
                let stat = rustix::fs::fstatfs(open(path).ok()?).ok()?;
                (stat.f_blocks > 0).then_some(0)
            }
            Ok(_) => None,
        }
    };
    inputs.iter().try_fold(0_u64, |total, path| total.checked_add(size(path)?))
}
