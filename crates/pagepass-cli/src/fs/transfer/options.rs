//! The validated settings of a copy.

use std::ffi::CStr;

use clap::ValueEnum;
use pagepass::Method;
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::mirror::Mirror;
use super::xattr::is_acl;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub recursive: bool,
    pub follow: Follow,
    pub one_file_system: bool,
    pub exclude: Vec<String>,
    pub preserve: Preserve,
    pub existing: Existing,
    pub force: bool,
    pub inplace: bool,
    pub reflink: When,
    pub sparse: When,
    /// The method to try first.
    #[serde(with = "method_name")]
    pub method: Option<Method>,
    pub direct: bool,
    pub sync: bool,
    pub verify: bool,
    pub manifest: bool,
    pub allow_changing: bool,
    pub dry_run: bool,
    pub verbose: bool,
    /// Connections, or parts of a file, at once.
    pub jobs: usize,
    /// `jobs` was given, and holds for a walk's threads too.
    pub jobs_are_fixed: bool,
    pub rate: Option<u64>,
    /// Makes the copy a sync.
    pub mirror: Option<Mirror>,
}

impl Options {
    /// Whether a copy may share disk blocks with its source.
    pub fn may_share_blocks(&self) -> bool {
        self.reflink != When::Never && self.sparse == When::Auto && !self.direct
    }

    pub fn hashes(&self) -> bool {
        self.verify || self.manifest
    }

    /// The settings that shape the result. Work done under others is not resumed.
    pub fn shape(&self) -> [u8; 8] {
        let Preserve { mode, default_mode, owner, times, links, xattrs, .. } = self.preserve;
        let [shares, direct, owner, times, links, xattrs] =
            [self.may_share_blocks(), self.direct, owner, times, links, xattrs].map(u8::from);
        let mode = if default_mode { 2 } else { mode.into() };
        [shares, direct, mode, owner, times, links, xattrs, self.sparse as u8]
    }

    /// Whether the copy of `entry` may have to share its file with another name. A symbolic link
    /// that is followed is one more name, which the link count does not show.
    pub fn may_link(&self, entry: &Entry) -> bool {
        self.preserve.links
            && (entry.meta.links > 1
                || self.follow == Follow::Always
                || (self.follow == Follow::Operands && entry.name.operand.is_some()))
    }
}

/// Which symbolic links in the source are followed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Follow {
    #[default]
    Never,
    Operands,
    Always,
}

/// What happens to a destination file that exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Existing {
    #[default]
    Replace,
    ReplaceOlder,
    Keep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum When {
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preserve {
    /// With ACLs.
    pub mode: bool,
    /// `--no-preserve=mode`: only the umask decides, where the source's mode would too.
    pub default_mode: bool,
    pub owner: bool,
    pub times: bool,
    pub links: bool,
    pub xattrs: bool,
    /// As in rsync without `-A`: ACLs are no part of the mode, and are left as they are.
    pub skips_acls: bool,
    pub skips_directory_times: bool,
}

impl Preserve {
    pub fn acls(self) -> bool {
        self.mode && !self.skips_acls
    }

    /// Whether the extended attribute `name` is kept.
    pub fn keeps(self, name: &CStr) -> bool {
        if is_acl(name) { self.acls() } else { self.xattrs }
    }

    pub fn for_kind(self, kind: FileType) -> Self {
        Self { times: self.times && !(self.skips_directory_times && kind.is_dir()), ..self }
    }
}

mod method_name {
    use pagepass::Method;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(method: &Option<Method>, out: S) -> Result<S::Ok, S::Error> {
        method.map(Method::name).serialize(out)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Option<Method>, D::Error> {
        let name = Option::<String>::deserialize(input)?;
        name.map(|name| name.parse().map_err(D::Error::custom)).transpose()
    }
}
