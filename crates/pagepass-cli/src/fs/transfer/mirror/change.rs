//! How something at the destination differs from its source, and rsync's way to print that.

use std::fmt::Write;

use rustix::fs::FileType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub is_new: bool,
    /// A checksum, a link's text or a device's number.
    pub content: bool,
    pub size: bool,
    pub time: bool,
    pub mode: bool,
    pub owner: bool,
    pub group: bool,
    pub acl: bool,
    pub xattrs: bool,
}

/// What was done about a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    Sent,
    Received,
    /// Made without a transfer, as directories and links are.
    Made,
    Linked,
    /// Only attributes were set.
    Repaired,
}

impl Change {
    pub fn new() -> Self {
        Self { is_new: true, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The eleven letters of `--itemize-changes`.
    pub fn code(&self, update: Update, kind: FileType, keeps_times: bool) -> String {
        let action = match update {
            Update::Sent => '<',
            Update::Received => '>',
            Update::Made => 'c',
            Update::Linked => 'h',
            Update::Repaired => '.',
        };
        let kind = match kind {
            FileType::RegularFile => 'f',
            FileType::Directory => 'd',
            FileType::Symlink => 'L',
            FileType::CharacterDevice | FileType::BlockDevice => 'D',
            _ => 'S',
        };
        let gets_present_time = !keeps_times && update != Update::Repaired && kind != 'd';
        let flags = [
            (self.content, 'c'),
            (self.size, 's'),
            if gets_present_time { (true, 'T') } else { (self.time, 't') },
            (self.mode, 'p'),
            (self.owner, 'o'),
            (self.group, 'g'),
            (false, 'u'),
            (self.acl, 'a'),
            (self.xattrs, 'x'),
        ];
        let letter = |(is_set, letter)| match is_set {
            _ if self.is_new => '+',
            true => letter,
            false => '.',
        };
        [action, kind].into_iter().chain(flags.map(letter)).collect()
    }
}

/// A path on one line: control characters and what is not UTF-8 become `\#` and three octal digits.
pub fn escaped(path: &[u8]) -> String {
    let mut text = String::new();
    let escape = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| _ = write!(text, "\\#{byte:03o}"));
    };
    for chunk in path.utf8_chunks() {
        for (at, c) in chunk.valid().char_indices() {
            let rest = &chunk.valid().as_bytes()[at..];
            let is_like_escape = matches!(rest, [b'\\', b'#', a, b, c, ..] if [a, b, c].into_iter().all(u8::is_ascii_digit));
            match c.is_control() || is_like_escape {
                true => escape(&mut text, &rest[..c.len_utf8()]),
                false => text.push(c),
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}
