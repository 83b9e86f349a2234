//! One download, from the first request to the file's name: in ranges if the server allows.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use pagepass::{Method, Side};
use rustix::fs::{FallocateFlags, FileType, fallocate};
use rustix::io::Errno;

use super::Args;
use super::body::Mover;
use super::checksum::blake3_of;
use super::ranges::Ranges;
use super::remote::{Edition, Remote, Reply, Want};
use super::setback::{Retries, Setback};
use crate::copy::data::Engine;
use crate::copy::entry::{Entry, Meta, Name};
use crate::copy::fault::{Blame, Fault};
use crate::copy::options::{Existing, Options};
use crate::copy::report::{Count, Report, Way};
use crate::copy::target::{Dir, Incoming};

pub struct Transfer<'a> {
    pub remote: Remote<'a>,
    pub dir: &'a Arc<Dir>,
    pub name: &'a Name,
    pub args: &'a Args,
    pub options: &'a Options,
    pub report: &'a Report,
    pub engine: &'a Engine,
    /// Is told how many bytes are still to come.
    pub announce: &'a (dyn Fn(u64) + Sync),
    /// The bytes that the sink has taken: copied, and spliced.
    pub moved: [AtomicU64; 2],
}

impl Transfer<'_> {
    pub fn run(&self) -> Result<(), Fault> {
        // These need no word from the server.
        if (self.options.dry_run || self.options.existing == Existing::Keep)
            && self.dir.admit(&self.entry(None))?.is_none()
        {
            return Ok(());
        }
        let mut retries = Retries::new(self.args.retries);
        let (mut ranged, mut has_changed) = (true, false);
        loop {
            match self.attempt(ranged) {
                Ok(()) => return Ok(()),
                Err(Setback::Final(fault)) => return Err(fault),
                Err(Setback::Passing(error, wait)) => {
                    let (pause, why) = retries.after(error, wait)?;
                    self.notice(&why);
                    std::thread::sleep(pause);
                }
                Err(Setback::Changed) if !has_changed => {
                    self.notice("it has changed on the server; starting again");
                    has_changed = true;
                }
                // A second change is more likely servers behind one name that disagree.
                Err(_) if ranged => ranged = false,
                Err(_) => return Err(Fault::source("download", "the server sends only a part")),
            }
        }
    }

    fn attempt(&self, ranged: bool) -> Result<(), Setback> {
        let want = if ranged { Want::FromStart } else { Want::Whole };
        let reply = self.remote.get(self.remote.url, want, None)?;
        // Ranges from several responses must be sure to make one file, or else be found out.
        let edition = reply.edition.clone().filter(|edition| {
            let can_join = edition.validator().is_some() || self.remote.is_checked;
            ranged && can_join && edition.len > 0 && reply.has_ranges()
        });
        match &edition {
            Some(edition) => reply.expect(edition, 0)?,
            None if reply.is_whole() => {}
            None => return Err(Setback::NoRanges),
        }
        let Some(slot) = self.dir.admit(&self.entry(Some(&reply)))? else { return Ok(()) };
        let sink = slot.create(edition.is_some())?;
        self.prepare(&sink, &reply)?;

        let fetched = match &edition {
            Some(edition) => Ranges::new(self, edition, &sink).fetch(reply).map(|()| edition.len),
            None => self.fetch_whole(&sink, reply),
        };
        match fetched {
            Ok(len) => Ok(self.publish(sink, len)?),
            Err(Setback::Final(fault)) => {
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
            Err(setback) => Err(setback),
        }
    }

    /// The file on the server as if it were one here, so that the local copy's rules apply to it.
    /// Its id names the edition: what an earlier run fetched is kept only under the same.
    fn entry(&self, reply: Option<&Reply>) -> Entry {
        let edition = reply.and_then(|reply| reply.edition.as_ref());
        // A signed URL differs from run to run, but a checksum names the same bytes.
        let source = match &self.args.checksum {
            Some(checksum) => checksum.hex.clone(),
            None => self.remote.url.origin() + self.remote.url.target(),
        };
        let validator = edition.and_then(Edition::validator).unwrap_or_default();
        let hash = blake3::hash(format!("{source}\n{validator}").as_bytes());
        let word =
            |at: usize| u64::from_le_bytes(*hash.as_bytes()[at..].first_chunk().expect("8 of 32"));
        let now = (UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64, 0);
        // The date is part of what a resumed run must match, so it is made up only where it is used.
        let is_used =
            self.options.preserve.times || self.options.existing == Existing::ReplaceOlder;
        let undated = if is_used { now } else { (0, 0) };
        let me = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let meta = Meta {
            id: (word(0), word(8)),
            mode: FileType::RegularFile.as_raw_mode() | 0o666,
            links: 1,
            owner: me,
            size: edition.map_or(0, |edition| edition.len),
            accessed: now,
            modified: reply.and_then(Reply::modified).unwrap_or(undated),
            ..Meta::default()
        };
        Entry { name: self.name.clone(), meta, xattrs: Vec::new() }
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
        let len = reply.edition.as_ref().filter(|_| !sink.is_stream()).map(|edition| edition.len);
        match len.map(|len| fallocate(sink.fd(), FallocateFlags::KEEP_SIZE, 0, len)) {
            Some(Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG))) => {
                Err(errno).or_sink("write")
            }
            _ => Ok(()),
        }
    }

    fn fetch_whole(&self, sink: &Incoming, mut reply: Reply) -> Result<u64, Setback> {
        let told = reply.edition.map(|edition| edition.len);
        told.inspect(|&len| (self.announce)(len));
        let (mut mover, mut len) = (Mover::new(self, sink), 0);
        loop {
            let (moved, result) = mover.pour(&mut reply.response, len, mover.slice());
            len += moved;
            result?;
            match moved {
                0 if told.is_some_and(|told| told != len) => return Err(Setback::NoRanges),
                0 => return Ok(len),
                _ => {}
            }
        }
    }

    fn publish(&self, sink: Incoming, len: u64) -> Result<(), Fault> {
        let file = File::from(sink.fd().try_clone_to_owned().or_sink("read")?);
        if let Some(checksum) = &self.args.checksum {
            if let Some(difference) = checksum.mismatch(&file, len).or_sink("read")? {
                return Err(Fault::source("download", difference).remedy("nothing was kept"));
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

    /// Sleeps as long as the rate limit asks.
    pub fn count(&self, method: Method, bytes: u64) {
        self.moved[usize::from(method == Method::Splice)].fetch_add(bytes, Relaxed);
        self.engine.moved(Way::By(method), bytes);
    }

    fn moved(&self) -> [u64; 2] {
        self.moved.each_ref().map(|moved| moved.load(Relaxed))
    }

    pub fn notice(&self, what: &str) {
        self.report.notice(format!("{}: {what}", self.remote.url));
    }
}
