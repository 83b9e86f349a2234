//! Which of a folder's entries go into an archive.
//!
//! `only=NAME` names each. More names than fit in a URL come as `rows=VERSION.BITS`: one bit for
//! each row of the page, lowest first, deflated and in base64. The version says which rows those were.

use std::io::Read;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foldhash::HashSet;
use pagepass_http::{Status, path};

use super::order;
use crate::cmd::serve::files::directory::Entries;
use crate::cmd::serve::halt::Halt;

pub fn is_asked_for(query: &[u8]) -> bool {
    ["only", "rows"].iter().any(|name| path::parameter(query, name).is_some())
}

/// Stands for the names, in their order.
pub fn version(entries: &Entries) -> String {
    let mut hasher = xxhash_rust::xxh3::Xxh3::new();
    for (name, _) in entries.iter() {
        hasher.update(name);
        hasher.update(b"/");
    }
    format!("{:016x}", hasher.digest())
}

/// Leaves what `query` selects. It never adds a name, so it reaches nothing that is not listed.
pub fn apply(query: &[u8], entries: &mut Entries) -> Result<(), Halt> {
    const GARBLED: Halt = Halt::Refuse(Status::BAD_REQUEST, "the selection is garbled");
    let Some(rows) = path::parameter(query, "rows") else {
        let names = path::parameters(query, "only").map(|name| {
            let mut name = path::decode_value(name)?;
            name.pop_if(|last| *last == b'/');
            Some(name)
        });
        let names = names.collect::<Option<HashSet<_>>>().ok_or(GARBLED)?;
        entries.retain(|name| names.contains(name));
        let gone = Halt::Refuse(Status::NOT_FOUND, "a selected name is not in the folder");
        return if entries.len() == names.len() { Ok(()) } else { Err(gone) };
    };
    let (seen, packed) =
        str::from_utf8(rows).ok().and_then(|it| it.split_once('.')).ok_or(GARBLED)?;
    entries.sort_by(order::natural);
    if seen != version(entries) {
        return Err(Halt::Refuse(
            Status::CONFLICT,
            "the folder has changed; reload it and select again",
        ));
    }
    let packed = BASE64_URL_SAFE_NO_PAD.decode(packed).map_err(|_| GARBLED)?;
    let mut bytes = vec![0; entries.len().div_ceil(8)];
    flate2::bufread::ZlibDecoder::new(&packed[..]).read_exact(&mut bytes).map_err(|_| GARBLED)?;
    let mut bits = bytes.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
    entries.retain(|_| bits.next() == Some(true));
    Ok(())
}
