//! Who may connect to a Unix socket.

use std::path::Path;
use std::str::FromStr;

use nix::unistd::{Gid, Group};
use rustix::fs::{AtFlags, CWD, Mode};

use crate::base::failure::Failure;

crate::base::units::deserialize_by_parsing!(SocketMode);

/// Permissions in octal, as for chmod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SocketMode(u32);

impl FromStr for SocketMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().trim_start_matches("0o");
        match u32::from_str_radix(digits, 8) {
            Ok(mode @ ..=0o777) if digits.len() >= 3 => Ok(Self(mode)),
            _ => Err(format!("{text:?} is not a mode (write it in octal, like 660)")),
        }
    }
}

/// What is not given is left to the umask and the process's group.
#[derive(Clone, Copy, Default)]
pub struct SocketAccess<'a> {
    pub mode: Option<SocketMode>,
    pub group: Option<&'a str>,
}

impl SocketAccess<'_> {
    pub fn group(&self) -> Result<Option<Gid>, Failure> {
        self.group.map(find_group).transpose()
    }

    pub(super) fn apply(&self, path: &Path) -> Result<(), Failure> {
        let cannot = |errno| {
            Failure::cannot(format_args!("set who may use {}", path.display()), errno)
                .remedy("start as root, or name a group of this user's")
        };
        if let Some(group) = self.group()? {
            let group = Some(rustix::fs::Gid::from_raw(group.as_raw()));
            rustix::fs::chownat(CWD, path, None, group, AtFlags::SYMLINK_NOFOLLOW)
                .map_err(cannot)?;
        }
        let set = |mode: SocketMode| rustix::fs::chmod(path, Mode::from_raw_mode(mode.0));
        self.mode.map_or(Ok(()), set).map_err(cannot)
    }
}

/// By name or number.
pub fn find_group(name: &str) -> Result<Gid, Failure> {
    let named = || Some(Group::from_name(name).ok()??.gid);
    name.parse().ok().map(Gid::from_raw).or_else(named).ok_or_else(|| {
        Failure::new(format_args!("there is no group {name:?}"))
            .remedy("create it, or give its number")
    })
}
