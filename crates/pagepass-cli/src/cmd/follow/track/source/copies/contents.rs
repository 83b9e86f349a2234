//! Reads what the files beside a log hold, and unpacks no more of them than it must.

use std::io;
use std::sync::Arc;

use super::Search;
use crate::base::failure::{reason, say};
use crate::cmd::follow::track::file::{Identity, LogFile, unless_shrunk};
use crate::cmd::follow::track::mark::Mark;
use crate::cmd::follow::track::packed::{self, Format};
use crate::cmd::follow::track::siblings::Sibling;
use crate::cmd::follow::track::source::PADDING;

/// What a compressed file turned out to hold, so that it is not unpacked at every search.
#[derive(Clone, Copy, Debug)]
pub struct Unpacked {
    file: (Identity, u64, u64),
    /// Empty if it could not be read.
    end: Mark,
}

impl Unpacked {
    pub fn is_of(&self, sibling: &Sibling) -> bool {
        self.file == version(sibling)
    }
}

fn version(sibling: &Sibling) -> (Identity, u64, u64) {
    (sibling.identity, sibling.len, sibling.modified)
}

impl Search<'_, '_> {
    /// Whether it is worth opening: a compressed file must start like one of `marks`.
    pub fn may_hold(&self, sibling: &Sibling, marks: &[Mark]) -> io::Result<bool> {
        if marks.is_empty() || !sibling.is_compressed {
            return Ok(!marks.is_empty());
        }
        Ok(peek(sibling)?.is_none_or(|(head, _)| marks.iter().any(|mark| mark.may_start(&head))))
    }

    pub fn holds_any(&mut self, sibling: &mut Sibling, marks: &[Mark]) -> io::Result<Option<Mark>> {
        if self.may_hold(sibling, marks)?
            && let Some((log, _)) = self.open(sibling, false)?
        {
            for mark in marks {
                // A long log's copy may lack what was written just before the truncation.
                if mark.holds(&log)? || (mark.has_whole_head() && mark.is_cut_short(&log)?) {
                    return Ok(Some(*mark));
                }
            }
        }
        Ok(None)
    }

    /// Where a compressed file's content ends. One that starts like a known generation, and has
    /// its length or its very time, is not unpacked to find out.
    pub fn end_of(&mut self, sibling: &mut Sibling) -> io::Result<Mark> {
        if let Some(old) = self.source.unpacked.iter().find(|old| old.is_of(sibling)) {
            return Ok(old.end);
        }
        let peeked = peek(sibling)?;
        let is_twin = |&(end, modified): &(Mark, u64)| match &peeked {
            Some((head, Some(len))) => end.starts(head) && *len == end.offset as u32,
            Some((head, None)) => {
                end.starts(head) && end.has_whole_head() && modified == sibling.modified
            }
            None => modified == sibling.modified,
        };
        if let Some((end, _)) = self.known().find(is_twin) {
            return Ok(end);
        }
        Ok(self.open(sibling, true)?.map(|(_, end)| end).unwrap_or_default())
    }

    /// A sibling's content and its end. `None` if it is empty, unreadable or another source's.
    pub fn open(
        &mut self,
        sibling: &mut Sibling,
        is_missed: bool,
    ) -> io::Result<Option<(Arc<LogFile>, Mark)>> {
        let file = version(sibling);
        if self.source.unpacked.iter().any(|old| old.file == file && old.end.is_empty()) {
            return Ok(None);
        }
        let log = match self.content(sibling) {
            Ok(Some(log)) => log,
            Ok(None) => return Ok(None),
            Err(packed::Error::Io(error)) => return Err(error),
            Err(packed::Error::Unreadable(error)) => {
                if is_missed {
                    let (path, why) = (sibling.path.display(), reason(&error));
                    say(format_args!("gap: cannot read {path}, so it is passed over: {why}"));
                    self.around.counts.gaps += 1;
                    self.around.counts.unreadable += 1;
                    self.source.unpacked.push(Unpacked { file, end: Mark::default() });
                }
                return Ok(None);
            }
        };
        let end = unless_shrunk(Mark::first(&log, log.file.metadata()?.len(), Some(PADDING)))?;
        let Some(end) = end else { return Ok(None) };
        if log.packed_at.is_some() && !self.source.unpacked.iter().any(|old| old.file == file) {
            self.source.unpacked.push(Unpacked { file, end });
        }
        Ok((!end.is_empty()).then_some((log, end)))
    }

    fn content(&self, sibling: &mut Sibling) -> Result<Option<Arc<LogFile>>, packed::Error> {
        if sibling.unpacked.is_some() {
            return Ok(sibling.unpacked.clone());
        }
        let log = LogFile::open(&sibling.path).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => packed::Error::Unreadable(error),
            _ => packed::Error::Io(error),
        })?;
        let is_free = |log: &LogFile| {
            log.identity == sibling.identity
                && !(self.around.is_taken)(log.key)
                && self.source.logs().all(|open| open.key != log.key)
        };
        let Some(log) = log.filter(is_free) else { return Ok(None) };
        let Some(format) = Format::of(&log.file).map_err(packed::Error::Io)? else {
            return Ok(Some(Arc::new(log)));
        };
        // Such as the kubelet's `.tmp`, which is still being written.
        if sibling.stamp.is_none() && !sibling.is_compressed {
            return Ok(None);
        }
        // An archive in a folder of logs, such as `old.tar.gz`, was never a log.
        if self.source.generations.is_empty() && self.source.is_fresh {
            let head = format.head(&log.file)?;
            if head.iter().skip_while(|&&byte| byte == 0).any(|&byte| byte == 0) {
                return Ok(None);
            }
        }
        let unpacked = format.unpack(&log.file, &self.around.settings.state)?;
        sibling.unpacked = Some(Arc::new(LogFile { packed_at: Some(sibling.written), ..unpacked }));
        Ok(sibling.unpacked.clone())
    }
}

/// A compressed file's first bytes and stated length. Whatever is wrong with it shows later.
pub fn peek(sibling: &Sibling) -> io::Result<Option<(Vec<u8>, Option<u32>)>> {
    let log = LogFile::open(&sibling.path).ok().flatten();
    let Some(LogFile { file, .. }) = log.filter(|log| log.identity == sibling.identity) else {
        return Ok(None);
    };
    let format = Format::of(&file)?;
    Ok(format.and_then(|format| Some((format.head(&file).ok()?, format.stated_len(&file)))))
}
