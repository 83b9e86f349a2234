//! What the journal says of a log's files.
//!
//! A log's name is the key of its current file's record. The name, a NUL and a tag are the keys of
//! its rotated files and of its times.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::{SystemTime, UNIX_EPOCH};

use super::name::Name;
use crate::net::wire::{Change, Decoder, Encoder, Malformed};

/// Milliseconds since 1970.
pub type Millis = u64;

pub fn millis(time: SystemTime) -> Millis {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

pub fn now() -> Millis {
    millis(SystemTime::now())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Current,
    Segment(u64),
    Times,
}

impl Key {
    pub fn of(self, name: &Name) -> Vec<u8> {
        match self {
            Self::Current => name.as_bytes().to_vec(),
            Self::Segment(number) => [name.as_bytes(), b"\0S", &number.to_be_bytes()].concat(),
            Self::Times => [name.as_bytes(), b"\0T"].concat(),
        }
    }

    pub fn parse(key: &[u8]) -> Result<(Name, Self), Malformed> {
        let (name, tag) = key.split_at(memchr::memchr(0, key).unwrap_or(key.len()));
        let key = match tag {
            [] => Self::Current,
            [0, b'S', number @ ..] => Self::Segment(Decoder::new(number).u64()?),
            [0, b'T'] => Self::Times,
            _ => return Err(Malformed),
        };
        Ok((Name::stored(name), key))
    }
}

/// One file of a log. Bytes past `len` in it were never acknowledged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The inode and its time of birth, or zeros if there is no file.
    identity: (u64, u64),
    pub len: u64,
    /// The number of the last rotated segment.
    pub segment: u64,
    pub cursor: Vec<u8>,
    /// Random, and the same for as long as the log's positions hold. Version 1 has none.
    pub id: u64,
    /// The position in the log of the file's first byte.
    pub start: u64,
    /// When its first and its last byte arrived. Without a file, when that was deleted.
    pub begun_at: Millis,
    pub written_at: Millis,
}

impl Record {
    pub fn change(&self, name: &Name, key: Key) -> Change {
        let mut out = Encoder::new();
        out.u64(self.identity.0).u64(self.identity.1).u64(self.len).u64(self.segment);
        out.bytes(&self.cursor).u64(self.id).u64(self.start);
        out.u64(self.begun_at).u64(self.written_at);
        (key.of(name), out.into_vec())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut fields = Decoder::new(bytes);
        let identity = (fields.u64()?, fields.u64()?);
        let (len, segment, cursor) = (fields.u64()?, fields.u64()?, fields.bytes()?.to_vec());
        let mut newer = || if fields.is_empty() { Ok(0) } else { fields.u64() };
        let (id, start, begun_at, written_at) = (newer()?, newer()?, newer()?, newer()?);
        Ok(Self { identity, len, segment, cursor, id, start, begun_at, written_at })
    }

    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    pub fn has_file(&self) -> bool {
        self.identity != (0, 0)
    }

    pub fn grow(&mut self, len: u64) {
        if len > 0 {
            self.written_at = now();
            self.begun_at = if self.len == 0 { self.written_at } else { self.begun_at };
            self.len += len;
        }
    }

    /// The file is gone. The log goes on at the same position, in a new one.
    pub fn vacate(&mut self) {
        (self.identity, self.start, self.len) = ((0, 0), self.end(), 0);
        self.written_at = now();
    }

    /// The file has been renamed to this segment.
    pub fn retire(&mut self, name: &Name, number: u64) -> Change {
        self.segment = number;
        let rotated = Self { cursor: Vec::new(), ..*self };
        self.vacate();
        rotated.change(name, Key::Segment(number))
    }

    /// Cuts off what a crash left past the record's end, since the follower will send it again.
    /// A file that somebody replaced or shortened is taken as it is, and as new bytes of the log.
    pub fn adopt(&mut self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        let is_same = identity(&metadata) == self.identity;
        if !is_same || self.written_at == 0 {
            self.written_at = millis(metadata.modified()?);
            self.begun_at = self.written_at;
        }
        if is_same && metadata.len() > self.len {
            return file.set_len(self.len);
        } else if metadata.len() != self.len {
            self.start = self.end();
        }
        (self.identity, self.len) = (identity(&metadata), metadata.len());
        Ok(())
    }

    pub fn describes(&self, file: &File) -> bool {
        file.metadata()
            .is_ok_and(|found| (identity(&found), found.len()) == (self.identity, self.len))
    }

    /// Whether this is its file, which may have grown since.
    pub fn is_of(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|it| identity(&it) == self.identity && it.len() >= self.len)
    }

    /// Its file and that file's number, if it has been rotated since the record was written.
    pub fn rotated(&self, name: &Name, directory: impl AsFd) -> io::Result<Option<(u64, File)>> {
        for number in self.segment + 1.. {
            match name.read(&directory, Some(number))? {
                Some(file) if self.len > 0 && self.is_of(&file) => return Ok(Some((number, file))),
                Some(_) => {}
                None => break,
            }
        }
        Ok(None)
    }

    /// Takes in the segments that the journal lacks: one whose rotation a crash cut short, or all
    /// of a log that has no positions yet.
    pub fn find_segments(&mut self, name: &Name, directory: impl AsFd) -> io::Result<Vec<Change>> {
        let rotated = self.rotated(name, &directory)?.map(|(number, _)| self.retire(name, number));
        if self.id != 0 {
            return Ok(Vec::from_iter(rotated));
        }
        (self.id, self.start) = (fastrand::u64(1..), 0);
        let mut changes = Vec::new();
        for number in 1.. {
            match name.read(&directory, Some(number))? {
                Some(file) => {
                    let mut old = Self { id: self.id, start: self.start, ..Self::default() };
                    old.adopt(&file)?;
                    (self.start, self.segment) = (old.end(), self.segment.max(number));
                    changes.push(old.retire(name, number));
                }
                None if number > self.segment => break,
                None => {}
            }
        }
        Ok(changes)
    }
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    (metadata.ino(), born.map_or(0, |since| since.as_nanos() as u64))
}
