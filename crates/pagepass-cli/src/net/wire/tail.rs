//! The frames that `tail` and `collect` exchange.
//!
//! A log's bytes are numbered from the first that was ever collected, whatever files they are in.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::{Decoder, Encoder, Error, Frame, MAX_PAYLOAD, Malformed, Reader, Writer};

/// The largest payload of an [`Event::Data`].
pub const MAX_DATA: u64 = 4 << 20;
const MAX_GLOBS: usize = 256;
const MAX_GLOB: usize = 4096;

/// How far a consumer has read a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// Tells the log from any other that has had its name.
    pub log: u64,
    pub position: u64,
}

/// Where to start in a log for which the consumer has no place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At its first byte: what has been deleted was missed.
    Origin,
    /// At the oldest byte that is kept.
    Oldest,
    /// So many lines before the end.
    Lines(u64),
    /// With what arrived from this time on, in milliseconds since 1970.
    Since(u64),
}

/// The consumer's only frame.
#[derive(Debug, PartialEq, Eq)]
pub struct Subscription {
    pub start: Start,
    /// End with what is synced now.
    pub is_once: bool,
    /// The largest payload that the consumer wants.
    pub size: u64,
    pub globs: Vec<String>,
    /// By name. The first one is served first.
    pub places: Vec<(Vec<u8>, Place)>,
}

impl Subscription {
    pub fn send(&self, writer: &mut Writer) -> Result<(), Error> {
        let (mut head, mut list) = (Encoder::new(), Encoder::new());
        let (start, value) = match self.start {
            Start::Origin => (0, 0),
            Start::Oldest => (1, 0),
            Start::Lines(count) => (2, count),
            Start::Since(time) => (3, time),
        };
        head.u8(start).u64(value).u8(self.is_once.into()).u64(self.size);
        head.u32(self.globs.len() as u32);
        self.globs.iter().for_each(|glob| _ = list.bytes(glob.as_bytes()));
        for (name, place) in &self.places {
            list.bytes(name).u64(place.log).u64(place.position);
        }
        if list.len() as u64 > MAX_PAYLOAD {
            let why = "the names of its logs take over 64 MiB (share them among several consumers)";
            return Err(std::io::Error::other(why).into());
        }
        writer.send(1, &head, &list)?;
        writer.flush()
    }

    pub fn receive(reader: &mut Reader) -> Result<Self, Error> {
        let frame = reader.frame()?;
        let (head, list) =
            (&mut Decoder::new(&frame.head), &mut Decoder::new(reader.payload(MAX_PAYLOAD)?));
        let start = match (frame.kind, head.u8()?, head.u64()?) {
            (1, 0, _) => Start::Origin,
            (1, 1, _) => Start::Oldest,
            (1, 2, count) => Start::Lines(count),
            (1, 3, time) => Start::Since(time),
            _ => return Err(Error::Malformed),
        };
        let (is_once, size) = (head.u8()? != 0, head.u64()?.clamp(1, MAX_DATA));
        let glob = |_| String::from_utf8(list.bytes()?.to_vec()).map_err(|_| Malformed);
        let count = (head.u32()? as usize).min(MAX_GLOBS + 1);
        let (globs, mut places) = ((0..count).map(glob).collect::<Result<_, _>>()?, Vec::new());
        while !list.is_empty() {
            places
                .push((list.bytes()?.to_vec(), Place { log: list.u64()?, position: list.u64()? }));
        }
        Ok(Self { start, is_once, size, globs, places })
    }
}

/// From the collector. `source` is a log's number on this connection.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// Where this log goes on. If that is not the consumer's place, the log was replaced.
    Begin { source: u64, name: &'a [u8], place: Place },
    /// Every log that matches now has begun.
    Listed,
    /// The payload is the log's next bytes.
    Data { source: u64, ends_line: bool },
    /// The log's next bytes have been deleted.
    Missed { source: u64, len: u64 },
    /// All files of the log have been deleted, and the consumer is at its end.
    Emptied { source: u64 },
    /// The collector knows no such log.
    Forgotten { name: &'a [u8] },
    /// All that was synced at the start has been sent.
    End,
}

impl<'a> Event<'a> {
    pub fn send(&self, writer: &mut Writer) -> Result<(), Error> {
        let (kind, head) = self.encode();
        writer.send(kind, &head, &[])
    }

    pub fn encode(&self) -> (u8, Encoder) {
        let mut head = Encoder::new();
        let (kind, _) = match *self {
            Self::Begin { source, name, place } => {
                (1, head.u64(source).bytes(name).u64(place.log).u64(place.position))
            }
            Self::Listed => (2, &mut head),
            Self::Data { source, ends_line } => (3, head.u64(source).u8(ends_line.into())),
            Self::Missed { source, len } => (4, head.u64(source).u64(len)),
            Self::Emptied { source } => (5, head.u64(source)),
            Self::Forgotten { name } => (6, head.bytes(name)),
            Self::End => (7, &mut head),
        };
        (kind, head)
    }

    pub fn parse(frame: &'a Frame) -> Result<Self, Malformed> {
        let head = &mut Decoder::new(&frame.head);
        Ok(match frame.kind {
            1 => Self::Begin {
                source: head.u64()?,
                name: head.bytes()?,
                place: Place { log: head.u64()?, position: head.u64()? },
            },
            2 => Self::Listed,
            3 if frame.payload_len <= MAX_DATA => {
                Self::Data { source: head.u64()?, ends_line: head.u8()? != 0 }
            }
            4 => Self::Missed { source: head.u64()?, len: head.u64()? },
            5 => Self::Emptied { source: head.u64()? },
            6 => Self::Forgotten { name: head.bytes()? },
            7 => Self::End,
            _ => return Err(Malformed),
        })
    }
}

/// Matches the names `HOST/PATH` that the globs name, and all below them. A glob that starts with
/// a slash is for every host.
pub fn selection(globs: &[String]) -> Result<GlobSet, String> {
    if globs.len() > MAX_GLOBS || globs.iter().any(|glob| glob.len() > MAX_GLOB) {
        return Err("give at most 256 patterns, of at most 4,096 bytes each".into());
    }
    let mut set = GlobSetBuilder::new();
    for text in globs {
        let host = if text.starts_with('/') { "*" } else { "" };
        for below in ["", "/**"] {
            let glob = format!("{host}{}{below}", text.trim_end_matches('/'));
            let glob = GlobBuilder::new(&glob).literal_separator(true).build();
            set.add(glob.map_err(|error| format!("{text} is not a pattern: {}", error.kind()))?);
        }
    }
    set.build().map_err(|error| format!("the patterns are too intricate: {}", error.kind()))
}
