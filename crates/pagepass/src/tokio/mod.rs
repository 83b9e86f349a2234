//! Zero-copy for tokio's TCP and Unix sockets: [`send_file`], [`receive_file`] and
//! [`copy_bidirectional`]. A [`Transfer`] adds live byte counts and a choice of method.
//!
//! - No runtime thread waits for a disk. Reads that miss the page cache, and all writes to files,
//!   run on tokio's blocking pool.
//! - Each call yields to other tasks after at most 2 MiB.
//! - A closed peer is an error, never a `SIGPIPE`, whatever the program's signal settings.
//! - Each function says what cancelling it loses.
//!
//! ```
//! use tokio::net::{TcpListener, TcpStream};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let listener = TcpListener::bind("127.0.0.1:0").await?;
//! let mut client = TcpStream::connect(listener.local_addr()?).await?;
//! let (mut server, _) = listener.accept().await?;
//!
//! let (original, copy) = (std::fs::File::open("Cargo.toml")?, tempfile::tempfile()?);
//! let (sent, received) = tokio::try_join!(
//!     pagepass::tokio::send_file(original, &mut client, 0..100),
//!     pagepass::tokio::receive_file(&mut server, copy, 0..100),
//! )?;
//! assert_eq!((sent.bytes(), received.bytes()), (100, 100));
//! # Ok(())
//! # }
//! ```

pub(crate) mod disk;
mod duplex;
mod receive;
pub(crate) mod send;
pub(crate) mod socket;
pub(crate) mod steps;
mod timer;
mod transfer;

use std::fs::File;
use std::io;
use std::ops::RangeBounds;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::Error;
use crate::copy::Copied;
pub use socket::Socket;
pub use transfer::Transfer;

/// Sends a range of one version of a file, by `sendfile`. The file's position is not used. A range
/// with no end stops at the size that the file has when the call starts.
///
/// The last 8 MiB or so are copied, so that the call need not wait for the peer to read: see
/// [`guard`](crate::guard). [`Transfer::immutable`] and [`Transfer::peer_reads`] copy less.
///
/// For a `tokio::fs::File`, pass `file.into_std().await`.
///
/// # Errors
///
/// A file that ends before the range does is an error of the source; it is never padded. So is a
/// file that is changed meanwhile, and the peer is then at least one byte short.
///
/// # Cancelling
///
/// Loses nothing: the socket has had a prefix of the range, and nothing follows it. Use a
/// [`Transfer`] to learn its length and carry on from there.
///
/// # Examples
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let mut socket = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
/// let file = std::fs::File::open("Cargo.toml")?;
/// let sent = pagepass::tokio::send_file(file, &mut socket, ..).await?;
/// println!("{} bytes by {:?}", sent.bytes(), sent.method());
/// # Ok(())
/// # }
/// ```
pub async fn send_file(
    source: impl Into<Arc<File>>,
    sink: &mut impl Socket,
    range: impl RangeBounds<u64>,
) -> Result<Copied, Error> {
    Transfer::new().send_file(source, sink, range).await
}

/// Receives into a range of a file, by `splice`, and reads no byte beyond it. A range with no end
/// takes everything up to the end of the stream. The file is neither truncated nor synced.
///
/// # Errors
///
/// A stream that ends before the range does is an error of the source.
///
/// # Cancelling
///
/// One write of at most 256 KiB may be under way. It still finishes, in the background, and a
/// [`Transfer`] counts it then; only its error would be lost.
///
/// # Examples
///
/// ```
/// # use tokio::io::AsyncWriteExt;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let mut peer = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
/// # let (mut socket, _) = listener.accept().await?;
/// peer.write_all(b"an upload").await?;
/// peer.shutdown().await?;
///
/// let received = pagepass::tokio::receive_file(&mut socket, tempfile::tempfile()?, ..).await?;
/// assert_eq!(received.bytes(), 9);
/// # Ok(())
/// # }
/// ```
pub async fn receive_file(
    source: &mut impl Socket,
    sink: impl Into<Arc<File>>,
    range: impl RangeBounds<u64>,
) -> Result<Copied, Error> {
    Transfer::new().receive_file(source, sink, range).await
}

/// A drop-in for `tokio::io::copy_bidirectional`: copies small messages, splices bulk, and holds
/// no buffer while idle.
///
/// When one socket's stream ends, the other is shut down for writing. Once both have ended, it
/// returns the bytes moved from `a` to `b`, and from `b` to `a`.
///
/// # Errors
///
/// The first error of either socket, at once.
///
/// # Cancelling
///
/// Loses what was read from one socket and not yet taken by the other, as tokio's does. That is
/// nothing unless a socket is full, and at most one pipeful each way.
///
/// # Examples
///
/// ```
/// # use tokio::io::AsyncWriteExt;
/// # use tokio::net::{TcpListener, TcpStream};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let (front, back) = (TcpListener::bind("127.0.0.1:0").await?, TcpListener::bind("127.0.0.1:0").await?);
/// # let mut user = TcpStream::connect(front.local_addr()?).await?;
/// # user.write_all(b"ping").await?;
/// # user.shutdown().await?;
/// let (mut client, _) = front.accept().await?;
/// let mut backend = TcpStream::connect(back.local_addr()?).await?;
/// # let (mut server, _) = back.accept().await?;
/// # server.shutdown().await?;
/// let (up, down) = pagepass::tokio::copy_bidirectional(&mut client, &mut backend).await?;
/// assert_eq!((up, down), (4, 0));
/// # Ok(())
/// # }
/// ```
pub async fn copy_bidirectional<A: Socket, B: Socket>(
    a: &mut A,
    b: &mut B,
) -> io::Result<(u64, u64)> {
    Transfer::new().copy_bidirectional(a, b).await
}

/// Gives way as `yield_now` does. Unlike a task that wakes itself, that lets the runtime look for
/// I/O first.
fn give_way<T>(context: &mut Context<'_>) -> Poll<T> {
    if pin!(::tokio::task::yield_now()).poll(context).is_ready() {
        context.waker().wake_by_ref();
    }
    Poll::Pending
}
