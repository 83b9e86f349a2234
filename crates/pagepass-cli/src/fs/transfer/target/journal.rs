//! A note of finished work, so that running a command again resumes it.
//!
//! The file is a 64-byte header and then 16-byte records, all little-endian:
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..12 | `pagepass-log` |
//! | 12..16 | the version, 1 |
//! | 16..32 | what the records are about |
//! | 32..48 | the boot and the mount under which they were written |
//! | 48..56 | how many records describe work that was synced |
//!
//! Work that is only in the page cache survives a kill, but not a crash or a pulled cable. So
//! under another boot or mount, only the synced records count. Any doubt costs time, never bytes:
//! a journal that cannot be read or written is simply not used.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, openat, statx, unlinkat};

use super::stage::is_ours;
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::names::digest;

const MAGIC: &[u8; 16] = b"pagepass-log\x01\0\0\0";
const HEADER: u64 = 64;
const SYNCED_AT: u64 = 48;
const RECORD: u64 = 16;
/// The most work that a crash loses, where the copy syncs at all.
const SYNC_EVERY: Duration = Duration::from_secs(10);

pub struct Journal {
    name: CString,
    subject: u128,
    /// Records about this hold too, and are taken over.
    alias: Option<u128>,
    /// How long records may wait in memory. Work that is over by then never creates the file.
    delay: Duration,
    state: Mutex<State>,
}

struct State {
    file: Option<File>,
    broken: bool,
    written: u64,
    pending: Vec<u8>,
    flushed_at: Instant,
    synced_at: Instant,
}

impl Journal {
    pub fn new(name: CString, subject: u128, delay: Duration) -> Self {
        let (flushed_at, synced_at, pending) = (Instant::now(), Instant::now(), Vec::new());
        let state = State { file: None, broken: false, written: 0, pending, flushed_at, synced_at };
        Self { name, subject, alias: None, delay, state: Mutex::new(state) }
    }

    pub fn with_alias(self, alias: Option<u128>) -> Self {
        Self { alias, ..self }
    }

    /// The records that [`resume`](Self::resume) would return. It changes nothing.
    pub fn peek(&self, dir: BorrowedFd<'_>) -> Vec<u128> {
        self.read(dir, |subject| self.is_about(subject)).map(|(_, all)| all).unwrap_or_default()
    }

    /// The same whatever they are about, as a hint at what may be resumed.
    pub fn peek_any(&self, dir: BorrowedFd<'_>) -> Vec<u128> {
        self.read(dir, |_| true).map(|(_, all)| all).unwrap_or_default()
    }

    fn is_about(&self, subject: u128) -> bool {
        subject == self.subject || Some(subject) == self.alias
    }

    /// Takes over what an earlier run left, and returns the records that still hold.
    pub fn resume(&self, dir: BorrowedFd<'_>) -> Vec<u128> {
        let Ok((file, records)) = self.load(dir) else {
            self.remove(dir);
            return Vec::new();
        };
        let mut state = self.state.lock().unwrap();
        (state.file, state.written) = (Some(file), records.len() as u64);
        records
    }

    fn load(&self, dir: BorrowedFd<'_>) -> io::Result<(File, Vec<u128>)> {
        let (file, records) = self.read(dir, |subject| self.is_about(subject))?;
        file.set_len(HEADER + records.len() as u64 * RECORD)?;
        file.write_all_at(&self.header(dir)[..SYNCED_AT as usize], 0)?;
        Ok((file, records))
    }

    fn read(
        &self,
        dir: BorrowedFd<'_>,
        is_wanted: impl Fn(u128) -> bool,
    ) -> io::Result<(File, Vec<u128>)> {
        let file = self.open(dir, OFlags::empty())?;
        let (meta, expected) = (Meta::of(&file)?, self.header(dir));
        if !meta.kind().is_file() || meta.links != 1 || !is_ours(&meta, &Meta::of(dir)?) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (mut reader, mut header) = (BufReader::new(&file), [0; HEADER as usize]);
        reader.read_exact(&mut header)?;
        let subject = u128::from_le_bytes(header[16..32].try_into().expect("16 bytes"));
        if header[..16] != *MAGIC || !is_wanted(subject) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut count = meta.size.saturating_sub(HEADER) / RECORD;
        if header[32..48] != expected[32..48] {
            count = count.min(u64::from_le_bytes(header[48..56].try_into().expect("8 bytes")));
        }
        let read = |_| {
            let mut record = [0; RECORD as usize];
            reader.read_exact(&mut record).map(|()| u128::from_le_bytes(record))
        };
        let records = (0..count).map(read).collect::<io::Result<_>>()?;
        Ok((file, records))
    }

    pub fn record(&self, dir: BorrowedFd<'_>, record: u128) {
        let mut state = self.state.lock().unwrap();
        state.pending.extend(record.to_le_bytes());
        if state.flushed_at.elapsed() >= self.delay {
            self.write(dir, &mut state);
        }
    }

    pub fn flush(&self, dir: BorrowedFd<'_>) {
        self.write(dir, &mut self.state.lock().unwrap());
    }

    fn write(&self, dir: BorrowedFd<'_>, state: &mut State) {
        if !state.broken && !state.pending.is_empty() {
            state.broken = self.append(dir, state).is_err();
        }
        state.pending.clear();
        state.flushed_at = Instant::now();
    }

    fn append(&self, dir: BorrowedFd<'_>, state: &mut State) -> io::Result<()> {
        let file = match &state.file {
            Some(file) => file,
            None => {
                let file = state.file.insert(self.open(dir, OFlags::CREATE | OFlags::EXCL)?);
                file.write_all_at(&self.header(dir), 0)?;
                file
            }
        };
        file.write_all_at(&state.pending, HEADER + state.written * RECORD)?;
        state.written += state.pending.len() as u64 / RECORD;
        Ok(())
    }

    /// Now and then calls `sync`, which must make the recorded work durable, and notes that.
    pub fn checkpoint(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.synced_at.elapsed() < SYNC_EVERY {
            return Ok(());
        }
        state.synced_at = Instant::now();
        let (count, file) = (state.written, state.file.as_ref().map(File::try_clone));
        drop(state);
        // A failed sync is reported only once, so it must not be swallowed here.
        sync()?;
        if let Some(Ok(file)) = file {
            let _ =
                file.sync_data().and_then(|()| file.write_all_at(&count.to_le_bytes(), SYNCED_AT));
        }
        Ok(())
    }

    /// Whether there is a file to [`remove`](Self::remove).
    pub fn exists(&self) -> bool {
        self.state.lock().unwrap().file.is_some()
    }

    pub fn remove(&self, dir: BorrowedFd<'_>) {
        // Closed first, or NFS would keep it under another name.
        self.state.lock().unwrap().file = None;
        let _ = unlinkat(dir, &self.name, AtFlags::empty());
    }

    fn open(&self, dir: BorrowedFd<'_>, flags: OFlags) -> io::Result<File> {
        let always = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(dir, &self.name, flags | always, Mode::RUSR | Mode::WUSR)?.into())
    }

    fn header(&self, dir: BorrowedFd<'_>) -> Vec<u8> {
        [*MAGIC, self.subject.to_le_bytes(), epoch(dir).to_le_bytes(), [0; 16]].concat()
    }
}

/// Changes whenever unsynced writes to `dir` may have been lost.
fn epoch(dir: BorrowedFd<'_>) -> u128 {
    /// `STATX_MNT_ID_UNIQUE`, from Linux 6.8. Older kernels give an id that a later mount may reuse.
    const UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    static BOOT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let unknown = |_| fastrand::u128(..).to_le_bytes().into();
        std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(unknown)
    });
    let mount = statx(dir, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | UNIQUE);
    digest(&[&BOOT, &mount.map_or(0, |stat| stat.stx_mnt_id).to_le_bytes()])
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    /// Records 1 and 2, syncs, records 3, lets `damage` at the file, and resumes.
    fn resumed(subject: u128, damage: impl FnOnce(&File)) -> Vec<u128> {
        let temp = tempfile::tempdir().unwrap();
        let dir = File::open(temp.path()).unwrap();
        let journal = Journal::new(c"j".into(), 7, Duration::ZERO);
        journal.record(dir.as_fd(), 1);
        journal.record(dir.as_fd(), 2);
        journal.state.lock().unwrap().synced_at -= SYNC_EVERY;
        journal.checkpoint(|| Ok(())).unwrap();
        journal.record(dir.as_fd(), 3);
        damage(&File::options().write(true).open(temp.path().join("j")).unwrap());
        Journal::new(c"j".into(), subject, Duration::ZERO).resume(dir.as_fd())
    }

    #[test]
    fn a_kill_keeps_every_whole_record() {
        assert_eq!(resumed(7, |_| {}), [1, 2, 3]);
        assert_eq!(resumed(7, |file| file.set_len(HEADER + 3 * RECORD - 1).unwrap()), [1, 2]);
    }

    #[test]
    fn another_boot_keeps_only_what_was_synced() {
        assert_eq!(resumed(7, |file| file.write_all_at(b"another boot", 32).unwrap()), [1, 2]);
    }

    #[test]
    fn another_subject_or_version_keeps_nothing() {
        assert_eq!(resumed(8, |_| {}), []);
        assert_eq!(resumed(7, |file| file.write_all_at(&[2], 12).unwrap()), []);
        assert_eq!(resumed(7, |file| file.set_len(10).unwrap()), []);
    }
}
