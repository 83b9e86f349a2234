//! Sending memory by `MSG_ZEROCOPY`.

#[cfg(zero_copy)]
mod lender;

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Write};
use std::net::TcpStream;

#[cfg(zero_copy)]
use lender::Lender;

/// Sends large buffers over TCP by lending their pages to the kernel (`MSG_ZEROCOPY`).
///
/// It owns each buffer until the kernel lets go, which is when the peer has acknowledged it, and
/// then drops it. So pass an `Arc<[u8]>` to share a buffer, or a type whose `Drop` returns it to a
/// pool. A sender that is dropped early leaves its buffers with a thread that waits for that.
///
/// It uses plain sends for buffers under 16 KiB, on other systems than Linux, and for good once
/// the kernel reports that it copied anyway, as it does on loopback. A closed peer is an error,
/// never a `SIGPIPE`.
///
/// ```
/// use std::io::Read;
/// use std::net::{TcpListener, TcpStream};
///
/// let listener = TcpListener::bind("127.0.0.1:0")?;
/// let mut sender = pagepass::BufferSender::new(TcpStream::connect(listener.local_addr()?)?);
/// let (mut peer, _) = listener.accept()?;
/// let reader = std::thread::spawn(move || peer.read_to_end(&mut Vec::new()));
///
/// sender.send(vec![7; 1 << 20])?;
/// sender.flush()?;
/// assert_eq!(sender.held(), 0);
/// println!("{} bytes lent; still lending: {}", sender.lent(), sender.is_zero_copy());
/// drop(sender);
/// assert_eq!(reader.join().unwrap()?, 1 << 20);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct BufferSender<B: AsRef<[u8]> + Send + 'static = Vec<u8>> {
    socket: TcpStream,
    loans: VecDeque<Loan<B>>,
    #[cfg(zero_copy)]
    lender: Lender,
}

struct Loan<B> {
    /// Boxed, so that bytes stored inline never move.
    buffer: Box<B>,
    len: usize,
    sent: usize,
    #[cfg(zero_copy)]
    sends: lender::Sends,
}

impl<B> Loan<B> {
    fn is_in_kernel(&self) -> bool {
        #[cfg(zero_copy)]
        return self.sends.are_open();
        #[cfg(not(zero_copy))]
        false
    }
}

impl<B: AsRef<[u8]> + Send + 'static> BufferSender<B> {
    /// Takes over `socket`. Nothing else may read its error queue.
    pub fn new(socket: TcpStream) -> Self {
        Self {
            #[cfg(zero_copy)]
            lender: Lender::new(&socket),
            socket,
            loans: VecDeque::new(),
        }
    }

    /// Sends all of `buffer`. Blocks while the socket is full, but not until the peer has it.
    ///
    /// # Errors
    ///
    /// The socket's. After `WouldBlock` or a timeout, the rest of the buffer stays queued, and the
    /// next call sends it first.
    pub fn send(&mut self, buffer: B) -> io::Result<()> {
        self.loans.push_back(Loan {
            len: buffer.as_ref().len(),
            buffer: Box::new(buffer),
            sent: 0,
            #[cfg(zero_copy)]
            sends: lender::Sends::default(),
        });
        self.write_queued()
    }

    /// Sends what is queued, and blocks until the kernel has let go of every buffer.
    ///
    /// # Errors
    ///
    /// The socket's. Its write timeout applies.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write_queued()?;
        #[cfg(zero_copy)]
        while !self.loans.is_empty() {
            lender::wait(&self.socket, self.socket.write_timeout()?)?;
            self.release();
        }
        self.socket.take_error()?.map_or(Ok(()), Err)
    }

    /// The number of buffers that have not been dropped yet.
    pub fn held(&self) -> usize {
        self.loans.len()
    }

    /// Whether the next large buffer will be lent.
    pub fn is_zero_copy(&self) -> bool {
        #[cfg(zero_copy)]
        return self.lender.is_lending;
        #[cfg(not(zero_copy))]
        false
    }

    /// The bytes that were sent with `MSG_ZEROCOPY`.
    pub fn lent(&self) -> u64 {
        #[cfg(zero_copy)]
        return self.lender.bytes;
        #[cfg(not(zero_copy))]
        0
    }

    /// The socket, to read replies, set timeouts or shut it down.
    pub fn get_ref(&self) -> &TcpStream {
        &self.socket
    }

    fn write_queued(&mut self) -> io::Result<()> {
        loop {
            self.release();
            let Some(loan) = self.loans.iter_mut().find(|loan| loan.sent < loan.len) else {
                return Ok(());
            };
            let rest = (*loan.buffer).as_ref().get(loan.sent..loan.len).unwrap_or_default();
            #[cfg(zero_copy)]
            let lent = self.lender.lend(&self.socket, rest, &mut loan.sends);
            #[cfg(not(zero_copy))]
            let lent = None;
            match lent.unwrap_or_else(|| (&self.socket).write(rest)) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(len) => loan.sent += len,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Drops the buffers that are sent and that the kernel has let go of.
    fn release(&mut self) {
        #[cfg(zero_copy)]
        self.lender.collect(&self.socket, &mut self.loans);
        self.loans.retain(|loan| loan.sent < loan.len || loan.is_in_kernel());
    }
}

#[cfg(zero_copy)]
impl<B: AsRef<[u8]> + Send + 'static> Drop for BufferSender<B> {
    fn drop(&mut self) {
        self.lender.outlive(&self.socket, std::mem::take(&mut self.loans));
    }
}

impl<B: AsRef<[u8]> + Send + 'static> fmt::Debug for BufferSender<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("BufferSender");
        fields.field("socket", &self.socket).field("held", &self.held()).finish_non_exhaustive()
    }
}
