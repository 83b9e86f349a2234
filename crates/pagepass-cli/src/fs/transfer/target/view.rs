//! What a sync knows about one directory and one name at the destination, beyond what a copy does.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::mirror::change::Change;
use crate::fs::transfer::mirror::filter::Scope;

#[derive(Default)]
pub struct View {
    /// It is not to be made, and neither is anything inside.
    pub is_passed_over: bool,
    /// Its counterparts in the trees of `--link-dest`.
    pub bases: Vec<OwnedFd>,
    /// The filter rules of its parent, and its own from its first listing on.
    pub above: Scope,
    pub scope: OnceLock<Scope>,
    /// The source has told all of its names, so any other is extraneous.
    pub is_listed: AtomicBool,
    /// Its source is an operand that is empty.
    pub has_empty_source: AtomicBool,
}

#[derive(Default)]
pub struct Verdict {
    pub change: Change,
    /// Only the bytes can tell whether the old file, or else the basis, is up to date.
    pub is_doubtful: bool,
    /// A file of `--link-dest` that stands in for the old one: the index of its directory, and its state.
    pub basis: Option<(usize, Meta)>,
    /// It is part of an earlier snapshot, and has other attributes. Setting them would change that too.
    pub needs_own_file: bool,
    /// It has the right bytes, and is copied all the same.
    pub is_clone: bool,
    /// A backup or an earlier snapshot needs the old file, so even `--inplace` must replace it.
    pub spares_old: bool,
    /// A symbolic link's text.
    pub text: Option<CString>,
    /// The path of the name that this one is a hard link to.
    pub first_name: Option<Vec<u8>>,
}
