//! One host's source at the collector: its current file, and the record that goes with it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, Mode, OFlags, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

use super::name::{FILE_MODE, Missing, Name};
use super::record::{Key, Millis, Record, now};
use crate::net::wire::Change;

/// How far a file may outgrow its limit while it waits for the end of a line.
const LINE_ALLOWANCE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub size: u64,
    /// How long a file takes new bytes.
    pub span: Option<Millis>,
    /// How many rotated segments stay. `None` keeps all.
    pub keep: Option<u64>,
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
        let is_old = rotation.span.is_some_and(|span| self.record.begun_at + span <= now());
        if len == 0 || more == 0 || (len + more <= rotation.size && !is_old) {
            return false;
        }
        let mut last = [0];
        let ends_line = file.read_exact_at(&mut last, len - 1).is_ok() && last == *b"\n";
        ends_line || len >= rotation.size.saturating_add(LINE_ALLOWANCE.min(rotation.size))
    }

    /// Renames the current file to the next free segment name, and returns what the journal must
    /// learn of the segments. If a crash comes first, [`Record::find_segments`] finds out.
    pub fn rotate(
        &mut self,
        name: &Name,
        directory: &OwnedFd,
        keep: Option<u64>,
    ) -> io::Result<Vec<Change>> {
        let mut number = self.record.segment + 1;
        while statat(directory, name.segment(number), AtFlags::SYMLINK_NOFOLLOW).is_ok() {
            number += 1;
        }
        renameat(directory, name.file(), directory, name.segment(number))?;
        let mut changes = vec![self.record.retire(name, number)];
        for old in (1..=keep.map_or(0, |keep| number.saturating_sub(keep))).rev() {
            match unlinkat(directory, name.segment(old), AtFlags::empty()) {
                Ok(()) => changes.push((Key::Segment(old).of(name), Vec::new())),
                Err(Errno::NOENT) => break,
                Err(_) => {}
            }
        }
        Ok(changes)
    }
}

/// Opens a stream's current file in its directory. It must be a regular file, and not a link.
pub fn open(name: &Name, directory: impl AsFd, missing: Missing) -> io::Result<File> {
    let mut flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    flags.set(OFlags::CREATE, missing == Missing::Create);
    let file = File::from(openat(directory, name.file(), flags, Mode::from(FILE_MODE))?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}
