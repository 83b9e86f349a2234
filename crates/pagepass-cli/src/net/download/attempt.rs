//! One download, from the first request to the file's name: in ranges if the server allows.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use pagepass::{Method, Side};
use rustix::fs::{FallocateFlags, FileType, Mode, OFlags, fallocate, openat};
use rustix::io::Errno;

use super::NO_FOLDERS;
use super::body::Mover;
use super::checksum::blake3_of;
use super::error::DownloadError;
use super::ranges::Ranges;
use super::remote::{Reply, Version, Want};
use super::transfer::Transfer;
use crate::fs::transfer::data;
use crate::fs::transfer::entry::{Entry, FileId, Meta};
use crate::fs::transfer::fault::{Blame, Fault};
use crate::fs::transfer::options::Existing;
use crate::fs::transfer::report::{Count, Way};
use crate::fs::transfer::target::{Incoming, Slot};
use crate::net::retry::Retries;

impl Transfer<'_> {
    pub fn run(&self) -> Result<(), Fault> {
        if self.options.mirror.is_none() && self.is_settled_here()? {
            return Ok(());
        }
        let mut retries = Retries::new(self.retry);
        // The first request may be the only one that works, so it asks for what is missing.
        let mut want = Want::From(self.dir.resumable_prefix(&self.name.to));
        let mut has_changed = false;
        loop {
            let err = match self.attempt(want).map_err(|err| err.retry(&mut retries)) {
                Ok(()) => return Ok(()),
                Err(Ok((pause, why))) => {
                    self.notice(&why);
                    std::thread::sleep(pause);
                    continue;
                }
                Err(Err(err)) => err,
            };
            want = match (err, want) {
                (DownloadError::Fatal(fault), _) => return Err(fault),
                (DownloadError::Changed | DownloadError::OtherMirror, _) if !has_changed => {
                    self.notice("it has changed on the server; starting again");
                    has_changed = true;
                    Want::From(0)
                }
                (_, Want::From(1..)) => Want::From(0),
                // A second change is more likely servers behind one name that disagree.
                (_, Want::From(0)) => Want::Whole,
                _ => return Err(Fault::source("download", "the server sends only a part")),
            };
        }
    }

    /// Does what needs no word from the server, and returns whether that was all.
    fn is_settled_here(&self) -> Result<bool, Fault> {
        let (options, entry) = (self.options, self.entry(None));
        if let Some(checksum) = &self.args.checksum
            && let Some((old, len)) = self.open_old()
            && checksum.mismatch(&old, len).is_ok_and(|difference| difference.is_none())
        {
            let hash =
                options.manifest.then(|| blake3_of(&old, len)).transpose().or_sink("read")?;
            self.report.hashed(&self.dir.place, self.name, hash);
            self.report.counts.add(Count::Verified, 1);
            self.report.skipped(len);
            return Ok(true);
        }
        let needs_date = options.existing == Existing::ReplaceOlder;
        if options.existing == Existing::Keep || (options.dry_run && !needs_date) {
            return Ok(self.admit(&entry)?.is_none());
        }
        Ok(false)
    }

    /// The regular file that the name leads to now, and its length.
    fn open_old(&self) -> Option<(File, u64)> {
        let (dir, name) = (self.dir.fd(), &self.name.to);
        let meta = Meta::at(dir, name, true).ok().filter(|meta| meta.kind().is_file())?;
        let file = openat(dir, name, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?;
        Some((file.into(), meta.size))
    }

    /// `None` if nothing is to be written.
    fn admit(&self, entry: &Entry) -> Result<Option<Slot>, Fault> {
        match self.dir.admit(entry)? {
            Some(slot) if slot.is_kept() && self.args.checksum.is_some() => {
                let fault = Fault::sink("keep", "it does not have the checksum");
                Err(fault.remedy("leave out -n and -u to replace it"))
            }
            Some(slot) if slot.is_kept() => {
                data::Mover::default().keep(self.engine, slot).map(|()| None)
            }
            Some(slot) if self.options.dry_run => {
                slot.pretend();
                Ok(None)
            }
            slot => Ok(slot),
        }
    }

    fn attempt(&self, want: Want<'_>) -> Result<(), DownloadError> {
        let reply = self.remote.get(self.remote.url, want, None)?;
        if self.options.recursive && reply.is_index(self.remote.url) {
            return Err(Fault::source("download", "it is a web page, not a file")
                .remedy(NO_FOLDERS)
                .into());
        }
        // Ranges from several responses must be sure to make one file, or else be found out.
        let version = reply.version.clone().filter(|version| {
            let can_join = version.validator().is_some() || self.remote.is_checked;
            matches!(want, Want::From(_)) && can_join && version.len > 0 && reply.has_ranges()
        });
        if version.is_none() && !reply.is_whole() {
            return Err(DownloadError::NoRanges);
        }
        let entry = self.entry(Some(&reply));
        let Some(slot) = self.admit(&entry)? else { return Ok(()) };
        let sink = match (&version, &self.args.checksum) {
            // The checksum alone names the bytes, whichever mirror they come from.
            (Some(_), Some(checksum)) => {
                let source = Meta { id: id_of(&checksum.hex), modified: (0, 0), ..entry.meta };
                slot.create_from(Some(&source), Some(&entry.meta))
            }
            _ => slot.create(version.is_some()),
        }?;
        self.prepare(&sink, &reply)?;
        let gaps = sink.missing();
        // What an earlier run left was of another version.
        if gaps.first().zip(reply.range.as_ref()).is_some_and(|(gap, sent)| gap.start < sent.start)
        {
            return Err(DownloadError::NoRanges);
        }
        let missing: u64 = gaps.iter().map(|gap| gap.end - gap.start).sum();
        self.may_be_mixed.store(missing < entry.meta.size, Relaxed);

        let fetched = match &version {
            Some(version) => Ranges::fetch(self, version, &sink, reply).map(|()| version.len),
            None => self.fetch_whole(&sink, reply),
        };
        match fetched {
            Ok(len) => self.publish(sink, len),
            Err(DownloadError::Fatal(fault)) => {
                if fault.side == Side::Source {
                    // What has arrived stays, for the next run.
                    self.dir.target.interrupt();
                }
                Err(fault.into())
            }
            Err(_) if sink.is_stream() && self.moved() != [0, 0] => {
                let fault = Fault::source("download", "it broke off, and cannot go on from there");
                Err(fault.remedy("download into a file, which can start again").into())
            }
            Err(err) => Err(err),
        }
    }

    /// The file on the server as if it were one here, so that the local copy's rules apply to it.
    /// Its id names the version: what an earlier run fetched is kept only under the same.
    fn entry(&self, reply: Option<&Reply>) -> Entry {
        let version = reply.and_then(|reply| reply.version.as_ref());
        // A signed URL differs from run to run, but a checksum names the same bytes.
        let source = match &self.args.checksum {
            Some(checksum) => checksum.hex.clone(),
            None => self.remote.url.origin() + self.remote.url.target(),
        };
        let validator = version.and_then(Version::validator).unwrap_or_default();
        let now = (UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64, 0);
        // The date is part of what a resumed run must match, so it is made up only where it is used.
        let is_used =
            self.options.preserve.times || self.options.existing == Existing::ReplaceOlder;
        let undated = if is_used { now } else { (0, 0) };
        let me = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let meta = Meta {
            id: id_of(&format!("{source}\n{validator}")),
            mode: FileType::RegularFile.as_raw_mode() | 0o666,
            links: 1,
            owner: me,
            size: version.map_or(0, |version| version.len),
            accessed: now,
            modified: reply.and_then(Reply::modified).unwrap_or(undated),
            ..Meta::default()
        };
        let mut entry = Entry { name: self.name.clone(), meta, xattrs: Vec::new() };
        self.dir.target.adapt(&mut entry);
        entry
    }

    fn prepare(&self, sink: &Incoming, reply: &Reply) -> Result<(), Fault> {
        if reply.url.is_https() {
            self.report.fell_back(Method::Splice, &"TLS is decrypted in user space");
        }
        if sink.is_stream() && self.options.hashes() {
            let why = "it would take the bytes before they are hashed";
            return Err(Fault::sink("write to", why).remedy("download into a file"));
        }
        // A full disk shows now, and ranges do not fragment the file.
        let len = reply.version.as_ref().filter(|_| !sink.is_stream()).map(|version| version.len);
        match len.map(|len| fallocate(sink.fd(), FallocateFlags::KEEP_SIZE, 0, len)) {
            Some(Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG))) => {
                Err(errno).or_sink("write")
            }
            _ => Ok(()),
        }
    }

    fn fetch_whole(&self, sink: &Incoming, mut reply: Reply) -> Result<u64, DownloadError> {
        let told = reply.version.map(|version| version.len);
        told.inspect(|&len| (self.announce)(len));
        let (mut mover, mut len) = (Mover::new(self, sink), 0);
        loop {
            let (moved, result) = mover.move_range(&mut reply.response, len, mover.slice());
            len += moved;
            result?;
            match moved {
                0 if told.is_some_and(|told| told != len) => return Err(DownloadError::NoRanges),
                0 => return Ok(len),
                _ => {}
            }
        }
    }

    fn publish(&self, sink: Incoming, len: u64) -> Result<(), DownloadError> {
        let file = File::from(sink.fd().try_clone_to_owned().or_sink("read")?);
        if let Some(checksum) = &self.args.checksum {
            if let Some(difference) = checksum.mismatch(&file, len).or_sink("read")? {
                if self.may_be_mixed.load(Relaxed) {
                    self.notice("its parts do not add up to the checksum; starting again");
                    return Err(DownloadError::NoRanges);
                }
                return Err(Fault::source("download", difference)
                    .remedy("nothing was kept")
                    .into());
            }
            self.report.counts.add(Count::Verified, 1);
        }
        let hash =
            self.options.manifest.then(|| blake3_of(&file, len)).transpose().or_sink("read")?;
        sink.publish(hash)?;
        let [copied, spliced] = self.moved();
        let method = if spliced > copied { Method::Splice } else { Method::ReadWrite };
        self.report.counts.add_files(Way::By(method), 1);
        Ok(())
    }
}

fn id_of(name: &str) -> FileId {
    let hash = blake3::hash(name.as_bytes());
    let word =
        |at: usize| u64::from_le_bytes(*hash.as_bytes()[at..].first_chunk().expect("8 of 32"));
    (word(0), word(8))
}
