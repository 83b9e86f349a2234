//! What can go wrong in a download, and how long to keep trying.

use std::io;
use std::time::Duration;

use pagepass::Side;

use crate::base::failure::reason;
use crate::fs::transfer::fault::Fault;
use crate::net::http::{Busy, Untrusted, cause};
use crate::net::retry::Retries;

/// A server that asks for more is asked again sooner.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub enum DownloadError {
    /// Worth trying again.
    Transient(io::Error),
    /// The server has another version of the file than the bytes so far are from.
    Changed,
    /// A redirect has led to another server, whose file cannot be shown to be the same.
    OtherMirror,
    /// The server does not send the ranges that it is asked for.
    NoRanges,
    Fatal(Fault),
}

impl DownloadError {
    /// Sorts an error of connecting, or of reading the head of a response. A name that does not
    /// resolve is a typing error, unless some server `has_answered` already.
    pub fn of_request(error: io::Error, has_answered: bool) -> Self {
        match error.kind() {
            _ if cause::<Untrusted>(&error).is_some() => {
                unreadable(error).remedy("if you trust it, give it to --cacert").into()
            }
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => unreadable(error).into(),
            io::ErrorKind::NotFound if !has_answered => unreadable(error).into(),
            _ => Self::Transient(error),
        }
    }

    /// `Some` if a server has asked to be left alone, and for how long.
    pub fn asked_wait(&self) -> Option<Duration> {
        let Self::Transient(error) = self else { return None };
        Some(cause::<Busy>(error)?.wait.unwrap_or_default().min(LONGEST_WAIT))
    }

    /// How long to wait before the next try, and what to tell the user; or why there is none.
    pub fn retry(self, retries: &mut Retries) -> Result<(Duration, String), Self> {
        let asked = self.asked_wait().unwrap_or_default();
        let Self::Transient(error) = self else { return Err(self) };
        let Some(pause) = retries.next_pause() else { return Err(unreadable(error).into()) };
        let when = if asked > pause { format!(" in {} s", asked.as_secs()) } else { String::new() };
        Ok((pause.max(asked), format!("{}; trying again{when}", reason(&error))))
    }
}

impl From<Fault> for DownloadError {
    fn from(fault: Fault) -> Self {
        Self::Fatal(fault)
    }
}

fn unreadable(error: io::Error) -> Fault {
    Fault::new(Side::Source, "download", error)
}
