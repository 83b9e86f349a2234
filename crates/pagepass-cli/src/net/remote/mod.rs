//! A copy with one end on another machine.
//!
//! The *near* end, where the command was typed, starts the *far* end over ssh. Either can be the
//! [`send`]er, which runs the same walk as a local copy, or the [`receive`]r, which fills the same
//! target. ssh's channel carries the keys, the names and the answers. The bytes go over TCP
//! [`streams`], or over that channel too if there are none.

mod address;
mod delta;
pub mod far;
mod frames;
mod listing;
mod near;
mod receive;
mod ring;
mod send;
mod session;
mod shell;
mod streams;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use address::{Direction, Route};
pub use near::run;

use self::frames::Request;
use self::ring::{Refusal, Role};
use self::session::Session;
use self::streams::Stream;
use crate::fs::transfer::fault::Fault;
use crate::fs::transfer::options::When;
use crate::net::wire::{Connection, Error, Job, Reader, Security, Settings, Token};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "With HOST:PATH")]
#[group(id = "remote")]
pub struct Args {
    /// The remote shell, such as 'ssh -p 2222' [default: ssh]
    #[arg(short = 'e', long, value_name = "COMMAND")]
    pub rsh: Option<String>,
    /// What runs pagepass on the other machine [default: pagepass]
    #[arg(long, value_name = "COMMAND")]
    pub remote_path: Option<String>,
    /// Do not encrypt the data: zero-copy, for a trusted network
    #[arg(long)]
    pub plain: bool,
    /// Let the kernel encrypt, where it can
    #[arg(long, conflicts_with = "plain")]
    ktls: bool,
    /// Carry the data by RDMA writes, unencrypted; with =auto, by TCP where RDMA is not to be had
    #[arg(long, value_name = "WHEN", ignore_case = true, conflicts_with = "ssh_only")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    rdma: Option<When>,
    /// The other machine's TCP port for the data [default: any free one]
    #[arg(long)]
    pub port: Option<u16>,
    /// Open no port: send the data through the remote shell
    #[arg(long, conflicts_with_all = ["plain", "ktls", "port"])]
    pub ssh_only: bool,
    /// Be the other machine's end, on stdin and stdout
    #[arg(long, hide = true, exclusive = true)]
    pub far_end: bool,
}

/// Why work on a file stopped.
enum TransferError {
    /// The file is given up, and the rest goes on.
    File(Fault),
    Connection(Error),
}

impl From<Fault> for TransferError {
    fn from(fault: Fault) -> Self {
        Self::File(fault)
    }
}

impl From<Error> for TransferError {
    fn from(error: Error) -> Self {
        Self::Connection(error)
    }
}

/// ssh has authenticated both ends and encrypts, and may be waiting for a password.
fn control_settings(method: Option<pagepass::Method>) -> Settings {
    Settings { timeout: None, method, ..Settings::new(Job::Copy, Token::none(), Security::Plain) }
}

/// Makes a silent control connection fail. A receiver may be too busy to read for any length of
/// time, so only its own writes have a limit: a sender has a thread that always reads.
fn limit_silence(control: &mut Connection, role: Role, stall_timeout: Duration) {
    control.reader.set_timeout(Some(stall_timeout));
    control.writer.set_timeout((role == Role::Receiver).then_some(stall_timeout));
}

/// If RDMA was asked for, sets it up. Returns why some or all of the data cannot go that way.
fn add_rdma(
    streams: &mut [Stream],
    request: &Request,
    role: Role,
) -> Result<Option<Refusal>, Error> {
    match request.rdma {
        None => Ok(None),
        Some(_) if streams.is_empty() => {
            Ok(Some(Refusal::Here("it is set up over the TCP streams, and there are none".into())))
        }
        Some(_) => streams::add_rings(streams, role),
    }
}

/// What one end reads from, beside its [`Session`], and the streams.
pub struct Connections {
    control: Reader,
    streams: Vec<Stream>,
}

impl Connections {
    fn new(session: &Session, control: Reader, streams: Vec<Stream>) -> Self {
        streams.iter().for_each(|stream| session.adopt(stream.closer.clone()));
        Self { control, streams }
    }
}
