//! The fields of frame heads and stored records: big-endian numbers and counted bytes.
//!
//! A reader ignores what follows the fields it knows, so a later release can append some.

use std::ops::Deref;

/// Builds a sequence of fields, and dereferences to their bytes.
#[derive(Debug, Default)]
pub struct Encoder(Vec<u8>);

impl Encoder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn u8(&mut self, value: u8) -> &mut Self {
        self.0.push(value);
        self
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.0.extend(value.to_be_bytes());
        self
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.0.extend(value.to_be_bytes());
        self
    }

    /// A `u32` length, then the bytes.
    pub fn bytes(&mut self, value: &[u8]) -> &mut Self {
        self.u32(value.len().try_into().expect("a field is smaller than 4 GiB"));
        self.0.extend(value);
        self
    }

    pub fn into_vec(self) -> Vec<u8> {
        self.0
    }
}

impl Deref for Encoder {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// The bytes ended inside a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// Takes fields off the front of some bytes.
#[derive(Debug)]
pub struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u32()? as usize;
        self.0.split_off(..len).ok_or(Malformed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
        self.0 = rest;
        Ok(*field)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_come_back_and_every_shorter_input_is_malformed() {
        let mut encoder = Encoder::new();
        encoder.u8(1).u32(2).bytes(b"three").u64(4);
        let decode = |bytes| {
            let mut fields = Decoder::new(bytes);
            Ok((fields.u8()?, fields.u32()?, fields.bytes()?, fields.u64()?))
        };
        assert_eq!(decode(&encoder), Ok((1, 2, &b"three"[..], 4)));
        for len in 0..encoder.len() {
            assert_eq!(decode(&encoder[..len]), Err(Malformed));
        }
    }
}
