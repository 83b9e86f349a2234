//! rsync's other flags. Each is refused by name, so that none is taken for a path or passed over.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};

const LONG: &str = "8-bit-output address append append-verify atimes block-size blocking-io cc \
    checksum-choice checksum-seed compare-dest compress-choice compress-level compress-threads \
    contimeout copy-as copy-dest copy-devices copy-dirlinks copy-unsafe-links crtimes cvs-exclude \
    daemon debug delay-updates delete-missing-args devices early-input executability fake-super \
    fsync fuzzy groupmap iconv ignore-errors ignore-missing-args inc-recursive ipv4 ipv6 \
    keep-dirlinks list-only log-file log-file-format max-alloc max-size min-size munge-links \
    no-implied-dirs no-inc-recursive no-i-r no-motd old-args old-dirs omit-link-times \
    only-write-batch open-noatime out-format outbuf partial-dir password-file port preallocate \
    protect-args protocol read-batch remote-option rsync-path safe-links secluded-args \
    skip-compress sockopts specials stderr stop-after stop-at super temp-dir trust-sender usermap \
    write-batch write-devices zc zl";

const SHORT: [(char, &str); 16] = [
    ('4', "ipv4"),
    ('6', "ipv6"),
    ('8', "8-bit-output"),
    ('B', "block-size"),
    ('C', "cvs-exclude"),
    ('E', "executability"),
    ('J', "omit-link-times"),
    ('K', "keep-dirlinks"),
    ('M', "remote-option"),
    ('N', "crtimes"),
    ('T', "temp-dir"),
    ('U', "atimes"),
    ('k', "copy-dirlinks"),
    ('s', "secluded-args"),
    ('y', "fuzzy"),
    ('V', "version"),
];

const INSTEAD: [(&str, &str); 9] = [
    ("rsync-path", "the other machine runs pagepass: use --remote-path"),
    ("port", "give ssh's port with -e 'ssh -p PORT', and the data's with --data-port"),
    (
        "partial-dir append append-verify",
        "leave it out: unfinished and grown files always go on where they ended",
    ),
    ("devices specials", "use -D"),
    ("ipv4 ipv6", "give it to ssh, as in -e 'ssh -4'"),
    ("protect-args secluded-args", "leave it out: paths never pass through a shell"),
    (
        "compress-choice compress-level zc zl skip-compress",
        "-z is zstd, and leaves out what does not shrink",
    ),
    ("list-only", "use -nv"),
    ("ignore-errors", "nothing is ever deleted after an error in reading the source"),
];

pub struct Refused;

fn short_of(name: &str) -> Option<char> {
    SHORT.iter().find(|(_, long)| *long == name).map(|(short, _)| *short)
}

fn names() -> impl Iterator<Item = &'static str> {
    LONG.split(' ').chain(["version"])
}

impl clap::Args for Refused {
    fn augment_args(command: Command) -> Command {
        command.args(names().map(|name| {
            let flag = Arg::new(name)
                .long(name)
                .short(short_of(name))
                .hide(true)
                .action(ArgAction::Append);
            flag.num_args(0..=1).allow_hyphen_values(false).default_missing_value("")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Refused {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Some(name) = names().find(|name| matches.contains_id(name)) else { return Ok(Self) };
        let short = short_of(name).map(|short| format!(" (-{short})")).unwrap_or_default();
        let instead = INSTEAD.iter().find(|(names, _)| names.split(' ').any(|one| one == name));
        let instead =
            instead.map_or("`pagepass sync --help` lists the flags that it has", |row| row.1);
        let message = format!("pagepass sync does not have rsync's --{name}{short}; {instead}");
        Err(clap::Error::raw(ErrorKind::UnknownArgument, message))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}
