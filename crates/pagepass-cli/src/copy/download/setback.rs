//! What can go wrong in a download, and how long to keep trying.

use std::io;
use std::time::Duration;

use pagepass::Side;

use crate::copy::fault::Fault;
use crate::failure::reason;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A server that asks for more is asked again sooner.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub enum Setback {
    /// Worth trying again, after at least the time that the server asked for.
    Passing(io::Error, Option<Duration>),
    /// The server has another version of the file than the bytes so far are from.
    Changed,
    /// The server does not send the ranges that it is asked for.
    NoRanges,
    Final(Fault),
}

impl Setback {
    /// Sorts an error of connecting, or of reading the head of a response.
    pub fn of_request(error: io::Error) -> Self {
        let untrusted = error.kind() == io::ErrorKind::PermissionDenied
            && error.to_string().contains("certificate");
        match error.kind() {
            _ if untrusted => {
                unreadable(error).remedy("if you trust it, give it to --cacert").into()
            }
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => unreadable(error).into(),
            _ => Self::Passing(error, None),
        }
    }
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::Final(fault)
    }
}

fn unreadable(error: io::Error) -> Fault {
    Fault::new(Side::Source, "download", error)
}

/// Counts failures in a row.
pub struct Retries {
    allowed: u32,
    failures: u32,
}

impl Retries {
    pub fn new(allowed: u32) -> Self {
        Self { allowed, failures: 0 }
    }

    pub fn progressed(&mut self) {
        self.failures = 0;
    }

    /// How long to wait before the next try, and what to tell the user; or the end.
    pub fn after(
        &mut self,
        error: io::Error,
        asked: Option<Duration>,
    ) -> Result<(Duration, String), Fault> {
        if self.failures >= self.allowed {
            return Err(unreadable(error));
        }
        let pause = (FIRST_PAUSE * 2_u32.pow(self.failures.min(10))).min(LONGEST_PAUSE);
        self.failures += 1;
        let pause = pause.max(asked.unwrap_or_default().min(LONGEST_RETRY_AFTER));
        Ok((pause, format!("{}; trying again", reason(&error))))
    }
}
