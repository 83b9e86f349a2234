//! The flags that choose an output.

use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{PossibleValue, PossibleValuesParser};
use pagepass_tls::{Client, Identity};
use regex_automata::meta::Regex;
use regex_automata::util::syntax;

use super::format::{Format, Renderer};
use super::outlet::Destination;
use super::records::{Grammar, Start, Wrapping};
use super::syslog::{FACILITIES, Framing, LEAST_SIZE, Syslog};
use crate::base::failure::Failure;
use crate::base::units::{Size, Time};
use crate::net::Endpoint;

/// rsyslog takes 8,096 bytes by default.
const SYSLOG_SIZE: usize = 8000;
/// Fluent Bit takes 32 KiB by default, and drops the connection, with all that is in it, at more.
const JSON_SIZE: usize = 32_000;

#[derive(clap::Args)]
#[command(next_help_heading = "Output for other programs")]
pub struct OutputArgs {
    /// How to write each record [default: raw, but prefix for `tail` on a terminal]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub format: Option<Format>,
    /// Take each line out of this container runtime's format, and join the lines that it split
    #[arg(long, value_name = "RUNTIME", ignore_case = true)]
    parse: Option<Wrapping>,
    /// Keep indented lines, such as a stack trace's, in one record with the line before them
    #[arg(long)]
    multiline: bool,
    /// Start a record only at a line that matches this regular expression
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    record_start: Option<String>,
    /// How long a log must be quiet before its last record is sent
    #[arg(long, value_name = "TIME", default_value = "1s")]
    record_wait: Time,
    /// The facility of syslog messages, such as daemon or local0
    #[arg(long, value_name = "NAME", default_value = "user", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(FACILITIES), hide_possible_values = true)]
    syslog_facility: String,
    /// How syslog messages are told apart [default: newline, but counted under TLS]
    #[arg(long, value_name = "FRAMING", ignore_case = true)]
    syslog_framing: Option<Framing>,
    /// Split a record into messages of at most this size [default: 8000 for syslog, and 32000 for
    /// JSON to a socket]
    #[arg(long, value_name = "SIZE")]
    message_size: Option<Size>,
    /// Send the records under TLS, and check the receiver's certificate
    #[arg(long)]
    tls: bool,
    /// Trust these certificates instead of the system's; implies --tls
    #[arg(long, value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// Show this certificate to the receiver; implies --tls
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The key of --cert, if it is not in the same file
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

impl clap::ValueEnum for Wrapping {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Kubelet, Self::Docker]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Kubelet => PossibleValue::new("kubelet").aliases(["cri", "kubernetes", "k8s"]),
            Self::Docker => PossibleValue::new("docker").alias("json-file"),
        })
    }
}

/// The value of `--to`.
#[derive(Clone)]
pub enum Target {
    Stdout,
    Socket(Endpoint),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_stdout = ["-", "stdout", "/dev/stdout"].iter().any(|s| text.eq_ignore_ascii_case(s));
        if is_stdout { Ok(Self::Stdout) } else { text.parse().map(Self::Socket) }
    }
}

impl OutputArgs {
    pub fn wants_tls(&self) -> bool {
        self.tls || self.cacert.is_some() || self.cert.is_some()
    }

    pub fn renderer(&self, to: &Target, default: Format) -> Result<Renderer, Failure> {
        let format = self.format.unwrap_or(default);
        let size = match (self.message_size, format, to) {
            (Some(Size(..LEAST_SIZE)), ..) => {
                return Err(Failure::usage("--message-size must be at least 2048"));
            }
            (Some(Size(size)), ..) => size.try_into().unwrap_or(usize::MAX),
            (_, Format::Syslog, _) => SYSLOG_SIZE,
            (_, _, Target::Socket(_)) => JSON_SIZE,
            (_, _, Target::Stdout) => usize::MAX,
        };
        let start = match &self.record_start {
            Some(pattern) => Start::Matching(regex(pattern)?),
            None if self.multiline => Start::Unindented,
            None => Start::Every,
        };
        let facility =
            FACILITIES.iter().position(|it| it.eq_ignore_ascii_case(&self.syslog_facility));
        // RFC 5425 asks for counts. Without TLS, newlines are what every receiver takes.
        let framing = if self.wants_tls() { Framing::Counted } else { Framing::Newline };
        Ok(Renderer {
            grammar: Grammar { wrapping: self.parse, start },
            format,
            size,
            syslog: Syslog {
                facility: facility.expect("the parser took only these") as u8,
                framing: self.syslog_framing.unwrap_or(framing),
            },
            patience: self.record_wait.0,
        })
    }

    pub fn destination(&self, to: &Target) -> Result<Destination, Failure> {
        match to {
            Target::Socket(Endpoint::Tcp { host, port }) if self.wants_tls() => {
                let client = self.cacert.as_deref().map_or_else(Client::system, Client::trusting);
                let mut client = client.map_err(Failure::new)?;
                if let Some(cert) = &self.cert {
                    let identity = Identity::load(cert, self.key.as_ref().unwrap_or(cert));
                    client = client.with_identity(&identity.map_err(Failure::new)?);
                }
                Ok(Destination::Socket(
                    Endpoint::Tcp { host: host.clone(), port: *port },
                    Some(client),
                ))
            }
            _ if self.wants_tls() => Err(Failure::usage(
                "--tls is for the receiver of lines (name it with --to HOST:PORT)",
            )),
            Target::Socket(endpoint) => Ok(Destination::Socket(endpoint.clone(), None)),
            Target::Stdout => Ok(Destination::Stdout),
        }
    }
}

/// It matches bytes, since a log need not be UTF-8.
fn regex(pattern: &str) -> Result<Regex, Failure> {
    let syntax = syntax::Config::new().unicode(false).utf8(false);
    Regex::builder().syntax(syntax).build(pattern).map_err(|error| {
        let why = error.syntax_error().map_or(error.to_string(), ToString::to_string);
        let why = why.rsplit("error: ").next().unwrap_or_default();
        Failure::usage(format_args!("{pattern} is not a regular expression: {why}"))
    })
}
