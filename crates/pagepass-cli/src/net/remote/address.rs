//! `[USER@]HOST:PATH`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::base::failure::Failure;
use crate::fs::transfer::operands::Operands;

/// Which way the bytes go, seen from where the command was typed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Direction {
    Push,
    Pull,
}

/// A copy that has one end on another machine.
pub struct Route {
    /// `[USER@]HOST`, as ssh takes it.
    pub login: String,
    pub direction: Direction,
    /// With the hosts taken off.
    pub operands: Operands,
}

impl Route {
    /// `None` if all the operands are on this machine.
    pub fn of(operands: &Operands) -> Result<Option<Self>, Failure> {
        // A glob can bring names with colons, and those exist.
        let remote = |path: &PathBuf| split(path).filter(|_| path.symlink_metadata().is_err());
        let (logins, paths): (Vec<_>, Vec<_>) = operands.sources.iter().filter_map(remote).unzip();
        let local_hint = "write a local name that has a colon as ./NAME";
        let mut operands = operands.clone();
        let (login, direction) = match (split(&operands.destination), logins.first()) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => {
                return Err(Failure::usage("both ends are on other machines").remedy(local_hint));
            }
            (Some((login, path)), None) => {
                operands.destination = path;
                (login, Direction::Push)
            }
            (None, Some(first)) => {
                if paths.len() < operands.sources.len() || logins.iter().any(|login| login != first)
                {
                    let message = "the sources are on different machines";
                    return Err(Failure::usage(message).remedy("copy them separately"));
                }
                operands.sources = paths;
                (first.clone(), Direction::Pull)
            }
        };
        let far_paths = match direction {
            Direction::Push => std::slice::from_ref(&operands.destination),
            Direction::Pull => &operands.sources,
        };
        if far_paths.iter().any(|path| path.as_os_str().as_bytes().starts_with(b":")) {
            let remedy = "write HOST:PATH with one colon";
            return Err(Failure::usage("HOST::MODULE names an rsync daemon").remedy(remedy));
        }
        // ssh would take it for an option.
        if login.starts_with('-') || login.contains("@-") {
            return Err(Failure::usage(format_args!("{login:?} is not a host")).remedy(local_hint));
        }
        Ok(Some(Self { login, direction, operands }))
    }

    pub fn host(&self) -> &str {
        self.login.rsplit('@').next().unwrap_or_default()
    }
}

/// As in scp, a colon before any slash ends a host. The path starts at the home directory.
fn split(operand: &Path) -> Option<(String, PathBuf)> {
    let bytes = operand.as_os_str().as_bytes();
    let find = |wanted: &[u8]| bytes.windows(wanted.len()).position(|window| window == wanted);
    let first = find(b":")?;
    let colon = match find(b"[").filter(|&at| at < first && (at == 0 || bytes[at - 1] == b'@')) {
        Some(_) => find(b"]:")? + 1,
        None => first,
    };
    let login = str::from_utf8(&bytes[..colon]).ok()?;
    if login.is_empty() || login.contains('/') {
        return None;
    }
    let path = match &bytes[colon + 1..] {
        b"" | b"~" | b"~/" => b".",
        path => path.strip_prefix(b"~/").unwrap_or(path),
    };
    Some((login.replace(['[', ']'], ""), OsStr::from_bytes(path).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_before_any_slash_ends_a_host() {
        for (operand, login, path) in [
            ("db:/a:b", "db", "/a:b"),
            ("me@db:", "me@db", "."),
            ("db:~/it's a b", "db", "it's a b"),
            ("me@[::1]:x", "me@::1", "x"),
            ("db:a[1]:b", "db", "a[1]:b"),
        ] {
            assert_eq!(split(Path::new(operand)), Some((login.to_owned(), path.into())));
        }
        for local in ["./a:b", "/a:b", "dir/a:b", ":a", "plain"] {
            assert_eq!(split(Path::new(local)), None, "{local}");
        }
    }
}
