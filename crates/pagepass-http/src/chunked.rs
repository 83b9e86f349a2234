//! The chunked transfer coding (RFC 9112, 7.1).
//!
//! The decoder sees only the framing. It says how much data comes next and the caller moves it,
//! so the data can be spliced without passing through here.

use std::io::Write;

use crate::http1::{MAX_HEAD, Refusal, bad};

/// The most bytes in a chunk's size line, extensions included.
const MAX_LINE: usize = 4096;

/// Where a chunked body stands. Input may be cut anywhere; nothing is buffered.
#[derive(Debug, Default)]
pub struct Decoder {
    state: State,
    size: u64,
    /// Bytes of the current size line, or of all trailers.
    seen: usize,
    is_lenient: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    FirstDigit,
    Digits,
    AfterDigits,
    Extension,
    SizeLf,
    DataCr,
    DataLf,
    TrailerStart,
    Trailer,
    TrailerLf,
    LastLf,
}

/// What comes after the framing that was consumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// More framing.
    NeedMore,
    /// This many bytes of data. Take them all before decoding again.
    Data(u64),
    /// Nothing: the body has ended.
    End,
}

impl Decoder {
    /// A decoder that also takes what some servers send: blanks after a size, and a bare LF as the
    /// end of a line. Never use it for a request, which another reader may have framed differently.
    pub fn for_response() -> Self {
        Self { is_lenient: true, ..Self::default() }
    }

    /// Whether the last chunk has been consumed, so that only trailers are left.
    pub(crate) fn is_in_trailers(&self) -> bool {
        use State::*;
        matches!(self.state, TrailerStart | Trailer | TrailerLf | LastLf)
    }

    /// Consumes framing from the front of `input`. By default, lines must end in CRLF: a bare LF is
    /// what request smuggling is made of.
    pub fn decode(&mut self, input: &mut &[u8]) -> Result<Next, Refusal> {
        use State::*;
        while let Some(&byte) = input.split_off_first() {
            self.seen += 1;
            if self.seen > if self.is_in_trailers() { MAX_HEAD } else { MAX_LINE } {
                return Err(bad("a chunk's size line is over 4 KiB, or the trailers over 32 KiB"));
            }
            let is_text = byte == b'\t' || !byte.is_ascii_control();
            if self.is_lenient && byte == b'\n' {
                self.state = match self.state {
                    Digits | AfterDigits | Extension => SizeLf,
                    DataCr => DataLf,
                    TrailerStart => LastLf,
                    Trailer => TrailerLf,
                    state => state,
                };
            }
            self.state = match (self.state, byte, char::from(byte).to_digit(16)) {
                (FirstDigit | Digits, _, Some(digit)) if self.size >> 59 == 0 => {
                    self.size = self.size << 4 | u64::from(digit);
                    Digits
                }
                (Digits | AfterDigits, b' ' | b'\t', _) => AfterDigits,
                (Digits | AfterDigits, b';', _) => Extension,
                (Digits | Extension, b'\r', _) => SizeLf,
                (AfterDigits, b'\r', _) if self.is_lenient => SizeLf,
                (Extension, ..) if is_text => Extension,
                (SizeLf, b'\n', _) if self.size == 0 => TrailerStart,
                (SizeLf, b'\n', _) => {
                    let size = self.size;
                    *self = Self { state: DataCr, size: 0, seen: 0, ..*self };
                    return Ok(Next::Data(size));
                }
                (DataCr, b'\r', _) => DataLf,
                (DataLf, b'\n', _) => FirstDigit,
                (TrailerStart, b'\r', _) => LastLf,
                (Trailer, b'\r', _) => TrailerLf,
                (TrailerStart | Trailer, ..) if is_text => Trailer,
                (TrailerLf, b'\n', _) => TrailerStart,
                (LastLf, b'\n', _) => return Ok(Next::End),
                _ => return Err(bad("the chunked body is malformed")),
            };
        }
        Ok(Next::NeedMore)
    }
}

/// Writes the framing around data that the caller moves, perhaps in several steps.
#[derive(Debug, Default)]
pub struct Encoder {
    /// Data that a size line has promised.
    open: u64,
}

impl Encoder {
    /// Opens a chunk for `len` bytes, unless one is open. Returns how many of them may follow.
    pub fn open(&mut self, len: u64, out: &mut Vec<u8>) -> u64 {
        if self.open == 0 && len > 0 {
            self.open = len;
            // Writing to a vector cannot fail.
            let _ = write!(out, "{len:x}\r\n");
        }
        len.min(self.open)
    }

    /// Counts data as moved, and closes the chunk if that was all of it.
    pub fn advance(&mut self, len: u64, out: &mut Vec<u8>) {
        self.open -= len;
        if self.open == 0 && len > 0 {
            out.extend_from_slice(b"\r\n");
        }
    }

    /// Ends the body. `trailers` are whole lines, or nothing.
    pub fn finish(&self, trailers: &[u8], out: &mut Vec<u8>) {
        for part in [b"0\r\n", trailers, b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
}
