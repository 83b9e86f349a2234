/// A file, pipe or socket that a copy can use.
///
/// On Unix that is everything that implements `AsFd`. On Windows it is the standard library's
/// files, pipes, standard streams and `TcpStream`, and references to them.
///
/// ```
/// use pagepass::copy::{Descriptor, copy};
///
/// fn send_manifest(sink: impl Descriptor) -> std::io::Result<u64> {
///     Ok(copy(std::fs::File::open("Cargo.toml")?, sink)?.bytes())
/// }
/// assert!(send_manifest(tempfile::tempfile()?)? > 0);
/// # Ok::<(), std::io::Error>(())
/// ```
pub trait Descriptor {
    #[doc(hidden)]
    fn handle(&self) -> Handle<'_>;
}

#[cfg(unix)]
pub(crate) type Handle<'a> = std::os::fd::BorrowedFd<'a>;

#[cfg(unix)]
impl<T: std::os::fd::AsFd> Descriptor for T {
    fn handle(&self) -> Handle<'_> {
        self.as_fd()
    }
}

#[cfg(windows)]
pub(crate) use windows::Handle;

#[cfg(windows)]
mod windows {
    use std::os::windows::io::{AsHandle, AsSocket, BorrowedHandle, BorrowedSocket};
    use std::{fs, io, net, process, sync};

    use super::Descriptor;

    #[allow(unnameable_types)]
    #[derive(Clone, Copy, Debug)]
    pub enum Handle<'a> {
        File(BorrowedHandle<'a>),
        Socket(BorrowedSocket<'a>),
    }

    macro_rules! files {
        ($($type:ty),*) => {$(
            impl Descriptor for $type {
                fn handle(&self) -> Handle<'_> {
                    Handle::File(self.as_handle())
                }
            }
        )*};
    }

    macro_rules! pointers {
        ($($type:ty),*) => {$(
            impl<T: Descriptor> Descriptor for $type {
                fn handle(&self) -> Handle<'_> {
                    T::handle(self)
                }
            }
        )*};
    }

    files!(fs::File, io::Stdin, io::Stdout, io::Stderr, io::PipeReader, io::PipeWriter);
    files!(process::ChildStdin, process::ChildStdout, process::ChildStderr);
    pointers!(&T, &mut T, Box<T>, sync::Arc<T>);

    impl Descriptor for Handle<'_> {
        fn handle(&self) -> Handle<'_> {
            *self
        }
    }

    impl Descriptor for net::TcpStream {
        fn handle(&self) -> Handle<'_> {
            Handle::Socket(self.as_socket())
        }
    }
}
