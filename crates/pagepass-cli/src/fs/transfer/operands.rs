//! What to copy and where to, and which kind of copy that makes.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pagepass_http::field;

use super::landing::Aim;
use crate::base::failure::Failure;

#[derive(Clone, Debug)]
pub struct Operands {
    pub sources: Vec<PathBuf>,
    pub destination: PathBuf,
    pub aim: Aim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Local,
    /// One side is `HOST:PATH`.
    Remote,
    Download,
}

impl Operands {
    /// Whether the sources are URLs.
    pub fn are_urls(&self) -> Result<bool, Failure> {
        let is_url = |path: &&PathBuf| {
            let starts_with = |scheme| field::after(scheme, path.as_os_str().as_bytes()).is_some();
            starts_with("http://") || starts_with("https://")
        };
        let mut others = self.sources.iter().chain([&self.destination]).filter(|p| !is_url(p));
        if let Some(scheme) = others.find_map(|path| scheme(path)) {
            let remedy = "sources can be http:// or https://; write another machine as HOST:PATH";
            return Err(Failure::usage(format_args!("unknown scheme {scheme}://")).remedy(remedy));
        }
        if is_url(&&self.destination) {
            let remedy = "give a file or directory last, such as .";
            return Err(Failure::usage("a URL cannot be the destination").remedy(remedy));
        }
        match self.sources.iter().filter(is_url).count() {
            0 => Ok(false),
            urls if urls == self.sources.len() => Ok(true),
            _ => Err(Failure::usage("URLs and paths are mixed").remedy("copy them separately")),
        }
    }
}

/// The `s3` of `s3://bucket/key`.
fn scheme(operand: &Path) -> Option<String> {
    let text = operand.to_string_lossy();
    let (scheme, _) = text.split_once("://")?;
    let is_scheme = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    (is_scheme && operand.symlink_metadata().is_err()).then(|| scheme.to_owned())
}
