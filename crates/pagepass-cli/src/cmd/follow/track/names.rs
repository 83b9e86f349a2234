//! The names that rotation gives to a log.
//!
//! A name is only a hint. `app-1.log` can be a rotated `app.log` or another worker's log, so such a
//! series of names counts as rotated only once one of the log's generations has been found in it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

pub const SEPARATORS: &[u8] = b"-._";
const COMPRESSED: [&str; 7] = [".gz", ".xz", ".zst", ".bz2", ".lz4", ".zip", ".Z"];

/// What the names of one rotation scheme have in common, such as `.#` or `-#-#-#`.
pub type Series = Vec<u8>;

/// What a name such as `app.log.1`, `app-20250131.log` or `app.log.gz` adds to `app.log`.
#[derive(Debug, PartialEq, Eq)]
pub struct Stamp {
    pub series: Series,
    pub numbers: Vec<u64>,
    /// Whether it starts with a year or a Unix time, so that the higher is the newer.
    pub is_date: bool,
    /// Whether only rotation makes such names: the log's whole name, and then a date, up to three
    /// digits (which leaves out process ids), or just the ending of a compressed file.
    pub is_conventional: bool,
}

impl Stamp {
    /// `None` unless `other` is `log` with numbers added at its end or before its extension.
    pub fn between(log: &OsStr, other: &OsStr) -> Option<Self> {
        let (log, other) = (log.as_bytes(), uncompressed(other).unwrap_or(other).as_bytes());
        let at_end = other.strip_prefix(log);
        let stamp = at_end.or_else(|| {
            let (stem, extension) = split_extension(log);
            other.strip_prefix(stem)?.strip_suffix(extension)
        })?;
        if let [separator, first, rest @ ..] = stamp {
            let is_part = |byte: &u8| byte.is_ascii_digit() || b"-_.:TZ".contains(byte);
            if !SEPARATORS.contains(separator)
                || !first.is_ascii_digit()
                || !rest.iter().all(is_part)
            {
                return None;
            }
        } else if !stamp.is_empty() {
            return None;
        }
        let groups: Vec<_> =
            stamp.split(|byte| !byte.is_ascii_digit()).filter(|group| !group.is_empty()).collect();
        let digits: usize = groups.iter().map(|group| group.len()).sum();
        let is_date = digits >= 8 && groups[0].len() >= 4 && matches!(groups[0][0], b'1' | b'2');
        let is_count = stamp.starts_with(b".") && stamp.len() == digits + 1 && digits <= 3;
        let mut series = vec![at_end.is_some().into(), is_date.into()];
        series.extend(stamp.iter().map(|&byte| if byte.is_ascii_digit() { b'#' } else { byte }));
        series.dedup_by(|a, b| *a == b'#' && *b == b'#');
        let number = |group: &&[u8]| str::from_utf8(group).ok()?.parse().ok();
        Some(Self {
            series,
            numbers: groups.iter().map(number).collect::<Option<_>>()?,
            is_date,
            is_conventional: at_end.is_some() && (is_date || is_count || stamp.is_empty()),
        })
    }

    /// Whether the higher number is the newer, where the files' times do not tell. logrotate and
    /// Docker write `.1` for the newest, and log4j writes `-1` for the oldest.
    pub fn usually_ascends(&self) -> bool {
        self.is_date || self.numbers.len() > 1 || self.series.get(2) != Some(&b'.')
    }
}

/// For `app.log.gz`, `app.log`.
pub fn uncompressed(name: &OsStr) -> Option<&OsStr> {
    let plain = COMPRESSED.iter().find_map(|end| name.as_bytes().strip_suffix(end.as_bytes()));
    plain.filter(|plain| !plain.is_empty()).map(OsStr::from_bytes)
}

/// The logs of which `name` could be a rotated form or a copy: for `app-old.log`, `app.log`.
pub fn possible_logs(name: &OsStr) -> impl Iterator<Item = OsString> {
    let name = name.as_bytes();
    let (stem, extension) = split_extension(name);
    let cuts = (1..name.len()).filter(|&at| SEPARATORS.contains(&name[at]));
    cuts.flat_map(move |at| {
        let with_extension = (at < stem.len() && !extension.is_empty()).then_some(extension);
        [&[][..]].into_iter().chain(with_extension).map(move |end| [&name[..at], end].concat())
    })
    .map(OsString::from_vec)
}

/// `app` and `.log`.
pub fn split_extension(name: &[u8]) -> (&[u8], &[u8]) {
    name.split_at(memchr::memrchr(b'.', name).filter(|&at| at > 0).unwrap_or(name.len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stamp(name: &str) -> Option<Stamp> {
        Stamp::between(OsStr::new("app.log"), OsStr::new(name))
    }

    #[test]
    fn conventional_names_need_no_proof() {
        for name in [
            "app.log.1",
            "app.log.gz",
            "app.log.12.gz",
            "app.log-20250131",
            "app.log-20250131-1738281600.zst",
            "app.log.2025-01-31",
            "app.log.2025-01-31_23-59-59",
            "app.log.20250131-235959",
        ] {
            assert!(stamp(name).is_some_and(|stamp| stamp.is_conventional), "{name}");
        }
    }

    #[test]
    fn names_that_other_logs_can_have_need_proof() {
        for name in ["app.log.31337", "app.1.log", "app-2.log.gz", "app-2025-01-31-1.log"] {
            assert!(stamp(name).is_some_and(|stamp| !stamp.is_conventional), "{name}");
        }
        for name in ["app-error.log", "app2.log", "app.log.old", "other.log.1"] {
            assert_eq!(stamp(name), None, "{name}");
        }
    }

    #[test]
    fn a_series_is_one_scheme() {
        let series = |name| stamp(name).unwrap().series;
        assert_eq!(series("app.1.log"), series("app.12.log.gz"));
        assert_ne!(series("app.1.log"), series("app.log.1"));
        assert_ne!(series("app-1.log"), series("app-20250131.log"));
    }

    proptest! {
        #![proptest_config(pagepass_testkit::seeded(2000))]

        #[test]
        fn a_rotated_name_leads_back_to_its_log(
            stem in "[a1._-]{1,3}",
            extension in "(\\.l)?",
            added in "[-._][0-9]{1,22}([-._:T][0-9]{1,3}){0,2}",
            is_at_end: bool,
        ) {
            let log = OsString::from(format!("{stem}{extension}"));
            let other = match is_at_end || extension.is_empty() {
                true => OsString::from(format!("{stem}{extension}{added}")),
                false => OsString::from(format!("{stem}{added}{extension}")),
            };
            let fits = added.split(|c: char| !c.is_ascii_digit()).skip(1).all(|n| n.parse::<u64>().is_ok());
            prop_assert_eq!(Stamp::between(&log, &other).is_some(), fits);
            prop_assert!(possible_logs(&other).any(|possible| possible == log));
        }
    }
}
