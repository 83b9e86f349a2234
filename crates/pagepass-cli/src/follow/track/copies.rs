//! Finds the files into which rotation may have put a log's bytes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use pagepass::Buffer;

use super::file::{self, Identity, LogFile, unless_shrunk};
use super::mark::{HEAD, Mark};
use super::siblings::{Age, Listing, Rotated};
use super::source::{PADDING, Source, Surroundings};
use crate::failure::{reason, say};
use crate::scratch::scratch_file;

/// How much older than the last write to a log its copy can be: writes go on while it is synced.
const COPY_NANOS: u64 = 60_000_000_000;

/// A file beside the log that no generation has open.
#[derive(Debug)]
pub struct Candidate {
    pub path: PathBuf,
    pub log: Arc<LogFile>,
    pub end: Mark,
    pub modified: u64,
    pub age: Option<Age>,
    /// Whether its name and time say that it was the log since the last look.
    pub is_recent_rotation: bool,
}

/// The candidates, oldest first. `None` if files were renamed meanwhile, so that some may be missing.
pub fn find(source: &mut Source, around: &mut Surroundings) -> io::Result<Option<Vec<Candidate>>> {
    let mut found = Vec::new();
    let (directories, name) = places(&source.path, around);
    let name = name.as_os_str();
    source.generations.iter_mut().for_each(|generation| generation.age = None);
    for directory in directories {
        let listing = around.listings.get(&directory)?;
        for (other, inode) in listing.related(name) {
            let age = Rotated::parse(other).filter(|r| r.base == name).map(|rotated| rotated.age);
            let mut generations = source.generations.iter_mut();
            if let Some(own) = generations.find(|g| g.log().is_some() && g.identity.inode == *inode)
            {
                own.age.clone_from(&age);
            }
            match consider(source, around, &listing, &directory.join(other), age) {
                Ok(candidate) => found.extend(candidate),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                Err(error) => return Err(error),
            }
        }
        if !around.listings.get(&directory)?.related(name).eq(listing.related(name)) {
            return Ok(None);
        }
    }
    found.sort_by(|a, b| (a.modified, &a.age).cmp(&(b.modified, &b.age)));
    Ok(Some(found))
}

/// The file with this identity, under whatever name it has beside the log now.
pub fn by_identity(
    path: &Path,
    identity: Identity,
    around: &mut Surroundings,
) -> io::Result<Option<LogFile>> {
    for directory in places(path, around).0 {
        for name in around.listings.get(&directory)?.with_inode(identity.inode) {
            let log = LogFile::open(&directory.join(name))?;
            if let Some(log) = log.filter(|log| log.identity == identity) {
                return Ok(Some(log));
            }
        }
    }
    Ok(None)
}

/// The directories that can hold rotated files, and the log's own name: a link's target rotates,
/// not the link.
fn places(path: &Path, around: &Surroundings) -> (Vec<PathBuf>, PathBuf) {
    let mut path = path.to_owned();
    for _ in 0..8 {
        let Ok(target) = path.read_link() else { break };
        path = path.with_file_name("").join(target);
    }
    let directory = path.parent().unwrap_or(&path);
    let others = around.settings.rotated_dirs.iter().map(|other| directory.join(other));
    let directories = [directory.to_owned()].into_iter().chain(others).collect();
    (directories, path.file_name().unwrap_or_default().into())
}

fn consider(
    source: &Source,
    around: &Surroundings,
    listing: &Listing,
    path: &Path,
    age: Option<Age>,
) -> io::Result<Option<Candidate>> {
    let sought = source.generations.iter().filter(|generation| generation.is_sought());
    let oldest_copy = sought.map(|generation| generation.modified.saturating_sub(COPY_NANOS)).min();
    if oldest_copy.is_none() && age.is_none() {
        return Ok(None);
    }
    let Some(metadata) = file::regular(path)? else { return Ok(None) };
    let modified = file::modified(&metadata);
    let is_recent_rotation = age.is_some() && modified >= source.since;
    if !is_recent_rotation && oldest_copy.is_none_or(|oldest| modified < oldest) {
        return Ok(None);
    }
    let Some(mut log) = LogFile::open(path)? else { return Ok(None) };
    if (around.is_taken)(log.key) || source.logs().any(|open| open.key == log.key) {
        return Ok(None);
    }
    let name = path.file_name().unwrap_or_default();
    if let Some(plain) = name.as_bytes().strip_suffix(b".gz") {
        // While both exist, the compressed one is being written.
        if listing.contains(OsStr::from_bytes(plain)) || is_known(source, &log) {
            return Ok(None);
        }
        match unpack(&log, &around.settings.state) {
            Ok(unpacked) => log = LogFile { packed_at: Some(modified), ..unpacked },
            Err(error) => {
                say(format_args!("cannot unpack {}: {}", path.display(), reason(&error)));
                return Ok(None);
            }
        }
    } else if Rotated::parse(name).is_some_and(|rotated| rotated.compression.is_some()) {
        return Ok(None);
    }
    let end = unless_shrunk(Mark::first(&log, log.file.metadata()?.len(), Some(PADDING)))?;
    let Some(end) = end.filter(|&end| !end.is_empty()) else { return Ok(None) };
    if source.has(end)? {
        return Ok(None);
    }
    let (path, log) = (path.to_owned(), Arc::new(log));
    Ok(Some(Candidate { path, log, end, modified, age, is_recent_rotation }))
}

/// Whether a gzip file starts like a generation that needs no copy, and is as long.
fn is_known(source: &Source, packed: &LogFile) -> bool {
    let peek = || {
        let (mut head, mut len) = (Vec::new(), [0; 4]);
        packed.file.read_exact_at(&mut len, packed.file.metadata()?.len().saturating_sub(4))?;
        MultiGzDecoder::new(&packed.file).take(HEAD).read_to_end(&mut head)?;
        io::Result::Ok((head, u32::from_le_bytes(len)))
    };
    let Ok((head, len)) = peek() else { return false };
    let open = source.generations.iter().filter(|generation| generation.log().is_some());
    let ends = open.map(|generation| &generation.seen);
    ends.chain(source.finished.iter().map(|finished| &finished.end)).any(|end| end.fits(&head, len))
}

/// Unpacks into a file without a name, which goes when its generation is done.
fn unpack(packed: &LogFile, directory: &Path) -> io::Result<LogFile> {
    io::Seek::rewind(&mut &packed.file)?;
    let mut decoder = MultiGzDecoder::new(&packed.file);
    let (unpacked, mut buffer, mut len): (File, _, _) =
        (scratch_file(directory)?, Buffer::take(), 0);
    loop {
        let count = decoder.read(&mut buffer)?;
        if count == 0 {
            unpacked.set_len(len)?;
            return LogFile::new(unpacked);
        }
        // The hole that a writer without `O_APPEND` left stays a hole.
        let is_hole = unpacked.metadata()?.len() == 0 && buffer[..count].iter().all(|&b| b == 0);
        if !is_hole {
            unpacked.write_all_at(&buffer[..count], len)?;
        }
        len += count as u64;
    }
}
