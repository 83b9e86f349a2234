//! The frames that `follow` and `collect` exchange.

use super::{Decoder, Encoder, Error, Frame, Malformed, Writer};

/// The largest payload of a [`Request::Chunk`], which the collector holds in memory.
/// Under TLS, this costs the sender 12% less than 256 KiB.
pub const MAX_CHUNK: u64 = 1 << 20;
/// The largest payload of a [`Request::Offer`], which the collector holds in a spool file.
pub const MAX_OFFER: u64 = 16 << 20;
/// The most sources in one [`Request::Open`], and the largest list either way.
pub const MAX_OPEN: usize = 256;
pub const MAX_LIST: u64 = 16 << 20;
pub const MAX_CURSOR: usize = 32 << 10;

/// From the follower. A cursor is the follower's note of how far a source has got: the collector
/// stores it atomically with the bytes, and never looks into it.
#[derive(Debug, PartialEq, Eq)]
pub enum Request<'a> {
    Hello {
        follower: u64,
        host: &'a [u8],
    },
    /// The payload lists a number and a path for each source.
    Open,
    /// The payload is the source's next bytes, which the follower has checked.
    Chunk {
        source: u64,
        cursor: &'a [u8],
    },
    /// The payload may be the source's next bytes. It replaces any earlier offer.
    Offer {
        source: u64,
    },
    /// The source stood still while the offer was on its way.
    Commit {
        cursor: &'a [u8],
    },
    Gap {
        source: u64,
        len: u64,
        cursor: &'a [u8],
    },
    Close {
        source: u64,
    },
    /// Asks for a [`Reply::Synced`] now.
    Sync,
}

impl<'a> Request<'a> {
    pub fn send(&self, writer: &mut Writer, payload: &[u8]) -> Result<(), Error> {
        let (kind, head) = self.encode();
        writer.send(kind, &head, payload)
    }

    pub fn encode(&self) -> (u8, Encoder) {
        let mut head = Encoder::new();
        let (kind, _) = match *self {
            Self::Hello { follower, host } => (1, head.u64(follower).bytes(host)),
            Self::Open => (2, &mut head),
            Self::Chunk { source, cursor } => (3, head.u64(source).bytes(cursor)),
            Self::Offer { source } => (4, head.u64(source)),
            Self::Commit { cursor } => (5, head.bytes(cursor)),
            Self::Gap { source, len, cursor } => (6, head.u64(source).u64(len).bytes(cursor)),
            Self::Close { source } => (7, head.u64(source)),
            Self::Sync => (8, &mut head),
        };
        (kind, head)
    }

    pub fn parse(frame: &'a Frame) -> Result<Self, Malformed> {
        let head = &mut Decoder::new(&frame.head);
        let cursor = |head: &mut Decoder<'a>| {
            Some(head.bytes()?).filter(|cursor| cursor.len() <= MAX_CURSOR).ok_or(Malformed)
        };
        Ok(match frame.kind {
            1 => Self::Hello { follower: head.u64()?, host: head.bytes()? },
            2 => Self::Open,
            3 => Self::Chunk { source: head.u64()?, cursor: cursor(head)? },
            4 if frame.payload_len <= MAX_OFFER => Self::Offer { source: head.u64()? },
            5 => Self::Commit { cursor: cursor(head)? },
            6 => Self::Gap { source: head.u64()?, len: head.u64()?, cursor: cursor(head)? },
            7 => Self::Close { source: head.u64()? },
            8 => Self::Sync,
            _ => return Err(Malformed),
        })
    }
}

/// From the collector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// Files are rotated between chunks, so a chunk should be no larger than `file_size`.
    Welcome { file_size: u64 },
    /// The payload lists, for each source asked for, 1 and its cursor, or 0 and the reason why not.
    Opened,
    /// The offer has been copied out of the socket: the source can no longer change it.
    Held,
    /// This many of the connection's chunks, commits and gaps are on the disk.
    Synced { count: u64 },
}

impl Reply {
    pub fn send(self, writer: &mut Writer, payload: &[u8]) -> Result<(), Error> {
        let mut head = Encoder::new();
        let (kind, head) = match self {
            Self::Welcome { file_size } => (1, head.u64(file_size)),
            Self::Opened => (2, &mut head),
            Self::Held => (3, &mut head),
            Self::Synced { count } => (4, head.u64(count)),
        };
        writer.send(kind, head, payload)?;
        writer.flush()
    }

    pub fn parse(frame: &Frame) -> Result<Self, Malformed> {
        let head = &mut Decoder::new(&frame.head);
        Ok(match frame.kind {
            1 => Self::Welcome { file_size: head.u64()? },
            2 => Self::Opened,
            3 => Self::Held,
            4 => Self::Synced { count: head.u64()? },
            _ => return Err(Malformed),
        })
    }
}

/// A host becomes a directory's name, and names that start with a dot are the collector's own.
pub fn check_host(host: &[u8]) -> Result<&str, String> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-@:+".contains(byte);
    let is_name = (1..=253).contains(&host.len()) && host[0] != b'.' && host.iter().all(is_plain);
    str::from_utf8(host).ok().filter(|_| is_name).ok_or_else(|| {
        let shown = host[..host.len().min(80)].escape_ascii();
        format!(
            "\"{shown}\" cannot name a host (give --host up to 253 letters, digits and ._-@:+, \
             with no dot first)"
        )
    })
}
