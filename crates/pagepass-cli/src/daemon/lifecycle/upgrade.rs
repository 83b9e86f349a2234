//! `--upgrade-socket`: a new server takes over a running one's listeners, so no connection is
//! refused. The two share nothing else, so the new one can have other settings and a new sandbox.
//!
//! On the socket, the old server sends [`GREETING`], one byte with each listener attached, and
//! [`END`]. It goes on serving until the new one answers [`READY`], and then drains.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Signal, geteuid, getpid, kill_process};

use crate::base::failure::{Failure, reason, say};
use crate::net::{AcceptThread, Listener, accept_each};

/// It ends in the version of this exchange.
const GREETING: &[u8] = b"pagepass upgrade 1\n";
const LISTENER: u8 = b'L';
/// A listener that came from socket activation, and is served whatever the settings say.
const ACTIVATED: u8 = b'A';
const END: u8 = b'.';
const READY: u8 = b'R';
/// How long either side waits for the other.
const PATIENCE: Duration = Duration::from_secs(30);

/// The server that is being replaced. If this is dropped unreleased, that server carries on.
pub struct Predecessor(UnixStream);

/// A listener, and whether it was activated.
pub type Inherited = (Listener, bool);

impl Predecessor {
    /// `None` if no server answers at `path`.
    pub fn call(path: &Path) -> Result<Option<(Self, Vec<Inherited>)>, Failure> {
        match UnixStream::connect(path).and_then(receive) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                Ok(None)
            }
            received => received.map(Some).map_err(|error| {
                Failure::cannot(
                    format_args!("take over from the server at {}", path.display()),
                    error,
                )
                .remedy("start as root or as its user")
            }),
        }
    }

    /// Tells it that this process is accepting.
    pub fn release(mut self) {
        match self.0.write_all(&[READY]) {
            Ok(()) => say("took over from the running server"),
            Err(error) => {
                say(Failure::cannot("tell the old server to stop", error).remedy("send it SIGTERM"))
            }
        }
    }
}

fn receive(mut socket: UnixStream) -> io::Result<(Predecessor, Vec<Inherited>)> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let (mut greeting, mut listeners) = ([0; GREETING.len()], Vec::new());
    socket.read_exact(&mut greeting)?;
    loop {
        let (mut kind, mut space) =
            ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut kind)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let attached = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        match (greeting == GREETING, kind, attached) {
            (true, [END], _) => return Ok((Predecessor(socket), listeners)),
            (true, [kind], Some(attached)) => {
                listeners.push((Listener::adopt(attached)?, kind == ACTIVATED))
            }
            _ => {
                return Err(io::Error::other(
                    "it does not answer as this version of pagepass does",
                ));
            }
        }
    }
}

/// The listeners that a successor would get. They are held weakly, so a drain still closes them.
#[derive(Clone, Default)]
pub struct Handover(Arc<Mutex<Vec<Item>>>);

type Item = (Weak<Listener>, bool);

impl Handover {
    pub fn set<'a>(&self, listeners: impl Iterator<Item = (&'a Arc<Listener>, bool)>) {
        let weak = listeners.map(|(listener, activated)| (Arc::downgrade(listener), activated));
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = weak.collect();
    }

    /// Waits on `socket` for a successor, and once one is ready stops this process as SIGTERM does.
    pub(super) fn offer(&self, socket: Arc<Listener>) -> Result<AcceptThread, Failure> {
        let handover = self.clone();
        accept_each("upgrade", socket, move |accepted| {
            match accepted.map(|(socket, _)| handover.hand_over(socket.into())) {
                Ok(Ok(())) => {
                    say("a new server has taken over; draining");
                    let _ = kill_process(getpid(), Signal::TERM);
                    return ControlFlow::Break(());
                }
                Ok(Err(error)) => say(format_args!(
                    "a new server did not take over ({}); this one carries on",
                    reason(&error)
                )),
                Err(_) => {}
            }
            ControlFlow::Continue(())
        })
    }

    fn hand_over(&self, mut socket: UnixStream) -> io::Result<()> {
        let caller = net::sockopt::socket_peercred(&socket)?.uid;
        if !caller.is_root() && caller != geteuid() {
            return Err(io::Error::other("it runs as another user"));
        }
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.write_all(GREETING)?;
        let listeners = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        for (listener, activated) in listeners {
            let Some(listener) = listener.upgrade() else { continue };
            let (attached, mut space) =
                ([listener.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&attached));
            let kind = [if activated { ACTIVATED } else { LISTENER }];
            net::sendmsg(&socket, &[IoSlice::new(&kind)], &mut control, SendFlags::NOSIGNAL)?;
        }
        socket.write_all(&[END])?;
        let mut answer = [0];
        if socket.read(&mut answer)? == 1 && answer == [READY] {
            Ok(())
        } else {
            Err(io::Error::other("it gave up"))
        }
    }
}
