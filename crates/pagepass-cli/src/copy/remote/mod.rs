//! A copy with one end on another machine.
//!
//! The *near* end, where the command was typed, starts the *far* end over ssh. Either can be the
//! [`send`]er, which runs the same walk as a local copy, or the [`receive`]r, which fills the same
//! target. ssh's channel carries the keys, the names and the answers. The bytes go over TCP
//! [`streams`], or over that channel too if there are none.

mod address;
pub mod far;
mod frames;
mod link;
mod receive;
mod ring;
mod send;
mod shell;
mod streams;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::{Map, Value, json};

pub use address::Route;

use self::address::Direction;
use self::frames::{Landed, READY, Request, SETUP, START};
use self::link::{Link, expect};
use self::ring::{Refusal, Role};
use self::shell::Shell;
use self::streams::Stream;
use super::data::Engine;
use super::fault::Fault;
use super::landing::Landing;
use super::options::When;
use super::report::{Console, Count};
use super::total::while_adding;
use super::walk::Exclude;
use crate::failure::Failure;
use crate::wire::{Connection, Decoder, Error, Job, Reader, Security, Settings, Token};

#[derive(clap::Args)]
#[command(next_help_heading = "With HOST:PATH")]
#[group(id = "remote")]
pub struct Args {
    /// The remote shell, such as 'ssh -p 2222' [default: ssh]
    #[arg(short = 'e', long, value_name = "COMMAND")]
    rsh: Option<String>,
    /// What runs pagepass on the other machine [default: pagepass]
    #[arg(long, value_name = "COMMAND")]
    remote_path: Option<String>,
    /// Do not encrypt the data: zero-copy, for a trusted network
    #[arg(long)]
    plain: bool,
    /// Let the kernel encrypt, where it can
    #[arg(long, conflicts_with = "plain")]
    ktls: bool,
    /// Carry the data by RDMA writes, unencrypted; with =auto, by TCP where RDMA is not to be had
    #[arg(long, value_name = "WHEN", ignore_case = true, conflicts_with = "ssh_only")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    pub rdma: Option<When>,
    /// The other machine's TCP port for the data [default: any free one]
    #[arg(long)]
    port: Option<u16>,
    /// Open no port: send the data through the remote shell
    #[arg(long, conflicts_with_all = ["plain", "ktls", "port"])]
    ssh_only: bool,
    /// Be the other machine's end, on stdin and stdout
    #[arg(long, hide = true, exclusive = true)]
    pub far_end: bool,
}

/// Why work on a file stopped.
enum Setback {
    /// The file is given up, and the rest goes on.
    File(Fault),
    Link(Error),
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::File(fault)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}

/// ssh has authenticated both ends and encrypts, and may be waiting for a password.
fn control_settings(method: Option<pagepass::Method>) -> Settings {
    Settings { timeout: None, method, ..Settings::new(Job::Copy, Token::none(), Security::Plain) }
}

/// Runs the near end, and returns what `--json` adds about the network.
pub fn run(
    args: &Args,
    route: &Route,
    engine: &Engine,
    exclude: &Exclude,
    console: &Arc<Console>,
) -> Result<Map<String, Value>, Failure> {
    let (Route { operands, direction, .. }, options) = (route, &engine.options);
    if options.reflink == When::Always {
        return Err(
            Failure::usage("blocks cannot be shared with another machine").remedy("drop --reflink")
        );
    }
    let landing =
        (*direction == Direction::Pull).then(|| Landing::find(&operands.destination, operands.aim));
    let landing = landing.transpose()?;
    let request = Request {
        direction: *direction,
        aim: operands.aim,
        options: (**options).clone(),
        plain: args.plain,
        kernel_tls: args.ktls,
        rdma: args.rdma.filter(|&when| when != When::Never && !options.dry_run),
        port: (!args.ssh_only && !options.dry_run).then(|| args.port.unwrap_or(0)),
        is_watched: console.is_watched(),
    };
    let (shell, channel) = Shell::start(args, &route.login)?;
    let closer = channel.closer();
    let own = landing.as_ref().map(Landed::of).unwrap_or_default();
    let greeted = control_settings(options.method).connect(channel);
    let (control, mut streams, landed) =
        match greeted.and_then(|c| set_up(c, route, &request, &own, engine)) {
            Ok(session) => session,
            Err(error) => return Err(shell.explain(route.host(), error)),
        };

    let lost = |error| {
        let message = format_args!("lost the connection to {}: {error}", route.host());
        Failure::new(message).remedy("run the same command again to resume")
    };
    let role = if landing.is_some() { Role::Receiver } else { Role::Sender };
    if let Some(refusal) = add_rdma(&mut streams, &request, role).map_err(lost)? {
        let why = match refusal {
            Refusal::Here(why) => format!("cannot use RDMA: {why}"),
            Refusal::There(why) => format!("cannot use RDMA on {}: {why}", route.host()),
        };
        if request.rdma == Some(When::Always) {
            return Err(Failure::new(format_args!("{why}; --rdma=auto goes on without it")));
        }
        engine.report.notice(format!("{why}; going on without it"));
    }

    let mut network = describe(&streams, engine);
    let link =
        Link::new(control.writer, closer, Some((Arc::clone(console), route.host().to_owned())));
    let connections = Connections::new(&link, control.reader, streams);
    let far_totals = match landing {
        Some(landing) => {
            let receiver = receive::Receiver::new(&link, engine, landing, &operands.sources)?;
            console.watch(|| engine.report.counts.position(), || receiver.run(connections))
        }
        None => {
            let sender = send::Sender::new(&link, engine);
            let send = || sender.run(connections, &operands.sources, &landed, exclude);
            let watch = || console.watch(|| sender.position(), send);
            let found = console.is_watched().then_some(|total| console.set_total(total));
            while_adding(&operands.sources, options, exclude, found, watch)
        }
    };
    let far_totals = far_totals.map_err(lost)?;
    for (count, name) in Count::ALL {
        engine.report.counts.add(count, far_totals[name].as_u64().unwrap_or(0));
    }
    network["far_methods"] = far_totals["methods"].clone();
    Ok(Map::from_iter([("network".to_owned(), network)]))
}

/// Tells the far end what to do, and makes the streams.
fn set_up(
    mut control: Connection,
    route: &Route,
    request: &Request,
    own: &Landed,
    engine: &Engine,
) -> Result<(Connection, Vec<Stream>, Landed), Error> {
    control.writer.send(SETUP, &[], &frames::put_setup(request, &route.operands, own))?;
    control.writer.flush()?;
    let ready = &mut Decoder::new(expect(&mut control.reader, READY)?);
    let landed = Landed::get(ready)?;
    let token = Token::parse(ready.bytes()?).map_err(|_| Error::Malformed)?;
    let (port, address) = (ready.u32()? as u16, String::from_utf8_lossy(ready.bytes()?));
    let refusal = String::from_utf8_lossy(ready.bytes()?);

    let (host, settings) = (route.host(), streams::settings(request, token));
    let streams = match (request.port, port) {
        (None, _) => Ok(Vec::new()),
        (Some(_), 0) => Err(format!("{host} cannot listen: {refusal}")),
        (Some(_), _) => {
            streams::dial((address.parse().ok(), host, port), request.options.jobs, &settings)
                .map_err(|error| format!("cannot reach port {port} of {host}: {error}"))
        }
    };
    let streams = streams.unwrap_or_else(|why| {
        let remedy = "open a port and name it with --port, or use --ssh-only";
        engine.report.notice(format!("{why}; the data goes through ssh, more slowly ({remedy})"));
        Vec::new()
    });
    control.writer.send(START, &[], &(streams.len() as u32).to_be_bytes())?;
    control.writer.flush()?;
    Ok((control, streams, landed))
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
        Some(_) => ring::equip(streams, role),
    }
}

/// Says, for `--json` and `-v`, what carries the data.
fn describe(streams: &[Stream], engine: &Engine) -> Value {
    let first = streams.first().map(|stream| &stream.connection.writer);
    let protection = first.map_or("ssh", |writer| writer.protection());
    let rdma = streams.iter().filter(|stream| stream.ring.is_some()).count();
    if engine.options.verbose && !streams.is_empty() {
        let rings = if rdma > 0 { format!("; {rdma} with RDMA") } else { String::new() };
        engine.report.notice(format!("{} TCP streams, {protection}{rings}", streams.len()));
    }
    json!({ "streams": streams.len(), "protection": protection, "rdma_streams": rdma })
}

/// What one end reads from, beside its [`Link`], and the streams.
pub struct Connections {
    control: Reader,
    streams: Vec<Stream>,
}

impl Connections {
    fn new(link: &Link, control: Reader, streams: Vec<Stream>) -> Self {
        streams.iter().for_each(|stream| link.adopt(stream.closer.clone()));
        Self { control, streams }
    }
}
