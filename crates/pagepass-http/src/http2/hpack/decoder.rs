//! Decoding of header blocks (RFC 7541, sections 5 and 6).

use super::table::Table;
use super::{FIELD_OVERHEAD, TABLE_SIZE, huffman};

/// One connection's decoder. Every block that the client sends must pass through it, in order.
#[derive(Debug, Default)]
pub struct Decoder {
    table: Table,
}

/// Why a block cannot be decoded. The decoder is then out of step, so the connection must end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecodeError {
    /// The block ends inside a field.
    Truncated,
    /// An integer is longer than five bytes.
    IntegerTooLarge,
    /// An index names no entry.
    UnknownIndex,
    /// A Huffman string is badly padded, or holds the end-of-string symbol.
    BadHuffman,
    /// A table size update exceeds [`TABLE_SIZE`], or follows a field.
    BadSizeUpdate,
    /// The fields exceed the limit given to [`Decoder::decode`].
    TooLarge,
}

/// The fields of one block. Reused from block to block, it stops allocating.
#[derive(Debug, Default)]
pub struct FieldList {
    bytes: Vec<u8>,
    /// Where each field's name starts, its value starts, and its value ends.
    bounds: Vec<[usize; 3]>,
}

impl FieldList {
    /// The names and values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], &[u8])> {
        (0..self.bounds.len()).map(|index| self.get(index))
    }

    /// The size of the list as `SETTINGS_MAX_HEADER_LIST_SIZE` counts it.
    pub fn size(&self) -> usize {
        self.bytes.len() + self.bounds.len() * FIELD_OVERHEAD
    }

    pub(in crate::http2) fn get(&self, index: usize) -> (&[u8], &[u8]) {
        let [name, value, end] = self.bounds[index];
        (&self.bytes[name..value], &self.bytes[value..end])
    }
}

impl Decoder {
    /// Replaces `fields` with those of `block`.
    ///
    /// One byte can stand for a field of 4 KiB, so decoding gives up as soon as
    /// [`FieldList::size`] passes `limit`.
    pub fn decode(
        &mut self,
        mut block: &[u8],
        limit: usize,
        fields: &mut FieldList,
    ) -> Result<(), DecodeError> {
        fields.bytes.clear();
        fields.bounds.clear();
        while let Some(0x20..0x40) = block.first() {
            match integer(&mut block, 5)? {
                size @ ..=TABLE_SIZE => self.table.resize(size),
                _ => return Err(DecodeError::BadSizeUpdate),
            }
        }
        while let Some(&first) = block.first() {
            let start = fields.bytes.len();
            let value_start = match first {
                0x80.. => self.indexed(&mut block, &mut fields.bytes)?,
                0x40.. => {
                    let value_start = self.literal(&mut block, 6, &mut fields.bytes)?;
                    let (name, value) = fields.bytes[start..].split_at(value_start - start);
                    self.table.insert(name, value);
                    value_start
                }
                0x20.. => return Err(DecodeError::BadSizeUpdate),
                _ => self.literal(&mut block, 4, &mut fields.bytes)?,
            };
            fields.bounds.push([start, value_start, fields.bytes.len()]);
            if fields.size() > limit {
                return Err(DecodeError::TooLarge);
            }
        }
        Ok(())
    }

    /// Appends a name and a value from the table, and returns where the value starts.
    fn indexed(&self, block: &mut &[u8], out: &mut Vec<u8>) -> Result<usize, DecodeError> {
        let (name, value) = self.table.get(integer(block, 7)?).ok_or(DecodeError::UnknownIndex)?;
        out.extend_from_slice(name);
        out.extend_from_slice(value);
        Ok(out.len() - value.len())
    }

    /// Appends a name and a spelled-out value, and returns where the value starts.
    fn literal(
        &self,
        block: &mut &[u8],
        prefix_bits: u32,
        out: &mut Vec<u8>,
    ) -> Result<usize, DecodeError> {
        match integer(block, prefix_bits)? {
            0 => string(block, out)?,
            index => {
                out.extend_from_slice(self.table.get(index).ok_or(DecodeError::UnknownIndex)?.0);
            }
        }
        let value_start = out.len();
        string(block, out)?;
        Ok(value_start)
    }
}

fn integer(block: &mut &[u8], prefix_bits: u32) -> Result<usize, DecodeError> {
    let mut next = || block.split_off_first().map(|&byte| usize::from(byte));
    let mask = (1 << prefix_bits) - 1;
    let mut value = next().ok_or(DecodeError::Truncated)? & mask;
    if value < mask {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next().ok_or(DecodeError::Truncated)?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(DecodeError::IntegerTooLarge)
}

fn string(block: &mut &[u8], out: &mut Vec<u8>) -> Result<(), DecodeError> {
    let is_huffman = block.first().is_some_and(|first| first & 0x80 != 0);
    let len = integer(block, 7)?;
    let text = block.split_off(..len).ok_or(DecodeError::Truncated)?;
    if is_huffman {
        return huffman::decode(text, out).ok_or(DecodeError::BadHuffman);
    }
    out.extend_from_slice(text);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(decoder: &mut Decoder, block: &[u8]) -> Result<String, DecodeError> {
        let mut fields = FieldList::default();
        decoder.decode(block, 10_000, &mut fields)?;
        let lines = fields.iter().map(|(name, value)| [name, b"=", value, b" "].concat());
        Ok(String::from_utf8(lines.flatten().collect()).unwrap())
    }

    #[test]
    fn decodes_the_requests_of_appendix_c4() {
        let blocks: [&[u8]; 3] = [
            b"\x82\x86\x84\x41\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff",
            b"\x82\x86\x84\xbe\x58\x86\xa8\xeb\x10\x64\x9c\xbf",
            b"\x82\x87\x85\xbf\x40\x88\x25\xa8\x49\xe9\x5b\xa9\x7d\x7f\
              \x89\x25\xa8\x49\xe9\x5b\xb8\xe8\xb4\xbf",
        ];
        let mut decoder = Decoder::default();
        assert_eq!(
            blocks.map(|block| decode(&mut decoder, block).unwrap()),
            [
                ":method=GET :scheme=http :path=/ :authority=www.example.com ",
                ":method=GET :scheme=http :path=/ :authority=www.example.com \
                 cache-control=no-cache ",
                ":method=GET :scheme=https :path=/index.html :authority=www.example.com \
                 custom-key=custom-value ",
            ]
        );
    }

    #[test]
    fn a_field_may_take_its_name_from_the_entry_that_it_evicts() {
        let mut decoder = Decoder::default();
        // A table of 40 bytes holds one short field.
        let block = b"\x3f\x09\x40\x01k\x01a\x7e\x01b\xbe";
        assert_eq!(decode(&mut decoder, block).unwrap(), "k=a k=b k=b ");
        assert_eq!(decode(&mut decoder, b"\xbf"), Err(DecodeError::UnknownIndex));
    }

    #[test]
    fn a_field_larger_than_the_table_empties_it() {
        let mut decoder = Decoder::default();
        decode(&mut decoder, b"\x3f\x09\x40\x01k\x01a\x7e\x0812345678").unwrap();
        assert_eq!(decode(&mut decoder, b"\xbe"), Err(DecodeError::UnknownIndex));
    }

    #[test]
    fn each_fault_is_named() {
        let bomb = [b"\x40\x01k\x01v".as_slice(), &[0xbe; 300]].concat();
        for (block, error) in [
            (b"\x40".as_slice(), DecodeError::Truncated),
            (b"\x04\x05/a", DecodeError::Truncated),
            (b"\x80", DecodeError::UnknownIndex),
            (b"\xff\xff\xff\xff\xff\x01", DecodeError::IntegerTooLarge),
            (b"\x04\x81\x00", DecodeError::BadHuffman),
            (b"\x3f\xe2\x1f", DecodeError::BadSizeUpdate),
            (b"\x82\x20", DecodeError::BadSizeUpdate),
            (&bomb, DecodeError::TooLarge),
        ] {
            assert_eq!(decode(&mut Decoder::default(), block), Err(error), "{block:x?}");
        }
    }
}
