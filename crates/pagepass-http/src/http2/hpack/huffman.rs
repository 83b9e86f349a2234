//! The Huffman code of RFC 7541, appendix B.
//!
//! The code is canonical: codes of one length count upwards in the order of their symbols. So the
//! lengths alone define it, and every other table here is derived from them at compile time.

/// The length in bits of each byte's code, and last that of the end-of-string symbol.
#[rustfmt::skip]
const LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28,
    28, 28, 28, 28, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 28,
     6, 10, 10, 12, 13,  6,  8, 11, 10, 10,  8, 11,  8,  6,  6,  6,
     5,  5,  5,  6,  6,  6,  6,  6,  6,  6,  7,  8, 15,  6, 12, 10,
    13,  6,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,
     7,  7,  7,  7,  7,  7,  7,  7,  8,  7,  8, 13, 19, 13, 14,  6,
    15,  5,  6,  5,  6,  5,  6,  6,  6,  5,  7,  7,  6,  6,  6,  5,
     6,  7,  6,  5,  5,  6,  7,  7,  7,  7,  7, 15, 11, 14, 13, 28,
    20, 22, 20, 20, 22, 22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23,
    24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24,
    22, 21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23,
    21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23,
    26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25,
    19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27,
    20, 24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23,
    26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26,
    30,
];

const LONGEST: usize = 30;

struct Tables {
    codes: [u32; 257],
    /// The symbols in the order of their codes.
    sorted: [u16; 257],
    /// For each length, its first code and that code's place in `sorted`.
    first: [(u32, u16); LONGEST + 2],
    /// The symbol and length that eight bits start with, or length 0 for a longer code. Letters,
    /// digits and most punctuation are found here.
    short: [(u8, u8); 256],
}

static TABLES: Tables = {
    let mut tables = Tables {
        codes: [0; 257],
        sorted: [0; 257],
        first: [(0, 0); LONGEST + 2],
        short: [(0, 0); 256],
    };
    let (mut code, mut place, mut len) = (0u32, 0, 1);
    while len <= LONGEST + 1 {
        code <<= 1;
        tables.first[len] = (code, place as u16);
        let mut symbol = 0;
        while symbol < LENGTHS.len() {
            if LENGTHS[symbol] as usize == len {
                tables.codes[symbol] = code;
                tables.sorted[place] = symbol as u16;
                let mut rest = 0;
                while len <= 8 && rest < 1 << (8 - len) {
                    tables.short[(code << (8 - len)) as usize + rest] = (symbol as u8, len as u8);
                    rest += 1;
                }
                code += 1;
                place += 1;
            }
            symbol += 1;
        }
        len += 1;
    }
    tables
};

/// How many bytes [`encode`] would append.
pub(super) fn encoded_len(text: &[u8]) -> usize {
    text.iter().map(|&byte| usize::from(LENGTHS[usize::from(byte)])).sum::<usize>().div_ceil(8)
}

pub(super) fn encode(text: &[u8], out: &mut Vec<u8>) {
    let (mut bits, mut count) = (0u64, 0);
    for symbol in text.iter().map(|&byte| usize::from(byte)) {
        bits = bits << LENGTHS[symbol] | u64::from(TABLES.codes[symbol]);
        count += LENGTHS[symbol];
        while count >= 8 {
            count -= 8;
            out.push((bits >> count) as u8);
        }
    }
    if count > 0 {
        out.push((bits << (8 - count)) as u8 | 0xff >> count);
    }
}

/// Appends the decoded text. `None` if `coded` holds the end-of-string symbol, or ends in anything
/// but up to seven one-bits.
pub(super) fn decode(coded: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // The shortest code has five bits. Filling room made beforehand spares a length update a byte.
    let start = out.len();
    out.resize(start + coded.len() * 8 / 5, 0);
    let len = decode_into(coded, &mut out[start..]);
    out.truncate(start + len.unwrap_or(0));
    len.map(drop)
}

fn decode_into(coded: &[u8], out: &mut [u8]) -> Option<usize> {
    let (mut input, mut filled) = (coded.iter(), 0);
    // The next `count` bits of input stand at the top of `bits`; the rest is zero.
    let (mut bits, mut count) = (0u64, 0);
    loop {
        while count <= 56 {
            let Some(&byte) = input.next() else { break };
            bits |= u64::from(byte) << (56 - count);
            count += 8;
        }
        let (symbol, len) = match TABLES.short[(bits >> 56) as usize] {
            (_, 0) => long_symbol(bits),
            (symbol, len) => (u16::from(symbol), u32::from(len)),
        };
        if len > count {
            return (count < 8 && bits.leading_ones() == count).then_some(filled);
        }
        out[filled] = u8::try_from(symbol).ok()?;
        filled += 1;
        bits <<= len;
        count -= len;
    }
}

fn long_symbol(bits: u64) -> (u16, u32) {
    let found = (9..=LONGEST).find_map(|len| {
        let (first_code, place) = TABLES.first[len];
        let place = u32::from(place) + ((bits >> (64 - len)) as u32 - first_code);
        let within = place < u32::from(TABLES.first[len + 1].1);
        within.then(|| (TABLES.sorted[place as usize], len as u32))
    });
    found.expect("the code is complete: any 30 bits start with a symbol")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(coded: &[u8]) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        decode(coded, &mut out).map(|()| out)
    }

    #[test]
    fn matches_the_example_of_the_rfc() {
        let coded = b"\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";
        let mut out = Vec::new();
        encode(b"www.example.com", &mut out);
        assert_eq!(out, coded);
        assert_eq!(decoded(coded).unwrap(), b"www.example.com");
    }

    #[test]
    fn every_pair_of_bytes_survives() {
        for text in (0..=u16::MAX).map(u16::to_be_bytes) {
            let mut coded = Vec::new();
            encode(&text, &mut coded);
            assert_eq!(coded.len(), encoded_len(&text));
            assert_eq!(decoded(&coded).unwrap(), text);
        }
    }

    #[test]
    fn bad_padding_and_the_end_symbol_are_refused() {
        assert_eq!(decoded(b"\x1f").unwrap(), b"a");
        assert_eq!(decoded(b"\x1e"), None, "a zero in the padding");
        assert_eq!(decoded(b"\x1f\xff"), None, "a whole byte of padding");
        assert_eq!(decoded(b"\xff\xff\xff\xff"), None, "the end-of-string symbol");
    }
}
