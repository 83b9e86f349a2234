//! One line of the report.

use std::fmt::Display;
use std::io;

use serde::Serialize;

use crate::base::failure::reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It works, or the limit is high enough.
    Ok,
    /// It works or is set, but holds pagepass back.
    Warning,
    /// It was tried and does not work.
    Missing,
    /// It could not be tried or read.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: String,
    pub status: Status,
    pub detail: String,
    /// Shell commands.
    pub fix: Vec<String>,
}

impl Finding {
    pub fn new(name: &str, status: Status, detail: impl Display) -> Self {
        Self { name: name.into(), status, detail: detail.to_string(), fix: Vec::new() }
    }

    /// The outcome of a trial, which says what worked.
    pub fn tried(name: &str, outcome: io::Result<impl Display>) -> Self {
        match outcome {
            Ok(detail) => Self::new(name, Status::Ok, detail),
            Err(error) => Self::new(name, Status::Missing, reason(&error)),
        }
    }

    /// Makes it a warning if `is_bad`, with what follows from that and a command that mends it.
    #[must_use]
    pub fn warn_if(mut self, is_bad: bool, why: impl Display, fix: impl Display) -> Self {
        if is_bad {
            (self.status, self.detail) = (Status::Warning, format!("{}; {why}", self.detail));
            self.fix.push(fix.to_string());
        }
        self
    }

    /// Adds a command for if it is missing.
    #[must_use]
    pub fn or_run(mut self, fix: Option<impl Display>) -> Self {
        self.fix.extend(fix.filter(|_| self.status == Status::Missing).map(|fix| fix.to_string()));
        self
    }
}

pub fn sysctl_command(name: &str, value: impl Display) -> String {
    format!("sudo sysctl -w {name}={}", quoted(&value.to_string()))
}

/// As one word of a shell command.
pub fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into_owned()
}
