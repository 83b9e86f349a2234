//! The settings of HTTPS that are choices, and the files that it needs.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;

use pagepass_tls::Version;
use serde::Deserialize;

use super::Options;

/// How the authority checks that a name leads here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Deserialize)]
pub enum Challenge {
    /// In a TLS handshake on port 443
    #[default]
    #[value(name = "tls-alpn-01")]
    #[serde(rename = "tls-alpn-01")]
    TlsAlpn,
    /// By a request to port 80
    #[value(name = "http-01")]
    #[serde(rename = "http-01")]
    Http,
}

impl Options {
    /// Whether `listen` is for HTTPS.
    pub fn has_tls(&self) -> bool {
        !self.tls_cert.is_empty() || !self.acme.is_empty() || self.tls_self_signed == Some(true)
    }

    /// The certificates and keys that a reload reads again.
    pub fn tls_files(&self) -> Vec<PathBuf> {
        self.tls_cert.iter().chain(&self.tls_key).cloned().collect()
    }

    /// The folder that ACME writes in, which may not exist yet.
    pub fn tls_writable_path(&self) -> Option<PathBuf> {
        // Found once: after privileges are dropped, the answer would differ.
        static DEFAULT: LazyLock<Option<PathBuf>> = LazyLock::new(default_state);
        self.acme_state.clone().or_else(|| DEFAULT.clone()).filter(|_| !self.acme.is_empty())
    }
}

fn default_state() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_service = variable("STATE_DIRECTORY").and_then(|all| std::env::split_paths(&all).next());
    let of_root = || rustix::process::geteuid().is_root().then(|| "/var/lib".into());
    let of_user =
        || variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    Some(of_service.or_else(|| Some(of_root().or_else(of_user)?.join("pagepass")))?.join("acme"))
}

/// The value of `--tls-min-version`.
#[derive(Clone, Copy)]
pub struct Oldest(pub Version);

impl FromStr for Oldest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().trim_start_matches(['t', 'l', 's', 'v', ' ']) {
            "1.2" => Ok(Self(Version::Tls12)),
            "1.3" => Ok(Self(Version::Tls13)),
            _ => Err(format!("{text:?} is not a version that pagepass has (use 1.2 or 1.3)")),
        }
    }
}

crate::base::units::deserialize_by_parsing!(Oldest);
