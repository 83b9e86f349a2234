//! The standard library's I/O on a descriptor that is only borrowed. Duplicating it would be safe
//! too, but closing the duplicate drops the process's record locks on the file.

use std::fs::File;
use std::io;
#[cfg(not(zero_copy))]
use std::io::{Read, Write};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;

use crate::copy::Handle;

/// A descriptor as a file, for as long as it is borrowed.
pub(crate) struct BorrowedFile<'a>(ManuallyDrop<File>, PhantomData<Handle<'a>>);

impl Deref for BorrowedFile<'_> {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

#[cfg(unix)]
pub(crate) fn as_file(handle: Handle<'_>) -> io::Result<BorrowedFile<'_>> {
    use std::os::fd::{AsRawFd, FromRawFd};
    // SAFETY: the borrow keeps the descriptor open, and the file is never dropped.
    let file = unsafe { File::from_raw_fd(handle.as_raw_fd()) };
    Ok(BorrowedFile(ManuallyDrop::new(file), PhantomData))
}

#[cfg(windows)]
pub(crate) fn as_file(handle: Handle<'_>) -> io::Result<BorrowedFile<'_>> {
    use std::os::windows::io::{AsRawHandle, FromRawHandle};
    let Handle::File(handle) = handle else { return Err(io::ErrorKind::NotSeekable.into()) };
    // SAFETY: the borrow keeps the handle open, and the file is never dropped.
    let file = unsafe { File::from_raw_handle(handle.as_raw_handle()) };
    Ok(BorrowedFile(ManuallyDrop::new(file), PhantomData))
}

#[cfg(windows)]
fn socket(socket: std::os::windows::io::BorrowedSocket<'_>) -> ManuallyDrop<std::net::TcpStream> {
    use std::os::windows::io::{AsRawSocket, FromRawSocket};
    // SAFETY: the stream is never dropped, and both callers use it only while the borrow lasts.
    ManuallyDrop::new(unsafe { std::net::TcpStream::from_raw_socket(socket.as_raw_socket()) })
}

#[cfg(not(zero_copy))]
pub(crate) fn read(handle: Handle<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    #[cfg(windows)]
    if let Handle::Socket(borrowed) = handle {
        return socket(borrowed).read(buffer);
    }
    (&*as_file(handle)?).read(buffer)
}

#[cfg(not(zero_copy))]
pub(crate) fn write(handle: Handle<'_>, bytes: &[u8]) -> io::Result<usize> {
    #[cfg(windows)]
    if let Handle::Socket(borrowed) = handle {
        return socket(borrowed).write(bytes);
    }
    (&*as_file(handle)?).write(bytes)
}

/// Whether `WouldBlock` from this end means that its own timeout has passed. Windows has another
/// error for that.
#[cfg(all(unix, not(zero_copy)))]
pub(crate) fn is_blocking(handle: Handle<'_>) -> bool {
    // SAFETY: F_GETFL takes no argument and changes nothing.
    unsafe {
        libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&handle), libc::F_GETFL) & libc::O_NONBLOCK == 0
    }
}

#[cfg(windows)]
pub(crate) fn is_blocking(_: Handle<'_>) -> bool {
    false
}
