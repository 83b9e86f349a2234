//! The command line as a whole. Each command's flags are in its own folder.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::cmd::{bench, collect, copy, doctor, follow, pipe, relay, serve, sign, sync};

/// Moves bytes between files, sockets and pipes without copying them through user space
#[derive(Parser)]
#[command(name = "pagepass", version, max_term_width = 100)]
#[command(after_help = "Examples:
  pagepass serve site          # at http://127.0.0.1:8080/
  pagepass doctor              # what this machine can do
  pagepass copy --help         # each command has examples

Exit 0 means that all was done, 1 that something failed, and 2 wrong usage.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// Parses this process's arguments. For help and for wrong usage, it prints and exits.
    pub fn read() -> Self {
        match Self::parse() {
            Self { command: Command::Copy(args) } if args.wants_help() => {
                Self::parse_from(["pagepass", "copy", "--help"])
            }
            Self { command: Command::Sync(args) } if args.wants_help() => {
                Self::parse_from(["pagepass", "sync", "--help"])
            }
            cli => cli,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve directories over HTTP, and pass requests on to applications
    #[command(after_help = "Examples:
  pagepass serve               # this directory, at http://127.0.0.1:8080/
  pagepass serve dist --listen :80 --spa --compress
  pagepass serve dist --spa --proxy /api=http://127.0.0.1:3000
  pagepass serve files --listen 8081 --upload --token-file token
  pagepass serve site --acme example.com --listen-http :80
  pagepass serve --config pagepass.toml --check

SIGHUP reloads the settings, SIGUSR1 reopens the log, and SIGTERM drains.")]
    Serve(Box<serve::Args>),

    /// Make a link to a served file or folder, which works without a password until it expires
    #[command(after_help = "Examples:
  openssl rand -hex 32 > link-key        # serve takes it as --link-key-file too
  pagepass sign --link-key-file link-key https://example.org/report.pdf
  pagepass sign --link-key-file link-key --upload --expires 2h https://example.org/inbox/")]
    Sign(sign::Args),

    /// Relay, balance and mirror TCP connections
    #[command(after_help = "Examples:
  pagepass relay --listen :5432 --to db1:5432 db2:5432 --health postgres
  pagepass relay --listen :6379 --to 6380 --mirror staging:6379 --capture redis.pcapng
  pagepass relay --config pagepass.toml --check

SIGHUP reloads the file, SIGUSR1 reopens the log, and SIGTERM drains.")]
    Relay(Box<relay::Args>),

    /// Copy files and trees, here or between machines, never leaving half a file
    #[command(after_help = "Examples:
  pagepass copy -a project backup/ --exclude target/
  pagepass copy --direct --sync --verify disk.img /mnt/images/
  pagepass copy -a project db1:backups/
  pagepass copy https://example.org/debian.iso .

Running an interrupted copy again resumes it.")]
    Copy(Box<copy::Args>),

    /// Make a destination equal to its source, moving only what differs, with rsync's flags
    #[command(after_help = "Examples:
  pagepass sync -a project/ backup/project/
  pagepass sync -avz --delete site/ db1:www/
  pagepass sync -ain --delete --exclude target/ project backup/
  pagepass sync -a site/ --to db1:www/ --to db2:www2/

As in rsync, exit 23 means that some files failed, 24 that some vanished, and 25 that --max-delete
held deletions back.")]
    Sync(Box<sync::Args>),

    /// Pass files or stdin to stdout, with progress, a rate limit and tees
    #[command(after_help = "Examples:
  pagepass pipe disk.img | gzip > disk.img.gz
  tar c project | pagepass pipe -L 50M --tee project.tar | tar x -C backup")]
    Pipe(Box<pipe::Args>),

    /// Ship growing files as they are written
    #[command(after_help = "Examples:
  pagepass follow '/var/log/*.log' --to logs.example.com:7514 --token-file token --state state
  pagepass follow app.log --raw --to 127.0.0.1:9000 --state raw-state
  pagepass follow app.log --once --state read-so-far > new-lines")]
    Follow(Box<follow::Args>),

    /// Receive the files that `follow` ships
    #[command(after_help = "Examples:
  pagepass collect /srv/logs --listen :7514 --token-file token
  pagepass collect logs --rotate-size 100M --keep 10")]
    Collect(Box<collect::Args>),

    /// Try what this kernel and a file system can do, and say what to change
    #[command(after_help = "Examples:
  pagepass doctor /srv
  pagepass doctor --bandwidth 10Gbit --rtt 80ms
  pagepass doctor --json

It changes nothing, and needs no privilege.")]
    Doctor(doctor::Args),

    /// Measure what zero-copy gains on this machine, in about a minute
    #[command(after_help = "Examples:
  pagepass bench --html report.html
  pagepass bench /srv --only copy --json
  pagepass bench --listen :7515          # on one machine,
  pagepass bench --to db1:7515           # and this on another")]
    Bench(bench::Args),

    /// Print a shell's completion script
    #[command(after_help = "Examples:
  pagepass completions bash > ~/.local/share/bash-completion/completions/pagepass
  pagepass completions fish > ~/.config/fish/completions/pagepass.fish")]
    Completions {
        /// The shell that is to read it
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },

    /// Write the man pages
    #[command(after_help = "Examples:
  pagepass man ~/.local/share/man/man1")]
    Man {
        /// Where they go; it is made if need be
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
