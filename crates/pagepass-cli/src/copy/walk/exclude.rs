//! `--exclude`, with the patterns of rsync and `.gitignore`.

use globset::{Candidate, GlobBuilder, GlobSet, GlobSetBuilder};

use crate::copy::entry::{Name, Place, c_string, path};
use crate::copy::landing::split;
use crate::failure::Failure;

pub struct Exclude {
    anything: GlobSet,
    directories: GlobSet,
    /// Some pattern looks at more than the last name.
    needs_path: bool,
}

impl Exclude {
    pub fn new(patterns: &[String]) -> Result<Self, Failure> {
        let bad = |error| Failure::usage(format_args!("--exclude: {error}"));
        let (mut anything, mut directories) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        let mut needs_path = false;
        for pattern in patterns {
            let body = pattern.trim_end_matches('/');
            needs_path |= body.contains('/');
            // Paths are matched with the operand's own name in front.
            let glob = match body.strip_prefix('/').or_else(|| body.strip_prefix("./")) {
                Some(anchored) => format!("*/{anchored}"),
                None => format!("**/{body}"),
            };
            let glob = GlobBuilder::new(&glob).literal_separator(true).build().map_err(bad)?;
            if pattern.ends_with('/') { &mut directories } else { &mut anything }.add(glob);
        }
        let (anything, directories) = (anything.build(), directories.build());
        Ok(Self {
            anything: anything.map_err(bad)?,
            directories: directories.map_err(bad)?,
            needs_path,
        })
    }

    pub fn matches(&self, place: &Place, name: &Name, is_directory: bool) -> bool {
        if self.anything.is_empty() && self.directories.is_empty() {
            return false;
        }
        let above = if self.needs_path { place.chain() } else { Vec::new() };
        let names = above.iter().skip(1).map(|place| &place.name).chain([name]);
        let whole: std::path::PathBuf = names.map(|name| split(path(name.from())).1).collect();
        // `.*` means hidden files, not the operand `.`.
        if c_string(&whole).as_c_str() == c"." {
            return false;
        }
        let candidate = Candidate::new(&whole);
        self.anything.is_match_candidate(&candidate)
            || (is_directory && self.directories.is_match_candidate(&candidate))
    }
}
