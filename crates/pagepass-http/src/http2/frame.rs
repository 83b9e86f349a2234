//! The frames of RFC 9113, section 6, and `PRIORITY_UPDATE` of RFC 9218.
//!
//! Parsing checks everything that one frame alone can show. What depends on earlier frames is the
//! connection's job.

use super::{ErrorCode, StreamId, Violation};

/// The length of the header that precedes every payload.
pub const HEADER_LEN: usize = 9;

/// The largest payload that we accept, and that a client accepts unless it announces more.
pub const DEFAULT_MAX_PAYLOAD: usize = 16_384;

pub(super) mod kind {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const PRIORITY: u8 = 2;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PUSH_PROMISE: u8 = 5;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
    pub const CONTINUATION: u8 = 9;
    pub const PRIORITY_UPDATE: u8 = 0x10;
}

pub(super) mod flag {
    pub const ACK: u8 = 0x1;
    pub const END_STREAM: u8 = 0x1;
    pub const END_HEADERS: u8 = 0x4;
    pub const PADDED: u8 = 0x8;
    pub const PRIORITY: u8 = 0x20;
}

pub(super) mod setting {
    pub const HEADER_TABLE_SIZE: u16 = 1;
    pub const ENABLE_PUSH: u16 = 2;
    pub const MAX_CONCURRENT_STREAMS: u16 = 3;
    pub const INITIAL_WINDOW_SIZE: u16 = 4;
    pub const MAX_FRAME_SIZE: u16 = 5;
    pub const MAX_HEADER_LIST_SIZE: u16 = 6;
    pub const NO_RFC7540_PRIORITIES: u16 = 9;
}

/// A frame from the peer, without its padding.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Data(Data<'a>),
    Headers {
        start: BlockStart,
        fragment: &'a [u8],
        end_headers: bool,
    },
    Continuation {
        stream: StreamId,
        fragment: &'a [u8],
        end_headers: bool,
    },
    Reset {
        stream: StreamId,
        code: u32,
    },
    GoAway {
        last: StreamId,
    },
    Settings {
        entries: &'a [[u8; 6]],
    },
    SettingsAck,
    Ping {
        payload: [u8; 8],
        is_ack: bool,
    },
    WindowUpdate {
        stream: StreamId,
        increment: u32,
    },
    PriorityUpdate {
        stream: StreamId,
        field: &'a [u8],
    },
    /// Well formed, and of no consequence to us: `PRIORITY` and unknown kinds.
    Ignored,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Data<'a> {
    pub stream: StreamId,
    pub bytes: &'a [u8],
    /// What flow control counts: the padding too.
    pub padded_len: u32,
    pub end_stream: bool,
}

/// What a `HEADERS` frame says about the block that it opens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct BlockStart {
    pub stream: StreamId,
    pub end_stream: bool,
    pub depends_on_itself: bool,
}

impl<'a> Frame<'a> {
    /// Takes one frame off the front of `input`, if all of it is there.
    pub(super) fn take(input: &mut &'a [u8]) -> Result<Option<Self>, Violation> {
        let Some((&[l0, l1, l2, kind, flags, stream @ ..], rest)) =
            input.split_first_chunk::<HEADER_LEN>()
        else {
            return Ok(None);
        };
        let len = u32::from_be_bytes([0, l0, l1, l2]) as usize;
        if len > DEFAULT_MAX_PAYLOAD {
            return Err(Violation::FrameTooLarge);
        }
        let Some((payload, rest)) = rest.split_at_checked(len) else { return Ok(None) };
        *input = rest;
        Self::parse(kind, flags, u31(stream), payload).map(Some)
    }

    fn parse(kind: u8, flags: u8, stream: StreamId, payload: &'a [u8]) -> Result<Self, Violation> {
        use kind::*;
        match (kind, stream) {
            (DATA | HEADERS | PRIORITY | RST_STREAM | CONTINUATION, 0)
            | (SETTINGS | PING | GOAWAY | PRIORITY_UPDATE, 1..) => {
                return Err(Violation::WrongStream);
            }
            _ => {}
        }
        let has = |flag| flags & flag != 0;
        let (end_stream, end_headers) = (has(flag::END_STREAM), has(flag::END_HEADERS));
        Ok(match kind {
            DATA => {
                let (bytes, padded_len) = (unpadded(flags, payload, 0)?, payload.len() as u32);
                Self::Data(Data { stream, bytes, padded_len, end_stream })
            }
            HEADERS => {
                let priority_len = if has(flag::PRIORITY) { 5 } else { 0 };
                let (priority, fragment) =
                    unpadded(flags, payload, priority_len)?.split_at(priority_len);
                let depends_on_itself = priority.first_chunk().is_some_and(|&on| u31(on) == stream);
                let start = BlockStart { stream, end_stream, depends_on_itself };
                Self::Headers { start, fragment, end_headers }
            }
            CONTINUATION => Self::Continuation { stream, fragment: payload, end_headers },
            PRIORITY => match exactly::<5>(payload)? {
                [on @ .., _weight] if u31(on) == stream => return Err(Violation::WrongStream),
                _ => Self::Ignored,
            },
            RST_STREAM => Self::Reset { stream, code: u32::from_be_bytes(exactly(payload)?) },
            SETTINGS if has(flag::ACK) => exactly::<0>(payload).map(|_| Self::SettingsAck)?,
            SETTINGS => match payload.as_chunks() {
                (entries, []) => Self::Settings { entries },
                _ => return Err(Violation::WrongLength),
            },
            PUSH_PROMISE => return Err(Violation::PushFromClient),
            PING => Self::Ping { payload: exactly(payload)?, is_ack: has(flag::ACK) },
            GOAWAY => match *payload {
                [a, b, c, d, _, _, _, _, ..] => Self::GoAway { last: u31([a, b, c, d]) },
                _ => return Err(Violation::WrongLength),
            },
            WINDOW_UPDATE => Self::WindowUpdate { stream, increment: u31(exactly(payload)?) },
            PRIORITY_UPDATE => {
                let (&stream, field) = payload.split_first_chunk().ok_or(Violation::WrongLength)?;
                Self::PriorityUpdate { stream: u31(stream), field }
            }
            _ => Self::Ignored,
        })
    }
}

fn u31(bytes: [u8; 4]) -> u32 {
    u32::from_be_bytes(bytes) & !(1 << 31)
}

fn exactly<const N: usize>(payload: &[u8]) -> Result<[u8; N], Violation> {
    payload.try_into().map_err(|_| Violation::WrongLength)
}

/// The payload without its padding, of which at least `min_len` bytes must be left.
fn unpadded(flags: u8, mut payload: &[u8], min_len: usize) -> Result<&[u8], Violation> {
    let mut padding = 0;
    if flags & flag::PADDED != 0 {
        padding = usize::from(*payload.split_off_first().ok_or(Violation::WrongLength)?);
    }
    match payload.len().checked_sub(min_len) {
        None => Err(Violation::WrongLength),
        Some(room) if padding > room => Err(Violation::TooMuchPadding),
        Some(_) => Ok(&payload[..payload.len() - padding]),
    }
}

pub(super) fn header(kind: u8, flags: u8, stream: StreamId, len: usize) -> [u8; HEADER_LEN] {
    let ([_, l0, l1, l2], [s0, s1, s2, s3]) = ((len as u32).to_be_bytes(), stream.to_be_bytes());
    [l0, l1, l2, kind, flags, s0, s1, s2, s3]
}

pub(super) fn write(kind: u8, flags: u8, stream: StreamId, payload: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&header(kind, flags, stream, payload.len()));
    out.extend_from_slice(payload);
}

pub(super) fn write_settings(entries: &[(u16, usize)], out: &mut Vec<u8>) {
    out.extend_from_slice(&header(kind::SETTINGS, 0, 0, entries.len() * 6));
    for &(id, value) in entries {
        out.extend_from_slice(&id.to_be_bytes());
        out.extend_from_slice(&(value as u32).to_be_bytes());
    }
}

pub(super) fn write_reset(stream: StreamId, code: ErrorCode, out: &mut Vec<u8>) {
    write(kind::RST_STREAM, 0, stream, &(code as u32).to_be_bytes(), out);
}

pub(super) fn write_window_update(stream: StreamId, increment: u32, out: &mut Vec<u8>) {
    write(kind::WINDOW_UPDATE, 0, stream, &increment.to_be_bytes(), out);
}

pub(super) fn write_goaway(last: StreamId, code: ErrorCode, reason: &str, out: &mut Vec<u8>) {
    out.extend_from_slice(&header(kind::GOAWAY, 0, 0, 8 + reason.len()));
    out.extend_from_slice(&last.to_be_bytes());
    out.extend_from_slice(&(code as u32).to_be_bytes());
    out.extend_from_slice(reason.as_bytes());
}
