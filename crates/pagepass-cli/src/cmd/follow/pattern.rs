//! Paths with wildcards, matched a component at a time so that each directory can be watched.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use globset::{Glob, GlobMatcher};

use crate::base::failure::Failure;

/// Any number of patterns as one tree, so that those with a common start share its watches.
#[derive(Debug)]
pub struct Patterns {
    nodes: Vec<Node>,
}

/// A place in [`Patterns`], reached by matching the components of some path.
pub type Place = usize;

#[derive(Debug, Default)]
struct Node {
    names: BTreeMap<OsString, Place>,
    globs: Vec<(GlobMatcher, Place)>,
    /// Where `**` leads from here.
    deep: Option<Place>,
    is_deep: bool,
    is_end: bool,
}

/// What a name in a directory can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    File,
    /// A directory, or a link to one, in which matching goes on from this place.
    Directory(Place),
    /// The same under `**`, which follows no links.
    RealDirectory(Place),
}

impl Default for Patterns {
    /// Matches nothing.
    fn default() -> Self {
        Self { nodes: vec![Node::default()] }
    }
}

impl Patterns {
    pub const ROOT: Place = 0;

    /// Relative patterns start at the working directory.
    pub fn new(patterns: &[PathBuf]) -> Result<Self, Failure> {
        let mut all = Self::default();
        patterns.iter().try_for_each(|pattern| all.add(pattern))?;
        Ok(all)
    }

    /// Like [`new`](Self::new), but a pattern without a slash matches that name in any directory.
    pub fn of_names_or_paths(patterns: &[PathBuf]) -> Result<Self, Failure> {
        let anywhere = |pattern: &PathBuf| match pattern.as_os_str().as_bytes().contains(&b'/') {
            true => pattern.clone(),
            false => Path::new("/**").join(pattern),
        };
        Self::new(&patterns.iter().map(anywhere).collect::<Vec<_>>())
    }

    fn add(&mut self, pattern: &Path) -> Result<(), Failure> {
        let (base, rest) = split(pattern)?;
        let mut place = Self::ROOT;
        for name in names(&base) {
            place = self.name(place, name);
        }
        // A file that really has brackets or a star in its name means itself.
        let is_literal = base.join(&rest).symlink_metadata().is_ok();
        for name in names(&rest) {
            place = match name.to_str().filter(|name| !is_literal && is_glob(name)) {
                Some("**") => self.deep(place),
                Some(glob) => self.glob(place, glob).map_err(|error| {
                    let (pattern, why) = (pattern.display(), error.kind());
                    Failure::usage(format_args!("{pattern} is not a pattern: {why}"))
                })?,
                None => self.name(place, name),
            };
        }
        if self.nodes[place].is_deep {
            place = self.glob(place, "*").expect("a star is a pattern");
        }
        self.nodes[place].is_end = true;
        Ok(())
    }

    fn push(&mut self) -> Place {
        self.nodes.push(Node::default());
        self.nodes.len() - 1
    }

    fn name(&mut self, place: Place, name: &OsStr) -> Place {
        let next = self.nodes[place].names.get(name).copied().unwrap_or_else(|| self.push());
        self.nodes[place].names.insert(name.to_owned(), next);
        next
    }

    fn glob(&mut self, place: Place, glob: &str) -> Result<Place, globset::Error> {
        let (matcher, next) = (Glob::new(glob)?.compile_matcher(), self.push());
        self.nodes[place].globs.push((matcher, next));
        Ok(next)
    }

    fn deep(&mut self, place: Place) -> Place {
        if self.nodes[place].is_deep {
            return place;
        }
        let next = self.nodes[place].deep.unwrap_or_else(|| self.push());
        (self.nodes[place].deep, self.nodes[next].is_deep) = (Some(next), true);
        next
    }

    /// `**` also matches no directory at all.
    fn states(&self, place: Place) -> impl Iterator<Item = (Place, &Node)> {
        [place].into_iter().chain(self.nodes[place].deep).map(|place| (place, &self.nodes[place]))
    }

    /// The only names that can match here, unless there are wildcards.
    pub fn only_names(&self, place: Place) -> Option<impl Iterator<Item = &OsString>> {
        let node = &self.nodes[place];
        (node.globs.is_empty() && node.deep.is_none() && !node.is_deep).then(|| node.names.keys())
    }

    /// Whether files are followed in a directory at this place.
    pub fn has_files(&self, place: Place) -> bool {
        self.states(place).any(|(_, node)| {
            let globs = node.globs.iter().map(|(_, next)| next);
            node.names.values().chain(globs).any(|&next| self.nodes[next].is_end)
        })
    }

    /// What `name` can be in a directory at `place`. As in a shell, a wildcard at the start of a
    /// name does not match a dot.
    pub fn roles(&self, place: Place, name: &OsStr) -> Vec<Role> {
        self.roles_of(place, name, name.as_bytes().starts_with(b"."))
    }

    fn roles_of(&self, place: Place, name: &OsStr, is_hidden: bool) -> Vec<Role> {
        let mut roles = Vec::new();
        for (place, node) in self.states(place) {
            let globs = node.globs.iter().filter(|(glob, _)| {
                (!is_hidden || glob.glob().glob().starts_with('.')) && glob.is_match(name)
            });
            for &next in node.names.get(name).into_iter().chain(globs.map(|(_, next)| next)) {
                let Node { names, globs, deep, is_end, .. } = &self.nodes[next];
                let goes_on = !names.is_empty() || !globs.is_empty() || deep.is_some();
                roles.extend(is_end.then_some(Role::File));
                roles.extend(goes_on.then_some(Role::Directory(next)));
            }
            roles.extend((node.is_deep && !is_hidden).then_some(Role::RealDirectory(place)));
        }
        roles
    }

    /// Whether an absolute path matches, by its text alone. Here wildcards match a dot too.
    pub fn matches(&self, path: &Path) -> bool {
        let (mut places, mut is_match) = (vec![Self::ROOT], false);
        for name in names(path) {
            let roles: Vec<_> =
                places.drain(..).flat_map(|place| self.roles_of(place, name, false)).collect();
            is_match = roles.contains(&Role::File);
            for role in roles {
                if let Role::Directory(next) | Role::RealDirectory(next) = role
                    && !places.contains(&next)
                {
                    places.push(next);
                }
            }
        }
        is_match
    }
}

pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '[', '{'])
}

fn names(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.components().filter_map(|component| match component {
        Component::Normal(name) => Some(name),
        _ => None,
    })
}

/// The real directory that a pattern starts in, which is all up to its last `..`, and the rest.
fn split(pattern: &Path) -> Result<(PathBuf, PathBuf), Failure> {
    let parts: Vec<_> = pattern.components().collect();
    let start = parts.iter().rposition(|&part| part == Component::ParentDir).map_or(0, |at| at + 1);
    let base = if pattern.is_absolute() { "/" } else { "." };
    let base = Path::new(base).join(parts[..start].iter().collect::<PathBuf>());
    let real = base.canonicalize();
    let real = real.map_err(|e| Failure::cannot(format_args!("find {}", base.display()), e))?;
    let rest = parts[start..].iter().filter(|part| matches!(part, Component::Normal(_)));
    Ok((real, rest.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, path: &str) -> bool {
        Patterns::of_names_or_paths(&[pattern.into()]).unwrap().matches(Path::new(path))
    }

    #[test]
    fn wildcards_stay_within_a_component_except_two_stars() {
        assert!(matches("/logs/*.log", "/logs/a.log"));
        assert!(!matches("/logs/*.log", "/logs/sub/a.log"));
        assert!(!matches("/logs/*.log", "/logs/a.log/b"));
        assert!(matches("/logs/**/*.log", "/logs/a.log"));
        assert!(matches("/logs/**/*.log", "/logs/x/y/a.log"));
        assert!(matches("/logs/**", "/logs/x/y"));
        assert!(matches("/logs/{a,b}-[0-9]?.log", "/logs/b-17.log"));
        assert!(matches("*.tmp", "/any/.where/a.tmp"));
        assert!(matches("/proc/../logs/./a", "/logs/a"));
    }

    #[test]
    fn a_broken_pattern_is_named() {
        let failure = Patterns::new(&["/logs/[a.log".into()]).unwrap_err();
        assert!(failure.to_string().starts_with("/logs/[a.log is not a pattern"));
    }
}
