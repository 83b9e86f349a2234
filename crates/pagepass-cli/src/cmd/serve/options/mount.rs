//! The hosts and the URL path at which a site is mounted.

use pagepass_http::path;

use super::Options;
use crate::base::config::Place;
use crate::base::failure::Failure;

/// How closely a site's `hosts` name `host`: exactly, by a wildcard (the longer the closer), as the
/// default, or not at all.
pub fn closeness(hosts: &[String], host: &[u8]) -> Option<usize> {
    let closeness = |name: &String| match name.strip_prefix('*') {
        Some(ending) => {
            let tail = &host[host.len().checked_sub(ending.len())?..];
            tail.eq_ignore_ascii_case(ending.as_bytes()).then_some(ending.len())
        }
        None => host.eq_ignore_ascii_case(name.as_bytes()).then_some(usize::MAX),
    };
    hosts.iter().filter_map(closeness).max().or(hosts.is_empty().then_some(0))
}

pub fn host_name(written: &str) -> String {
    written.trim().trim_end_matches('.').to_ascii_lowercase()
}

/// Where a site is mounted, decoded and without a final slash.
pub fn prefix_of(options: &Options, place: &Place) -> Result<Vec<u8>, Failure> {
    let mut prefix = url_path(options.path.as_deref().unwrap_or("/"), place)?;
    prefix.pop_if(|last| *last == b'/');
    Ok(prefix)
}

/// Whether `path` is `prefix` or lies below it.
pub fn is_within(path: &[u8], prefix: &[u8]) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
}

/// A path as written in the settings, in the form that requests' paths are compared in.
pub fn url_path(text: &str, place: &Place) -> Result<Vec<u8>, Failure> {
    let mut decoded = Vec::new();
    let result = path::decode(format!("/{}", text.trim()).as_bytes(), &mut decoded);
    result.map(|()| decoded).map_err(|bad| place.failure(format_args!("{text:?}: {}", bad.why())))
}
