//! `pagepass copy URL... DST`: downloads over HTTP and HTTPS.
//!
//! [`remote`] asks the server, [`attempt`] decides how to go on, [`ranges`] runs the connections
//! by a [`plan`], and [`body`] moves the bytes. The destination is the local copy's.

mod attempt;
mod body;
mod checksum;
mod error;
mod folder;
mod listing;
mod plan;
mod ranges;
mod remote;
mod transfer;

use std::collections::HashMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagepass_tls::Client;

pub use self::folder::mirror;

use self::checksum::Checksum;
use self::remote::Remote;
use self::transfer::Transfer;
use super::retry;
use crate::base::config;
use crate::base::failure::Failure;
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::entry::{Name, c_string};
use crate::fs::transfer::landing::Landing;
use crate::fs::transfer::operands::Operands;
use crate::fs::transfer::options::{Options, Preserve};
use crate::fs::transfer::report::Console;
use crate::fs::transfer::target::{Origin, Target};
use crate::net::http::{Agent, Url};

/// Fields that the download sets itself.
const OWN_FIELDS: [&str; 7] = [
    "host",
    "range",
    "if-range",
    "accept-encoding",
    "content-length",
    "transfer-encoding",
    "connection",
];

const NO_FOLDERS: &str = "-r and -a do not follow links; name each file, use `pagepass sync`, or leave them out to save the page";

#[derive(clap::Args, Default)]
#[group(id = "download")]
#[command(next_help_heading = "With a URL")]
pub struct Args {
    /// Keep the download only if it has this hash, such as sha256:HEX
    #[arg(long, value_name = "HASH")]
    checksum: Option<Checksum>,
    /// Send this field too, such as 'Authorization: Bearer X', or those in @FILE
    #[arg(long, value_name = "FIELD")]
    pub header: Vec<String>,
    /// Trust the certificates in FILE instead of the system's
    #[arg(long, value_name = "FILE")]
    pub cacert: Option<PathBuf>,
}

/// Downloads each source in turn. One that fails is reported, and the rest go on.
pub fn run(
    args: &Args,
    retry: &retry::Args,
    operands: &Operands,
    engine: &Engine,
    console: &Console,
) -> Result<(), Failure> {
    let (options, report) = (Arc::new(adapt(&engine.options, args, operands)?), &engine.report);
    let urls =
        operands.sources.iter().map(|source| parse(source)).collect::<Result<Vec<_>, _>>()?;
    check_names(&urls, &options)?;
    let fields = fields(&args.header)?;
    let agent = agent(args, retry)?;
    let position = || report.counts.position();

    let download = |url: &Url| {
        let landing = Landing::find(&operands.destination, operands.aim)?;
        let shown = PathBuf::from(url.to_string());
        let to = landing.rename.clone().map_or_else(|| file_name(url), Ok)?;
        let name = Name { to, operand: Some(c_string(&shown)) };
        let dir = Target::open(
            landing,
            &[shown],
            Origin::Local,
            Arc::clone(&options),
            Arc::clone(report),
        )?;
        let transfer = Transfer {
            remote: Remote {
                agent: &agent,
                url,
                fields: &fields,
                is_checked: args.checksum.is_some(),
                cookies: Default::default(),
                has_answered: false.into(),
            },
            dir: &dir,
            name: &name,
            args,
            retry,
            options: &options,
            report,
            engine,
            announce: &|to_come| console.set_total(position().saturating_add(to_come)),
            moved: Default::default(),
            may_be_mixed: false.into(),
        };
        transfer.run().unwrap_or_else(|fault| report.fault(&dir.place, &name, fault));
        dir.target.finish();
        Ok(())
    };
    console.watch(&report.counts, position, || {
        for url in &urls {
            download(url).unwrap_or_else(|failure| report.error(&failure));
        }
    });
    Ok(())
}

fn agent(args: &Args, retry: &retry::Args) -> Result<Agent, Failure> {
    let trust = args.cacert.as_deref().map(Client::trusting).transpose().map_err(Failure::new)?;
    Ok(Agent::new(trust, retry.stall_timeout))
}

/// Refuses the flags that a download cannot honour together.
fn adapt(options: &Options, args: &Args, operands: &Operands) -> Result<Options, Failure> {
    let refused = [
        (options.verify && args.checksum.is_none(), "to verify a download, give --checksum"),
        (args.checksum.is_some() && operands.sources.len() > 1, "--checksum takes one URL"),
        (args.checksum.is_some() && options.inplace, "--checksum rules out --inplace"),
    ];
    if let Some((_, why)) = refused.into_iter().find(|&(applies, _)| applies) {
        return Err(Failure::usage(why));
    }
    // Of a file's attributes, a server tells only its date.
    let preserve = Preserve { times: options.preserve.times, ..Preserve::default() };
    Ok(Options { preserve, verify: args.checksum.is_some(), ..options.clone() })
}

/// Refuses URLs that would not each give a file of their own.
fn check_names(urls: &[Url], options: &Options) -> Result<(), Failure> {
    let mut taken = HashMap::new();
    for url in urls {
        if options.recursive && url.path().ends_with('/') {
            return Err(Failure::usage(format_args!("{url} is a folder")).remedy(NO_FOLDERS));
        }
        if let Some(earlier) = file_name(url).ok().and_then(|name| taken.insert(name, url)) {
            let message = format_args!("{earlier} and {url} would get the same name");
            return Err(Failure::usage(message).remedy("download each to a name of its own"));
        }
    }
    Ok(())
}

fn parse(source: &Path) -> Result<Url, Failure> {
    // The message leaves the URL out, since it cannot tell which part is a password.
    let url = Url::try_from(source.as_os_str().as_bytes());
    url.map_err(|why| Failure::usage(format_args!("a URL is wrong: {why}")))
}

/// The name comes from the URL as it was typed, so no server can choose it.
fn file_name(url: &Url) -> Result<CString, Failure> {
    let name = Some(url.last_segment()).filter(|name| !matches!(&name[..], b"" | b"." | b".."));
    let name = name.filter(|name| !name.contains(&b'/')).and_then(|name| CString::new(name).ok());
    name.ok_or_else(|| {
        Failure::new(format_args!("{url} does not end in a file's name"))
            .remedy("give a file as the destination")
    })
}

fn fields(given: &[String]) -> Result<Vec<(String, String)>, Failure> {
    let mut fields = Vec::new();
    for flag in given {
        let Some(path) = flag.strip_prefix('@') else {
            fields.push(field(flag)?);
            continue;
        };
        for line in
            config::read_text(Path::new(path))?.lines().filter(|line| !line.trim().is_empty())
        {
            fields.push(field(line)?);
        }
    }
    Ok(fields)
}

fn field(line: &str) -> Result<(String, String), Failure> {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
    };
    let parts = line.trim().split_once(':');
    let parts =
        parts.filter(|(name, value)| is_name(name) && !value.trim().contains(char::is_control));
    let (name, value) =
        parts.ok_or_else(|| Failure::usage("--header takes one line, 'Name: value'"))?;
    if OWN_FIELDS.iter().any(|own| name.eq_ignore_ascii_case(own)) {
        return Err(Failure::usage(format_args!("--header cannot set {name}: the download does")));
    }
    Ok((name.into(), value.trim().into()))
}
