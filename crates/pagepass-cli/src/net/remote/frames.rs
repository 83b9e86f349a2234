//! The frames of a copy, and their fields. docs/wire.md has the table.

use std::ffi::{CStr, CString, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::address::Direction;
use crate::fs::transfer::entry::{Entry, Meta, Name, Time, Xattrs, c_string};
use crate::fs::transfer::landing::{Aim, Landing};
use crate::fs::transfer::operands::Operands;
use crate::fs::transfer::options::{Options, When};
use crate::fs::transfer::report::Event;
use crate::net::wire::{Decoder, Encoder, Malformed};

/// Of these frames and their meaning. Version 1 did not say so.
pub const VERSION: u32 = 3;
pub const OTHER_VERSION: &str =
    "the two machines run releases of pagepass that copy differently (install the same on both)";

// Setting up.
pub const SETUP: u8 = 1;
pub const READY: u8 = 2;
pub const JOIN: u8 = 3;
pub const START: u8 = 4;
// Setting up RDMA, on each stream and from both ends.
pub const AGREED: u8 = 5;
pub const REFUSED: u8 = 6;
// From both ends, on the control connection.
pub const HEARTBEAT: u8 = 7;
// From the far end, for the user.
pub const MESSAGE: u8 = 10;
pub const COPIED: u8 = 11;
pub const HASHED: u8 = 12;
pub const TOTAL: u8 = 13;
pub const LINE: u8 = 14;
// From the sender, on the control connection.
pub const CLOCK: u8 = 20;
pub const DIRECTORY: u8 = 21;
pub const LEAVE: u8 = 22;
pub const NODE: u8 = 23;
pub const OFFER: u8 = 24;
pub const LISTING: u8 = 25;
pub const OWNER: u8 = 26;
// From the sender, on any connection.
pub const REUSE: u8 = 28;
pub const PACKED: u8 = 29;
pub const DATA: u8 = 30;
pub const PIECE: u8 = 31;
pub const REHASH: u8 = 32;
pub const DIGEST: u8 = 33;
pub const COMMIT: u8 = 34;
pub const CANCEL: u8 = 35;
pub const FINISH: u8 = 36;
// With RDMA, on a stream: from the sender, and from the receiver.
pub const PLACED: u8 = 37;
pub const FREED: u8 = 38;
// From the receiver, on the control connection.
pub const WANT: u8 = 40;
pub const COMPARE: u8 = 41;
pub const STORED: u8 = 42;
pub const SETTLED: u8 = 43;
pub const FINISHED: u8 = 44;
pub const NEEDED: u8 = 45;
pub const SIGNATURE: u8 = 46;
pub const HELD: u8 = 47;

/// The most bytes in a payload that is not a file's: an entry with its attributes, or a list.
pub const MAX_FIELDS: u64 = 16 << 20;
/// The most bytes in a [`DATA`] frame.
pub const MAX_DATA: usize = 4 << 20;
/// The most files that have been offered and not settled.
pub const MAX_OFFERS: usize = 4096;
/// The id of the directory that the operands land in.
pub const ROOT: u64 = 0;

type Result<T> = std::result::Result<T, Malformed>;

/// A head of numbers.
pub fn head<const N: usize>(numbers: [u64; N]) -> [[u8; 8]; N] {
    numbers.map(u64::to_be_bytes)
}

/// What the near end asks of the far one.
#[derive(Serialize, Deserialize)]
pub struct Request {
    #[serde(default)]
    pub version: u32,
    /// How long the other end may be silent.
    #[serde(default)]
    pub stall_timeout: Duration,
    pub direction: Direction,
    pub aim: Aim,
    pub options: Options,
    pub plain: bool,
    pub kernel_tls: bool,
    /// `None` is never.
    #[serde(default)]
    pub rdma: Option<When>,
    /// Where to listen for streams; 0 is any port, and `None` nowhere.
    pub port: Option<u16>,
    /// Someone watches a progress bar, which needs a total.
    pub is_watched: bool,
}

/// What a sender must know of the destination.
#[derive(Clone, Default)]
pub struct Destination {
    pub path: PathBuf,
    pub rename: Option<CString>,
    /// In a sync, what the receiver must know of the sources.
    pub is_one_file: bool,
}

impl Destination {
    pub fn of(landing: &Landing) -> Self {
        Self { path: landing.path.clone(), rename: landing.rename.clone(), is_one_file: false }
    }

    pub fn put(&self, out: &mut Encoder) {
        put_path(out, &self.path).bytes(self.rename.as_deref().unwrap_or_default().to_bytes());
        out.u8(self.is_one_file.into());
    }

    pub fn get(from: &mut Decoder<'_>) -> Result<Self> {
        let (path, rename) = (get_path(from)?, get_name(from)?);
        Ok(Self {
            path,
            rename: (!rename.is_empty()).then_some(rename),
            is_one_file: from.u8()? != 0,
        })
    }
}

pub fn put_setup(request: &Request, operands: &Operands, resolved: &Destination) -> Encoder {
    let mut out = Encoder::new();
    out.bytes(&serde_json::to_vec(request).expect("it has only strings and numbers"));
    resolved.put(&mut out);
    put_path(&mut out, &operands.destination).u32(operands.sources.len() as u32);
    operands.sources.iter().fold(&mut out, |out, source| put_path(out, source));
    let files = request.options.mirror.as_ref().and_then(|rules| rules.files.as_ref());
    if let Some(files) = files.filter(|_| request.direction == Direction::Pull) {
        out.u32(files.len() as u32);
        files.iter().fold(&mut out, |out, file| out.bytes(file.to_bytes()));
    }
    out
}

pub fn get_setup(payload: &[u8]) -> Result<(Request, Operands, Destination)> {
    let from = &mut Decoder::new(payload);
    let mut request: Request = serde_json::from_slice(from.bytes()?).map_err(|_| Malformed)?;
    if request.version != VERSION {
        let operands =
            Operands { sources: Vec::new(), destination: PathBuf::new(), aim: request.aim };
        return Ok((request, operands, Destination::default()));
    }
    let (resolved, destination) = (Destination::get(from)?, get_path(from)?);
    let sources = (0..from.u32()?).map(|_| get_path(from)).collect::<Result<_>>()?;
    if let Some(rules) = request.options.mirror.as_mut().filter(|_| !from.is_empty()) {
        rules.files = Some((0..from.u32()?).map(|_| get_name(from)).collect::<Result<_>>()?);
    }
    let operands = Operands { sources, destination, aim: request.aim };
    Ok((request, operands, resolved))
}

/// The operand of a copy goes by the path that was typed, and anything else by its own `name`.
pub fn put_entry(entry: &Entry, name: &CStr) -> Encoder {
    let (mut out, meta) = (Encoder::new(), &entry.meta);
    out.bytes(name.to_bytes()).u32(meta.mode).u32(meta.owner.0).u32(meta.owner.1);
    for number in [meta.id.0, meta.id.1, meta.links, meta.size, meta.blocks, meta.device] {
        out.u64(number);
    }
    for time in [meta.accessed, meta.modified, meta.changed] {
        put_time(&mut out, time);
    }
    put_xattrs(&mut out, &entry.xattrs);
    out
}

pub fn put_xattrs(out: &mut Encoder, xattrs: &Xattrs) {
    out.u32(xattrs.len() as u32);
    for (name, value) in xattrs {
        out.bytes(name.to_bytes()).bytes(value);
    }
}

pub fn get_xattrs(from: &mut Decoder<'_>) -> Result<Xattrs> {
    (0..from.u32()?).map(|_| Ok((get_name(from)?, from.bytes()?.to_vec()))).collect()
}

/// The name is still to be checked.
pub fn get_entry(from: &mut Decoder<'_>) -> Result<Entry> {
    let name = Name::new(get_name(from)?);
    let meta = Meta {
        mode: from.u32()?,
        owner: (from.u32()?, from.u32()?),
        id: (from.u64()?, from.u64()?),
        links: from.u64()?,
        size: Some(from.u64()?).filter(|&size| size <= i64::MAX as u64).ok_or(Malformed)?,
        blocks: from.u64()?,
        device: from.u64()?,
        accessed: get_time(from)?,
        modified: get_time(from)?,
        changed: get_time(from)?,
    };
    Ok(Entry { name, meta, xattrs: get_xattrs(from)? })
}

pub fn put_ranges(ranges: &[Range<u64>]) -> Encoder {
    let mut out = Encoder::new();
    ranges.iter().fold(&mut out, |out, range| out.u64(range.start).u64(range.end));
    out
}

/// Ranges in order, none of them empty, within `size`.
pub fn get_ranges(payload: &[u8], size: u64) -> Result<Vec<Range<u64>>> {
    let (mut from, mut ranges, mut floor) = (Decoder::new(payload), Vec::new(), 0);
    while !from.is_empty() {
        let range = from.u64()?..from.u64()?;
        if range.is_empty() || range.start < floor || range.end > size {
            return Err(Malformed);
        }
        floor = range.end;
        ranges.push(range);
    }
    Ok(ranges)
}

pub fn put_event(event: &Event) -> (u8, Encoder) {
    let mut out = Encoder::new();
    let (kind, _) = match event {
        Event::Message(text) => (MESSAGE, out.bytes(text.as_bytes())),
        Event::Line(text) => (LINE, out.bytes(text.as_bytes())),
        Event::Copied { source, destination } => {
            (COPIED, put_path(put_path(&mut out, source), destination))
        }
        Event::Hashed { path, hash } => (HASHED, put_path(&mut out, path).bytes(hash.as_bytes())),
    };
    (kind, out)
}

pub fn get_event(kind: u8, payload: &[u8]) -> Result<Event> {
    let from = &mut Decoder::new(payload);
    Ok(match kind {
        MESSAGE => Event::Message(String::from_utf8_lossy(from.bytes()?).into_owned()),
        LINE => Event::Line(String::from_utf8_lossy(from.bytes()?).into_owned()),
        COPIED => Event::Copied { source: get_path(from)?, destination: get_path(from)? },
        HASHED => Event::Hashed { path: get_path(from)?, hash: get_hash(from.bytes()?)? },
        _ => return Err(Malformed),
    })
}

pub fn get_hash(bytes: &[u8]) -> Result<blake3::Hash> {
    blake3::Hash::from_slice(bytes).map_err(|_| Malformed)
}

pub fn get_name(from: &mut Decoder<'_>) -> Result<CString> {
    CString::new(from.bytes()?).map_err(|_| Malformed)
}

pub fn put_time(out: &mut Encoder, (seconds, nanos): Time) {
    out.u64(seconds as u64).u32(nanos);
}

pub fn get_time(from: &mut Decoder<'_>) -> Result<Time> {
    Some((from.u64()? as i64, from.u32()?)).filter(|time| time.1 < 1_000_000_000).ok_or(Malformed)
}

fn put_path<'a>(out: &'a mut Encoder, path: &Path) -> &'a mut Encoder {
    out.bytes(c_string(path).as_bytes())
}

fn get_path(from: &mut Decoder<'_>) -> Result<PathBuf> {
    Ok(OsStr::from_bytes(get_name(from)?.as_bytes()).into())
}
