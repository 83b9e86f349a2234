//! Finding a file and its precompressed siblings, and telling whether they have changed since.

use std::borrow::Cow;
use std::io::IoSliceMut;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use pagepass::internal::{Buffer, page_cache};
use pagepass_http::coding::Coding;
use pagepass_http::{Status, field, mime};
use rustix::fs::{Advice, FileType, fadvise, fstat};
use rustix::io::{Errno, ReadWriteFlags, Result, pread, preadv2};

use super::refusal::report_refusal;
use super::variant::Variant;
use crate::cmd::serve::body::{Content, Identity, OpenFile};
use crate::cmd::serve::root::{OpenRoot, Patience, Storage};
use crate::cmd::serve::site::Site;

/// Gives an uploaded page an origin of its own, so that it can neither read the site nor write to it.
const SANDBOX: &str = "sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads";

/// What a path leads to.
#[derive(Clone)]
pub enum Node {
    File(Arc<Document>),
    Directory,
    /// Nothing that can be served, and the status that says so.
    Absent(Status),
}

pub struct Document {
    pub content_type: Cow<'static, str>,
    pub plain: Variant,
    /// Precompressed siblings, by `Coding as usize`.
    siblings: [Option<Box<Variant>>; 3],
    /// Whether some clients may get it compressed.
    pub varies: bool,
    /// Whether clients could have written it.
    is_upload: bool,
}

/// How a cached document compares with the disk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Freshness {
    Changed,
    Same,
    /// The same, and its bytes cannot change without its mtime, so they need not be read again.
    Settled,
}

/// An open regular file.
pub(super) struct Source {
    file: OwnedFd,
    storage: Storage,
    identity: Identity,
}

impl Node {
    /// Looks `path` up. An error is one that may pass, EAGAIN among them.
    pub fn find(root: &OpenRoot, site: &Site, path: &[u8], patience: Patience) -> Result<Self> {
        Self::find_among(
            if site.precompressed { &Coding::ALL } else { &[] },
            root,
            site,
            path,
            patience,
        )
    }

    /// The same, looking only for these siblings.
    pub(super) fn find_among(
        codings: &[Coding],
        root: &OpenRoot,
        site: &Site,
        path: &[u8],
        patience: Patience,
    ) -> Result<Self> {
        match Source::open(root, site.inside(path), patience) {
            Ok(source) => Ok(Self::File(Arc::new(Document::read(
                source, codings, root, site, path, patience,
            )?))),
            Err(Errno::ISDIR) => Ok(Self::Directory),
            Err(errno) if is_absence(errno) => {
                report_refusal(errno, site, path);
                Ok(Self::Absent(status_of(errno)))
            }
            Err(errno) => Err(errno),
        }
    }
}

/// Whether the error is a lasting fact about the path, rather than trouble of the moment.
pub fn is_absence(errno: Errno) -> bool {
    status_of(errno) < Status::INTERNAL_SERVER_ERROR
}

pub fn status_of(errno: Errno) -> Status {
    match errno {
        Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::LOOP | Errno::ISDIR => {
            Status::NOT_FOUND
        }
        // Outside the root; a socket or a device.
        Errno::XDEV | Errno::NXIO | Errno::NODEV => Status::NOT_FOUND,
        Errno::ACCESS | Errno::PERM | Errno::ROFS => Status::FORBIDDEN,
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN => Status::SERVICE_UNAVAILABLE,
        Errno::NOSPC | Errno::DQUOT | Errno::FBIG => Status::INSUFFICIENT_STORAGE,
        _ => Status::INTERNAL_SERVER_ERROR,
    }
}

impl Document {
    pub(super) fn read(
        plain: Source,
        codings: &[Coding],
        root: &OpenRoot,
        site: &Site,
        path: &[u8],
        patience: Patience,
    ) -> Result<Self> {
        let mut found = [None, None, None];
        for &coding in codings {
            match with_suffix(site.inside(path), Some(coding), |name| {
                Source::open(root, name, patience)
            }) {
                Ok(sibling) => found[coding as usize] = Some(sibling),
                Err(errno) if is_absence(errno) => {}
                Err(errno) => return Err(errno),
            }
        }
        let content_type = site.content_type(path);
        let varies = found.iter().any(Option::is_some)
            || (site.compress && mime::is_compressible(&content_type));
        let (is_upload, plain_identity) =
            (root.holds_upload(site.inside(path), patience), plain.identity);
        let variant = |source: Source, coding: Option<Coding>| {
            let identity = source.identity;
            let content = source.into_content(site.memory_up_to, patience)?;
            Ok(Variant::render(
                content,
                identity,
                coding.map(|coding| (coding, plain_identity)),
                &content_type,
                |text| {
                    if varies {
                        field::push(text, "Vary", "Accept-Encoding");
                    }
                    if is_upload {
                        push_confinement(&content_type, text);
                    }
                    site.headers.push_matching(path, Status::OK, text);
                },
            ))
        };
        let mut siblings = [None, None, None];
        for (coding, source) in Coding::ALL.into_iter().zip(found) {
            siblings[coding as usize] =
                source.map(|source| variant(source, Some(coding)).map(Box::new)).transpose()?;
        }
        Ok(Self { plain: variant(plain, None)?, content_type, siblings, varies, is_upload })
    }

    /// Appends the fields that say what it is, for an error's body.
    pub fn push_description(&self, out: &mut Vec<u8>) {
        field::push(out, "Content-Type", &*self.content_type);
        if self.is_upload {
            push_confinement(&self.content_type, out);
        }
    }

    pub fn sibling(&self, coding: Coding) -> Option<&Variant> {
        self.siblings[coding as usize].as_deref()
    }

    pub fn has_siblings(&self) -> bool {
        self.siblings.iter().any(Option::is_some)
    }

    /// The siblings that exist on disk, served or not.
    pub(super) fn codings_on_disk(&self) -> impl Iterator<Item = Coding> {
        Coding::ALL.into_iter().filter(|&coding| self.sibling(coding).is_some())
    }

    pub(super) fn variants(&self) -> impl Iterator<Item = (Option<Coding>, &Variant)> {
        let siblings = Coding::ALL
            .into_iter()
            .filter_map(|coding| Some((Some(coding), self.sibling(coding)?)));
        [(None, &self.plain)].into_iter().chain(siblings)
    }

    /// Compares the document with what `name` leads to now. It sees what inotify cannot: stores
    /// through a mapping, and mounts. Never waits, and never allocates.
    ///
    /// `last` is what the comparison before found, if that was a moment ago.
    pub(super) fn compare(&self, root: &OpenRoot, name: &[u8], last: Freshness) -> Freshness {
        let each = self.variants().map(|(coding, variant)| {
            with_suffix(name, coding, |name| match last {
                Freshness::Settled => root.glance(name).map(|status| {
                    if Identity::of(&status) == variant.identity {
                        last
                    } else {
                        Freshness::Changed
                    }
                }),
                _ => Source::open(root, name, Patience::Warm).map(|source| source.compare(variant)),
            })
        });
        each.map(|freshness| freshness.unwrap_or(Freshness::Changed)).min().unwrap_or(last)
    }
}

/// Keeps a browser from running an upload with the site's rights.
pub fn push_confinement(content_type: &str, out: &mut Vec<u8>) {
    field::push(out, "X-Content-Type-Options", "nosniff");
    // These run no script of the site's origin, and browsers' own viewers for them fail in a sandbox.
    let is_media = ["application/pdf", "audio/", "image/", "video/"]
        .iter()
        .any(|kind| content_type.starts_with(kind));
    if !is_media || content_type.contains("xml") {
        field::push(out, "Content-Security-Policy", SANDBOX);
    }
}

/// Calls `then` with the name of a file's sibling, or with its own.
pub(super) fn with_suffix<T>(
    name: &[u8],
    coding: Option<Coding>,
    then: impl FnOnce(&[u8]) -> T,
) -> T {
    let Some(suffix) = coding.map(|coding| coding.suffix().as_bytes()) else { return then(name) };
    // A path is shorter than a request's head, which is shorter than a buffer.
    let (mut joined, len) = (Buffer::take(), name.len() + suffix.len());
    joined[..name.len()].copy_from_slice(name);
    joined[name.len()..len].copy_from_slice(suffix);
    then(&joined[..len])
}

impl Source {
    /// EISDIR for a directory, ENXIO for what is neither that nor a regular file.
    fn open(root: &OpenRoot, name: &[u8], patience: Patience) -> Result<Self> {
        Self::of(root.open(name, patience)?)
    }

    pub(super) fn of((file, storage): (OwnedFd, Storage)) -> Result<Self> {
        let status = fstat(&file)?;
        match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => Ok(Self { file, storage, identity: Identity::of(&status) }),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::NXIO),
        }
    }

    /// Starts to read the file's first bytes into the page cache.
    pub(super) fn ask_for(&self, len: u64) {
        let _ = fadvise(&self.file, 0, NonZeroU64::new(len), Advice::WillNeed);
    }

    fn compare(&self, variant: &Variant) -> Freshness {
        let held = match &variant.content {
            _ if self.identity != variant.identity => return Freshness::Changed,
            Content::File(_) => return Freshness::Settled,
            Content::Memory(held) => held,
        };
        // Before the read, so that a store after it finds its page clean.
        let is_clean = self.storage == Storage::Disk && page_cache::is_clean(&self.file);
        match self.read(&mut Buffer::take(), Patience::Warm) == Ok(Some(held)) {
            false => Freshness::Changed,
            true if is_clean => Freshness::Settled,
            true => Freshness::Same,
        }
    }

    fn into_content(self, memory_up_to: Option<u64>, patience: Patience) -> Result<Content> {
        if memory_up_to.is_some_and(|limit| self.identity.size <= limit)
            && let Some(bytes) = self.read(&mut Buffer::take(), patience)?
            && self.is_still(bytes, patience)?
        {
            return Ok(Content::Memory(bytes.into()));
        }
        Ok(Content::File(Arc::new(OpenFile::new(self.file, self.storage, self.identity))))
    }

    /// Whether `bytes`, which were just read, are the version that was opened.
    fn is_still(&self, bytes: &[u8], patience: Patience) -> Result<bool> {
        let is_at_rest =
            !self.identity.is_new() || self.read(&mut Buffer::take(), patience)? == Some(bytes);
        Ok(is_at_rest && Identity::of(&fstat(&self.file)?) == self.identity)
    }

    /// The whole file; `None` if one read does not give it.
    fn read<'a>(&self, buffer: &'a mut [u8], patience: Patience) -> Result<Option<&'a [u8]>> {
        let Some(buffer) = buffer.get_mut(..self.identity.size as usize) else { return Ok(None) };
        let count = if patience == Patience::Wait || self.storage == Storage::Memory {
            pread(&self.file, &mut *buffer, 0)?
        } else {
            match preadv2(&self.file, &mut [IoSliceMut::new(buffer)], 0, ReadWriteFlags::NOWAIT) {
                Ok(count) if count == buffer.len() => count,
                Err(Errno::OPNOTSUPP) if patience == Patience::Warm => {
                    pread(&self.file, &mut *buffer, 0)?
                }
                _ => return Err(Errno::AGAIN),
            }
        };
        Ok((count == buffer.len()).then_some(buffer))
    }
}
