//! A stream's bytes by RDMA: a few slots of registered memory at each end, used in turn.
//!
//! The sender reads a file into a slot, writes that to the receiver's, and says on the stream what
//! it is. The receiver stores it and frees the slot. Everything else stays on the stream, so a
//! copy resumes and is verified just as it is over TCP.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use super::frames::{AGREED, FREED, PLACED, REFUSED, head};
use super::session::expect;
use crate::base::failure::reason;
use crate::net::wire::{Connection, Error, Reader, Writer};
use crate::sys::rdma::Pair;

/// 1 MiB a stream, so that the default four keep within the usual `ulimit -l` of 8 MiB.
pub const SLOT: usize = 256 << 10;
const SLOTS: u64 = 4;
/// Longer than the device tries to deliver a write.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Of an address or a reason.
const LONGEST_ANSWER: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Sender,
    Receiver,
}

pub struct Ring {
    pair: Pair,
    /// Writes that were started or, at the receiver, taken.
    count: u64,
    /// At the sender, those whose slots are free again.
    freed: u64,
}

/// Why RDMA cannot be used. Both ends come to the same answer.
pub enum Refusal {
    Here(String),
    There(String),
}

impl Ring {
    pub fn negotiate(stream: &mut Connection, role: Role) -> Result<Result<Self, Refusal>, Error> {
        let near = rustix::net::getsockname(&stream.writer).ok();
        let near = near.and_then(|name| SocketAddr::try_from(name).ok());
        let near = near.map_or(IpAddr::from(Ipv4Addr::UNSPECIFIED), |name| name.ip());
        let pair = Pair::open(near, SLOT * SLOTS as usize, SLOTS as u32);
        let address = pair.as_ref().map(Pair::address).unwrap_or_default();
        let (pair, address) = match agree(stream, pair, &address)? {
            Ok(agreed) => agreed,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let mut ring = Self { pair, count: 0, freed: 0 };
        if let Err(refusal) = agree(stream, ring.connect(&address, role), &[])? {
            return Ok(Err(refusal));
        }
        Ok(agree(stream, ring.try_out(role), &[])?.map(|_| ring))
    }

    fn connect(&mut self, address: &[u8], role: Role) -> io::Result<()> {
        self.pair.connect(address)?;
        let expected = if role == Role::Receiver { SLOTS } else { 0 };
        (0..expected).try_for_each(|_| self.pair.expect())
    }

    /// Two devices can be up and have no path between them.
    fn try_out(&mut self, role: Role) -> io::Result<()> {
        match role {
            Role::Sender => self.pair.write(0..1).and_then(|()| self.finish_write().map(drop)),
            Role::Receiver => self.finish_write().and_then(|_| self.pair.expect()),
        }
    }

    fn finish_write(&mut self) -> io::Result<usize> {
        let silent = || io::Error::other("RDMA writes do not arrive (check the fabric with rping)");
        self.pair.completion(TIMEOUT)?.ok_or_else(silent)
    }

    fn next_slot(&self, len: usize) -> Range<usize> {
        let start = (self.count % SLOTS) as usize * SLOT;
        start..start + len
    }

    /// Waits for a free slot, and lends its first `len` bytes, at most [`SLOT`], to be filled.
    pub fn room(&mut self, stream: &mut Reader, len: usize) -> Result<&mut [u8], Error> {
        self.wait_until_in_use(stream, SLOTS - 1)?;
        Ok(self.pair.memory(self.next_slot(len)))
    }

    /// Sends what was put into the [`room`](Self::room), as the bytes of `file` at `offset`.
    pub fn send(
        &mut self,
        stream: &mut Writer,
        [file, offset]: [u64; 2],
        len: usize,
    ) -> Result<(), Error> {
        self.pair.write(self.next_slot(len))?;
        self.count += 1;
        stream.send(PLACED, head([file, offset]).as_flattened(), &[])?;
        stream.flush()
    }

    /// Waits until the receiver has taken everything.
    pub fn drain(&mut self, stream: &mut Reader) -> Result<(), Error> {
        self.wait_until_in_use(stream, 0)
    }

    fn wait_until_in_use(&mut self, stream: &mut Reader, most: u64) -> Result<(), Error> {
        while self.count - self.freed > most {
            self.finish_write()?;
            expect(stream, FREED)?;
            self.freed += 1;
        }
        Ok(())
    }

    /// After a [`PLACED`] frame, shows its bytes to `store`, and then frees their slot.
    pub fn receive(
        &mut self,
        stream: &mut Writer,
        store: impl FnOnce(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let len = Some(self.finish_write()?).filter(|&len| len <= SLOT).ok_or(Error::Malformed)?;
        store(self.pair.memory(self.next_slot(len)))?;
        self.count += 1;
        self.pair.expect()?;
        stream.send(FREED, &[], &[])?;
        stream.flush()
    }
}

/// Tells the other end how a step went here, and hears how it went there and what it has to say.
fn agree<T>(
    stream: &mut Connection,
    step: io::Result<T>,
    message: &[u8],
) -> Result<Result<(T, Vec<u8>), Refusal>, Error> {
    let step = step.map_err(|error| reason(&error));
    match &step {
        Ok(_) => stream.writer.send(AGREED, &[], message)?,
        Err(why) => stream.writer.send(REFUSED, &[], why.as_bytes())?,
    }
    stream.writer.flush()?;
    let kind = stream.reader.frame()?.kind;
    let answer = stream.reader.payload(LONGEST_ANSWER)?.to_vec();
    Ok(match (step, kind) {
        (Err(why), AGREED | REFUSED) => Err(Refusal::Here(why)),
        (Ok(_), REFUSED) => Err(Refusal::There(String::from_utf8_lossy(&answer).into_owned())),
        (Ok(value), AGREED) => Ok((value, answer)),
        _ => return Err(Error::Malformed),
    })
}
