//! The headers of a tar stream, in GNU's form.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use tar::{Builder, EntryType, Header};

use crate::cmd::serve::files::directory::Entry;

const BLOCK: usize = 512;
pub const END: [u8; 2 * BLOCK] = [0; 2 * BLOCK];

pub fn header(name: &[u8], entry: &Entry) -> io::Result<Vec<u8>> {
    let mut header = Header::new_gnu();
    header.set_entry_type(entry.size.map_or(EntryType::Directory, |_| EntryType::Regular));
    header.set_size(entry.size.unwrap_or(0));
    header.set_mode(entry.mode);
    header.set_mtime(entry.modified);
    header.set_uid(0);
    header.set_gid(0);
    // Given no data, the builder writes the header alone, after a long name's own blocks.
    let mut builder = Builder::new(Vec::new());
    builder.append_data(&mut header, OsStr::from_bytes(name), io::empty())?;
    Ok(builder.get_ref().clone())
}

/// What follows a file of `size` bytes.
pub fn padding(size: u64) -> &'static [u8] {
    &END[..(size.next_multiple_of(BLOCK as u64) - size) as usize]
}

/// tar takes a stream that ends between two members for whole. So this promises a name that never
/// comes, and `curl | tar x` fails too.
pub fn broken_end() -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_path("@LongLink")?;
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(BLOCK as u64);
    header.set_cksum();
    Ok(header)
}
