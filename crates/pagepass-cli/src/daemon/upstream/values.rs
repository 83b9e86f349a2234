//! The values of an upstream's settings, spelled alike in flags and in the file.

use std::num::{NonZeroU32, NonZeroUsize};
use std::str::FromStr;

use serde::Deserialize;

use crate::net::Endpoint;

crate::base::units::deserialize_by_parsing!(Target, Health);

/// A backend: `ADDR[,weight=N][,max=N]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub endpoint: Endpoint,
    pub weight: NonZeroU32,
    /// Connections at one time.
    pub max: NonZeroUsize,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',');
        let endpoint = parts.next().unwrap_or_default().parse()?;
        let mut target = Self { endpoint, weight: NonZeroU32::MIN, max: NonZeroUsize::MAX };
        for part in parts {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let wrong = |_| format!("{part:?} has no count (write a whole number, 1 or more)");
            match key.trim().to_ascii_lowercase().as_str() {
                "weight" => target.weight = value.trim().parse().map_err(wrong)?,
                "max" => target.max = value.trim().parse().map_err(wrong)?,
                _ => {
                    return Err(format!(
                        "{part:?} is not weight=N or max=N (give each backend as its own value)"
                    ));
                }
            }
        }
        Ok(target)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balance {
    #[default]
    RoundRobin,
    LeastConnections,
    SourceHash,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Tcp,
    /// The path to get.
    Http(String),
}

impl FromStr for Health {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            word if word.eq_ignore_ascii_case("tcp") => Ok(Self::Tcp),
            word if word.eq_ignore_ascii_case("http") => Ok(Self::Http("/".into())),
            path if path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Self::Http(path.into()))
            }
            _ => Err(format!("{text:?} is not a check (write tcp, or a URL's path like /healthz)")),
        }
    }
}
