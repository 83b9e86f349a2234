//! Errors that name the line, the key and the remedy.

use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

use super::Place;
use super::read::{Document, folded};
use crate::base::failure::Failure;

/// A fault in a value. The innermost value that it passes through gives it its place.
#[derive(Debug)]
pub struct Error {
    message: String,
    place: Option<Place>,
}

impl Error {
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), place: None }
    }

    pub fn at(mut self, place: impl FnOnce() -> Place) -> Self {
        self.place.get_or_insert_with(place);
        self
    }

    pub fn failure(self, file: &str) -> Failure {
        match self.place {
            Some(place) => place.failure(self.message),
            None => Failure::new(format_args!("{file}: {}", self.message)),
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Map => "a table".to_owned(),
            Unexpected::Seq => "a list".to_owned(),
            other => other.to_string(),
        };
        Self::new(format_args!("{found} does not fit here (write {})", in_words(expected)))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_variant(found: &str, known: &'static [&'static str]) -> Self {
        Self::new(format_args!("unknown value {found:?} (use one of {})", known.join(", ")))
    }

    fn unknown_field(found: &str, known: &'static [&'static str]) -> Self {
        let distances = known.iter().map(|key| (distance(&folded(found), &folded(key)), key));
        match distances.min() {
            Some((0..=2, key)) => Self::new(format_args!("unknown key (did you mean {key}?)")),
            _ => Self::new(format_args!("unknown key (use one of {})", known.join(", "))),
        }
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format_args!("{key} is missing (add {key} = ...)"))
    }

    fn duplicate_field(key: &'static str) -> Self {
        Self::new(format_args!("{key} is given twice (keep one)"))
    }
}

/// What serde expected, without the names of Rust types.
fn in_words(expected: &dyn Expected) -> String {
    let text = expected.to_string();
    let words = match text.as_str() {
        "a boolean" => "true or false",
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number, 0 or more",
        "i32" | "i64" => "a whole number",
        "f32" | "f64" => "a number",
        "a string" | "path string" => "text in quotes",
        "a map" => "a table",
        other if other.starts_with("a nonzero u") => "a whole number, 1 or more",
        other if other.starts_with("struct ") => "a table",
        other => other,
    };
    words.to_owned()
}

/// Levenshtein's edit distance.
fn distance(a: &str, b: &str) -> usize {
    let mut row: Vec<_> = (0..=b.len()).collect();
    for (i, x) in a.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, y) in b.bytes().enumerate() {
            let best = (diagonal + usize::from(x != y)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[b.len()]
}

/// Reports text that is not TOML, with the usual slip on such a line as the remedy.
pub fn syntax(document: &Document<'_>, error: &toml::de::Error) -> Failure {
    let number = document.line(error.span().map_or(0, |span| span.start));
    let line = document.text.lines().nth(number - 1).unwrap_or_default().trim();
    let pair = line.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
    let remedy = match pair {
        _ if error.message().contains("duplicate") => "keep one; a list of tables takes [[name]]",
        _ if line.contains('\u{a0}') => "replace the no-break space with a plain one",
        _ if line.contains(['“', '”', '‘', '’']) => "use straight quotes",
        _ if line.starts_with([';', '/']) => "start a comment with #",
        _ if line.contains('\\') => "put text with backslashes in 'single quotes'",
        _ if line.starts_with('[') => "write a table's name as [name] or [[name]]",
        Some((_, value)) if !value.starts_with(['"', '\'', '[', '{']) => {
            "put text, sizes, times and addresses in \"quotes\""
        }
        Some(_) => "close each quote and bracket, and put commas between a list's items",
        None => "write key = \"value\", and put commas between a list's items",
    };
    let key: String = pair.map_or(line, |(key, _)| key).chars().take(60).collect();
    Place::new(document.name, number, &key).failure(error.message().trim()).remedy(remedy)
}
