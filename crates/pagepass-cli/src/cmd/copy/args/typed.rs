//! Which flags were typed, and in what order. As in cp, a later flag overrides an earlier one.

use clap::parser::ValueSource;
use clap::{ArgMatches, Command, Error, FromArgMatches, ValueEnum};

use crate::fs::transfer::options::{Follow, Preserve};

/// Must be the first field of its parent, since clap takes the values out as it fills the others.
pub struct Typed(ArgMatches);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Attribute {
    Mode,
    Ownership,
    Timestamps,
    Links,
    Xattr,
    All,
    /// What `-p` and a bare `--preserve` keep.
    #[value(hide = true)]
    Usual,
}

impl Typed {
    /// `id` is the name of the flag's field.
    pub fn has(&self, id: &str) -> bool {
        self.0.value_source(id) == Some(ValueSource::CommandLine)
    }

    fn position(&self, id: &str) -> Option<usize> {
        self.0.index_of(id).filter(|_| self.has(id))
    }

    /// `None` if no flag says.
    pub fn follow(&self) -> Option<Follow> {
        let flags = [
            ("archive", Follow::Never),
            ("no_dereference", Follow::Never),
            ("dereference", Follow::Always),
            ("follow_operands", Follow::Operands),
        ];
        let given = flags.into_iter().filter_map(|(id, how)| Some((self.position(id)?, how)));
        given.max_by_key(|&(position, _)| position).map(|(_, how)| how)
    }

    pub fn preserve(&self) -> Preserve {
        use Attribute::{All, Links, Mode, Ownership, Timestamps, Usual, Xattr};
        let mut steps = Vec::new();
        for (id, attribute) in [("archive", All), ("preserve_usual", Usual)] {
            steps.extend(self.position(id).map(|position| (position, attribute, true)));
        }
        for (id, keeps) in [("preserve", true), ("no_preserve", false)] {
            let values = self.0.get_many::<Attribute>(id).into_iter().flatten();
            let listed = self.0.indices_of(id).into_iter().flatten().zip(values);
            steps.extend(listed.map(|(position, &attribute)| (position, attribute, keeps)));
        }
        let last = |names: &[Attribute]| {
            let steps = steps.iter().filter(|(_, name, _)| *name == All || names.contains(name));
            steps.max_by_key(|(position, ..)| position).map(|&(.., keeps)| keeps)
        };
        Preserve {
            mode: last(&[Mode, Usual]) == Some(true),
            default_mode: last(&[Mode, Usual]) == Some(false),
            owner: last(&[Ownership, Usual]) == Some(true),
            times: last(&[Timestamps, Usual]) == Some(true),
            links: last(&[Links]) == Some(true),
            xattrs: last(&[Xattr]) == Some(true),
            ..Preserve::default()
        }
    }
}

impl FromArgMatches for Typed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        self.0.clone_from(matches);
        Ok(())
    }
}

impl clap::Args for Typed {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
