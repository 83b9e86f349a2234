//! The file that describes one object, and holds its body if that is small.
//!
//! It ends with a checksum, so one that a power cut has torn is only a miss and none needs a sync.
//! Numbers are little-endian.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

/// With the format's version.
const MAGIC: &[u8; 8] = b"ppstore1";

/// What is known of a response, apart from its body.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    /// The text that its key was hashed from.
    pub name: Vec<u8>,
    /// The digest of the request's fields that `Vary` names.
    pub selector: [u8; 32],
    pub status: u16,
    /// When its age was 0.
    pub birth: u64,
    /// The number of the last purge before it was asked for.
    pub era: u64,
    /// Without `Age`, and with a `Date`.
    pub lines: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub enum Place<'a> {
    Inline(&'a [u8]),
    /// In the body file `id`, of which these ranges have been synced.
    File {
        id: u32,
        size: u64,
        ranges: Vec<Range<u64>>,
    },
}

pub fn encode(meta: &Meta, place: &Place<'_>) -> Vec<u8> {
    let (id, size, rest) = match place {
        Place::Inline(bytes) => (0, bytes.len() as u64, bytes.to_vec()),
        Place::File { id, size, ranges } => {
            let ends = ranges.iter().flat_map(|range| [range.start, range.end]);
            (*id, *size, ends.flat_map(u64::to_le_bytes).collect())
        }
    };
    let (name, lines) = (meta.name.len() as u64, meta.lines.len() as u64);
    let numbers = [meta.status.into(), meta.birth, meta.era, id.into(), size, name, lines];
    let numbers = numbers.map(u64::to_le_bytes).concat();
    let mut bytes = [&MAGIC[..], &numbers, &meta.selector, &meta.name, &meta.lines, &rest].concat();
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}

/// `None` unless it is whole and makes sense.
pub fn decode(bytes: &[u8]) -> Option<(Meta, Place<'_>)> {
    let (bytes, sum) = bytes.split_last_chunk()?;
    let mut rest = bytes.strip_prefix(MAGIC).filter(|_| xxh3_64(bytes).to_le_bytes() == *sum)?;
    let mut numbers = [0; 7];
    numbers.iter_mut().try_for_each(|number| take_number(&mut rest).map(|it| *number = it))?;
    let [status, birth, era, id, size, name, lines] = numbers;
    let selector = rest.split_off(..32)?.try_into().ok()?;
    let name = rest.split_off(..usize::try_from(name).ok()?)?.to_vec();
    let lines = rest.split_off(..usize::try_from(lines).ok()?)?.to_vec();
    let meta = Meta { name, selector, status: status.try_into().ok()?, birth, era, lines };
    if id == 0 {
        return (rest.len() as u64 == size).then_some((meta, Place::Inline(rest)));
    }
    let mut ranges: Vec<Range<u64>> = Vec::new();
    while !rest.is_empty() {
        let range = take_number(&mut rest)?..take_number(&mut rest)?;
        let follows = ranges.last().is_none_or(|last| last.end < range.start);
        ranges.push(Some(range).filter(|it| follows && !it.is_empty() && it.end <= size)?);
    }
    Some((meta, Place::File { id: id.try_into().ok()?, size, ranges }))
}

fn take_number(rest: &mut &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?))
}

/// The fuzz target: whatever decodes once it has a good checksum encodes to the same bytes.
#[cfg_attr(not(test), allow(dead_code, reason = "fuzz/ includes this file"))]
pub fn check(input: &[u8]) -> bool {
    let sealed = [input, &xxh3_64(input).to_le_bytes()].concat();
    decode(&sealed).map(|(meta, place)| assert_eq!(encode(&meta, &place), sealed)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_comes_back_whole_or_not_at_all() {
        let (name, lines) = (b"/\n/a\nhttp://b".into(), b"ETag: \"1\"\r\n".into());
        let meta = Meta { name, lines, status: 200, birth: 7, era: 2, selector: [9; 32] };
        let file = Place::File { id: 5, size: 99, ranges: vec![0..4, 8..99] };
        let mut rng = fastrand::Rng::with_seed(19);
        for place in [Place::Inline(b"body"), file] {
            let bytes = encode(&meta, &place);
            assert_eq!(decode(&bytes), Some((meta.clone(), place)));
            let mut accepted = 0;
            for at in 0..bytes.len() {
                let mut changed = bytes.clone();
                changed[at] ^= rng.u8(1..);
                assert_eq!((decode(&bytes[..at]), decode(&changed)), (None, None));
                accepted += usize::from(check(&changed[..bytes.len() - 8]));
            }
            assert!((1..bytes.len()).contains(&accepted));
        }
    }
}
