//! What `pagepass sync` adds to a copy: rsync's rules for what is sent, what is up to date and what
//! is deleted.
//!
//! The walk lists each source directory, and the destination *sifts* that listing: it strikes out
//! what it has already, and notes what it has too much of. The rest goes the way of any copy.

pub mod change;
pub mod chmod;
pub mod filter;
mod pattern;
pub mod selection;

use std::ffi::CString;
use std::sync::Arc;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, Time};

/// The settings that only a sync has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mirror {
    pub recursive: bool,
    /// Directories are made even if they are not entered.
    pub directories: bool,
    pub relative: bool,
    pub prunes_empty: bool,
    pub symlinks: bool,
    /// Devices, FIFOs and sockets.
    pub specials: bool,
    /// Filter rules, with no `merge` left among them.
    pub rules: Vec<Vec<u8>>,
    /// `--files-from`. It can be long, so it does not travel as JSON.
    #[serde(skip)]
    pub files: Option<Arc<[CString]>>,

    pub owner: bool,
    pub group: bool,
    pub numeric_ids: bool,
    /// A user and a group, as the destination's machine knows them.
    pub chown: [Option<String>; 2],
    pub chmod: Vec<chmod::Clause>,

    pub test: Test,
    /// In seconds.
    pub modify_window: Option<u64>,
    pub skips_missing: bool,
    pub skips_existing: bool,
    pub skips_newer: bool,

    pub deletion: Deletion,
    pub deletes_excluded: bool,
    pub max_delete: Option<u64>,
    pub allows_empty_source: bool,
    /// A directory may be emptied to make room for a file.
    pub clears_directories: bool,
    pub backup: Option<Backup>,
    pub link_dest: Vec<CString>,
    pub makes_path: bool,
    pub removes_sources: bool,

    pub whole_file: bool,
    pub compress: bool,
    pub verbosity: Verbosity,
    /// Itemised transfers then point the other way.
    pub is_push: bool,
}

/// How a file of the source's size is found to be up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Test {
    #[default]
    Time,
    SizeOnly,
    Checksum,
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deletion {
    #[default]
    Never,
    /// Once the whole source has been read without an error.
    Last,
    /// The first pass of `--delete-before`, which is a dry run in all else.
    Only { is_dry_run: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backup {
    pub directory: Option<CString>,
    pub suffix: CString,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verbosity {
    #[default]
    Silent,
    Names,
    Itemized,
}

/// Some of the entries of a source directory.
#[derive(Default)]
pub struct Listing {
    pub items: Vec<Item>,
    /// The directory's own filter files, in the order of the rules that name them.
    pub filter_files: Vec<Option<Vec<u8>>>,
    /// With the earlier ones, this is all that the directory holds.
    pub completes: bool,
    /// The directory is an operand, and empty.
    pub is_empty_source: bool,
    /// Reading the source has failed somewhere.
    pub follows_error: bool,
}

pub struct Item {
    /// A mode of 0 makes it a bare name, which only must not be deleted: a directory, which gets its
    /// own turn, or something that the flags leave out.
    pub entry: Entry,
    /// A symbolic link's.
    pub text: Option<CString>,
}

impl Mirror {
    /// Whether the flags ask for things of this kind, other than directories.
    pub fn takes(&self, kind: FileType) -> bool {
        match kind {
            FileType::RegularFile => true,
            FileType::Symlink => self.symlinks,
            FileType::Directory | FileType::Unknown => false,
            _ => self.specials,
        }
    }

    /// Unlike rsync, this sees a change within one second, unless a side may have cut the time short.
    pub fn is_same_time(&self, source: Time, copy: Time) -> bool {
        if let Some(window) = self.modify_window {
            return source.0.abs_diff(copy.0) <= window;
        }
        // NTFS and SMB keep 100 ns, tar and others 1 µs or 1 ms, and exFAT 10 ms.
        let grains = [1, 100, 1_000, 1_000_000, 10_000_000, 1_000_000_000];
        let is_cut = |grain: &u32| source.1 - source.1 % grain == copy.1;
        source.0 == copy.0 && (source.1 == 0 || grains.iter().any(is_cut))
    }
}
