//! The command line of `copy`.

mod kinds;
mod typed;

use std::path::PathBuf;

use pagepass::Method;

use self::typed::{Attribute, Typed};
use crate::base::failure::Failure;
use crate::base::rate;
use crate::fs::transfer::landing::Aim;
use crate::fs::transfer::operands::Operands;
use crate::fs::transfer::options::{Existing, Follow, Options, When};

const DEFAULT_JOBS: u16 = 4;
const MOST_JOBS: u16 = 256;

#[derive(clap::Args)]
#[command(args_override_self = true, disable_help_flag = true)]
pub struct Args {
    #[command(flatten)]
    typed: Typed,

    /// The sources, then the destination. One side may be [USER@]HOST:PATH, or the sources URLs
    #[arg(value_name = "PATH", required_unless_present_any = ["far_end", "short_help"])]
    paths: Vec<PathBuf>,
    /// Copy every source into DIR
    #[arg(long, value_name = "DIR", conflicts_with = "no_target_directory")]
    target_directory: Option<PathBuf>,
    /// Same as --target-directory, as in cp
    #[arg(short = 't', value_name = "DIR")]
    #[arg(conflicts_with_all = ["no_target_directory", "target_directory"])]
    short_t: Option<PathBuf>,
    /// The destination is the copy itself, even if it is a directory
    #[arg(short = 'T', long)]
    no_target_directory: bool,

    /// Copy directories and all that is in them
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
    /// Same as -r -P --preserve=all
    #[arg(short, long)]
    archive: bool,
    /// Same as --preserve=mode,ownership,timestamps
    #[arg(short = 'p')]
    preserve_usual: bool,
    /// Keep these attributes
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "usual")]
    preserve: Vec<Attribute>,
    /// Leave out these attributes, despite an earlier -a or -p
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    no_preserve: Vec<Attribute>,
    /// Follow every symbolic link in the source
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Follow no symbolic link in the source
    #[arg(short = 'P', long)]
    no_dereference: bool,
    /// Follow only the symbolic links named on the command line
    #[arg(short = 'H')]
    follow_operands: bool,
    /// Do not descend into other file systems
    #[arg(short = 'x', long)]
    one_file_system: bool,
    /// Leave out what matches, such as '*.tmp', 'cache/' or '/logs/old'
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,

    /// Leave existing files alone
    #[arg(long)]
    no_clobber: bool,
    /// Same as --no-clobber, as in cp; it is not a dry run
    #[arg(short = 'n')]
    short_n: bool,
    /// Replace only files that are older than their source
    #[arg(short, long)]
    update: bool,
    /// Replace write-protected files too
    #[arg(short, long)]
    force: bool,
    /// Write into existing files as cp does; a kill then leaves half a file
    #[arg(long)]
    inplace: bool,
    /// List what would be copied, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Share disk blocks with the source
    #[arg(long, value_name = "WHEN", default_value = "auto", ignore_case = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    reflink: When,
    /// Keep holes (auto), also turn zeros into holes (always), or fill them (never)
    #[arg(long, value_name = "WHEN", default_value = "auto", ignore_case = true)]
    sparse: When,
    /// Try this method first: reflink, copy-file-range, sendfile, splice, mmap or read-write
    #[arg(long, conflicts_with = "direct")]
    method: Option<Method>,
    /// Bypass the page cache with O_DIRECT, and share no blocks
    #[arg(long)]
    direct: bool,
    /// Make the result durable before exiting
    #[arg(long)]
    sync: bool,
    /// Compare each copy with its source by BLAKE3 before it gets its name
    #[arg(long)]
    verify: bool,
    /// Store the copies' hashes in FILE, for `b3sum --check`
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    pub manifest: Option<PathBuf>,
    /// For a database in backup mode: take each file's first length, and let files vanish
    #[arg(long)]
    allow_changing: bool,
    /// Threads or connections [default: a thread per core, 16 if they wait; 4 connections]
    #[arg(short, long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_JOBS)))]
    jobs: Option<u16>,
    /// At most this many bytes a second, such as 50M
    #[arg(long, value_name = "RATE", value_parser = rate::parse)]
    #[arg(aliases = ["rate", "limit-rate"])]
    rate_limit: Option<u64>,
    /// The same in rsync's unit: a bare number is KiB a second, and 0 is no limit
    #[arg(long, value_name = "RATE", value_parser = crate::base::rate::parse_kibibytes, overrides_with = "rate_limit")]
    bwlimit: Option<u64>,

    /// List what is copied
    #[arg(short, long)]
    verbose: bool,
    /// Show no progress bar
    #[arg(short, long)]
    pub quiet: bool,
    /// Print the totals as JSON, with bytes and files per method
    #[arg(long)]
    pub json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    /// rsync's users type `-avh`, and help with exit 0 would pass for a finished copy.
    #[arg(short = 'h', hide = true)]
    short_help: bool,

    #[command(flatten)]
    pub remote: crate::net::remote::Args,
    #[command(flatten)]
    pub download: crate::net::download::Args,
    #[command(flatten)]
    pub retry: crate::net::retry::Args,
}

impl Args {
    /// Whether this is `copy -h`, with nothing to copy.
    pub fn wants_help(&self) -> bool {
        self.short_help && self.paths.is_empty()
    }

    /// What to say about flags that rsync's users would take for something else.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        let is_tree = self.recursive || self.archive;
        let n = "-n keeps existing files and copies the rest, as in cp; rsync's -n is --dry-run \
            here (--no-clobber does the same without this notice)";
        let t = |directory: &PathBuf| {
            format!(
                "-t makes '{}' the destination, as in cp; rsync's -t is --preserve=timestamps here \
                 (--target-directory does the same without this notice)",
                directory.display()
            )
        };
        let notices = [self.short_n.then(|| n.to_owned()), self.short_t.as_ref().map(t)];
        notices.into_iter().flatten().filter(move |_| is_tree)
    }

    pub fn operands(&self) -> Result<Operands, Failure> {
        if self.short_help {
            let remedy = "leave it out: sizes are always readable, and --help prints the help";
            return Err(Failure::usage("-h is not a flag of a copy").remedy(remedy));
        }
        let mut sources = self.paths.clone();
        let (destination, aim) = match self.target_directory.as_ref().or(self.short_t.as_ref()) {
            Some(directory) => (directory.clone(), Aim::Into),
            None if self.no_target_directory => (sources.pop().unwrap_or_default(), Aim::Onto),
            None => (sources.pop().unwrap_or_default(), Aim::Either),
        };
        match (sources.len(), aim) {
            (0, _) => Err(Failure::usage("there is no destination").remedy("give SRC... DST")),
            (2.., Aim::Onto) => Err(Failure::usage("-T takes one source and one destination")),
            (2.., _) => Ok(Operands { sources, destination, aim: Aim::Into }),
            _ => Ok(Operands { sources, destination, aim }),
        }
    }

    pub fn options(&self) -> Result<Options, Failure> {
        let recursive = self.recursive || self.archive;
        let options = Options {
            recursive,
            follow: (self.typed.follow()).unwrap_or(if recursive {
                Follow::Never
            } else {
                Follow::Always
            }),
            one_file_system: self.one_file_system,
            exclude: self.exclude.clone(),
            preserve: self.typed.preserve(),
            existing: match () {
                () if self.no_clobber || self.short_n => Existing::Keep,
                () if self.update => Existing::ReplaceOlder,
                () => Existing::Replace,
            },
            force: self.force,
            inplace: self.inplace,
            reflink: self.reflink,
            sparse: self.sparse,
            method: self.method,
            direct: self.direct,
            sync: self.sync,
            verify: self.verify,
            manifest: self.manifest.is_some(),
            allow_changing: self.allow_changing,
            dry_run: self.dry_run,
            verbose: self.verbose || self.dry_run,
            jobs: self.jobs.unwrap_or(DEFAULT_JOBS).into(),
            jobs_are_fixed: self.jobs.is_some(),
            rate: self.rate_limit.or(self.bwlimit.filter(|&rate| rate > 0)),
            mirror: None,
        };
        check_sharing(&options)?;
        Ok(options)
    }
}

/// Refuses to both ask for shared blocks and forbid them.
fn check_sharing(options: &Options) -> Result<(), Failure> {
    let asked = match options.method {
        Some(method) if options.reflink == When::Always && method != Method::Reflink => {
            return Err(Failure::usage(format!("--reflink=always rules out --method {method}")));
        }
        _ if options.reflink == When::Always => "--reflink=always".to_owned(),
        Some(method @ (Method::Reflink | Method::CopyFileRange)) => format!("--method {method}"),
        _ => return Ok(()),
    };
    if options.may_share_blocks() {
        return Ok(());
    }
    let message = format!("{asked} may share the source's blocks");
    Err(Failure::usage(message).remedy("drop it, or --direct, --sparse and --reflink=never"))
}
