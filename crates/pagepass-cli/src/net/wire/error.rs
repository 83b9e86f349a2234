//! Why a call on the transport failed.

use std::{fmt, io};

use super::Malformed;
use super::handshake::VERSION;
use crate::base::failure::reason;

#[derive(Debug)]
pub enum Error {
    /// The local file of a payload failed. This one alone leaves the connection usable.
    File(io::Error),
    /// The connection failed or timed out.
    Io(io::Error),
    /// The peer hung up.
    Closed,
    /// The peer ended the connection, for this reason.
    Aborted(String),
    /// The peer's first bytes, which are not those of pagepass.
    NotPagepass(Vec<u8>),
    /// The version of the wire format that the peer speaks.
    OtherVersion(u16),
    OtherJob,
    /// Bare lines were sent, and the peer answered as pagepass.
    NotRaw,
    TlsRequired,
    WrongToken,
    /// The peer broke the format or one of its limits.
    Malformed,
}

impl Error {
    /// Whether connecting again would fail in the same way until somebody changes something.
    pub fn is_permanent(&self) -> bool {
        !matches!(self, Self::File(_) | Self::Io(_) | Self::Closed | Self::Aborted(_))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(error) | Self::Io(error) => f.write_str(&reason(error)),
            Self::Closed => f.write_str("the peer closed the connection"),
            Self::Aborted(reason) => write!(f, "the peer says: {reason}"),
            Self::NotPagepass(bytes) => {
                write!(f, "the peer is not pagepass: it sent \"{}\"", bytes.escape_ascii())
            }
            Self::OtherVersion(version) => write!(
                f,
                "the peer speaks version {version} of the wire format and this end version \
                 {VERSION} (install the same release of pagepass on both)"
            ),
            Self::OtherJob => {
                f.write_str("the peer runs another pagepass command (check the address)")
            }
            Self::NotRaw => f.write_str(
                "the peer is pagepass, which takes no bare lines (leave out --raw and --format)",
            ),
            Self::TlsRequired => f.write_str("the receiver takes only TLS (leave out --plain)"),
            Self::WrongToken => {
                f.write_str("wrong token (give both ends a token file with the same token)")
            }
            Self::Malformed => f.write_str("the peer sent something that breaks the wire format"),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

impl From<Malformed> for Error {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}
