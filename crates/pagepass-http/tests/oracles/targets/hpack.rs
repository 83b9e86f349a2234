//! Our HPACK against an independent implementation.
//!
//! The input is a connection's header blocks, each preceded by its length in one byte.

use pagepass_http::http2::hpack::{self, DecodeError, Decoder, Effort, FieldList, TABLE_SIZE};

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

pub fn check(mut input: &[u8]) -> bool {
    let (mut ours, mut list) = (Decoder::default(), FieldList::default());
    let mut theirs = loona_hpack::Decoder::new();
    theirs.set_max_allowed_table_size(TABLE_SIZE);
    while let Some((&len, rest)) = input.split_first() {
        let block;
        (block, input) = rest.split_at(rest.len().min(len.into()));
        // The other decoder refuses a block that ends in a size update, which the RFC allows.
        let block = [block, b"\x82"].concat();
        match (ours.decode(&block, usize::MAX, &mut list), theirs.decode(&block)) {
            (Ok(()), Ok(fields)) => {
                let decoded: Fields = list.iter().map(|(n, v)| (n.to_vec(), v.to_vec())).collect();
                assert_eq!(decoded, fields);
                check_encoder(&fields[0]);
            }
            (Err(_), Err(_)) => return false,
            // It also allows a size update after a field, which the RFC does not.
            (Err(DecodeError::BadSizeUpdate), Ok(_)) if updates_late(&block) => return false,
            // Here the added byte went into the update itself.
            (Ok(()), Err(_)) if list.iter().len() == 0 => return false,
            (ours, theirs) => panic!("{block:x?}: ours {ours:?}, theirs {theirs:?}"),
        }
    }
    true
}

/// Whether a size update could stand after the first field.
fn updates_late(block: &[u8]) -> bool {
    let is_update = |byte: &&u8| (0x20..0x40).contains(*byte);
    block.iter().skip_while(is_update).any(|byte| is_update(&byte))
}

fn check_encoder((name, value): &(Vec<u8>, Vec<u8>)) {
    let mut block = Vec::new();
    hpack::encode_field(name, value, Effort::Quick, &mut block);
    hpack::encode_field(name, value, Effort::Compact, &mut block);
    let field = (name.to_ascii_lowercase(), value.clone());
    assert_eq!(loona_hpack::Decoder::new().decode(&block).unwrap(), [field.clone(), field]);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let connection = |blocks: &[&[u8]]| {
        blocks.iter().flat_map(|block| [&[block.len() as u8], *block].concat()).collect()
    };
    let large = [b"\x40\x01k\x7f\x70".as_slice(), &[b'v'; 239]].concat();
    let every_static_field: Vec<u8> = (0x81..=0xbd).collect();
    vec![
        connection(&[
            b"\x82\x86\x84\x41\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff",
            b"\x82\x86\x84\xbe\x58\x86\xa8\xeb\x10\x64\x9c\xbf",
            b"\x40\x88\x25\xa8\x49\xe9\x5b\xa9\x7d\x7f\x89\x25\xa8\x49\xe9\x5b\xb8\xe8\xb4\xbf",
        ]),
        connection(&[b"\x3f\x45\x40\x01k\x01a\x7e\x02bb\x7f\x00\x03ccc", b"\xbe\xbf", b"\x20"]),
        connection(&[b"\x10\x02Ab\x04\xff\x00\r\n\x0f\x2e\x83\xff\xfe\x6f"]),
        connection(&[&[large.as_slice(); 17][..], &[b"\xbe\xcc"]].concat()),
        connection(&[&every_static_field]),
    ]
}
