//! `pagepass sync URL DST`: a listed folder as the source. Each file is an ordinary download.

use std::collections::HashMap;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pagepass::Side;
use pagepass_http::field;
use rustix::fs::FileType;

use super::checksum::Checksum;
use super::error::DownloadError;
use super::listing::{self, Row};
use super::remote::{Remote, Reply, Want};
use super::transfer::Transfer;
use super::{Args, agent, fields, file_name, parse};
use crate::base::failure::Failure;
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::entry::{Entry, Meta, Name, c_string};
use crate::fs::transfer::fault::{Fault, Result};
use crate::fs::transfer::landing::Landing;
use crate::fs::transfer::mirror::filter::{End, Filter, Scope, lines};
use crate::fs::transfer::mirror::{Item, Listing};
use crate::fs::transfer::names::is_work_name;
use crate::fs::transfer::operands::Operands;
use crate::fs::transfer::report::{Console, Count};
use crate::fs::transfer::target::{Dir, Origin, Target};
use crate::net::http::{Agent, Connection, Url};
use crate::net::retry::{self, Retries};

/// The most bytes in a listing or in `SHA256SUMS`.
const MAX_TEXT: usize = 256 << 20;
/// A server that follows a link to a folder's parent has no bottom.
const MAX_DEPTH: usize = 100;
const SUMS: &[u8] = b"SHA256SUMS";

struct Folders<'a> {
    agent: Agent,
    /// As it was typed.
    top: Url,
    fields: Vec<(String, String)>,
    retry: &'a retry::Args,
    engine: &'a Engine,
    filter: &'a Filter,
    console: &'a Console,
    idle: Mutex<Vec<Connection>>,
    /// By the path from the top.
    sums: Mutex<HashMap<Vec<u8>, Checksum>>,
    total: AtomicU64,
}

pub fn mirror(
    args: &Args,
    retry: &retry::Args,
    operands: &Operands,
    engine: &Engine,
    filter: &Filter,
    console: &Console,
) -> std::result::Result<(), Failure> {
    let (Engine { options, report, .. }, top) = (engine, parse(&operands.sources[0])?);
    // As with a path, no slash means the folder itself.
    let name = (!top.path().ends_with('/')).then(|| file_name(&top)).transpose()?;
    let landing = Landing::for_mirror(&operands.destination, false, options)?;
    let folders = Folders {
        agent: agent(args, retry)?,
        top,
        fields: fields(&args.header)?,
        retry,
        engine,
        filter,
        console,
        idle: Mutex::default(),
        sums: Mutex::default(),
        total: 0.into(),
    };
    let root = Target::open(
        landing,
        &[folders.top.to_string().into()],
        Origin::Local,
        options.clone(),
        report.clone(),
    )?;
    let work = || {
        let mut entry = Entry::placeholder();
        root.target.adapt(&mut entry);
        let dir = root.directory(&entry)?;
        let Some(name) = name else { return folders.walk(&dir, &folders.top, 0) };
        let row = Row { name: name.into_bytes(), is_directory: true, state: None };
        folders.enter(&dir, &folders.top, &row, 0);
        Ok(())
    };
    let shown = Name { to: c".".into(), operand: Some(c_string(folders.top.to_string())) };
    console.watch(
        &report.counts,
        || report.position(),
        || {
            work().unwrap_or_else(|fault| report.fault(&root.place, &shown, fault));
            root.target.finish();
        },
    );
    Ok(())
}

impl Folders<'_> {
    fn walk(&self, dir: &Arc<Dir>, url: &Url, depth: usize) -> Result<()> {
        let (report, prefix) = (&self.engine.report, dir.place.prefix());
        let not_listed = || Fault::source("list", "the server sends no listing of a folder");
        let mut rows = listing::parse(&self.text(url, "application/json, text/html")?)
            .ok_or_else(not_listed)?;
        report.counts.add(Count::EmptySources, (depth == 0 && rows.is_empty()).into());
        if let Some(row) = rows.iter().find(|row| row.name == SUMS && !row.is_directory) {
            self.read_sums(&self.text(&link(url, row), "*/*")?, &prefix)?;
        }
        rows.retain(|row| {
            let path = [&prefix[..], &row.name].concat();
            !is_work_name(&name_of(url, row).to)
                && !self.filter.excludes(End::Source, &Scope::default(), &path, row.is_directory)
        });
        let items = self.in_parallel(&rows, |row| {
            let mut entry =
                Entry { name: name_of(url, row), meta: Meta::default(), xattrs: Vec::new() };
            let state = (!row.is_directory)
                .then(|| row.state.map_or_else(|| self.head(&link(url, row)), Ok));
            match state {
                Some(Ok((size, seconds))) => {
                    let mode = FileType::RegularFile.as_raw_mode() | 0o666;
                    entry.meta =
                        Meta { mode, size, modified: (seconds, 0), links: 1, ..entry.meta };
                    dir.target.adapt(&mut entry);
                }
                Some(Err(fault)) => report.fault(&dir.place, &entry.name, fault),
                None => {}
            }
            Item { entry, text: None }
        });
        let bytes = items.iter().fold(0, |sum: u64, item| sum.saturating_add(item.entry.meta.size));
        report.counts.add(Count::Listed, items.len() as u64);
        report.counts.add(Count::ListedBytes, bytes);
        self.console.set_total(self.total.fetch_add(bytes, Relaxed).saturating_add(bytes));
        let listing = Listing { items, completes: true, ..Listing::default() };
        let needed = dir.sift(&listing)?.into_iter().zip(rows.iter().zip(&listing.items));
        let needed: Vec<_> =
            needed.filter_map(|(is_needed, file)| is_needed.then_some(file)).collect();
        self.in_parallel(&needed, |(row, Item { entry, .. })| {
            let checksum = self.sums.lock().unwrap().remove(&[&prefix[..], &row.name].concat());
            let fetched = self.fetch(dir, &link(url, row), entry, checksum);
            fetched.unwrap_or_else(|fault| report.fault(&dir.place, &entry.name, fault));
        });
        rows.iter()
            .filter(|row| row.is_directory)
            .for_each(|row| self.enter(dir, url, row, depth + 1));
        Ok(())
    }

    fn enter(&self, dir: &Arc<Dir>, url: &Url, row: &Row, depth: usize) {
        let mut entry = Entry { name: name_of(url, row), ..Entry::placeholder() };
        entry.meta.links = 1;
        dir.target.adapt(&mut entry);
        let result = match depth {
            _ if dir.target.is_interrupted() => Ok(()),
            MAX_DEPTH => Err(Fault::source("list", format!("it is {MAX_DEPTH} levels deep"))),
            _ => dir.directory(&entry).and_then(|child| self.walk(&child, &link(url, row), depth)),
        };
        result.unwrap_or_else(|fault| self.engine.report.fault(&dir.place, &entry.name, fault));
    }

    fn fetch(
        &self,
        dir: &Arc<Dir>,
        url: &Url,
        entry: &Entry,
        checksum: Option<Checksum>,
    ) -> Result<()> {
        let Engine { options, report, .. } = self.engine;
        if options.dry_run {
            return dir.admit(entry).map(|slot| slot.into_iter().for_each(|slot| slot.pretend()));
        }
        let transfer = Transfer {
            remote: Remote { is_checked: checksum.is_some(), ..self.remote(url, &self.fields) },
            dir,
            name: &entry.name,
            args: &Args { checksum, ..Args::default() },
            retry: self.retry,
            options,
            report,
            engine: self.engine,
            announce: &|_| {},
            moved: Default::default(),
            may_be_mixed: false.into(),
        };
        transfer.run()
    }

    fn read_sums(&self, text: &[u8], prefix: &[u8]) -> Result<()> {
        let mut sums = self.sums.lock().unwrap();
        for line in lines(text) {
            let (hex, name) = listing::parse_sum(line).ok_or_else(|| {
                Fault::source("check", "its SHA256SUMS is not as sha256sum writes it")
            })?;
            let checksum =
                format!("sha256:{hex}").parse().map_err(|why| Fault::source("check", why))?;
            sums.insert([prefix, &name].concat(), checksum);
        }
        Ok(())
    }

    /// A file's size and time, for a listing that rounds them. With no date, it is always fetched.
    fn head(&self, url: &Url) -> Result<(u64, i64)> {
        self.ask(url, Want::Head, "*/*", |reply| {
            let size = reply.response.bytes("Content-Length").and_then(field::number).unwrap_or(0);
            Ok((size, reply.modified().map_or(i64::MAX, |time| time.0)))
        })
    }

    fn text(&self, url: &Url, accept: &str) -> Result<Vec<u8>> {
        self.ask(url, Want::Whole, accept, |reply| reply.response.body(MAX_TEXT))
    }

    fn ask<T>(
        &self,
        url: &Url,
        want: Want<'_>,
        accept: &str,
        read: impl Fn(&mut Reply) -> std::io::Result<T>,
    ) -> Result<T> {
        let fields = [&self.fields[..], &[("Accept".into(), accept.into())]].concat();
        let (remote, mut retries) = (self.remote(url, &fields), Retries::new(self.retry));
        loop {
            let idle = self.idle.lock().unwrap().pop();
            let answer = remote.get(url, want, idle).and_then(|mut reply| {
                let value =
                    read(&mut reply).map_err(|error| DownloadError::of_request(error, true))?;
                self.idle.lock().unwrap().extend(reply.response.into_idle());
                Ok(value)
            });
            match answer.map_err(|error| error.retry(&mut retries)) {
                Ok(value) => return Ok(value),
                Err(Ok((pause, _))) => std::thread::sleep(pause),
                Err(Err(DownloadError::Fatal(fault))) => return Err(fault),
                Err(Err(_)) => {
                    return Err(Fault::new(Side::Source, "list", std::io::ErrorKind::InvalidData));
                }
            }
        }
    }

    fn remote<'a>(&'a self, url: &'a Url, fields: &'a [(String, String)]) -> Remote<'a> {
        let (cookies, has_answered) = Default::default();
        Remote { agent: &self.agent, url, fields, is_checked: false, cookies, has_answered }
    }

    /// The results are in the order of `inputs`.
    fn in_parallel<T: Sync, R: Send>(&self, inputs: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
        let mut results: Vec<Option<R>> = inputs.iter().map(|_| None).collect();
        let queue = Mutex::new(inputs.iter().zip(&mut results));
        let next = || queue.lock().unwrap().next();
        let run =
            || std::iter::from_fn(next).for_each(|(input, result)| *result = Some(work(input)));
        std::thread::scope(|scope| {
            (1..self.engine.options.jobs.min(inputs.len())).for_each(|_| drop(scope.spawn(run)));
            run();
        });
        results.into_iter().flatten().collect()
    }
}

fn link(folder: &Url, row: &Row) -> Url {
    folder.join(&row.link()).expect("an encoded name is a valid link")
}

/// Messages show the URL.
fn name_of(folder: &Url, row: &Row) -> Name {
    let to: CString = c_string(OsStr::from_bytes(&row.name));
    Name { to, operand: Some(c_string(link(folder, row).to_string())) }
}
