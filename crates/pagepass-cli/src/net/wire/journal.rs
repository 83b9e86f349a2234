//! What an end of a transfer remembers across a crash: a map on disk, changed in atomic batches.
//!
//! The file is a line `pagepass NAME VERSION`, then batches: `BTCH`, a `u32` length, 16 bytes of
//! BLAKE3 of the body, and the body, which is pairs of key and value. An empty value deletes its
//! key. A commit appends one batch and syncs it, so only the last can be torn, and then it never
//! happened. When most of the file is history, it is written anew and renamed into place.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::{Decoder, Encoder};
use crate::base::failure::Failure;
use crate::fs::publish::replace_private;

const BATCH: &[u8; 4] = b"BTCH";
const CHECK_LEN: usize = 16;

/// History that is never worth a rewrite.
const SLACK: u64 = 256 << 10;

/// A key and its new value; an empty value deletes the key.
pub type Change = (Vec<u8>, Vec<u8>);

/// A durable map from bytes to bytes, held by one process at a time.
#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    header: String,
    /// `None` when the file cannot be appended to, so the next commit writes it anew.
    file: Option<File>,
    len: u64,
    rewrite_at: u64,
    entries: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The directory, locked for as long as it is open.
    _lock: File,
}

impl Journal {
    /// Opens `directory/name.journal`, or starts an empty one. `version` is that of the values.
    /// A journal of an earlier version opens too, and has this one from its next commit on.
    pub fn open(directory: &Path, name: &str, version: u32) -> Result<Self, Failure> {
        let path = directory.join(format!("{name}.journal"));
        let mut journal = Self {
            _lock: lock(directory)?,
            header: format!("pagepass {name} {version}\n"),
            file: None,
            len: 0,
            rewrite_at: 0,
            entries: BTreeMap::new(),
            path: path.clone(),
        };
        let cannot = |error| Failure::cannot(format_args!("use {}", path.display()), error);
        match fs::read(&path) {
            Ok(bytes) => {
                let mut headers =
                    (1..=version).map(|version| format!("pagepass {name} {version}\n"));
                let header = headers.find(|header| bytes.starts_with(header.as_bytes()));
                let header = header.unwrap_or_else(|| journal.header.clone());
                journal.replay(&header, &bytes).map_err(|fault| {
                    Failure::new(format_args!("{} {fault}", path.display()))
                        .remedy("or remove it to start afresh: some data may then arrive twice")
                })?;
                let file = File::options().write(true).open(&path).map_err(cannot)?;
                // What a killed process left in the cache counts from now on, so it must last.
                file.set_len(journal.len).and_then(|()| file.sync_data()).map_err(cannot)?;
                journal.file = (header == journal.header).then_some(file);
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(cannot(error)),
        }
        Ok(journal)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.entries.get(key).map(Vec::as_slice)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.entries.iter().map(|(key, value)| (key.as_slice(), value.as_slice()))
    }

    /// Makes all of the changes durable, or none.
    pub fn commit(&mut self, changes: &[Change]) -> io::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let batch = encode(changes.iter().map(|(key, value)| (&key[..], &value[..])));
        match self.file.take().filter(|_| self.len < self.rewrite_at) {
            Some(file) => self.append(file, &batch)?,
            None => self.rewrite(&batch)?,
        }
        changes.iter().for_each(|(key, value)| self.apply(key, value));
        Ok(())
    }

    fn append(&mut self, file: File, batch: &[u8]) -> io::Result<()> {
        if let Err(error) = file.write_all_at(batch, self.len).and_then(|()| file.sync_data()) {
            let _ = file.set_len(self.len);
            return Err(error);
        }
        self.len += batch.len() as u64;
        self.file = Some(file);
        Ok(())
    }

    /// The new file holds the old state, and takes the batch only once it is surely in place.
    fn rewrite(&mut self, batch: &[u8]) -> io::Result<()> {
        let contents = [self.header.as_bytes(), &encode(self.entries())].concat();
        let aside = self.path.with_extension("new");
        let file = replace_private(
            &self.path,
            aside.file_name().unwrap_or_default().as_encoded_bytes(),
            &contents,
        )?;
        self.len = contents.len() as u64;
        self.rewrite_at = 4 * self.len + SLACK;
        self.append(file, batch)
    }

    fn apply(&mut self, key: &[u8], value: &[u8]) {
        match value {
            [] => self.entries.remove(key),
            _ => self.entries.insert(key.to_vec(), value.to_vec()),
        };
    }

    fn replay(&mut self, header: &str, bytes: &[u8]) -> Result<(), &'static str> {
        const DAMAGED: &str = "is damaged: restore it from a backup";
        let Some(mut rest) = bytes.strip_prefix(header.as_bytes()) else {
            let name = self.header.trim_end_matches(|c: char| c != ' ');
            let is_ours = bytes.starts_with(name.as_bytes());
            return Err(if is_ours {
                "is of another version of pagepass: run that"
            } else {
                DAMAGED
            });
        };
        // The first batch was synced before the file got its name.
        let (first, _) = decode(rest).ok_or(DAMAGED)?;
        self.rewrite_at = 4 * first.len() as u64 + SLACK;
        while let Some((body, after)) = decode(rest) {
            let mut fields = Decoder::new(body);
            while !fields.is_empty() {
                let key = fields.bytes().map_err(|_| DAMAGED)?;
                self.apply(key, fields.bytes().map_err(|_| DAMAGED)?);
            }
            rest = after;
        }
        if memchr::memmem::find_iter(rest, BATCH).any(|at| decode(&rest[at..]).is_some()) {
            return Err(DAMAGED);
        }
        self.len = (bytes.len() - rest.len()) as u64;
        Ok(())
    }
}

fn lock(directory: &Path) -> Result<File, Failure> {
    let shown = directory.display();
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
    let opened = created.and_then(|()| File::open(directory));
    let opened = opened.map_err(|e| Failure::cannot(format_args!("keep state in {shown}"), e))?;
    // The directory's own name must last too. Its parent may be closed to us.
    let _ = File::open(directory.join("..")).and_then(|parent| parent.sync_all());
    match flock(&opened, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Err(Failure::new(format_args!(
            "{shown} is in use by another pagepass (stop that one, or give each its own directory)"
        ))),
        // NFS cannot lock a directory.
        _ => Ok(opened),
    }
}

fn encode<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Vec<u8> {
    let mut body = Encoder::new();
    for (key, value) in pairs {
        body.bytes(key).bytes(value);
    }
    let check = blake3::hash(&body);
    [BATCH, &(body.len() as u32).to_be_bytes()[..], &check.as_bytes()[..CHECK_LEN], &body].concat()
}

/// The body of the batch at the front, if that is whole, and what follows it.
fn decode(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.strip_prefix(BATCH)?.split_first_chunk()?;
    let (check, rest) = rest.split_at_checked(CHECK_LEN)?;
    let (body, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    blake3::hash(body).as_bytes().starts_with(check).then_some((body, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(key: &str, value: &str) -> Change {
        (key.into(), value.into())
    }

    /// The file after two commits, and its length after the first.
    fn two_commits(directory: &Path) -> (Vec<u8>, usize) {
        let mut journal = Journal::open(directory, "test", 1).unwrap();
        journal.commit(&[change("a", "1"), change("b", "1")]).unwrap();
        let first = journal.len as usize;
        journal.commit(&[change("a", "2"), change("b", "")]).unwrap();
        (fs::read(journal.path()).unwrap(), first)
    }

    #[test]
    fn a_commit_cut_at_any_byte_never_happened() {
        let directory = tempfile::tempdir().unwrap();
        let (bytes, first) = two_commits(directory.path());
        for len in first..=bytes.len() {
            fs::write(directory.path().join("test.journal"), &bytes[..len]).unwrap();
            let journal = Journal::open(directory.path(), "test", 1).unwrap();
            let (a, b) = if len == bytes.len() { (b"2", None) } else { (b"1", Some(&b"1"[..])) };
            assert_eq!((journal.get(b"a"), journal.get(b"b")), (Some(&a[..]), b));
        }
    }

    #[test]
    fn damage_a_newer_version_and_a_second_user_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        let refusal = |version| Journal::open(directory.path(), "test", version).unwrap_err();
        let (mut bytes, first) = two_commits(directory.path());
        let mut newer = Journal::open(directory.path(), "test", 2).unwrap();
        assert!(refusal(1).to_string().contains("in use"));
        newer.commit(&[(b"z".to_vec(), b"3".to_vec())]).unwrap();
        drop(newer);
        assert!(refusal(1).to_string().contains("another version"));
        assert_eq!(Journal::open(directory.path(), "test", 2).unwrap().get(b"a"), Some(&b"2"[..]));
        bytes[first - 1] ^= 1;
        fs::write(directory.path().join("test.journal"), bytes).unwrap();
        assert!(refusal(1).to_string().contains("damaged"));
    }

    #[test]
    fn history_is_dropped() {
        let directory = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(directory.path(), "test", 1).unwrap();
        journal.commit(&[change("kept", "1")]).unwrap();
        for round in 0..30 {
            journal.commit(&[(b"big".to_vec(), vec![round; 50_000])]).unwrap();
        }
        assert!(fs::metadata(journal.path()).unwrap().len() < 600_000);
        drop(journal);
        let journal = Journal::open(directory.path(), "test", 1).unwrap();
        assert_eq!(journal.get(b"kept"), Some(&b"1"[..]));
        assert_eq!(journal.get(b"big"), Some(&[29; 50_000][..]));
    }
}
