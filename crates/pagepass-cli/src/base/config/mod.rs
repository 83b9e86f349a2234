//! The TOML file that `relay` and `serve` share, each reading its own table into a serde type.
//!
//! The reader forgives what has one meaning and refuses the rest:
//! - Keys and enum values match in any letter case, with `-`, `_` or nothing between words.
//! - One value stands for a list of one, a number for its text, and `"8"` or `"yes"` for a number
//!   or a boolean.
//! - An unknown key is an error without `deny_unknown_fields`. Avoid `flatten` and `untagged`,
//!   behind which serde hides the keys from this reader.
//! - A map's entries come in the file's order.

mod document;
mod error;
mod keys;
mod read;
mod text;
mod wrappers;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::de::DeTable;

use crate::base::failure::Failure;
use document::Document;
use error::Error;
use keys::same_word;
use read::Node;
use text::decode;
pub use wrappers::{Located, Parsed, Place};

/// The newest format that this program reads. A file without `version` is version 1.
const VERSION: u32 = 1;
/// The commands that have a table.
const TABLES: &[&str] = &["relay", "serve"];
/// Far above the largest generated file; it stops `--config /dev/zero`.
const MAX_SIZE: u64 = 16 << 20;

/// A command's settings. Each is a flag, and under the same name a key of the command's table.
pub trait Layered: DeserializeOwned + Clone {
    const TABLE: &str;

    /// Makes the relative paths start at the folder of the file at `config`: see [`beside`].
    fn anchor(&mut self, config: &Path);

    /// Takes from `file` what these flags leave unset.
    fn fill_from(&mut self, file: Self);

    /// These flags over the file at `config`, if there is one.
    fn over_file(&self, config: Option<&Path>) -> Result<Located<Self>, Failure> {
        let mut merged = Located::flag("--", self.clone());
        if let Some(config) = config {
            let mut file: Located<Self> = load(config, Self::TABLE)?;
            file.value.anchor(config);
            merged.value.fill_from(file.value);
            merged.place = file.place;
        }
        Ok(merged)
    }
}

/// Reads the table named `table` from the file at `path`.
fn load<T: DeserializeOwned>(path: &Path, table: &str) -> Result<T, Failure> {
    parse(&path.display().to_string(), &read(path)?, table)
}

/// Reads any small file of settings, in whatever encoding an editor saved it.
pub fn read_text(path: &Path) -> Result<String, Failure> {
    decode(&path.display().to_string(), &read(path)?)
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|error| Failure::cannot(format_args!("read {name}"), error))?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err(Failure::new(format_args!("{name} is larger than 16 MiB"))
            .remedy("name a file of settings"));
    }
    Ok(bytes)
}

/// Like [`load`], from the contents of a file called `name`.
pub fn parse<T: DeserializeOwned>(name: &str, bytes: &[u8], table: &str) -> Result<T, Failure> {
    let text = decode(name, bytes)?;
    let document = Document::new(name, &text);
    let root = DeTable::parse(&text).map_err(|error| document::syntax(&document, &error))?;
    let node = select(&document, root.get_ref(), table).map_err(|error| error.failure(name))?;
    node.read().map_err(|error| error.failure(name))
}

/// Where a path written in the file at `config` points: a relative one starts at that file's folder.
pub fn beside(config: &Path, path: &Path) -> PathBuf {
    config.parent().unwrap_or(Path::new("")).join(path)
}

/// Checks the top level, and finds one command's table in it.
fn select<'a>(
    document: &'a Document<'a>,
    root: &'a DeTable<'a>,
    table: &str,
) -> Result<Node<'a>, Error> {
    let entries = Node::entries(document, "", root);
    // First, because a newer format may have keys that this one would call mistakes.
    if let Some((_, node)) = entries.iter().find(|(key, _)| same_word(key, "version")) {
        let version: u32 = node.read()?;
        if version != VERSION {
            return Err(node.error(format_args!(
                "this pagepass reads version {VERSION}, not {version} \
                 (upgrade pagepass, or write version = {VERSION})"
            )));
        }
    }
    let mut found = None;
    for (key, node) in entries {
        if same_word(key, table) {
            if found.replace(node.clone()).is_some() {
                return Err(node.error("the table is given twice (spell it one way)"));
            }
        } else if !same_word(key, "version") && !TABLES.iter().any(|name| same_word(key, name)) {
            return Err(node.error(format_args!("unknown key (settings go under [{table}])")));
        }
    }
    found.ok_or_else(|| Error::new(format_args!("there is no [{table}] table (add one)")))
}

#[cfg(test)]
mod tests;
