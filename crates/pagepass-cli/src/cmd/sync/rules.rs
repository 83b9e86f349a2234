//! The flags whose order counts: the filter rules, and `--no-OPTION`.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::base::failure::Failure;
use crate::base::text;
use crate::fs::transfer::mirror::filter::{Line, lines, readings};

/// Files of rules may merge others, but not in a circle.
const MAX_NESTING: usize = 16;

const FLAGS: [(&str, &str, &str); 5] = [
    (
        "exclude",
        "PATTERN",
        "Leave out what matches, and do not delete it. The first rule that matches decides",
    ),
    ("include", "PATTERN", "Do not leave out what matches"),
    ("exclude-from", "FILE", "Read patterns to exclude from FILE; - is stdin"),
    ("include-from", "FILE", "Read patterns to include from FILE"),
    ("filter", "RULE", "A rule such as '- *.o', '+ */' or ':- .gitignore'"),
];

/// Each flag's name and value, as they were typed.
pub struct Rules(Vec<(&'static str, OsString)>);

/// Those of [`NEGATABLE`] that were turned off after they were last turned on.
pub struct Negations(Vec<&'static str>);

/// Each flag's id, and its two negations.
const NEGATABLE: [(&str, &str, &str); 10] = [
    ("recursive", "no-recursive", "no-r"),
    ("links", "no-links", "no-l"),
    ("perms", "no-perms", "no-p"),
    ("times", "no-times", "no-t"),
    ("group", "no-group", "no-g"),
    ("owner", "no-owner", "no-o"),
    ("nodes", "no-D", "no-D"),
    ("relative", "no-relative", "no-R"),
    ("compress", "no-compress", "no-z"),
    ("whole_file", "no-whole-file", "no-W"),
];

impl Rules {
    /// The rules in order, with the files that they merge read in.
    pub fn read(&self, from0: bool) -> Result<Vec<Vec<u8>>, Failure> {
        let mut rules = Vec::new();
        for (flag, value) in &self.0 {
            let sign = if flag.starts_with("include") { b"+ " } else { b"- " };
            let patterns = match *flag {
                "filter" => {
                    add(&mut rules, value.as_bytes(), 0)?;
                    continue;
                }
                "exclude" | "include" => vec![value.as_bytes().to_vec()],
                _ if from0 => read_list(Path::new(value), true)?,
                _ => lines(&read(Path::new(value), false)?)
                    .flat_map(readings)
                    .map(Vec::from)
                    .collect(),
            };
            // As in rsync, a pattern may bring its own sign.
            let signed = |pattern: Vec<u8>| match &pattern[..] {
                [b'+' | b'-', b' ', ..] | [b'!'] => pattern,
                _ => [sign, &pattern[..]].concat(),
            };
            rules.extend(patterns.into_iter().filter(|pattern| !pattern.is_empty()).map(signed));
        }
        Ok(rules)
    }
}

fn add(rules: &mut Vec<Vec<u8>>, rule: &[u8], depth: usize) -> Result<(), Failure> {
    let line = Line::parse(rule).map_err(Failure::usage)?;
    if let Line::Merge(file) | Line::PerDirectory(file) = &line
        && file.is_excluded
    {
        let name = file.name.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        rules.push([b"- ", name].concat());
    }
    match line {
        Line::Merge(_) if depth == MAX_NESTING => {
            Err(Failure::usage("the files of filter rules merge each other"))
        }
        Line::Merge(file) => {
            let text = read(Path::new(OsStr::from_bytes(&file.name)), false)?;
            file.rules(&text).try_for_each(|rule| add(rules, &rule, depth + 1))
        }
        _ => {
            rules.push(rule.to_vec());
            Ok(())
        }
    }
}

/// The lines of a file, or of stdin for `-`.
pub fn read_list(path: &Path, from0: bool) -> Result<Vec<Vec<u8>>, Failure> {
    let text = read(path, from0)?;
    Ok(match from0 {
        true => {
            text.split(|&byte| byte == 0).filter(|line| !line.is_empty()).map(Vec::from).collect()
        }
        false => lines(&text).map(Vec::from).collect(),
    })
}

/// Names need not be UTF-8, so only what has NULs is decoded.
fn read(path: &Path, from0: bool) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map_err(|error| Failure::cannot(format_args!("read '{}'", path.display()), error))?;
    if from0 || !bytes.contains(&0) {
        return Ok(bytes);
    }
    let refusal = |why| Failure::usage(format_args!("'{}' {why}, or add --from0", path.display()));
    Ok(text::decode(&bytes).map_err(refusal)?.0.as_bytes().into())
}

impl Negations {
    pub fn has(&self, id: &str) -> bool {
        self.0.contains(&id)
    }
}

impl clap::Args for Rules {
    fn augment_args(command: Command) -> Command {
        let flags = FLAGS.map(|(name, value, help)| {
            let flag = Arg::new(name).long(name).short((name == "filter").then_some('f'));
            let flag = flag.value_name(value).help(help).action(ArgAction::Append);
            flag.allow_hyphen_values(true).value_parser(clap::value_parser!(OsString))
        });
        let help =
            "Read the rules in each directory's .rsync-filter; twice, also leave those files out";
        let per_directory =
            Arg::new("F").short('F').action(ArgAction::Append).num_args(0).help(help);
        let flags = flags.into_iter().chain([per_directory.default_missing_value("")]);
        command.args(flags.map(|flag| flag.help_heading("Filters")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Rules {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let at = |name| matches.indices_of(name).into_iter().flatten();
        let mut all = Vec::new();
        for (name, ..) in FLAGS {
            let values = matches.get_many::<OsString>(name).into_iter().flatten();
            all.extend(at(name).zip(values).map(|(at, value)| (at, (name, value.clone()))));
        }
        let meant = [&b": .rsync-filter"[..], b"- .rsync-filter"];
        all.extend(
            at("F").zip(meant).map(|(at, rule)| (at, ("filter", OsString::from_vec(rule.into())))),
        );
        all.sort_by_key(|(at, _)| *at);
        Ok(Self(all.into_iter().map(|(_, flag)| flag).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|rules| *self = rules)
    }
}

impl clap::Args for Negations {
    fn augment_args(command: Command) -> Command {
        command.args(NEGATABLE.map(|(_, long, short)| {
            let flag = Arg::new(long).long(long).alias((short != long).then_some(short));
            flag.action(ArgAction::SetTrue).hide(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Negations {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_typed =
            |id: &&str| matches.value_source(id) == Some(clap::parser::ValueSource::CommandLine);
        let at = |id| Some(id).filter(is_typed).and_then(|id| matches.index_of(id));
        // The first seven are those of -a.
        let on = |index, id| at(id).max(at("archive").filter(|_| index < 7));
        let all = NEGATABLE.into_iter().enumerate();
        Ok(Self(
            all.filter(|(index, (id, no, _))| at(no) > on(*index, id))
                .map(|(_, row)| row.0)
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|negations| *self = negations)
    }
}
