//! The store's files. Everything here blocks.
//!
//! ```text
//! format       the version, and the seed of the keys
//! purges       prefixes that have been purged, and not yet swept
//! XX/KEY       a record, in the shard of its key's first byte
//! XX/KEY.ID    a body, which has one version's bytes for all its life
//! ```

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::index::{BodyId, Key, on_disk};
use super::record::{self, Place};
use crate::base::failure::Failure;
use crate::fs::publish::{replace_private, sync_directory};
use crate::fs::scratch::scratch_file;

const FORMAT: &str = "pagepass store 1";
/// Starts the name of a file that is being written.
const ASIDE: &str = "aside-";
/// Far above any record that we write.
const LARGEST_RECORD: u64 = 1 << 20;
/// The store leaves a twentieth of its disk free, up to this much.
const MOST_RESERVE: u64 = 5 << 30;

pub struct Folder {
    pub path: PathBuf,
    /// So that nobody outside can choose URLs whose keys collide.
    pub seed: u64,
}

pub struct Space {
    pub total: u64,
    /// What may still be taken; negative if the reserve has been eaten into.
    pub spare: i64,
}

pub fn shard_of(url: u64) -> u8 {
    (url >> 56) as u8
}

impl Folder {
    /// The seed of the store at `path`, or `None` if one could be made there.
    pub fn check(path: &Path) -> Result<Option<u64>, Failure> {
        let refusal =
            |why| Failure::new(format_args!("cannot keep a store in {}: {why}", path.display()));
        match fs::read_to_string(path.join("format")) {
            Ok(text) => {
                let seed = text.strip_prefix(FORMAT).and_then(|rest| rest.strip_prefix("\nseed "));
                let seed = seed.and_then(|seed| u64::from_str_radix(seed.trim(), 16).ok());
                let remedy = "use the pagepass that made it, or empty the folder";
                seed.map(Some).ok_or_else(|| refusal("it has another version").remedy(remedy))
            }
            Err(error) if error.kind() != ErrorKind::NotFound => Err(unusable(path, error)),
            Err(_) if !path.exists() => Ok(None),
            Err(_) => {
                let mut names =
                    fs::read_dir(path).map_err(|error| unusable(path, error))?.flatten();
                let is_harmless = |name: &str| name == "lost+found" || name.starts_with(ASIDE);
                if !names.all(|it| is_harmless(&it.file_name().to_string_lossy())) {
                    return Err(refusal("it holds other files").remedy("name an empty folder"));
                }
                scratch_file(path).map(|_| None).map_err(|error| unusable(path, error))
            }
        }
    }

    pub fn open(path: &Path) -> Result<Self, Failure> {
        let found = Self::check(path)?;
        let absolute = std::path::absolute(path).map_err(|error| unusable(path, error))?;
        let folder = Self { path: absolute, seed: found.unwrap_or_else(|| fastrand::u64(..)) };
        if found.is_none() {
            let text = format!("{FORMAT}\nseed {:016x}\n", folder.seed);
            folder.replace("format", text.as_bytes()).map_err(|error| unusable(path, error))?;
        }
        Ok(folder)
    }

    /// Durably replaces a file at the top.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        replace_private(&self.path.join(name), format!("{ASIDE}{name}"), bytes).map(drop)
    }

    pub fn space(&self) -> io::Result<Space> {
        let status = rustix::fs::statvfs(&self.path)?;
        let (total, free) = (status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize);
        let mut spare = free as i64 - (total / 20).min(MOST_RESERVE) as i64;
        // An object may take an inode for each block. Some file systems count none.
        if status.f_favail < status.f_files / 20 {
            spare = spare.min((status.f_favail as i64 - (status.f_files / 50) as i64) << 12);
        }
        Ok(Space { total, spare: if total == 0 { i64::MAX } else { spare } })
    }

    pub fn read_record(&self, key: Key) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(8 << 10);
        File::open(self.path_of(key, 0))?.take(LARGEST_RECORD).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn write_record(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        let aside = self.shard(shard_of(key.url)).join(format!("{ASIDE}{:x}", fastrand::u64(..)));
        let written = create(&aside).and_then(|mut file| file.write_all(bytes));
        let renamed = written.and_then(|()| fs::rename(&aside, self.path_of(key, 0)));
        renamed.inspect_err(|_| _ = fs::remove_file(&aside))
    }

    pub fn create_body(&self, key: Key) -> io::Result<(BodyId, File)> {
        let id = fastrand::u32(1..);
        Ok((id, create(&self.path_of(key, id))?))
    }

    pub fn open_body(&self, key: Key, id: BodyId, writes: bool) -> io::Result<File> {
        File::options().read(true).write(writes).open(self.path_of(key, id))
    }

    /// Removes a body, or with an `id` of 0 the record.
    pub fn remove(&self, key: Key, id: BodyId) -> io::Result<()> {
        match fs::remove_file(self.path_of(key, id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Makes the removals from a shard durable.
    pub fn sync(&self, shard: u8) -> io::Result<()> {
        match File::open(self.shard(shard)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            directory => Ok(sync_directory(directory?)?),
        }
    }

    /// A shard's objects and the room that each takes. It removes what a kill has left behind.
    pub fn scan(&self, shard: u8) -> io::Result<Vec<(Key, BodyId, u64)>> {
        let mut files = BTreeMap::<Key, Vec<(BodyId, u64)>>::new();
        let listing = match fs::read_dir(self.shard(shard)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        for found in listing {
            let found = found?;
            let name = found.file_name().into_string().unwrap_or_default();
            if name.starts_with(ASIDE) {
                let _ = fs::remove_file(found.path());
            } else if let Some(((key, id), status)) = parse_name(&name).zip(found.metadata().ok()) {
                let room = on_disk(status.len().min(status.blocks().max(1) * 512));
                files.entry(key).or_default().push((id, room));
            }
        }
        let objects = files.into_iter().filter_map(|(key, mut files)| {
            files.sort();
            let body = match files[..] {
                [(0, _)] => Some(0),
                [(0, _), ..] => self.body_of(key),
                _ => None,
            };
            files.retain(|&(id, _)| {
                let is_used = body.is_some_and(|body| id == 0 || id == body);
                is_used || self.remove(key, id).is_err()
            });
            Some((key, body?, files.iter().map(|(_, room)| room).sum()))
        });
        Ok(objects.collect())
    }

    fn body_of(&self, key: Key) -> Option<BodyId> {
        match record::decode(&self.read_record(key).ok()?)?.1 {
            Place::Inline(_) => Some(0),
            Place::File { id, .. } => Some(id),
        }
    }

    fn shard(&self, shard: u8) -> PathBuf {
        self.path.join(format!("{shard:02x}"))
    }

    fn path_of(&self, Key { url, host, variant }: Key, id: BodyId) -> PathBuf {
        let ending = if id == 0 { String::new() } else { format!(".{id:08x}") };
        self.shard(shard_of(url)).join(format!("{url:016x}{host:08x}{variant:08x}{ending}"))
    }
}

fn parse_name(name: &str) -> Option<(Key, BodyId)> {
    let (key, id) = name.split_once('.').unwrap_or((name, "0"));
    let bits = u128::from_str_radix(key, 16).ok().filter(|_| key.len() == 32)?;
    let key = Key { url: (bits >> 64) as u64, host: (bits >> 32) as u32, variant: bits as u32 };
    Some((key, u32::from_str_radix(id, 16).ok()?))
}

/// Makes the file's shard too, if it is the first in it.
fn create(path: &Path) -> io::Result<File> {
    let open = || File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    open().or_else(|error| match path.parent() {
        Some(shard) if error.kind() == ErrorKind::NotFound => {
            // Another thread may be first. The second open tells.
            let _ = DirBuilder::new().mode(0o700).create(shard);
            open()
        }
        _ => Err(error),
    })
}

fn unusable(path: &Path, error: io::Error) -> Failure {
    Failure::cannot(format_args!("keep a store in {}", path.display()), error)
        .remedy("name a folder that the server's user may write")
}
