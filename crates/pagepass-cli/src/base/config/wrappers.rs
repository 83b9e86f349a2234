//! Field types for settings: one that remembers its line, and one that is read by `FromStr`.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

use crate::base::failure::Failure;

/// Asks the reader for a value's place along with the value.
pub(super) const LOCATED: &str = "$located";

/// Where a setting was given: `file:line: key`, or the name of a flag.
#[derive(Clone, Debug, Default)]
pub struct Place(pub(super) String);

impl Place {
    pub(super) fn new(file: &str, line: usize, key: &str) -> Self {
        Self(format!("{file}:{line}: {key}"))
    }

    /// Whether the setting came from a file rather than a flag.
    pub fn is_in_file(&self) -> bool {
        !self.0.is_empty() && !self.0.starts_with("--")
    }

    /// A failure about the setting given here. A fault in a flag is wrong usage.
    pub fn failure(&self, message: impl Display) -> Failure {
        match self.0.as_str() {
            "" => Failure::new(message),
            "--" => Failure::usage(message),
            flag if flag.starts_with("--") => Failure::usage(format_args!("{flag}: {message}")),
            place => Failure::new(format_args!("{place}: {message}")),
        }
    }
}

/// A value and its place, for checks that can only be made once everything is read.
#[derive(Clone, Debug, Default)]
pub struct Located<T> {
    pub value: T,
    pub place: Place,
}

impl<T> Located<T> {
    /// A value that came from `flag`, such as `--listen`; or with `--`, from all the flags.
    pub fn flag(flag: &str, value: T) -> Self {
        Self { value, place: Place(flag.to_owned()) }
    }
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Pair<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Pair<T> {
            type Value = Located<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a value of a config file")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Self::Value, A::Error> {
                match (pair.next_element()?, pair.next_element()?) {
                    (Some(place), Some(value)) => Ok(Located { value, place: Place(place) }),
                    _ => Err(de::Error::invalid_length(0, &self)),
                }
            }
        }

        deserializer.deserialize_newtype_struct(LOCATED, Pair(PhantomData))
    }
}

/// A value spelled in the file as it is on the command line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Parsed<T>(pub T);

impl<T> Deref for Parsed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: FromStr> FromStr for Parsed<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.trim().parse().map(Self)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
