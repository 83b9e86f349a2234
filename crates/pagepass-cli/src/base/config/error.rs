//! Errors that name the line, the key and the remedy.

use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

use super::Place;
use super::keys::advice;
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
        Self::new(format_args!("unknown key ({})", advice(found, known)))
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
