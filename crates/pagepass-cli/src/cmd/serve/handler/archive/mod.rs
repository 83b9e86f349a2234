//! A folder as a tar or zip stream. Each file in it is one version, and one that cannot be had fails
//! the stream: an archive that ends well has everything.

mod tar;
mod zip;

use std::io;
use std::sync::Arc;

use pagepass::guard::{CHUNK, Tail};
use rustix::fs::{FileType, fstat};

use self::zip::Zip;
use super::file::{ATTEMPTS, GROWTHS};
use crate::cmd::serve::admission::budget::Permit;
use crate::cmd::serve::body::{Identity, OpenFile, Producer, Queue, Then, Transfer};
use crate::cmd::serve::files::directory::{Entry, Walk, is_gone};
use crate::cmd::serve::files::with_descriptors;
use crate::cmd::serve::root::Patience;
use crate::cmd::serve::site::Site;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Tar,
    Zip,
}

impl Format {
    pub const ALL: [Self; 2] = [Self::Tar, Self::Zip];

    /// The query parameter that asks for it, and its file's extension.
    pub fn name(self) -> &'static str {
        ["tar", "zip"][self as usize]
    }

    pub fn content_type(self) -> &'static str {
        ["application/x-tar", "application/zip"][self as usize]
    }
}

pub struct Archive {
    site: Arc<Site>,
    walk: Walk,
    /// `None` for tar.
    zip: Option<Zip>,
    /// The folder's name, which starts every path in the archive.
    pub name: Vec<u8>,
    /// How much of a URL path is the folder's own.
    skip: usize,
    tail: Option<Tail>,
    /// The one file that is open, and its size.
    member: Option<(Transfer, u64)>,
    /// What follows the last member, and how much of that is queued.
    end: Option<(Vec<u8>, usize)>,
    /// Reported once what came before it has been sent.
    failure: Option<io::Error>,
    permit: Permit,
}

impl Archive {
    /// `path` is the URL path that `walk` starts at, with its final slash.
    pub fn new(
        format: Format,
        site: &Arc<Site>,
        (path, walk): (&[u8], Walk),
        tail: Option<Tail>,
        permit: Permit,
    ) -> Self {
        let name =
            path.split(|&byte| byte == b'/').rfind(|name| !name.is_empty()).unwrap_or(b"files");
        Self {
            site: Arc::clone(site),
            walk,
            zip: (format == Format::Zip).then(Zip::default),
            name: name.into(),
            skip: path.len() - 1,
            // The checksum is of the very bytes that are sent, so none are lent.
            tail: if format == Format::Zip { Some(Tail::ALL) } else { tail },
            member: None,
            end: None,
            failure: None,
            permit,
        }
    }

    /// A file and its size; `None` if it has gone.
    fn open(&self, path: &[u8], may_grow: bool) -> io::Result<Option<(Transfer, u64)>> {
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
        // A part must not hold a descriptor for each of many small files.
        let tail = if size <= CHUNK as u64 { Some(Tail::ALL) } else { self.tail };
        let mut transfer = Transfer::new(file, vec![(Vec::new(), 0..size)], tail, path)?;
        transfer.checksum = self.zip.as_ref().map(|_| flate2::Crc::new());
        transfer.begin(Patience::Wait, may_grow, || true)?;
        Ok(Some((transfer, size)))
    }

    /// Queues the next entry's header and opens its file, or else makes the end.
    fn next_entry(&mut self, out: &mut Queue) -> io::Result<()> {
        let named = |path: &[u8], error| {
            io::Error::other(format!("{}: {error}", String::from_utf8_lossy(path)))
        };
        let next =
            self.walk.next(&self.site).map_err(|(path, errno)| named(&path, errno.into()))?;
        let index = self.zip.as_ref().map_or(0, Zip::bytes);
        self.permit.resize(self.walk.bytes() + index + 2 * CHUNK as u64);
        let Some((path, entry)) = next else {
            self.end = Some((self.zip.as_mut().map_or_else(|| tar::END.into(), Zip::end), 0));
            return Ok(());
        };
        let mut member = None;
        if entry.size.is_some() {
            let settled =
                (0..ATTEMPTS - 1).find_map(|failures| self.open(&path, failures >= GROWTHS).ok());
            member = settled
                .map_or_else(|| self.open(&path, true), Ok)
                .map_err(|error| named(&path, error))?;
            if member.is_none() {
                return Ok(());
            }
        }
        let entry = Entry { size: member.as_ref().map(|(_, size)| *size), ..entry };
        let name = [&self.name, &path[self.skip..]].concat();
        let header = match &mut self.zip {
            Some(zip) => zip.header(&name, &entry),
            None => tar::header(&name, &entry),
        };
        out.push_bytes(&header.map_err(|error| named(&path, error))?);
        self.member = member;
        Ok(())
    }
}

impl Producer for Archive {
    fn produce(&mut self, out: &mut Queue, patience: Patience) -> io::Result<Option<Then>> {
        self.failure.take().map_or(Ok(()), Err)?;
        while out.len() < CHUNK as u64 {
            if let Some((member, size)) = &mut self.member {
                match member.produce(out, patience)? {
                    Some(Then::End) => {}
                    then => return Ok(then),
                }
                match self.zip.as_mut().zip(member.checksum.as_ref()) {
                    Some((zip, checksum)) => out.push_bytes(&zip.end_file(checksum.sum())),
                    None => out.push_bytes(tar::padding(*size)),
                }
                self.member = None;
            } else if let Some((end, sent)) = &mut self.end {
                let start = std::mem::replace(sent, end.len().min(*sent + CHUNK));
                out.push_bytes(&end[start..*sent]);
                if *sent == end.len() {
                    return Ok(Some(Then::End));
                }
            } else if patience != Patience::Wait {
                return Ok((!out.is_empty()).then_some(Then::More));
            } else if let Err(error) = self.next_entry(out) {
                if self.zip.is_some() {
                    return Err(error);
                }
                out.push_bytes(tar::broken_end()?.as_bytes());
                self.failure = Some(error);
                break;
            }
        }
        Ok(Some(Then::More))
    }
}
