//! What a connection says before its payload: a PROXY protocol header, or a TLS ClientHello.
//!
//! Each parser takes all the bytes received so far and returns `Ok(None)` while it needs more. It
//! refuses wrong bytes as soon as it sees them, and never needs more than its stated maximum.

pub mod hello;
pub mod proxy;

/// Reads big-endian fields from the front of a slice; `None` means that it ran out.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// A field that starts with its length in `width` bytes.
    fn field(&mut self, width: usize) -> Option<Self> {
        let len = self.number(width)?;
        self.take(len).map(Self)
    }
}

/// Whether `input` is, or may still become, something that starts with `prefix`.
fn may_start_with(input: &[u8], prefix: &[u8]) -> bool {
    input.iter().zip(prefix).all(|(a, b)| a == b)
}
