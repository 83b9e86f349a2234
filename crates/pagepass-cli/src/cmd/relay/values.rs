//! The values of the relay's own settings, spelled alike in flags and in the file.

use std::str::FromStr;

use pagepass::Method;
use pagepass::relay::Pump;
use pagepass_http::preamble::proxy::{self, Addresses};
use serde::Deserialize;

use crate::daemon::upstream::Target;
use crate::net::Network;

crate::base::units::deserialize_by_parsing!(ServerName, Sender, Share, Mode);

/// A TLS server name in lower case, perhaps with `*.` in front.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerName(pub String);

impl FromStr for ServerName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
        let is_label = |label: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
            !label.is_empty() && label.chars().all(allowed)
        };
        if name.strip_prefix("*.").unwrap_or(&name).split('.').all(is_label) {
            return Ok(Self(name));
        }
        Err(format!(
            "{text:?} is not a server name (write it like db.example or *.example, \
             and other alphabets in their xn-- form)"
        ))
    }
}

/// `NAME=ADDR`.
#[derive(Clone, Debug)]
pub struct NamedTarget {
    pub name: ServerName,
    pub target: Target,
}

impl FromStr for NamedTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, target) = text.split_once('=').ok_or("write it like db.example=10.0.0.1:443")?;
        Ok(Self { name: name.parse()?, target: target.parse()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProxyVersion {
    #[value(alias = "1")]
    #[serde(alias = "1")]
    V1,
    #[value(alias = "2")]
    #[serde(alias = "2")]
    V2,
}

impl ProxyVersion {
    /// The header to send in `version`; empty for `None`.
    pub fn header(version: Option<Self>, addresses: Option<Addresses>) -> Vec<u8> {
        let mut header = Vec::new();
        match version {
            Some(Self::V1) => proxy::write_v1(&mut header, addresses),
            Some(Self::V2) => proxy::write_v2(&mut header, addresses),
            None => {}
        }
        header
    }
}

/// Who may send a PROXY header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sender {
    Network(Network),
    /// Whoever can open the Unix socket.
    Unix,
}

impl FromStr for Sender {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("unix") {
            return Ok(Self::Unix);
        }
        text.parse().map(Self::Network)
    }
}

/// A fraction from 0 to 1, written as `10%` or `0.1`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share(pub f64);

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |n| (n, 100.0));
        match number.trim().parse::<f64>() {
            Ok(number) if (0.0..=whole).contains(&number) => Ok(Self(number / whole)),
            _ => Err(format!("{text:?} is not a share (write it like 10%, from 0% to 100%)")),
        }
    }
}

/// The method to force, if any.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mode(Option<Method>);

impl Mode {
    pub fn pump(self) -> Pump {
        self.0.map_or_else(Pump::new, Pump::starting_at)
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(method) if Pump::METHODS.contains(&method) => Ok(Self(Some(method))),
            _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Self(None)),
            _ => Err(format!("{text:?} is not a relay's method (use auto, splice or copy)")),
        }
    }
}
