use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use ::tokio::io::{AsyncRead, AsyncWrite, Interest};
use ::tokio::net::TcpStream;

/// tokio's `TcpStream` or `UnixStream`. It is sealed: the kernel must see the same bytes as the
/// program, which a TLS stream or a buffered one would not give it.
///
/// ```
/// use pagepass::tokio::{Socket, send_file};
///
/// async fn greet(socket: &mut impl Socket) -> std::io::Result<u64> {
///     Ok(send_file(std::fs::File::open("Cargo.toml")?, socket, ..).await?.bytes())
/// }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// let mut socket = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
/// assert!(greet(&mut socket).await? > 0);
/// # Ok(())
/// # }
/// ```
pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync + Sealed {}

#[allow(unnameable_types)]
pub trait Sealed {
    fn poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>>;
    fn poll_writable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>>;
    /// Runs `act` if the socket is ready, and forgets that it is if `act` would block.
    fn attempt<T>(&self, interest: Interest, act: impl FnOnce() -> io::Result<T>) -> io::Result<T>;
    fn read_now(&self, buffer: &mut [u8]) -> io::Result<usize>;
    fn write_now(&self, slices: &[IoSlice<'_>]) -> io::Result<usize>;
    fn tcp(&self) -> Option<&TcpStream>;
    #[cfg(zero_copy)]
    fn fd(&self) -> std::os::fd::BorrowedFd<'_>;
}

macro_rules! socket {
    ($type:ty) => {
        impl Socket for $type {}

        impl Sealed for $type {
            fn poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.poll_read_ready(context)
            }

            fn poll_writable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.poll_write_ready(context)
            }

            fn attempt<T>(
                &self,
                interest: Interest,
                act: impl FnOnce() -> io::Result<T>,
            ) -> io::Result<T> {
                self.try_io(interest, act)
            }

            fn read_now(&self, buffer: &mut [u8]) -> io::Result<usize> {
                self.try_read(buffer)
            }

            fn write_now(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
                match slices {
                    [one] => self.try_write(one),
                    _ => self.try_write_vectored(slices),
                }
            }

            fn tcp(&self) -> Option<&TcpStream> {
                (self as &dyn std::any::Any).downcast_ref()
            }

            #[cfg(zero_copy)]
            fn fd(&self) -> std::os::fd::BorrowedFd<'_> {
                std::os::fd::AsFd::as_fd(self)
            }
        }
    };
}

socket!(TcpStream);
#[cfg(unix)]
socket!(::tokio::net::UnixStream);

pub(super) fn would_block<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

pub(super) fn poll_receive(
    context: &mut Context<'_>,
    socket: &impl Socket,
    buffer: &mut [u8],
) -> Poll<io::Result<usize>> {
    loop {
        ready!(socket.poll_readable(context))?;
        let result = socket.read_now(buffer);
        if !would_block(&result) {
            return Poll::Ready(result);
        }
    }
}

/// Writes without raising `SIGPIPE`. With `more`, the bytes wait to share a packet with the next.
pub fn poll_send(
    context: &mut Context<'_>,
    socket: &impl Socket,
    slices: &[IoSlice<'_>],
    more: bool,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(socket.poll_writable(context))?;
        let result = send_now(socket, slices, more);
        if !would_block(&result) {
            return Poll::Ready(result);
        }
    }
}

/// The standard library's vectored writes do not pass `MSG_NOSIGNAL`.
#[cfg(zero_copy)]
fn send_now(socket: &impl Socket, slices: &[IoSlice<'_>], more: bool) -> io::Result<usize> {
    use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
    let flags = SendFlags::NOSIGNAL | if more { SendFlags::MORE } else { SendFlags::empty() };
    // The kernel refuses more than IOV_MAX.
    let slices = &slices[..slices.len().min(1024)];
    let send = || Ok(sendmsg(socket.fd(), slices, &mut SendAncillaryBuffer::default(), flags)?);
    socket.attempt(Interest::WRITABLE, send)
}

/// Sockets on Apple's systems have `SO_NOSIGPIPE`, and Windows has no such signal.
#[cfg(not(zero_copy))]
fn send_now(socket: &impl Socket, slices: &[IoSlice<'_>], _: bool) -> io::Result<usize> {
    socket.write_now(slices)
}

/// Sets a server's socket up for sending files. Failure leaves a socket that works.
pub fn tune(socket: &impl Socket) {
    let Some(tcp) = socket.tcp() else { return };
    // Or a file's last, short segment would wait for an acknowledgement.
    let _ = tcp.set_nodelay(true);
    // With megabytes unsent, each acknowledgement sends a little more from an interrupt. This way
    // the task sends it in large bursts. It does not limit what is in flight.
    #[cfg(zero_copy)]
    let _ = crate::sys::socket::set_option(
        socket.fd(),
        libc::IPPROTO_TCP,
        libc::TCP_NOTSENT_LOWAT,
        16 << 10,
    );
}
