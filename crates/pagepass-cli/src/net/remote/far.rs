//! The end that ssh starts. All that it has to say goes to the near end.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::address::Direction;
use super::frames::{self, Destination, READY, Request, SETUP, START, TOTAL};
use super::ring::Role;
use super::session::{Session, expect};
use super::streams::{self, DataListener, Stream};
use super::{Connections, add_rdma, control_settings, limit_silence, receive, send};
use crate::base::failure::{Failure, reason};
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::landing::Landing;
use crate::fs::transfer::options::When;
use crate::fs::transfer::report::Report;
use crate::fs::transfer::total::while_adding;
use crate::fs::transfer::walk::{Exclude, is_one_file};
use crate::net::wire::{Channel, Connection, Decoder, Encoder, Error, Token};

/// What the near end may take to try every address for its streams.
const DIALLING: Duration = Duration::from_secs(60);

pub fn run() -> Result<(), Failure> {
    if io::stdin().is_terminal() {
        let remedy = "the remote shell must not allocate one; leave out ssh's -t";
        return Err(Failure::usage("the far end of a copy cannot run on a terminal").remedy(remedy));
    }
    let lost = |error: Error| Failure::new(format_args!("the far end stops: {error}"));
    let channel = io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .and_then(|input| Channel::pipes(input, io::stdout().as_fd().try_clone_to_owned()?));
    let channel = channel.map_err(|error| lost(error.into()))?;
    let closer = channel.closer();
    let mut control = control_settings(None).accept(channel).map_err(lost)?;
    let setup = expect(&mut control.reader, SETUP).and_then(|bytes| Ok(frames::get_setup(bytes)?));
    let (request, operands, mut resolved) = setup.map_err(lost)?;
    if request.version != frames::VERSION {
        control.abort(frames::OTHER_VERSION);
        return Ok(());
    }
    let stall_timeout = request.stall_timeout;
    control.reader.set_timeout(Some(stall_timeout + DIALLING));

    let landing = (request.direction == Direction::Push).then(|| match request.options.mirror {
        Some(_) => {
            Landing::for_mirror(&operands.destination, resolved.is_one_file, &request.options)
        }
        None => Landing::find(&operands.destination, operands.aim),
    });
    let prepared = landing.transpose().and_then(|l| Ok((l, Exclude::new(&request.options)?)));
    let (landing, exclude) = match prepared {
        Ok(prepared) => prepared,
        Err(failure) => {
            control.abort(failure);
            return Ok(());
        }
    };
    resolved = landing.as_ref().map_or(resolved, Destination::of);
    resolved.is_one_file = landing.is_none() && is_one_file(&operands.sources, &request.options);
    let mut streams = await_streams(&mut control, &request, &resolved).map_err(lost)?;
    let role = if landing.is_some() { Role::Receiver } else { Role::Sender };
    let refusal = add_rdma(&mut streams, &request, role).map_err(lost)?;
    if refusal.is_some() && request.rdma == Some(When::Always) {
        // The near end knows why, and says so.
        return Ok(());
    }

    limit_silence(&mut control, role, stall_timeout);
    let session = Session::new(control.writer, closer, None);
    let connections = Connections::new(&session, control.reader, streams);
    let options = Arc::new(request.options);
    let engine = Engine::new(Arc::clone(&options), Report::new(&options, session.clone()));
    let result = match landing {
        Some(landing) => {
            let receiver = receive::Receiver::new(&session, &engine, landing, &operands.sources)?;
            session.with_heartbeat(stall_timeout, || receiver.run(connections))
        }
        None => {
            let sender = send::Sender::new(&session, &engine);
            let send = || sender.run(connections, &operands.sources, &resolved, &exclude);
            let send = || session.with_heartbeat(stall_timeout, send);
            let tell = |total| {
                session.check(session.send(TOTAL, [total], &[]).and_then(|()| session.flush()));
            };
            while_adding(
                &operands.sources,
                &options,
                &exclude,
                request.is_watched.then_some(tell),
                send,
            )
        }
    };
    result.map(drop).map_err(lost)
}

/// Opens the port, gives the near end the key to it, and waits for its streams.
fn await_streams(
    control: &mut Connection,
    request: &Request,
    resolved: &Destination,
) -> Result<Vec<Stream>, Error> {
    let token = Token::random();
    let open = |port| {
        let data_listener = DataListener::open(
            streams::own_address(),
            port,
            streams::settings(request, token.clone()),
        )?;
        io::Result::Ok((data_listener.address()?, data_listener))
    };
    let (((address, port), data_listener), refusal) = match request.port.map(open) {
        Some(Ok((address, data_listener))) => ((address, Some(data_listener)), String::new()),
        Some(Err(error)) => (((None, 0), None), reason(&error)),
        None => (((None, 0), None), String::new()),
    };
    let mut ready = Encoder::new();
    resolved.put(&mut ready);
    let address = address.map(|address| address.to_string()).unwrap_or_default();
    ready.bytes(token.reveal().as_bytes()).u32(port.into()).bytes(address.as_bytes());
    control.writer.send(READY, &[], ready.bytes(refusal.as_bytes()).u32(frames::VERSION))?;
    control.writer.flush()?;
    let count = Decoder::new(expect(&mut control.reader, START)?).u32()?;
    data_listener.map_or(Ok(Vec::new()), |data_listener| data_listener.collect(count))
}
