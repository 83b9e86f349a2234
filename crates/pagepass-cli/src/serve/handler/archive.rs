//! A folder as a tar stream. Headers are queued as memory, and each body as a file range.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

use crate::serve::files::directory::{Entry, Walk};
use crate::serve::files::{Identity, OpenFile, Patience, is_absence, with_descriptors};
use crate::serve::response::{Producer, Queue};
use crate::serve::settings::Site;

const BLOCK: usize = 512;
/// A part ends at this many entries, each of which holds a descriptor until it is sent, or bytes.
const PART_ENTRIES: usize = 32;
const PART_BYTES: u64 = 4 << 20;

pub struct Archive {
    site: Arc<Site>,
    walk: Walk,
    /// The folder's name, which starts every path in the archive.
    name: Vec<u8>,
    /// How much of a URL path is the folder's own.
    skip: usize,
}

impl Archive {
    /// `path` is the folder's URL path, with its final slash. Blocks.
    pub fn new(site: &Arc<Site>, path: &[u8]) -> Result<Self, Errno> {
        let name =
            path.split(|&byte| byte == b'/').rfind(|name| !name.is_empty()).unwrap_or(b"files");
        Ok(Self {
            site: Arc::clone(site),
            walk: Walk::new(site, path)?,
            name: name.into(),
            skip: path.len() - 1,
        })
    }

    pub fn file_name(&self) -> Vec<u8> {
        [&self.name[..], b".tar"].concat()
    }

    /// `None` if the file has gone or may not be read, as a GET would find.
    fn open(&self, path: &[u8]) -> Result<Option<(OpenFile, u64)>, Errno> {
        match with_descriptors(|| self.walk.root.open(self.site.inside(path), Patience::Wait)) {
            Ok((file, storage)) => {
                let status = fstat(&file)?;
                let (identity, is_file) =
                    (Identity::of(&status), FileType::from_raw_mode(status.st_mode).is_file());
                Ok(is_file.then(|| (OpenFile::new(file, storage, identity), identity.size)))
            }
            Err(errno) if is_absence(errno) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn push_header(
        &self,
        path: &[u8],
        entry: &Entry,
        size: u64,
        out: &mut Queue,
    ) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_entry_type(if entry.size.is_some() {
            EntryType::Regular
        } else {
            EntryType::Directory
        });
        header.set_size(size);
        header.set_mode(entry.mode);
        header.set_mtime(entry.modified);
        header.set_uid(0);
        header.set_gid(0);
        // Given no data, the builder writes the header alone, after a long name's own blocks.
        let (name, mut builder) =
            ([&self.name, &path[self.skip..]].concat(), Builder::new(Vec::new()));
        builder.append_data(&mut header, OsStr::from_bytes(&name), io::empty())?;
        out.push_bytes(builder.get_ref());
        Ok(())
    }
}

impl Producer for Archive {
    fn produce(&mut self, out: &mut Queue) -> io::Result<bool> {
        for _ in 0..PART_ENTRIES {
            let Some((path, entry)) = self.walk.next(&self.site)? else {
                out.push_bytes(&[0; 2 * BLOCK]);
                return Ok(false);
            };
            if entry.size.is_none() {
                self.push_header(&path, &entry, 0, out)?;
            } else if let Some((file, size)) = self.open(&path)? {
                self.push_header(&path, &entry, size, out)?;
                // While a thread is here anyway, so that small files need no job each.
                file.load(0, size)?;
                out.push_file(Arc::new(file), 0, size);
                out.push_bytes(
                    &[0; BLOCK][..(size.next_multiple_of(BLOCK as u64) - size) as usize],
                );
            }
            if out.len() >= PART_BYTES {
                break;
            }
        }
        Ok(true)
    }
}
