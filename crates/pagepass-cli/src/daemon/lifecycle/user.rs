//! `--user`: giving up root once the ports are bound.

use std::ffi::CString;
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use nix::unistd::{self, Gid, Uid, User};

use crate::base::failure::{Failure, say};
use crate::net::find_group;

pub struct Account {
    name: String,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Account {
    /// `USER` or `USER:GROUP`, each a name or a number.
    pub fn find(text: &str) -> Result<Self, Failure> {
        let unknown = |what, name| {
            Failure::new(format_args!("there is no {what} {name:?}"))
                .remedy("create it, or give numbers as UID:GID")
        };
        let (name, group) =
            text.split_once(':').map_or((text, None), |(name, group)| (name, Some(group)));
        let number = name.parse().ok().map(Uid::from_raw);
        let user = number.map_or_else(|| User::from_name(name), User::from_uid).ok().flatten();
        let uid =
            number.or(user.as_ref().map(|user| user.uid)).ok_or_else(|| unknown("user", name))?;
        let gid = match group {
            Some(group) => find_group(group)?,
            None => user.as_ref().ok_or_else(|| unknown("user", name))?.gid,
        };
        let groups =
            user.and_then(|user| unistd::getgrouplist(&CString::new(user.name).ok()?, gid).ok());
        Ok(Self { name: text.into(), uid, gid, groups: groups.unwrap_or(vec![gid]) })
    }

    /// Becomes this user, in every thread and for good.
    pub fn assume(&self) -> Result<(), Failure> {
        if (Uid::effective(), Gid::effective()) != (self.uid, self.gid) {
            let changed = unistd::setgroups(&self.groups)
                .and_then(|()| unistd::setgid(self.gid))
                .and_then(|()| unistd::setuid(self.uid));
            changed.map_err(|errno| {
                Failure::cannot(format_args!("become {}", self.name), errno)
                    .remedy("start as root, or leave --user out")
            })?;
        }
        say(format_args!("running as {} (uid {}, gid {})", self.name, self.uid, self.gid));
        Ok(())
    }
}

/// Creates the log `files` and the state `folders`, enters the `sandbox`, and becomes `account`.
pub fn confine<T>(
    account: Option<&Account>,
    files: &[PathBuf],
    folders: &[PathBuf],
    sandbox: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    create_for(account, files, folders)?;
    let sandbox = sandbox()?;
    account.map(Account::assume).transpose()?;
    Ok(sandbox)
}

/// Creates the log files and the state folders where they are missing, for `owner`, who might not be
/// allowed to. What exists is never given away: it could be a link that the owner has planted.
fn create_for(
    owner: Option<&Account>,
    files: &[PathBuf],
    folders: &[PathBuf],
) -> Result<(), Failure> {
    let (uid, gid) = owner.map(|owner| (owner.uid.as_raw(), owner.gid.as_raw())).unzip();
    let settle = |path: &Path, created: io::Result<()>| match created {
        Err(error) if error.kind() != ErrorKind::AlreadyExists && !path.exists() => {
            Err(Failure::cannot(format_args!("create {}", path.display()), error)
                .remedy("name a place in a folder that exists and is writable"))
        }
        _ => Ok(()),
    };
    for path in files {
        let created = File::options().write(true).create_new(true).mode(0o640).open(path);
        settle(path, created.and_then(|file| fchown(file, uid, gid)))?;
    }
    for path in folders {
        let above = path.parent().map_or(Ok(()), std::fs::create_dir_all);
        settle(
            path,
            above
                .and_then(|()| DirBuilder::new().mode(0o700).create(path))
                .and_then(|()| lchown(path, uid, gid)),
        )?;
    }
    Ok(())
}
