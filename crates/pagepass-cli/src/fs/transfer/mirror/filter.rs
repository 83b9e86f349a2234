//! rsync's filter rules: the first that matches a path decides, and what none matches is included.

use std::sync::Arc;

use super::pattern::Pattern;

/// Where a rule counts. An exclusion hides at the source, and protects at the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pattern: Pattern,
    includes: bool,
    is_negated: bool,
    only_at: Option<End>,
}

/// A file of rules.
#[derive(Clone, Debug)]
pub struct Merge {
    pub name: Vec<u8>,
    /// `+` or `-`, if its lines are bare patterns.
    pub sign: Option<u8>,
    /// `e`: the file itself is excluded.
    pub is_excluded: bool,
    is_inherited: bool,
}

#[derive(Clone, Debug)]
pub enum Line {
    Rule(Rule),
    /// Forgets the rules so far.
    Clear,
    Merge(Merge),
    /// A file of this name in any directory.
    PerDirectory(Merge),
}

const NAMES: [(&[u8], u8); 9] = [
    (b"exclude", b'-'),
    (b"include", b'+'),
    (b"merge", b'.'),
    (b"dir-merge", b':'),
    (b"hide", b'H'),
    (b"show", b'S'),
    (b"protect", b'P'),
    (b"risk", b'R'),
    (b"clear", b'!'),
];

impl Line {
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        let wrong =
            |why: &str| format!("the filter rule '{}' {why}", String::from_utf8_lossy(line));
        let gap = line.iter().position(|byte| b" _".contains(byte)).unwrap_or(line.len());
        let (word, text) = (&line[..gap], line.get(gap + 1..).unwrap_or_default());
        let long = NAMES.iter().find_map(|(name, kind)| Some((kind, word.strip_prefix(*name)?)));
        let (&kind, modifiers) = long
            .filter(|(_, rest)| matches!(rest, [] | [b',', ..]))
            .or(word.split_first().filter(|(kind, _)| NAMES.iter().any(|name| name.1 == **kind)))
            .ok_or_else(|| wrong("must start with '- ', '+ ', ': ' or another of rsync's kinds"))?;
        let known: &[u8] = match kind {
            b'!' if line.len() == word.len() && modifiers.is_empty() => return Ok(Self::Clear),
            b'!' => return Err(wrong("has something after its !")),
            b'.' | b':' => b",+-en",
            b'+' | b'-' => b",!sr",
            _ => b",!",
        };
        if let Some(other) = modifiers.iter().find(|modifier| !known.contains(modifier)) {
            let other = other.escape_ascii();
            return Err(wrong(&format!("has the modifier '{other}', which is not supported")));
        }
        if text.is_empty() {
            return Err(wrong("has no pattern"));
        }
        let has = |modifier| modifiers.contains(&modifier);
        let merge = || Merge {
            name: text.to_vec(),
            sign: [b'+', b'-'].into_iter().find(|&sign| has(sign)),
            is_excluded: has(b'e'),
            is_inherited: !has(b'n'),
        };
        let only_at = match (b"HS".contains(&kind) || has(b's'), b"PR".contains(&kind) || has(b'r'))
        {
            (true, false) => Some(End::Source),
            (false, true) => Some(End::Destination),
            _ => None,
        };
        Ok(match kind {
            b'.' => Self::Merge(merge()),
            b':' => Self::PerDirectory(merge()),
            _ => Self::Rule(Rule {
                pattern: Pattern::new(text),
                includes: b"+SR".contains(&kind),
                is_negated: has(b'!'),
                only_at,
            }),
        })
    }
}

impl Merge {
    /// The rules in this file, each spelt in full.
    pub fn rules<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Vec<u8>> + 'a {
        lines(text).flat_map(readings).map(|line| match self.sign {
            Some(sign) => [&[sign, b' '], line].concat(),
            None => line.to_vec(),
        })
    }
}

/// The lines of a list, without blank ones and comments.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    text.split(|byte| b"\r\n".contains(byte)).filter(|line| !matches!(line, [] | [b'#' | b';', ..]))
}

/// Blanks at the end of a rule are part of it in rsync and not in git, and no editor shows them. So
/// such a line counts both ways.
pub fn readings(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let trimmed = line.trim_ascii_end();
    let is_rule = !matches!(trimmed, [] | [b'+' | b'-']);
    [line].into_iter().chain((trimmed != line && is_rule).then_some(trimmed))
}

#[derive(Debug, Default)]
pub struct Filter {
    steps: Vec<Step>,
    files: Vec<Merge>,
    deletes_excluded: bool,
}

#[derive(Debug)]
enum Step {
    Rule(Rule),
    /// The rules of the per-directory files of this index.
    Files(usize),
}

/// The per-directory rules that hold in one directory.
#[derive(Clone, Debug, Default)]
pub struct Scope(Option<Arc<Layer>>);

#[derive(Debug)]
struct Layer {
    above: Scope,
    /// The length of its directory's path, with the slash.
    base: usize,
    file: usize,
    rules: Vec<Rule>,
    hides_above: bool,
}

impl Filter {
    pub fn new(rules: &[Vec<u8>], deletes_excluded: bool) -> Result<Self, String> {
        let mut filter = Self { deletes_excluded, ..Self::default() };
        for line in rules {
            match Line::parse(line)? {
                Line::Rule(rule) => filter.steps.push(Step::Rule(rule)),
                Line::Clear => (filter.steps, filter.files) = Default::default(),
                Line::Merge(_) => return Err("a merge rule was not read".into()),
                Line::PerDirectory(mut file) => {
                    file.name.drain(..usize::from(file.name.starts_with(b"/")));
                    if file.name.contains(&b'/') {
                        return Err("a dir-merge rule takes a file's name, not a path".into());
                    }
                    filter.steps.push(Step::Files(filter.files.len()));
                    filter.files.push(file);
                }
            }
        }
        Ok(filter)
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// The names of the files to look for in each directory.
    pub fn file_names(&self) -> impl Iterator<Item = &[u8]> {
        self.files.iter().map(|file| &file.name[..])
    }

    /// The scope of a directory that has these `texts`, one for each name. `base` is the length of
    /// its path with the slash.
    pub fn enter(
        &self,
        above: &Scope,
        base: usize,
        texts: &[Option<Vec<u8>>],
    ) -> Result<Scope, String> {
        let mut scope = above.clone();
        for (file, (merge, text)) in self.files.iter().zip(texts).enumerate() {
            let Some(text) = text else { continue };
            let mut layer =
                Layer { above: scope, base, file, rules: Vec::new(), hides_above: false };
            for line in merge.rules(text) {
                match Line::parse(&line)? {
                    Line::Rule(rule) => layer.rules.push(rule),
                    Line::Clear => (layer.rules, layer.hides_above) = (Vec::new(), true),
                    _ => return Err("a per-directory file cannot merge another".into()),
                }
            }
            scope = Scope(Some(Arc::new(layer)));
        }
        Ok(scope)
    }

    /// `path` is relative to the top of the transfer, and `scope` is its directory's.
    pub fn excludes(&self, end: End, scope: &Scope, path: &[u8], is_directory: bool) -> bool {
        let verdict = |rule: &Rule, base| {
            let applies =
                rule.only_at.map_or(end == End::Source || !self.deletes_excluded, |at| at == end);
            let matches = || rule.pattern.matches(path, base, is_directory) != rule.is_negated;
            (applies && matches()).then_some(!rule.includes)
        };
        let in_files = |file: usize| {
            let layers =
                std::iter::successors(scope.0.as_deref(), |layer| layer.above.0.as_deref());
            for layer in layers.filter(|layer| layer.file == file) {
                let is_own = || path.get(layer.base..).is_some_and(|name| !name.contains(&b'/'));
                if !self.files[file].is_inherited && !is_own() {
                    break;
                }
                let found = layer.rules.iter().find_map(|rule| verdict(rule, layer.base));
                if found.is_some() || layer.hides_above {
                    return found;
                }
            }
            None
        };
        let found = self.steps.iter().find_map(|step| match step {
            Step::Rule(rule) => verdict(rule, 0),
            Step::Files(file) => in_files(*file),
        });
        found == Some(true)
    }
}
