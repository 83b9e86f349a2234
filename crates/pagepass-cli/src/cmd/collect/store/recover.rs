//! Brings the files and the journal into agreement at the start.

use std::fs::File;
use std::io;

use crate::base::failure::Failure;
use crate::cmd::collect::name::{Missing, Name};
use crate::cmd::collect::record::{Key, Record};
use crate::cmd::collect::stream;
use crate::net::wire::{Change, Journal};

/// Cuts off what a crash left, and returns what the journal should say instead.
pub fn recover(root: &File, journal: &Journal) -> Result<Vec<Change>, Failure> {
    let mut changes = Vec::new();
    for (key, value) in journal.entries() {
        let damaged = |_| Failure::new(format_args!("{} is damaged", journal.path().display()));
        let (name, Key::Current) = Key::parse(key).map_err(damaged)? else { continue };
        let before = Record::decode(value).map_err(damaged)?;
        let mut record = before.clone();
        // Whatever fails here fails again, and is reported, when a follower claims the stream.
        if let Ok(segments) = mend(root, &name, &mut record)
            && record != before
        {
            changes.extend(segments);
            changes.push(record.change(&name, Key::Current));
        }
    }
    Ok(changes)
}

fn mend(root: &File, name: &Name, record: &mut Record) -> io::Result<Vec<Change>> {
    let Some(directory) = name.find_parent(root)? else {
        // Whoever removes a log's directory wants it to start afresh.
        if record.has_file() {
            record.vacate();
            record.cursor.clear();
        }
        return Ok(Vec::new());
    };
    let segments = record.find_segments(name, &directory)?;
    match stream::open(name, directory, Missing::Fail) {
        Ok(file) => record.adopt(&file)?,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) if record.has_file() => record.vacate(),
        Err(_) => {}
    }
    Ok(segments)
}
