//! A folder as a tar stream. Each file in it is one version, and one that cannot be had fails the
//! stream: an archive that ends well has everything.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use pagepass::guard::{CHUNK, Tail};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

use super::file::{ATTEMPTS, GROWTHS};
use crate::cmd::serve::admission::budget::Permit;
use crate::cmd::serve::body::{Identity, OpenFile, Producer, Queue, Then, Transfer};
use crate::cmd::serve::files::directory::{Entry, Walk, is_gone};
use crate::cmd::serve::files::with_descriptors;
use crate::cmd::serve::root::Patience;
use crate::cmd::serve::site::Site;

const BLOCK: usize = 512;

pub struct Archive {
    site: Arc<Site>,
    walk: Walk,
    /// The folder's name, which starts every path in the archive.
    name: Vec<u8>,
    /// How much of a URL path is the folder's own.
    skip: usize,
    tail: Option<Tail>,
    /// The one file that is open.
    member: Option<Transfer>,
    /// Reported once what came before it has been sent.
    failure: Option<io::Error>,
    permit: Permit,
}

impl Archive {
    /// `path` is the folder's URL path, with its final slash. Blocks.
    pub fn new(
        site: &Arc<Site>,
        path: &[u8],
        tail: Option<Tail>,
        permit: Permit,
    ) -> Result<Self, Errno> {
        let name =
            path.split(|&byte| byte == b'/').rfind(|name| !name.is_empty()).unwrap_or(b"files");
        Ok(Self {
            site: Arc::clone(site),
            walk: Walk::new(site, path)?,
            name: name.into(),
            skip: path.len() - 1,
            tail,
            member: None,
            failure: None,
            permit,
        })
    }

    pub fn file_name(&self) -> Vec<u8> {
        [&self.name[..], b".tar"].concat()
    }

    /// A file with its header and padding; `None` if it has gone.
    fn open(&self, path: &[u8], entry: &Entry, may_grow: bool) -> io::Result<Option<Transfer>> {
        let (file, storage) = match with_descriptors(|| {
            self.walk.root.open(self.site.inside(path), Patience::Wait)
        }) {
            Err(errno) if is_gone(errno) => return Ok(None),
            opened => opened?,
        };
        let status = fstat(&file)?;
        if !FileType::from_raw_mode(status.st_mode).is_file() {
            return Ok(None);
        }
        let file = Arc::new(OpenFile::new(file, storage, Identity::of(&status)));
        let size = file.size();
        let padding = vec![0; (size.next_multiple_of(BLOCK as u64) - size) as usize];
        let segments = vec![(self.header(path, entry, size)?, 0..size), (padding, 0..0)];
        // A part must not hold a descriptor for each of many small files.
        let tail = if size <= CHUNK as u64 { Some(Tail::ALL) } else { self.tail };
        let mut transfer = Transfer::new(file, segments, tail, path)?;
        transfer.begin(Patience::Wait, may_grow, || true)?;
        Ok(Some(transfer))
    }

    fn header(&self, path: &[u8], entry: &Entry, size: u64) -> io::Result<Vec<u8>> {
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
        Ok(builder.get_ref().clone())
    }

    /// Queues the next folder's header, or opens the next file. False at the end.
    fn next_entry(&mut self, out: &mut Queue) -> io::Result<bool> {
        let named = |path: &[u8], error| {
            io::Error::other(format!("{}: {error}", String::from_utf8_lossy(path)))
        };
        let next =
            self.walk.next(&self.site).map_err(|(path, errno)| named(&path, errno.into()))?;
        self.permit.resize(self.walk.bytes() + 2 * CHUNK as u64);
        let Some((path, entry)) = next else { return Ok(false) };
        if entry.size.is_none() {
            out.push_bytes(&self.header(&path, &entry, 0)?);
            return Ok(true);
        }
        let settled = (0..ATTEMPTS - 1)
            .find_map(|failures| self.open(&path, &entry, failures >= GROWTHS).ok());
        self.member = settled
            .map_or_else(|| self.open(&path, &entry, true), Ok)
            .map_err(|error| named(&path, error))?;
        Ok(true)
    }
}

impl Producer for Archive {
    fn produce(&mut self, out: &mut Queue, patience: Patience) -> io::Result<Option<Then>> {
        self.failure.take().map_or(Ok(()), Err)?;
        while out.len() < CHUNK as u64 {
            if let Some(member) = &mut self.member {
                match member.produce(out, patience)? {
                    Some(Then::End) => self.member = None,
                    then => return Ok(then),
                }
            } else if patience != Patience::Wait {
                return Ok((!out.is_empty()).then_some(Then::More));
            } else if !self.next_entry(out).or_else(|error| self.fail(error, out))? {
                out.push_bytes(&[0; 2 * BLOCK]);
                return Ok(Some(Then::End));
            } else if self.failure.is_some() {
                break;
            }
        }
        Ok(Some(Then::More))
    }
}

impl Archive {
    /// tar takes a stream that ends between two members for whole. So a name is promised that
    /// never comes, and `curl | tar x` fails too.
    fn fail(&mut self, error: io::Error, out: &mut Queue) -> io::Result<bool> {
        let mut header = Header::new_gnu();
        header.set_path("@LongLink")?;
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(BLOCK as u64);
        header.set_cksum();
        out.push_bytes(header.as_bytes());
        self.failure = Some(error);
        Ok(true)
    }
}
