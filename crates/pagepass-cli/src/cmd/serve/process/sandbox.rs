//! `--sandbox`: confining the process with Landlock to the places that its settings name.
//!
//! Landlock's rules hold on to directories, not to paths. So whatever is replaced while the server
//! runs (a secret, a log, the target of the root's symlink) is allowed by way of the directory that
//! holds it. Certificates and the resolver's files are left to the [`Broker`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, LandlockStatus, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope, make_bitflags, path_beneath_rules,
};

use super::broker::Broker;
use crate::base::failure::{Failure, say};
use crate::cmd::serve::options::Options;
use crate::net::{Address, delegate_lookups};

/// The newest rules that pagepass is tested under. An older kernel enforces those that it knows.
const RULES: ABI = ABI::V6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    Read,
    /// Create files and append to them, but read none.
    Log,
    /// Use files without a name, but list, make and remove no named one.
    Spool,
    /// Read, create, replace and remove.
    Write,
}

/// What the process was confined to. Empty if it was not.
#[derive(Default)]
pub struct Sandbox {
    /// Real paths.
    granted: Vec<(PathBuf, Access)>,
    broker: Option<Arc<Broker>>,
    connects: bool,
}

impl Access {
    fn rights(self) -> BitFlags<AccessFs> {
        match self {
            Self::Read => make_bitflags!(AccessFs::{ReadFile | ReadDir}),
            Self::Log => make_bitflags!(AccessFs::{WriteFile | MakeReg}),
            Self::Spool => make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate}),
            Self::Write => make_bitflags!(AccessFs::{
                ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir | Refer
            }),
        }
    }
}

impl Sandbox {
    /// Confines this thread and all that it starts, so it must come before any other thread.
    pub fn enter(options: &Options, config: Option<&Path>) -> Result<Self, Failure> {
        let mut wanted = needs(options);
        wanted.extend(config.into_iter().flat_map(folders_of).map(|folder| (folder, Access::Read)));
        for (root, writable) in options.roots() {
            wanted.extend(
                around_links(&root).into_iter().map(|folder| (folder, access_for(writable))),
            );
        }
        let mut sandbox = Self::default();
        let mut real: Vec<_> = wanted
            .into_iter()
            .filter_map(|(path, access)| Some((path.canonicalize().ok()?, access)))
            .collect();
        real.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        for (path, access) in real {
            if !sandbox.allows(&path, access) {
                sandbox.granted.push((path, access));
            }
        }
        let (connects, certificates) = (connects(options), options.tls_files());
        sandbox.connects = connects;
        if connects || !certificates.is_empty() {
            let broker = Arc::new(Broker::start(certificates, options.user.as_deref())?);
            sandbox.broker = Some(Arc::clone(&broker));
            delegate_lookups(Box::new(move |host, port| broker.look_up(host, port)));
        }
        match sandbox
            .enforce(connects)
            .map_err(|error| Failure::new(format_args!("cannot enter the sandbox: {error}")))?
        {
            LandlockStatus::Available { effective_abi, .. } => {
                sandbox.announce(effective_abi.min(RULES), connects)
            }
            _ => {
                say(
                    "not confined: this kernel has no Landlock (it needs Linux 5.13, with landlock in lsm=)",
                );
                sandbox.granted.clear();
            }
        }
        Ok(sandbox)
    }

    pub fn broker(&self) -> Option<&Broker> {
        self.broker.as_deref()
    }

    /// Refuses settings that need more than was granted; `before` are those in force.
    pub fn admit(&self, options: &Options, before: &Options) -> Result<(), Failure> {
        if self.granted.is_empty() {
            return Ok(());
        }
        let refusal = |what: &dyn std::fmt::Display| {
            Err(Failure::new(format_args!(
                "the new settings need {what}, which the sandbox does not allow"
            ))
            .remedy("restart"))
        };
        if connects(options) && !self.connects {
            return refusal(&"to open connections");
        }
        let is_new = |file: &PathBuf| !self.broker().is_some_and(|broker| broker.has(file));
        let certificates = options.tls_files().into_iter().filter(is_new);
        for (path, access) in
            needs(options).into_iter().chain(certificates.map(|file| (file, Access::Read)))
        {
            if path.canonicalize().is_ok_and(|real| !self.allows(&real, access)) {
                let verb = if access == Access::Read { "read" } else { "write" };
                return refusal(&format_args!("to {verb} {}", path.display()));
            }
        }
        let is_new = |address: &&Address| {
            !before.listen.contains(address) && !before.listen_http.contains(address)
        };
        match options
            .listen
            .iter()
            .chain(&options.listen_http)
            .filter(is_new)
            .find(|address| address.port().is_none())
        {
            Some(address) => refusal(&format_args!("a new socket at {address}")),
            None => Ok(()),
        }
    }

    fn allows(&self, real: &Path, access: Access) -> bool {
        self.granted.iter().any(|(path, granted)| {
            real.starts_with(path) && granted.rights().contains(access.rights())
        })
    }

    fn enforce(&self, connects: bool) -> Result<LandlockStatus, RulesetError> {
        let mut ruleset = Ruleset::default()
            .handle_access(AccessFs::from_all(RULES))?
            .scope(Scope::from_all(RULES))?;
        if !connects {
            ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
        }
        // HTTP/2 splices what it must discard into /dev/null.
        let mut ruleset =
            ruleset.create()?.add_rules(path_beneath_rules(["/dev/null"], AccessFs::WriteFile))?;
        for (path, access) in &self.granted {
            ruleset = ruleset.add_rules(path_beneath_rules([path], access.rights()))?;
        }
        Ok(ruleset.restrict_self()?.landlock)
    }

    fn announce(&self, abi: ABI, connects: bool) {
        let list = |writes| {
            let paths =
                self.granted.iter().filter(|(_, access)| (*access != Access::Read) == writes);
            let paths: Vec<_> = paths.map(|(path, _)| path.to_string_lossy()).collect();
            if paths.is_empty() { "nothing".into() } else { paths.join(", ") }
        };
        let network = if abi >= ABI::V4 && !connects { "; opens no TCP connection" } else { "" };
        say(format_args!(
            "confined by Landlock (ABI {}): reads {}; writes {}; runs no program{network}",
            abi as u8,
            list(false),
            list(true)
        ));
    }
}

fn connects(options: &Options) -> bool {
    !options.acme.is_empty() || options.has_upstreams()
}

fn access_for(writable: bool) -> Access {
    if writable { Access::Write } else { Access::Read }
}

/// What these settings cannot work without.
fn needs(options: &Options) -> Vec<(PathBuf, Access)> {
    let secrets = options.secret_files().flat_map(folders_of);
    let readable = secrets.chain(options.sandbox_read.iter().cloned());
    let logs = options.log_files().into_iter().flat_map(|log| folders_of(&log));
    let roots = options.roots().into_iter().map(|(root, writable)| (root, access_for(writable)));
    roots
        .chain(readable.map(|path| (path, Access::Read)))
        .chain(logs.map(|folder| (folder, Access::Log)))
        .chain(options.spool_folder().map(|folder| (folder, Access::Spool)))
        .chain(options.store.clone().map(|folder| (folder, Access::Write)))
        .chain(options.tls_writable_path().map(|folder| (folder, Access::Write)))
        .collect()
}

/// The folder that names a file, and the one that really holds it. Never the top one: a file there
/// stands for itself.
fn folders_of(file: &Path) -> Vec<PathBuf> {
    let spellings = [std::path::absolute(file), file.canonicalize()].into_iter().flatten();
    spellings.map(|path| folder_below_top(&path).unwrap_or(path)).collect()
}

/// For each symlink on the way to `root`: the folder that holds it, and the one that holds its
/// target. The next release is nearly always put in one of the two.
fn around_links(root: &Path) -> Vec<PathBuf> {
    let root: PathBuf = std::path::absolute(root).unwrap_or_default().components().collect();
    let links = root.ancestors().filter(|path| path.is_symlink());
    links
        .flat_map(|link| [Some(link.into()), link.canonicalize().ok()])
        .flatten()
        .filter_map(|path: PathBuf| folder_below_top(&path))
        .collect()
}

fn folder_below_top(path: &Path) -> Option<PathBuf> {
    path.parent().filter(|folder| folder.parent().is_some()).map(Into::into)
}
