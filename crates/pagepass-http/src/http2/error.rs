//! What ends a stream or a connection.

use std::fmt;

use super::hpack::DecodeError;

/// The error codes of RFC 9113, section 7, that this server sends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the RFC's names")]
pub enum ErrorCode {
    NoError = 0,
    Protocol = 1,
    Internal = 2,
    FlowControl = 3,
    StreamClosed = 5,
    FrameSize = 6,
    RefusedStream = 7,
    Cancel = 8,
    Compression = 9,
    EnhanceYourCalm = 11,
}

/// Something that a client did which ends its connection. The client reads the `Display` text in
/// the `GOAWAY` frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is spelled out in `describe`")]
pub enum Violation {
    BadPreface,
    FrameTooLarge,
    WrongLength,
    WrongStream,
    TooMuchPadding,
    PushFromClient,
    BadSetting,
    IdleStream,
    StreamOutOfOrder,
    StreamReused,
    InterruptedBlock,
    StrayContinuation,
    ZeroIncrement,
    WindowOverflow,
    WindowExceeded,
    Hpack(DecodeError),
    BlockTooLarge,
    TooManyContinuations,
    TooManyResets,
    TooManyPings,
    TooManySettings,
    TooManyEmptyFrames,
}

impl Violation {
    /// The code that the `GOAWAY` frame carries.
    pub fn code(self) -> ErrorCode {
        self.describe().0
    }

    pub(super) fn describe(self) -> (ErrorCode, &'static str) {
        use ErrorCode::*;
        match self {
            Self::BadPreface => {
                (Protocol, "the connection must open with the preface and SETTINGS")
            }
            Self::FrameTooLarge => (FrameSize, "a frame exceeds SETTINGS_MAX_FRAME_SIZE"),
            Self::WrongLength => (FrameSize, "a frame has the wrong length for its type"),
            Self::WrongStream => (Protocol, "a frame names a stream that its type does not allow"),
            Self::TooMuchPadding => (Protocol, "padding is longer than its frame"),
            Self::PushFromClient => (Protocol, "PUSH_PROMISE is not allowed"),
            Self::BadSetting => (Protocol, "a setting is out of range"),
            Self::IdleStream => (Protocol, "a frame names a stream that was never opened"),
            Self::StreamOutOfOrder => (Protocol, "new streams must have odd, rising numbers"),
            Self::StreamReused => (StreamClosed, "HEADERS on a closed stream"),
            Self::InterruptedBlock => (Protocol, "a header block lacks its CONTINUATION"),
            Self::StrayContinuation => (Protocol, "CONTINUATION outside a header block"),
            Self::ZeroIncrement => (Protocol, "a WINDOW_UPDATE of zero"),
            Self::WindowOverflow => (FlowControl, "a window would exceed 2^31-1"),
            Self::WindowExceeded => (FlowControl, "DATA exceeds the connection's window"),
            Self::BlockTooLarge | Self::Hpack(DecodeError::TooLarge) => {
                (EnhanceYourCalm, "header fields far exceed SETTINGS_MAX_HEADER_LIST_SIZE")
            }
            Self::Hpack(_) => (Compression, "a header block is not valid HPACK"),
            Self::TooManyContinuations => (EnhanceYourCalm, "too many CONTINUATION frames"),
            Self::TooManyResets => (EnhanceYourCalm, "too many streams were reset"),
            Self::TooManyPings => (EnhanceYourCalm, "too many PING frames"),
            Self::TooManySettings => (EnhanceYourCalm, "too many SETTINGS"),
            Self::TooManyEmptyFrames => (EnhanceYourCalm, "too many frames that carry nothing"),
        }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe().1)
    }
}

impl std::error::Error for Violation {}
