//! The flags of `pagepass sync`. Those that rsync has mean what they mean there.

use std::ffi::OsString;
use std::path::PathBuf;

use super::refused::Refused;
use super::rules::{Negations, Rules};

#[derive(clap::Args)]
#[command(disable_help_flag = true, args_override_self = true)]
#[command(
    override_usage = "pagepass sync [OPTIONS] SRC... DST\n       pagepass sync [OPTIONS] SRC... --to DST..."
)]
pub struct Args {
    /// The sources and the destination, each a PATH or HOST:PATH. A source can be a folder's URL.
    /// One that ends in a slash means the directory's contents
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,

    /// The same as -rlptgoD
    #[arg(short, long, help_heading = "What to send")]
    pub archive: bool,
    /// Go into directories
    #[arg(short, long, help_heading = "What to send")]
    pub recursive: bool,
    /// Make directories, but do not go into them
    #[arg(short, long, help_heading = "What to send")]
    pub dirs: bool,
    /// Copy symbolic links as links
    #[arg(short, long, help_heading = "What to send")]
    pub links: bool,
    /// Copy what symbolic links lead to
    #[arg(short = 'L', long, help_heading = "What to send")]
    pub copy_links: bool,
    /// Copy devices, FIFOs and sockets
    #[arg(short = 'D', help_heading = "What to send")]
    pub nodes: bool,
    /// Do not enter other file systems
    #[arg(short = 'x', long, help_heading = "What to send")]
    pub one_file_system: bool,
    /// Keep the whole path of each source, or what follows its /./
    #[arg(short = 'R', long, help_heading = "What to send")]
    pub relative: bool,
    /// Leave out directories that would hold no file
    #[arg(short = 'm', long, help_heading = "What to send")]
    pub prune_empty_dirs: bool,
    /// Send the paths in FILE, which are relative to the one source; - is stdin
    #[arg(long, value_name = "FILE", help_heading = "What to send")]
    pub files_from: Option<PathBuf>,
    /// Lines in --files-from, --exclude-from and --include-from end in NUL
    #[arg(short = '0', long, help_heading = "What to send")]
    pub from0: bool,

    /// Keep modes
    #[arg(short, long, help_heading = "Attributes")]
    pub perms: bool,
    /// Keep modification times
    #[arg(short, long, help_heading = "Attributes")]
    pub times: bool,
    /// Keep groups
    #[arg(short, long, help_heading = "Attributes")]
    pub group: bool,
    /// Keep owners, if the destination's end runs as root
    #[arg(short, long, help_heading = "Attributes")]
    pub owner: bool,
    /// Keep hard links
    #[arg(short = 'H', long, help_heading = "Attributes")]
    pub hard_links: bool,
    /// Keep ACLs and modes
    #[arg(short = 'A', long, help_heading = "Attributes")]
    pub acls: bool,
    /// Keep extended attributes
    #[arg(short = 'X', long, help_heading = "Attributes")]
    pub xattrs: bool,
    /// Do not keep the times of directories
    #[arg(short = 'O', long, help_heading = "Attributes")]
    pub omit_dir_times: bool,
    /// Turn runs of zeros into holes. Holes are kept in any case
    #[arg(short = 'S', long, help_heading = "Attributes")]
    pub sparse: bool,
    /// Change modes on the way, such as D755,F644 or go-w
    #[arg(long, value_name = "MODES", help_heading = "Attributes")]
    #[arg(value_delimiter = ',')]
    pub chmod: Vec<String>,
    /// Give everything this owner, this group, or both
    #[arg(long, value_name = "USER:GROUP", help_heading = "Attributes")]
    pub chown: Option<String>,
    /// Match users and groups by number, not by name
    #[arg(long, help_heading = "Attributes")]
    pub numeric_ids: bool,

    /// Compare the bytes of files that have the same size
    #[arg(short, long, help_heading = "What is up to date")]
    pub checksum: bool,
    /// Take a file of the right size as up to date
    #[arg(long, help_heading = "What is up to date")]
    pub size_only: bool,
    /// Take no file as up to date
    #[arg(short = 'I', long, help_heading = "What is up to date")]
    pub ignore_times: bool,
    /// Take times as equal that are at most this far apart
    #[arg(short = '@', long, value_name = "SECONDS", help_heading = "What is up to date")]
    #[arg(allow_negative_numbers = true)]
    pub modify_window: Option<i64>,
    /// Leave files that are newer than their source
    #[arg(short, long, help_heading = "What is up to date")]
    pub update: bool,
    /// Make nothing new
    #[arg(long, help_heading = "What is up to date")]
    #[arg(alias = "ignore-non-existing")]
    pub existing: bool,
    /// Change no file that exists
    #[arg(long, help_heading = "What is up to date")]
    pub ignore_existing: bool,

    /// Delete what the source lacks, once all of it has been read without an error
    #[arg(long, help_heading = "Deleting")]
    #[arg(aliases = ["del", "delete-during", "delete-delay", "delete-after"])]
    pub delete: bool,
    /// Delete first, to make room
    #[arg(long, help_heading = "Deleting")]
    pub delete_before: bool,
    /// Delete what is excluded too
    #[arg(long, help_heading = "Deleting")]
    pub delete_excluded: bool,
    /// Delete at most N files and directories
    #[arg(long, value_name = "N", help_heading = "Deleting")]
    #[arg(allow_negative_numbers = true)]
    pub max_delete: Option<i64>,
    /// Delete even if a source directory is empty
    #[arg(long, help_heading = "Deleting")]
    pub allow_empty_source: bool,
    /// Delete a directory that is not empty to make room for a file
    #[arg(long, help_heading = "Deleting")]
    pub force: bool,
    /// Remove each source file once its copy is on the disk, unless it has changed
    #[arg(long, help_heading = "Deleting")]
    pub remove_source_files: bool,

    /// A destination. Give it once for each, and only sources as operands
    #[arg(long, value_name = "DST", help_heading = "At the destination")]
    pub to: Vec<PathBuf>,
    /// Make the missing directories that lead to the destination
    #[arg(long, help_heading = "At the destination")]
    pub mkpath: bool,
    /// Keep what is replaced or deleted, under a name that ends in ~
    #[arg(short, long, help_heading = "At the destination")]
    pub backup: bool,
    /// Keep it below DIR instead, which is relative to the destination
    #[arg(long, value_name = "DIR", help_heading = "At the destination")]
    pub backup_dir: Option<PathBuf>,
    /// What the names of backups end in
    #[arg(long, value_name = "TEXT", help_heading = "At the destination")]
    #[arg(allow_hyphen_values = true)]
    pub suffix: Option<OsString>,
    /// Link to unchanged files in DIR, which is relative to the destination
    #[arg(long, value_name = "DIR", help_heading = "At the destination")]
    pub link_dest: Vec<PathBuf>,
    /// Write the changes into the old file. A kill can then leave it half changed
    #[arg(long, help_heading = "At the destination")]
    pub inplace: bool,
    /// Changes nothing: an unfinished file is always kept, hidden, and resumed
    #[arg(long, help_heading = "At the destination")]
    pub partial: bool,

    /// Compress with zstd what shrinks
    #[arg(short = 'z', long, help_heading = "Network")]
    pub compress: bool,
    /// Send changed files whole
    #[arg(short = 'W', long, help_heading = "Network")]
    pub whole_file: bool,
    /// The remote shell, such as 'ssh -p 2222' [default: ssh]
    #[arg(short = 'e', long, value_name = "COMMAND", help_heading = "Network")]
    pub rsh: Option<String>,
    /// What runs pagepass on the other machine [default: pagepass]
    #[arg(long, value_name = "COMMAND", help_heading = "Network")]
    pub remote_path: Option<String>,
    /// Send at most this much a second to each destination; a bare number is KiB
    #[arg(long, value_name = "RATE", help_heading = "Network")]
    #[arg(value_parser = crate::base::rate::parse_kibibytes)]
    pub bwlimit: Option<u64>,
    /// How long the other side may be silent; 0 is for ever [default: 60]
    #[arg(long, value_name = "SECONDS", help_heading = "Network")]
    pub timeout: Option<u64>,
    /// How often to connect again when no progress is made in between [default: 5]
    #[arg(long, value_name = "N", help_heading = "Network")]
    pub retries: Option<u32>,
    /// The number of threads, TCP streams or downloads
    #[arg(short, long, value_name = "N", help_heading = "Network")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    pub jobs: Option<u16>,
    /// Do not encrypt the data: zero-copy, for a trusted network
    #[arg(long, help_heading = "Network")]
    pub plain: bool,
    /// The other machine's TCP port for the data [default: any free one]
    #[arg(long, value_name = "PORT", help_heading = "Network")]
    pub data_port: Option<u16>,
    /// Open no port: send the data through the remote shell
    #[arg(long, help_heading = "Network")]
    #[arg(conflicts_with_all = ["plain", "data_port"])]
    pub ssh_only: bool,
    /// With a URL, send this field too, or those in @FILE
    #[arg(long, value_name = "FIELD", help_heading = "Network")]
    pub header: Vec<String>,
    /// With a URL, trust the certificates in FILE instead of the system's
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    pub cacert: Option<PathBuf>,

    /// Change nothing. Add -i or -v to see what would change
    #[arg(short = 'n', long, help_heading = "Output")]
    pub dry_run: bool,
    /// List each change, with a code for what differs
    #[arg(short, long, help_heading = "Output")]
    pub itemize_changes: bool,
    /// List what is sent and deleted
    #[arg(short, long, help_heading = "Output")]
    pub verbose: bool,
    /// Print only errors and notices
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,
    /// Show progress: a bar on a terminal, and else a line every 5 s
    #[arg(long, help_heading = "Output")]
    pub progress: bool,
    /// The same as --partial --progress
    #[arg(short = 'P', help_heading = "Output")]
    pub partial_progress: bool,
    /// progress2 shows progress without listing the files
    #[arg(long, value_name = "WHAT", help_heading = "Output")]
    #[arg(value_delimiter = ',', ignore_case = true)]
    pub info: Vec<Info>,
    /// Print totals
    #[arg(long, help_heading = "Output")]
    pub stats: bool,
    /// Print sizes with units
    #[arg(short, long, help_heading = "Output")]
    pub human_readable: bool,
    /// Print the totals as JSON, one line for each destination
    #[arg(long, help_heading = "Output")]
    pub json: bool,

    #[command(flatten)]
    pub rules: Rules,
    #[command(flatten)]
    pub negations: Negations,
    #[command(flatten)]
    _refused: Refused,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Info {
    #[value(alias = "progress", alias = "progress1")]
    Progress2,
    #[value(alias = "stats1", alias = "stats2")]
    Stats,
    #[value(alias = "name1")]
    Name,
    Name0,
}
