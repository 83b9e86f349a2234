//! Reading a web server's listing of a folder: pagepass's JSON, and nginx's JSON and HTML.

use pagepass_http::{field, path};
use serde_json::Value;

#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    /// One component.
    pub name: Vec<u8>,
    pub is_directory: bool,
    /// The size and the time, if the listing has them exactly.
    pub state: Option<(u64, i64)>,
}

/// In order of name. `None` if this is some other page, which must not pass for an empty folder.
pub fn parse(body: &[u8]) -> Option<Vec<Row>> {
    let mut rows = match serde_json::from_slice(body) {
        Ok(Value::Array(entries)) => entries.iter().map(json_row).collect::<Option<_>>()?,
        Ok(other) => other["entries"].as_array()?.iter().map(json_row).collect::<Option<_>>()?,
        Err(_) => html_rows(body)?,
    };
    rows.retain(|Row { name, .. }| {
        !matches!(&name[..], b"" | b"." | b"..") && !name.iter().any(|byte| b"/\0".contains(byte))
    });
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    rows.dedup_by(|a, b| a.name == b.name);
    Some(rows)
}

fn json_row(entry: &Value) -> Option<Row> {
    let name = match entry["url"].as_str() {
        Some(url) => decode(url.trim_end_matches('/').as_bytes()),
        None => entry["name"].as_str()?.into(),
    };
    let date = || Some(field::date(entry["mtime"].as_str()?.as_bytes())? as i64);
    let state = entry["size"].as_u64().zip(entry["modified"].as_i64().or_else(date));
    Some(Row { name, is_directory: entry["type"].as_str()? == "directory", state })
}

fn html_rows(page: &[u8]) -> Option<Vec<Row>> {
    memchr::memmem::find(page, b"<title>Index of ")?;
    // A page that was cut short would make files look deleted.
    memchr::memmem::rfind(page, b"</html>")?;
    let row = |at: usize| {
        let link = page[at..].split(|&byte| byte == b'"').nth(1)?;
        let link = link.strip_prefix(b"./").or(Some(link).filter(|link| !link.contains(&b':')))?;
        let name = link.strip_suffix(b"/").unwrap_or(link);
        let is_below = !name.iter().any(|byte| b"/?#".contains(byte));
        let name = String::from_utf8_lossy(name).replace("&amp;", "&");
        is_below.then(|| Row {
            name: decode(name.as_bytes()),
            is_directory: link.ends_with(b"/"),
            state: None,
        })
    };
    Some(memchr::memmem::find_iter(page, b"<a href=\"").filter_map(row).collect())
}

fn decode(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = text.split_first() {
        let (byte, rest) = pagepass_http::path::next_byte(text).unwrap_or((first, rest));
        bytes.push(byte);
        text = rest;
    }
    bytes
}

/// A line of `sha256sum`, plain or with `--tag`: the digits, and the path.
pub fn parse_sum(line: &[u8]) -> Option<(&str, Vec<u8>)> {
    let (is_escaped, line) = line.strip_prefix(b"\\").map_or((false, line), |rest| (true, rest));
    let (hex, name) = match line.strip_prefix(b"SHA256 (") {
        Some(rest) => {
            let (name, hex) = rest.split_at_checked(rest.len().checked_sub(64)?)?;
            (hex, name.strip_suffix(b") = ")?)
        }
        None => (line.get(..64)?, line.get(64..)?.strip_prefix(b" ")?),
    };
    let name = name.strip_prefix(b" ").or(name.strip_prefix(b"*")).unwrap_or(name);
    let (mut rest, mut path) = (name.strip_prefix(b"./").unwrap_or(name).iter(), Vec::new());
    while let Some(&byte) = rest.next() {
        path.push(match (is_escaped && byte == b'\\').then(|| rest.next()).flatten() {
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            _ => byte,
        });
    }
    Some((str::from_utf8(hex).ok()?, path))
}

impl Row {
    /// Its link, relative to its folder.
    pub fn link(&self) -> Vec<u8> {
        let mut link = b"./".to_vec();
        path::encode_segment(&self.name, &mut link);
        link.extend(self.is_directory.then_some(b'/'));
        link
    }
}
