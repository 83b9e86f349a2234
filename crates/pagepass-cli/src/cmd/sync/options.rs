//! From the flags to the engine's settings.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::Mode;

use super::args::{Args, Info};
use super::rules::read_list;
use crate::base::failure::Failure;
use crate::fs::transfer::entry::c_string;
use crate::fs::transfer::mirror::chmod::Clause;
use crate::fs::transfer::mirror::filter::Filter;
use crate::fs::transfer::mirror::{Backup, Deletion, Mirror, Test, Verbosity};
use crate::fs::transfer::operands::{Kind, Operands};
use crate::fs::transfer::options::{Follow, Options, Preserve, When};
use crate::net::{download, remote, retry};

/// What `--timeout=0` stands for.
const FOR_EVER: u64 = 365 * 24 * 3600;

impl Args {
    /// Whether this is `sync -h`, with nothing to sync.
    pub fn wants_help(&self) -> bool {
        self.human_readable && self.paths.is_empty()
    }

    /// The sources and the destinations.
    pub fn operands(&self) -> Result<(Vec<PathBuf>, Vec<PathBuf>), Failure> {
        let (mut sources, mut destinations) = (self.paths.clone(), self.to.clone());
        if destinations.is_empty() {
            destinations.extend(sources.pop());
        }
        let refusals = [
            (sources.is_empty(), "give a source and a destination: SRC... DST"),
            (
                sources.iter().chain(&destinations).any(|path| path.as_os_str().is_empty()),
                "a path is empty",
            ),
            (self.files_from.is_some() && sources.len() > 1, "--files-from takes one source"),
            (
                self.remove_source_files && destinations.len() > 1,
                "--remove-source-files takes one destination",
            ),
        ];
        first_refusal(refusals).map(|()| (sources, destinations))
    }

    pub fn shows_progress(&self) -> bool {
        !self.quiet
            && (self.progress || self.partial_progress || self.info.contains(&Info::Progress2))
    }

    pub fn options(&self) -> Result<Options, Failure> {
        let implied =
            |id: &str, is_typed: bool| (is_typed || self.archive) && !self.negations.has(id);
        let mirror = self.mirror(implied)?;
        // Which name of a file comes first must not depend on a race among threads.
        let is_ordered = self.hard_links && mirror.verbosity != Verbosity::Silent;
        Ok(Options {
            recursive: true,
            follow: if self.copy_links { Follow::Always } else { Follow::Never },
            one_file_system: self.one_file_system,
            preserve: Preserve {
                mode: implied("perms", self.perms) || self.acls,
                owner: true,
                times: implied("times", self.times),
                links: self.hard_links,
                xattrs: self.xattrs,
                skips_acls: !self.acls,
                skips_directory_times: self.omit_dir_times,
                default_mode: false,
            },
            force: true,
            inplace: self.inplace,
            sparse: if self.sparse { When::Always } else { When::Auto },
            dry_run: self.dry_run,
            jobs: self.jobs.unwrap_or(if is_ordered { 1 } else { 4 }).into(),
            jobs_are_fixed: self.jobs.is_some() || is_ordered,
            rate: self.bwlimit.filter(|&rate| rate > 0),
            mirror: Some(mirror),
            ..Options::default()
        })
    }

    fn mirror(&self, implied: impl Fn(&str, bool) -> bool) -> Result<Mirror, Failure> {
        let files =
            self.files_from.as_deref().map(|path| read_list(path, self.from0)).transpose()?;
        let files = files.map(|lines| lines.into_iter().flat_map(CString::new).collect());
        // With a list of files, -a does not imply -r.
        let recursive =
            if files.is_some() { self.recursive } else { implied("recursive", self.recursive) };
        let directories = recursive || self.dirs || files.is_some();
        let deletes = self.delete || self.delete_before || self.delete_excluded;
        first_refusal([(deletes && !directories, "--delete needs -r, -a or -d")])?;
        let (mut rules, backup) = (self.rules.read(self.from0)?, self.backup()?);
        if let Some(Backup { directory: None, suffix }) =
            backup.as_ref().filter(|_| deletes && !self.delete_excluded)
        {
            rules.push([b"P *", suffix.to_bytes()].concat());
        }
        Filter::new(&rules, false).map_err(Failure::usage)?;
        let (user, group) = self
            .chown
            .as_deref()
            .map_or(("", ""), |both| both.split_once(':').unwrap_or((both, "")));
        let lists = self.verbose
            || self.progress
            || self.partial_progress
            || self.info.contains(&Info::Name);
        Ok(Mirror {
            recursive,
            directories,
            relative: (self.relative || files.is_some()) && !self.negations.has("relative"),
            prunes_empty: self.prune_empty_dirs,
            symlinks: implied("links", self.links),
            specials: implied("nodes", self.nodes),
            rules,
            files,
            owner: implied("owner", self.owner) || !user.is_empty(),
            group: implied("group", self.group) || !group.is_empty(),
            numeric_ids: self.numeric_ids,
            chown: [user, group].map(|name| (!name.is_empty()).then(|| name.to_owned())),
            chmod: self.chmod()?,
            test: match () {
                () if self.checksum => Test::Checksum,
                () if self.size_only => Test::SizeOnly,
                () if self.ignore_times => Test::Never,
                () => Test::Time,
            },
            modify_window: self.modify_window.and_then(|seconds| seconds.try_into().ok()),
            skips_missing: self.existing,
            skips_existing: self.ignore_existing,
            skips_newer: self.update,
            deletion: if deletes { Deletion::Last } else { Deletion::Never },
            deletes_excluded: self.delete_excluded,
            max_delete: self.max_delete.map(|most| most.try_into().unwrap_or(0)),
            allows_empty_source: self.allow_empty_source,
            clears_directories: deletes || self.force,
            backup,
            link_dest: self.link_dest.iter().map(c_string).collect(),
            makes_path: self.mkpath,
            removes_sources: self.remove_source_files,
            whole_file: self.whole_file && !self.negations.has("whole_file"),
            compress: self.compress && !self.negations.has("compress"),
            verbosity: match () {
                () if self.quiet => Verbosity::Silent,
                () if self.itemize_changes => Verbosity::Itemized,
                () if lists && !self.info.contains(&Info::Name0) => Verbosity::Names,
                () => Verbosity::Silent,
            },
            is_push: false,
        })
    }

    fn backup(&self) -> Result<Option<Backup>, Failure> {
        let directory = self.backup_dir.as_ref().map(c_string);
        let usual = if directory.is_some() { "" } else { "~" };
        let suffix = self.suffix.as_deref().unwrap_or(usual.as_ref());
        first_refusal([
            (suffix.as_bytes().contains(&b'/'), "--suffix cannot have a slash"),
            (suffix.is_empty() && directory.is_none(), "an empty --suffix needs --backup-dir"),
        ])?;
        Ok((self.backup || directory.is_some())
            .then(|| Backup { directory, suffix: c_string(suffix) }))
    }

    fn chmod(&self) -> Result<Vec<Clause>, Failure> {
        // Only setting it tells what it was. No other thread runs yet.
        let umask = rustix::process::umask(Mode::empty());
        rustix::process::umask(umask);
        let clauses = self.chmod.iter().map(|text| Clause::parse(text, umask.bits()));
        clauses
            .collect::<Result<_, _>>()
            .map_err(|why| Failure::usage(format_args!("--chmod: {why}")))
    }

    /// Fits the options to one kind of operands.
    pub fn adapt(
        &self,
        mut options: Options,
        operands: &Operands,
        kind: Kind,
        is_push: bool,
    ) -> Result<Options, Failure> {
        let rules = options.mirror.as_mut().expect("these are the options of a sync");
        rules.is_push = is_push;
        if kind == Kind::Remote && self.jobs.is_none() {
            // One thread walks in any case.
            options.jobs = 4;
        }
        if kind != Kind::Download {
            let needs_url = !self.header.is_empty() || self.cacert.is_some();
            return first_refusal([(needs_url, "--header and --cacert need a URL")])
                .map(|()| options);
        }
        let has_files = Filter::new(&rules.rules, false)
            .is_ok_and(|filter| filter.file_names().next().is_some());
        let unfit = [
            (self.checksum, "-c"),
            (self.relative, "-R"),
            (self.prune_empty_dirs, "-m"),
            (self.inplace, "--inplace"),
            (self.files_from.is_some(), "--files-from"),
            (self.remove_source_files, "--remove-source-files"),
            (has_files, "a dir-merge rule"),
            (operands.sources.len() > 1, "a second source"),
        ];
        if let Some((_, flag)) = unfit.into_iter().find(|(is_typed, _)| *is_typed) {
            return Err(Failure::usage(format_args!("{flag} does not work with a URL")));
        }
        first_refusal([(
            !rules.recursive,
            "a URL needs -r or -a; `pagepass copy` fetches single files",
        )])?;
        // Of a file's attributes, a server tells only its date.
        [rules.owner, rules.group] = rules.chown.each_ref().map(Option::is_some);
        let (times, mode) =
            (options.preserve.times, options.preserve.mode && !rules.chmod.is_empty());
        let preserve = Preserve {
            times,
            mode,
            owner: true,
            skips_acls: true,
            skips_directory_times: true,
            ..Preserve::default()
        };
        if mode {
            rules
                .chmod
                .splice(..0, ["D755", "F644"].into_iter().flat_map(|text| Clause::parse(text, 0)));
        }
        Ok(Options { preserve, recursive: false, ..options })
    }

    pub fn retry(&self) -> retry::Args {
        let seconds = self
            .timeout
            .map_or(60, |seconds| if seconds == 0 { FOR_EVER } else { seconds.min(FOR_EVER) });
        retry::Args {
            retries: self.retries.unwrap_or(5),
            stall_timeout: Duration::from_secs(seconds),
        }
    }

    pub fn remote(&self) -> remote::Args {
        let mut args = remote::Args::default();
        (args.rsh, args.remote_path) = (self.rsh.clone(), self.remote_path.clone());
        (args.plain, args.port, args.ssh_only) = (self.plain, self.data_port, self.ssh_only);
        args
    }

    pub fn download(&self) -> download::Args {
        let mut args = download::Args::default();
        (args.header, args.cacert) = (self.header.clone(), self.cacert.clone());
        args
    }
}

fn first_refusal<const N: usize>(refusals: [(bool, &str); N]) -> Result<(), Failure> {
    refusals
        .into_iter()
        .find(|(applies, _)| *applies)
        .map_or(Ok(()), |(_, why)| Err(Failure::usage(why)))
}
