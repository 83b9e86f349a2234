//! The end where the command was typed. It starts the far end, and again if the connection breaks.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::address::{Direction, Route};
use super::frames::{self, Destination, READY, Request, SETUP, START};
use super::ring::{Refusal, Role};
use super::session::{Session, expect};
use super::shell::Shell;
use super::streams::{self, Stream};
use super::{Args, Connections, add_rdma, control_settings, limit_silence, receive, send};
use crate::base::failure::Failure;
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::landing::{Aim, Landing, slash_notice};
use crate::fs::transfer::options::{Existing, When};
use crate::fs::transfer::report::{Console, Count};
use crate::fs::transfer::total::while_adding;
use crate::fs::transfer::walk::{Exclude, is_one_file};
use crate::net::retry::{self, Retries};
use crate::net::wire::{Connection, Decoder, Error, MAX_PAYLOAD, Settings, Token};

/// However short the stall timeout, ssh gets this long to log in and start the far end.
const SLOWEST_START: Duration = Duration::from_secs(5);

/// Why a connection did not bring the copy to its end.
enum Stop {
    /// Another connection may do better.
    Lost(Failure),
    Final(Failure),
}

struct Near<'a> {
    args: &'a Args,
    stall_timeout: Duration,
    route: Route,
    engine: &'a Engine,
    exclude: &'a Exclude,
    console: &'a Arc<Console>,
    /// The far end has answered at least once, so the host and the login are right.
    has_connected: bool,
    /// The most bytes and entries that any connection has got through.
    furthest: u64,
}

/// Runs the copy, and returns what `--json` adds about the network.
pub fn run(
    args: &Args,
    retry: &retry::Args,
    route: Route,
    engine: &Engine,
    exclude: &Exclude,
    console: &Arc<Console>,
) -> Result<Map<String, Value>, Failure> {
    let (counts, sent) = (&engine.report.counts, &engine.report.sent);
    let (is_push, sources) = (route.direction == Direction::Push, route.operands.sources.clone());
    let position = || if is_push { sent.load(SeqCst) } else { counts.position() };
    let mut near = Near {
        args,
        stall_timeout: retry.stall_timeout,
        route,
        engine,
        exclude,
        console,
        has_connected: false,
        furthest: 0,
    };
    let watch = || console.watch(counts, position, || near.persist(Retries::new(retry)));
    let found = (is_push && console.is_watched()).then_some(|total| console.set_total(total));
    let network = while_adding(&sources, &engine.options, exclude, found, watch)?;
    Ok(Map::from_iter([("network".to_owned(), network)]))
}

impl Near<'_> {
    fn persist(&mut self, mut retries: Retries) -> Result<Value, Failure> {
        let (report, mut reconnects) = (&self.engine.report, 0);
        loop {
            let before = self.furthest;
            let failure = match self.attempt() {
                Ok(mut network) => {
                    network["reconnects"] = reconnects.into();
                    return Ok(network);
                }
                Err(Stop::Final(failure)) => return Err(failure),
                Err(Stop::Lost(failure)) => failure,
            };
            if self.furthest > before {
                retries.progressed();
            }
            let Some(pause) = retries.next_pause() else {
                return Err(failure.remedy("run the same command again to resume"));
            };
            report.notice(format!("{failure}; connecting again"));
            std::thread::sleep(pause);
            reconnects += 1;
            report.counts.restart();
            self.console.restart();
            report.sent.store(0, SeqCst);
        }
    }

    /// Copies over one connection.
    fn attempt(&mut self) -> Result<Value, Stop> {
        let (Engine { options, report, .. }, operands) = (self.engine, &self.route.operands);
        let is_pull = self.route.direction == Direction::Pull;
        let landing = (is_pull && options.mirror.is_none())
            .then(|| Landing::find(&operands.destination, operands.aim));
        let mut landing = landing.transpose().map_err(Stop::Final)?;
        let request = self.request();
        let (shell, channel) = Shell::start(self.args, &self.route.login).map_err(Stop::Final)?;
        let closer = channel.closer();
        let mut own = landing.as_ref().map(Destination::of).unwrap_or_default();
        own.is_one_file = !is_pull && is_one_file(&operands.sources, options);
        // At first, someone at a terminal may be asked for a password.
        let may_prompt = !self.has_connected && File::open("/dev/tty").is_ok();
        let timeout = (!may_prompt).then_some(self.stall_timeout.max(SLOWEST_START));
        let greeted = Settings { timeout, ..control_settings(options.method) }.connect(channel);
        let (mut control, mut streams, resolved) =
            match greeted.and_then(|c| set_up(c, &self.route, &request, &own, self.engine)) {
                Ok(session) => session,
                Err(error @ (Error::Io(_) | Error::Closed)) if self.has_connected => {
                    return Err(self.lost(error));
                }
                Err(error) => return Err(Stop::Final(shell.explain(self.route.host(), error))),
            };
        if is_pull && options.mirror.is_some() {
            let found = Landing::for_mirror(&operands.destination, resolved.is_one_file, options);
            landing = Some(found.map_err(Stop::Final)?);
        }
        self.note_landing(&resolved);

        let role = if landing.is_some() { Role::Receiver } else { Role::Sender };
        self.add_rdma(&mut streams, &request, role)?;
        let mut network = describe(&streams, self.engine);
        limit_silence(&mut control, role, self.stall_timeout);
        let user = (Arc::clone(self.console), self.route.host().to_owned());
        let session = Session::new(control.writer, closer, Some(user));
        let connections = Connections::new(&session, control.reader, streams);
        let (sources, counts) = (&self.route.operands.sources, &report.counts);
        let (far_totals, reached) = match landing {
            Some(landing) => {
                let receiver = receive::Receiver::new(&session, self.engine, landing, sources);
                let receiver = receiver.map_err(Stop::Final)?;
                let totals =
                    session.with_heartbeat(self.stall_timeout, || receiver.run(connections));
                let entries = [Count::Files, Count::Symlinks, Count::Directories, Count::Skipped];
                (
                    totals,
                    counts.position().saturating_add(entries.map(|c| counts.get(c)).iter().sum()),
                )
            }
            None => {
                let sender = send::Sender::new(&session, self.engine);
                let send = || sender.run(connections, sources, &resolved, self.exclude);
                let totals = session.with_heartbeat(self.stall_timeout, send);
                (totals, report.sent.load(SeqCst).saturating_add(sender.entries()))
            }
        };
        self.furthest = self.furthest.max(reached);
        let keeps_some = options.existing != Existing::Replace
            || options
                .mirror
                .as_ref()
                .is_some_and(|rules| rules.skips_existing || rules.skips_newer);
        let far_totals = far_totals.map_err(|error| match self.lost(error) {
            Stop::Lost(failure) if session.reads_stream.load(SeqCst) => {
                Stop::Final(failure.remedy("a pipe or device cannot be read again; start over"))
            }
            // Half a file would be taken for one that is to be kept.
            Stop::Lost(failure) if options.inplace && keeps_some => Stop::Final(
                failure.remedy("--inplace may have left half a file; -n and -u keep it"),
            ),
            stop => stop,
        })?;
        for (count, name) in Count::ALL {
            counts.add(count, far_totals[name].as_u64().unwrap_or(0));
        }
        network["far_methods"] = far_totals["methods"].clone();
        Ok(network)
    }

    fn request(&self) -> Request {
        let (args, options) = (self.args, &self.engine.options);
        Request {
            version: frames::VERSION,
            stall_timeout: self.stall_timeout,
            direction: self.route.direction,
            aim: self.route.operands.aim,
            options: (**options).clone(),
            plain: args.plain,
            kernel_tls: args.ktls,
            rdma: args.rdma.filter(|&when| when != When::Never && !options.dry_run),
            port: (!args.ssh_only && !options.dry_run).then(|| args.port.unwrap_or(0)),
            is_watched: self.console.is_watched(),
        }
    }

    /// Keeps later connections to the place that the first one found. Once the copy of a directory
    /// exists, cp's rules would put a second one inside it.
    fn note_landing(&mut self, resolved: &Destination) {
        let (operands, rename) = (&mut self.route.operands, resolved.rename.as_deref());
        operands.aim = if rename.is_some() { Aim::Onto } else { Aim::Into };
        self.has_connected = true;
        if self.engine.options.recursive
            && self.engine.options.mirror.is_none()
            && let Some(notice) = slash_notice(&operands.sources, &resolved.path, rename)
        {
            self.engine.report.notice(notice);
        }
    }

    fn add_rdma(&self, streams: &mut [Stream], request: &Request, role: Role) -> Result<(), Stop> {
        let why = match add_rdma(streams, request, role).map_err(|error| self.lost(error))? {
            None => return Ok(()),
            Some(Refusal::Here(why)) => format!("cannot use RDMA: {why}"),
            Some(Refusal::There(why)) => format!("cannot use RDMA on {}: {why}", self.route.host()),
        };
        if request.rdma == Some(When::Always) {
            let message = format_args!("{why}; --rdma=auto goes on without it");
            return Err(Stop::Final(Failure::new(message)));
        }
        self.engine.report.notice(format!("{why}; going on without it"));
        Ok(())
    }

    fn lost(&self, error: Error) -> Stop {
        let failure =
            Failure::new(format!("lost the connection to {}: {error}", self.route.host()));
        if error.is_permanent() { Stop::Final(failure) } else { Stop::Lost(failure) }
    }
}

/// Tells the far end what to do, and makes the streams.
fn set_up(
    mut control: Connection,
    route: &Route,
    request: &Request,
    own: &Destination,
    engine: &Engine,
) -> Result<(Connection, Vec<Stream>, Destination), Error> {
    control.reader.set_timeout(Some(request.stall_timeout.max(SLOWEST_START)));
    let setup = frames::put_setup(request, &route.operands, own);
    if setup.len() as u64 > MAX_PAYLOAD {
        return Err(Error::Aborted("it takes at most 64 MiB of names and filter rules".into()));
    }
    control.writer.send(SETUP, &[], &setup)?;
    control.writer.flush()?;
    let ready = &mut Decoder::new(expect(&mut control.reader, READY)?);
    let resolved = Destination::get(ready)?;
    let token = Token::parse(ready.bytes()?).map_err(|_| Error::Malformed)?;
    let (port, address) = (ready.u32()? as u16, String::from_utf8_lossy(ready.bytes()?));
    let refusal = String::from_utf8_lossy(ready.bytes()?);
    if ready.u32().ok() != Some(frames::VERSION) {
        return Err(Error::Aborted(frames::OTHER_VERSION.into()));
    }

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
    Ok((control, streams, resolved))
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
