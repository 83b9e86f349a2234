//! One connection to the collector.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use pagepass::relay::Pump;
use pagepass::{Method, Stop};
use rustix::event::PollFlags;

use super::args::Plan;
use super::output::Output;
use super::places::{Bookmark, Name};
use super::shared::Shared;
use crate::base::failure::say;
use crate::daemon::lines::dial;
use crate::net::wire::tail::{Event, MAX_DATA, Start, Subscription};
use crate::net::wire::{Connection, Error, Malformed};

/// A frame that is copied stays in the CPU's cache between its read and its write.
const COPIED: u64 = 256 << 10;
/// The most that is not worth a pipe.
const NOT_SPLICED: u64 = 64 << 10;

/// Which connection failed.
pub enum Fault {
    Collector(Error),
    Receiver(io::Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Collector(error)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Receiver(error)
    }
}

impl From<Malformed> for Fault {
    fn from(_: Malformed) -> Self {
        Self::Collector(Error::Malformed)
    }
}

pub struct Session<'a, 'b> {
    plan: &'a Plan,
    shared: &'a Shared,
    output: &'a mut Output<'b>,
    connection: Connection,
    splices: bool,
    names: HashMap<u64, Name>,
    /// Where the logs begin, until all are listed: a first start counts as a whole or not at all.
    begun: Option<Vec<(Name, Bookmark)>>,
}

impl<'a, 'b> Session<'a, 'b> {
    pub fn connect(
        plan: &'a Plan,
        shared: &'a Shared,
        output: &'a mut Output<'b>,
    ) -> Result<Self, Error> {
        let mut connection = plan.settings.connect(dial(&plan.collector)?)?;
        let splices = connection.reader.can_splice() && plan.renderer.is_untouched();
        let mut places: Vec<_> =
            output.logs.iter().map(|(name, log)| (name.to_vec(), log.at.place)).collect();
        places.sort_by_cached_key(|(name, _)| (output.cut.as_deref() != Some(name), name.clone()));
        let is_first = !shared.places().has_started;
        let start = if is_first { plan.start } else { Start::Origin };
        let (size, globs) = (if splices { MAX_DATA } else { COPIED }, plan.globs.clone());
        Subscription { start, is_once: plan.is_once, size, globs, places }
            .send(&mut connection.writer)?;
        output.wait_afresh();
        let (names, begun) = (HashMap::new(), is_first.then(Vec::new));
        Ok(Self { plan, shared, output, connection, splices, names, begun })
    }

    /// Reads until the end of a single run, or until told to stop.
    pub fn run(&mut self) -> Result<(), Fault> {
        while !self.shared.is_stopping() {
            let mut state = PollFlags::empty();
            if !self.connection.reader.wait(Some(Duration::ZERO))? {
                let Output { outlet, .. } = &self.output;
                let due = [outlet.deadline(), self.output.deadline(), self.shared.places().save_at];
                let input = Some((self.connection.reader.as_fd(), PollFlags::IN));
                [_, state] = self
                    .shared
                    .bell
                    .wait(due.into_iter().flatten().min(), [input, outlet.watched()]);
                // Only now: while frames wait, the rest of a record may be among them.
                if !self.connection.reader.wait(Some(Duration::ZERO))? {
                    self.output.release(Instant::now())?;
                }
            } else if !self.receive()? {
                return Ok(self.output.release(Instant::now() + self.plan.renderer.patience)?);
            }
            self.output.outlet.tend(state)?;
            self.shared.places().deliver(self.output.outlet.delivered());
            let save_at = self.shared.places().save_at;
            if save_at.is_some_and(|due| due <= Instant::now()) {
                self.shared.try_save();
            }
        }
        Ok(())
    }

    /// Acts on one frame, and returns whether more follow.
    fn receive(&mut self) -> Result<bool, Fault> {
        let frame = self.connection.reader.frame()?;
        match Event::parse(&frame)? {
            Event::Begin { source, name, place } => {
                let (name, at) = (Name::from(name), Bookmark { place, is_emptied: false });
                self.names.insert(source, name.clone());
                match &mut self.begun {
                    Some(begun) => begun.push((name, at)),
                    None if self.output.logs.get(&name).is_some_and(|it| it.at.place == place) => {}
                    None => {
                        self.lose(&name, "was replaced at the collector");
                        self.output.jump(&name, at)?;
                    }
                }
            }
            Event::Listed => self.listed()?,
            Event::Data { source, ends_line } => {
                let (name, _) = self.log(source)?;
                let is_bulk = self.splices && ends_line && frame.payload_len > NOT_SPLICED;
                if is_bulk && self.output.takes_as_is(&name) {
                    let before = self.output.outlet.written();
                    let result = self.splice();
                    self.output.passed(
                        &name,
                        self.output.outlet.written() - before,
                        result.is_ok(),
                    );
                    result?;
                } else {
                    self.output.take(&name, self.connection.reader.payload(MAX_DATA)?)?;
                    self.shared.counts.received[1].add(frame.payload_len);
                }
            }
            Event::Missed { source, len } => {
                let (name, mut at) = self.log(source)?;
                let shown = String::from_utf8_lossy(&name);
                say(format_args!(
                    "missed {len} bytes of {shown}: they were deleted at the collector"
                ));
                self.shared.counts.gaps.add(1);
                self.shared.counts.missed.add(len);
                at.place.position = at.place.position.checked_add(len).ok_or(Malformed)?;
                self.output.jump(&name, Bookmark { is_emptied: false, ..at })?;
            }
            Event::Emptied { source } => {
                let (name, at) = self.log(source)?;
                self.output.jump(&name, Bookmark { is_emptied: true, ..at })?;
            }
            Event::Forgotten { name } => {
                let name = Name::from(name);
                self.lose(&name, "is unknown to the collector");
                self.names.retain(|_, other| *other != name);
                self.output.forget(&name)?;
            }
            Event::End => return Ok(false),
        }
        Ok(true)
    }

    fn listed(&mut self) -> io::Result<()> {
        if let Some(begun) = self.begun.take() {
            begun.iter().try_for_each(|(name, at)| self.output.jump(name, *at))?;
            self.shared.places().deliver(begun.into_iter().map(|(name, at)| (name, Some(at))));
            self.shared.places().has_started = true;
            self.shared.try_save();
        }
        let (count, Plan { collector, .. }) = (self.names.len(), self.plan);
        let path =
            if self.splices && self.output.outlet.is_plain() { "zero-copy" } else { "copying" };
        say(format_args!(
            "reading {count} {} from {collector} ({}, {path}){}",
            if count == 1 { "log" } else { "logs" },
            self.connection.writer.protection(),
            if count == 0 { "; a pattern is HOST/PATH, such as '*/var/log/**'" } else { "" },
        ));
        Ok(())
    }

    fn log(&self, source: u64) -> Result<(Name, Bookmark), Malformed> {
        let name = self.names.get(&source).ok_or(Malformed)?;
        Ok((name.clone(), self.output.logs.get(name).ok_or(Malformed)?.at))
    }

    /// Reports that a log's place means nothing any more, unless it was read to its end.
    fn lose(&self, name: &Name, what: &str) {
        if self.output.logs.get(name).is_some_and(|log| !log.at.is_emptied) {
            let name = String::from_utf8_lossy(name);
            say(format_args!("{name} {what}: an unknown number of bytes may have been missed"));
            self.shared.counts.gaps.add(1);
        }
    }

    /// Passes the payload on without reading it.
    fn splice(&mut self) -> Result<(), Fault> {
        let (reader, outlet) = (&mut self.connection.reader, &mut self.output.outlet);
        let [spliced, copied] = &self.shared.counts.received;
        let (ahead, len) = reader.hand_over();
        outlet.write(ahead)?;
        copied.add(ahead.len() as u64);
        let mut pump = Pump::starting_at(Method::Splice);
        pump.set_len(len);
        let result = loop {
            let before = pump.moved();
            let progress = pump.run(&*reader, &*outlet, u64::MAX);
            outlet.count(pump.moved() - before);
            match progress.map(|progress| progress.stop) {
                Ok(Stop::Done) => break Ok(()),
                Ok(Stop::SinkFull) => outlet.wait_for_room()?,
                Ok(_) => _ = reader.wait(None)?,
                Err(error) if error.side() == pagepass::Side::Source => {
                    break Err(Fault::Collector(io::Error::from(error).into()));
                }
                Err(error) => break Err(Fault::Receiver(error.into())),
            }
        };
        spliced.add(pump.moved_by(Method::Splice));
        copied.add(pump.moved_by(Method::ReadWrite));
        result
    }
}
