//! One host's source at the collector: its current file, and the record that goes with it.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use rustix::fs::{AtFlags, Mode, OFlags, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

use super::name::{FILE_MODE, Missing, Name};
use crate::net::wire::{Decoder, Encoder, Malformed};

/// How far a file may outgrow its limit while it waits for the end of a line.
const LINE_ALLOWANCE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub size: u64,
    /// How many rotated segments stay. `None` keeps all.
    pub keep: Option<u64>,
}

/// What the journal says of a stream. Bytes past `len` in that file were never acknowledged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The inode and its time of birth.
    identity: (u64, u64),
    pub len: u64,
    /// The number of the last rotated segment.
    segment: u64,
    pub cursor: Vec<u8>,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Encoder::new();
        out.u64(self.identity.0).u64(self.identity.1).u64(self.len).u64(self.segment);
        out.bytes(&self.cursor);
        out.into_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut fields = Decoder::new(bytes);
        let identity = (fields.u64()?, fields.u64()?);
        let (len, segment, cursor) = (fields.u64()?, fields.u64()?, fields.bytes()?.to_vec());
        Ok(Self { identity, len, segment, cursor })
    }

    /// Cuts off what a crash left past the record's end, since the follower will send it again.
    /// A file that somebody replaced or shortened is taken as it is.
    pub fn adopt(&mut self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        if identity(&metadata) == self.identity && metadata.len() > self.len {
            return file.set_len(self.len);
        }
        (self.identity, self.len) = (identity(&metadata), metadata.len());
        Ok(())
    }

    fn describes(&self, file: &File) -> bool {
        file.metadata()
            .is_ok_and(|found| (identity(&found), found.len()) == (self.identity, self.len))
    }
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    (metadata.ino(), born.map_or(0, |since| since.as_nanos() as u64))
}

/// The one connection that may append to a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub follower: u64,
    pub connection: u64,
}

#[derive(Debug)]
pub struct Stream {
    pub name: Name,
    pub state: Mutex<State>,
}

#[derive(Debug, Default)]
pub struct State {
    pub record: Record,
    pub owner: Option<Owner>,
    /// Open from an append until the next sync, so an idle stream holds no descriptor.
    pub file: Option<Arc<File>>,
    /// Whether the next sync has it on its list.
    pub is_listed: bool,
}

impl State {
    /// The file, if `len` more bytes can go into it with no change to the journal first.
    pub fn file_for(
        &mut self,
        name: &Name,
        root: impl AsFd,
        len: u64,
        rotation: Rotation,
    ) -> Option<Arc<File>> {
        let file = self.file.clone().or_else(|| {
            let file =
                open(name, name.open_parent(root, Missing::Fail).ok()?, Missing::Fail).ok()?;
            self.record.describes(&file).then(|| Arc::new(file))
        });
        file.filter(|file| !self.is_full(file, len, rotation))
    }

    pub fn is_full(&self, file: &File, more: u64, rotation: Rotation) -> bool {
        let len = self.record.len;
        if len == 0 || more == 0 || len + more <= rotation.size {
            return false;
        }
        let mut last = [0];
        let ends_line = file.read_exact_at(&mut last, len - 1).is_ok() && last == *b"\n";
        ends_line || len >= rotation.size.saturating_add(LINE_ALLOWANCE.min(rotation.size))
    }

    /// Renames the current file to the next free segment name. A crash at any point leaves no file
    /// or an empty one under the stream's name, which [`Record::adopt`] takes as it is.
    pub fn rotate(
        &mut self,
        name: &Name,
        directory: &OwnedFd,
        keep: Option<u64>,
    ) -> io::Result<()> {
        let mut number = self.record.segment + 1;
        while statat(directory, name.segment(number), AtFlags::SYMLINK_NOFOLLOW).is_ok() {
            number += 1;
        }
        renameat(directory, name.file(), directory, name.segment(number))?;
        self.record.segment = number;
        for old in (1..=keep.map_or(0, |keep| number.saturating_sub(keep))).rev() {
            if unlinkat(directory, name.segment(old), AtFlags::empty()) == Err(Errno::NOENT) {
                break;
            }
        }
        Ok(())
    }
}

/// Opens a stream's current file in its directory. It must be a regular file, and not a link.
pub fn open(name: &Name, directory: impl AsFd, missing: Missing) -> io::Result<File> {
    let mut flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    flags.set(OFlags::CREATE, missing == Missing::Create);
    let file = File::from(openat(directory, name.file(), flags, Mode::from(FILE_MODE))?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}
