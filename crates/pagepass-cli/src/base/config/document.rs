//! A file's lines, and what to say about one that is not TOML.

use toml::de::DeTable;

use super::Place;
use crate::base::failure::Failure;

/// A file's name and text.
pub struct Document<'a> {
    pub name: &'a str,
    pub text: &'a str,
    line_ends: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn new(name: &'a str, text: &'a str) -> Self {
        Self { name, text, line_ends: memchr::memchr_iter(b'\n', text.as_bytes()).collect() }
    }

    /// The line, from 1, of a byte offset.
    pub fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }
}

/// Reports text that is not TOML, with the usual slip on such a line as the remedy.
pub fn syntax(document: &Document<'_>, error: &toml::de::Error) -> Failure {
    let number = document.line(error.span().map_or(0, |span| span.start));
    let line = document.text.lines().nth(number - 1).unwrap_or_default().trim();
    let pair = line.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
    // A key or table that is valid alone, but not after the valid lines before it, repeats one.
    let before: String = document.text.split_inclusive('\n').take(number - 1).collect();
    let alone = pair.map_or(line.to_owned(), |(key, _)| format!("{key} = 0"));
    let is_valid = |text: &str| DeTable::parse(text).is_ok();
    let is_repeated = is_valid(&before) && is_valid(&alone) && !is_valid(&(before + &alone));
    let remedy = match pair {
        _ if is_repeated => "keep one; a list of tables takes [[name]]",
        _ if line.contains('\u{a0}') => "replace the no-break space with a plain one",
        _ if line.contains(['“', '”', '‘', '’']) => "use straight quotes",
        _ if line.starts_with([';', '/']) => "start a comment with #",
        _ if line.contains('\\') => "put text with backslashes in 'single quotes'",
        _ if line.starts_with('[') => "write a table's name as [name] or [[name]]",
        Some((_, value)) if !value.starts_with(['"', '\'', '[', '{']) => {
            "put text, sizes, times and addresses in \"quotes\""
        }
        Some(_) => "close each quote and bracket, and put commas between a list's items",
        None => "write key = \"value\", and put commas between a list's items",
    };
    let key: String = pair.map_or(line, |(key, _)| key).chars().take(60).collect();
    Place::new(document.name, number, &key).failure(error.message().trim()).remedy(remedy)
}
