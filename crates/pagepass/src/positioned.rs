//! Reads and writes at an offset, on every system.

use std::fs::File;
use std::io;

#[cfg(unix)]
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    std::os::unix::fs::FileExt::read_at(file, buffer, offset)
}

#[cfg(all(unix, any(feature = "tokio", not(zero_copy))))]
pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    std::os::unix::fs::FileExt::write_at(file, bytes, offset)
}

#[cfg(windows)]
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    keeping_position(file, || std::os::windows::fs::FileExt::seek_read(file, buffer, offset))
}

#[cfg(windows)]
pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    keeping_position(file, || std::os::windows::fs::FileExt::seek_write(file, bytes, offset))
}

/// Windows moves the position even when it is given an offset.
#[cfg(windows)]
fn keeping_position(mut file: &File, act: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    use std::io::Seek;
    let position = file.stream_position()?;
    let result = act();
    file.seek(io::SeekFrom::Start(position))?;
    result
}
