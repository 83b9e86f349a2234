//! `--exclude`, with the patterns of rsync and `.gitignore`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use globset::{Candidate, GlobBuilder, GlobSet, GlobSetBuilder};

use crate::base::failure::Failure;
use crate::fs::transfer::entry::{Name, Place, c_string, path};
use crate::fs::transfer::landing::split;
use crate::fs::transfer::mirror::filter::Filter;
use crate::fs::transfer::options::Options;

pub struct Exclude {
    /// In the order of `patterns`.
    globs: GlobSet,
    patterns: Vec<Pattern>,
    /// Some pattern looks at more than the last name.
    needs_path: bool,
    /// What a sync has in the place of all that.
    pub filter: Filter,
}

struct Pattern {
    text: String,
    only_directories: bool,
    is_path: bool,
    has_matched: AtomicBool,
}

impl Exclude {
    pub fn new(options: &Options) -> Result<Self, Failure> {
        let filter = options.mirror.as_ref().map(|rules| Filter::new(&rules.rules, false));
        let filter = filter.transpose().map_err(Failure::usage)?.unwrap_or_default();
        let bad = |error| Failure::usage(format_args!("--exclude: {error}"));
        let (mut globs, mut patterns) = (GlobSetBuilder::new(), Vec::new());
        for text in &options.exclude {
            // rsync's `dir/***` is the directory with all that is in it.
            let pattern = text.strip_suffix("***").filter(|dir| dir.ends_with('/')).unwrap_or(text);
            let body = pattern.trim_end_matches('/');
            // Paths are matched with the operand's own name in front.
            let glob = match body.strip_prefix('/').or_else(|| body.strip_prefix("./")) {
                Some(anchored) => format!("*/{}", spell_out_stars(anchored)),
                None => format!("**/{}", spell_out_stars(body)),
            };
            globs.add(GlobBuilder::new(&glob).literal_separator(true).build().map_err(bad)?);
            patterns.push(Pattern {
                text: text.clone(),
                only_directories: pattern.ends_with('/'),
                is_path: body.contains('/'),
                has_matched: false.into(),
            });
        }
        let needs_path = patterns.iter().any(|p| p.is_path || p.text.contains("**"));
        Ok(Self { globs: globs.build().map_err(bad)?, patterns, needs_path, filter })
    }

    pub fn matches(&self, place: &Place, name: &Name, is_directory: bool) -> bool {
        if self.patterns.is_empty() {
            return false;
        }
        let above = if self.needs_path { place.chain() } else { Vec::new() };
        let names = above.iter().skip(1).map(|place| &place.name).chain([name]);
        let whole: std::path::PathBuf = names.map(|name| split(path(name.from())).1).collect();
        let candidate = Candidate::new(&whole);
        // `.*` means hidden files, not the operand `.`.
        if !self.globs.is_match_candidate(&candidate) || c_string(&whole).as_c_str() == c"." {
            return false;
        }
        let matching = self.globs.matches_candidate(&candidate).into_iter();
        (matching.map(|index| &self.patterns[index]))
            .filter(|pattern| is_directory || !pattern.only_directories)
            .inspect(|pattern| pattern.has_matched.store(true, Relaxed))
            .count()
            > 0
    }

    /// A notice for each path that has matched nothing. Unlike `*.tmp`, a path names something that
    /// the user believes to be there.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        let unmatched = self.patterns.iter().filter(|p| p.is_path && !p.has_matched.load(Relaxed));
        unmatched.map(|Pattern { text, .. }| {
            let hint = " (a leading / stands for the source itself, so '/logs' is SOURCE/logs)";
            let hint = if text.starts_with('/') { hint } else { "" };
            format!("--exclude '{text}' matched nothing{hint}")
        })
    }
}

/// In rsync, `**` matches slashes wherever it stands. In globset it does so only as a whole name.
fn spell_out_stars(pattern: &str) -> String {
    let spell = |name: &str| match name {
        "**" => name.to_owned(),
        _ if name.contains("\\*") => name.to_owned(),
        _ => name.replace("**", "{*,*/**/*}"),
    };
    pattern.split('/').map(spell).collect::<Vec<_>>().join("/")
}
