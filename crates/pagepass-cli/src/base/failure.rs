//! Why a command ends, and the one place that talks to the person running it.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

/// A message that names the cause and the remedy, and the exit code that goes with it.
#[derive(Debug)]
pub struct Failure {
    message: String,
    code: u8,
}

impl Failure {
    /// The work failed: exit code 1.
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), code: 1 }
    }

    /// The command line is wrong: exit code 2.
    pub fn usage(message: impl Display) -> Self {
        Self { message: message.to_string(), code: 2 }
    }

    /// `cannot {action}: {reason}`, with exit code 1.
    pub fn cannot(action: impl Display, error: impl Into<io::Error>) -> Self {
        Self::new(format_args!("cannot {action}: {}", reason(&error.into())))
    }

    /// Adds what would fix it, in parentheses.
    #[must_use]
    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { message: format!("{} ({remedy})", self.message), ..self }
    }

    /// For a command that shares its exit codes with another program.
    #[must_use]
    pub fn with_code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    pub fn code(&self) -> u8 {
        self.code
    }

    /// Prints the message and gives the exit code.
    pub fn report(self) -> ExitCode {
        say(&self);
        ExitCode::from(self.code)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// An error as part of a sentence: `permission denied`, with no `(os error 13)`.
pub fn reason(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error") {
        Some((words, rest)) => words.to_lowercase() + rest.split_once(')').map_or("", |it| it.1),
        None => text,
    }
}

/// Writes one line to stderr in one call. Control characters, which file names and peers can
/// bring, are escaped so that they cannot forge a line or drive the terminal.
pub fn say(message: impl Display) {
    let line = format!("pagepass: {}\n", printable(message));
    // With stderr gone there is nobody left to tell.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// With its control characters escaped.
pub fn printable(text: impl Display) -> String {
    let mut escaped = String::new();
    for c in text.to_string().chars() {
        if c.is_control() {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Writes a report to stdout. A reader that leaves early has what it wanted.
pub fn print(report: impl AsRef<[u8]>) -> Result<(), Failure> {
    match io::stdout().write_all(report.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::cannot("write to stdout", error))
        }
        _ => Ok(()),
    }
}
