//! Writing all of a buffer to a borrowed descriptor.

use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result, pwrite, retry_on_intr, write};

/// At `offset`, or with none at the position, as a pipe or device needs.
pub fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8], mut offset: Option<u64>) -> Result<()> {
    while !bytes.is_empty() {
        let count = retry_on_intr(|| match offset {
            Some(offset) => pwrite(sink, bytes, offset),
            None => write(sink, bytes),
        })?;
        if count == 0 {
            return Err(Errno::NOSPC);
        }
        (bytes, offset) = (&bytes[count..], offset.map(|offset| offset + count as u64));
    }
    Ok(())
}
