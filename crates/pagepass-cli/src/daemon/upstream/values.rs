//! The values of an upstream's settings, spelled alike in flags and in the file.

use std::num::{NonZeroU32, NonZeroUsize};
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use crate::base::units::Time;
use crate::net::Endpoint;

crate::base::units::deserialize_by_parsing!(Target, Health, Escaped);

/// A time setting, or its default in seconds. 0 is never: far off, yet safe to add to an `Instant`.
pub fn period(setting: Option<Time>, default: u64) -> Duration {
    match setting.map_or(Duration::from_secs(default), |time| time.0) {
        Duration::ZERO => Duration::from_secs(100 * 365 * 86_400),
        time => time,
    }
}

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
    /// For HTTP only
    PathHash,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Tcp,
    /// The path to get.
    Http(String),
    Postgres(Role),
    Redis(Role),
}

/// What a database must be to count as up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Primary,
    Replica,
}

impl Health {
    pub fn role(&self) -> Option<Role> {
        match *self {
            Self::Postgres(role) | Self::Redis(role) => Some(role),
            Self::Tcp | Self::Http(_) => None,
        }
    }
}

impl FromStr for Health {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (kind, role) = lower.split_once(':').unwrap_or((&lower, "primary"));
        let role = match role.trim() {
            "primary" | "master" => Some(Role::Primary),
            "replica" | "standby" => Some(Role::Replica),
            _ => None,
        };
        match (kind.trim(), role) {
            ("postgres" | "postgresql" | "pgsql", Some(role)) => return Ok(Self::Postgres(role)),
            ("redis" | "valkey", Some(role)) => return Ok(Self::Redis(role)),
            _ => {}
        }
        match text.trim() {
            word if word.eq_ignore_ascii_case("tcp") => Ok(Self::Tcp),
            word if word.eq_ignore_ascii_case("http") => Ok(Self::Http("/".into())),
            path if path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Self::Http(path.into()))
            }
            _ => Err(format!(
                "{text:?} is not a check (write tcp, a URL's path like /healthz, \
                 postgres, redis, postgres:replica or redis:replica)"
            )),
        }
    }
}

/// Bytes written as text, with `\r`, `\n`, `\t`, `\\` and `\xHH`.
#[derive(Clone, Debug, PartialEq)]
pub struct Escaped(pub Vec<u8>);

impl FromStr for Escaped {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!(r"{text:?} has a wrong escape (use \r, \n, \t, \\ or \xHH)");
        let (mut bytes, mut rest) = (Vec::new(), text);
        while let Some((plain, escape)) = rest.split_once('\\') {
            let hex =
                || u8::from_str_radix(escape.get(1..3).filter(|it| !it.starts_with('+'))?, 16).ok();
            let (byte, len) = match escape.bytes().next() {
                Some(b'r') => (b'\r', 1),
                Some(b'n') => (b'\n', 1),
                Some(b't') => (b'\t', 1),
                Some(b'\\') => (b'\\', 1),
                Some(b'x') => (hex().ok_or_else(wrong)?, 3),
                _ => return Err(wrong()),
            };
            bytes.extend(plain.bytes().chain([byte]));
            rest = &escape[len..];
        }
        bytes.extend(rest.bytes());
        if bytes.is_empty() { Err("the text is empty".into()) } else { Ok(Self(bytes)) }
    }
}
