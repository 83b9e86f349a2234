//! Where an HTTP/1 body ends, for a reader that may leave its data in the socket.

use crate::chunked::{Decoder, Next};
use crate::grammar::is_token;
use crate::http1::Refusal;
use crate::{field, hop};

/// Follows one body. Input may be cut anywhere.
#[derive(Debug)]
pub struct Reader {
    /// Data before the end, or before the next chunk's framing.
    span: u64,
    rest: Rest,
    /// As they came.
    trailers: Vec<u8>,
}

/// What follows the span.
#[derive(Debug)]
enum Rest {
    Nothing,
    Chunks(Decoder),
    UntilClose,
}

impl Reader {
    /// A body of `len` bytes.
    pub fn of_length(len: u64) -> Self {
        Self { span: len, rest: Rest::Nothing, trailers: Vec::new() }
    }

    /// A chunked body, whose framing must be exact.
    pub fn chunked() -> Self {
        Self { rest: Rest::Chunks(Decoder::default()), ..Self::of_length(0) }
    }

    /// A body that only the end of the connection ends.
    pub fn until_close() -> Self {
        Self { rest: Rest::UntilClose, ..Self::of_length(u64::MAX) }
    }

    /// Whether the whole body has been consumed.
    pub fn is_whole(&self) -> bool {
        self.span == 0 && matches!(self.rest, Rest::Nothing)
    }

    /// Whether the end of the connection would end the body, and not cut it.
    pub fn ends_with_close(&self) -> bool {
        matches!(self.rest, Rest::UntilClose)
    }

    /// How many of the next bytes are data.
    pub fn span(&self) -> u64 {
        self.span
    }

    /// The data still to come, if that is known.
    pub fn remaining(&self) -> Option<u64> {
        matches!(self.rest, Rest::Nothing).then_some(self.span)
    }

    /// Counts `len` bytes of the [span](Self::span) that the caller has moved by itself.
    pub fn skip(&mut self, len: u64) {
        self.span -= len;
    }

    /// Consumes framing, and returns the data behind it: empty at the end of `input` or the body.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<&'a [u8], Refusal> {
        // A byte at a time, to see where the trailers begin. Framing is short.
        while let (0, Rest::Chunks(decoder)) = (self.span, &mut self.rest)
            && let Some(&byte) = input.split_off_first()
        {
            if decoder.is_in_trailers() {
                self.trailers.push(byte);
            }
            match decoder.decode(&mut &[byte][..])? {
                Next::NeedMore => {}
                Next::Data(len) => self.span = len,
                Next::End => self.rest = Rest::Nothing,
            }
        }
        let data;
        (data, *input) = input.split_at(self.span.min(input.len() as u64) as usize);
        self.span -= data.len() as u64;
        Ok(data)
    }

    /// Appends the trailers that may be passed on, as lines.
    pub fn push_trailers(&self, out: &mut Vec<u8>) {
        for (name, value) in field::lines(&self.trailers) {
            if is_token(name) && hop::is_end_to_end(name) {
                field::push_bytes(out, name, value);
            }
        }
    }
}
