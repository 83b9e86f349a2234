//! Who may read and write each path of a site.

use std::net::IpAddr;

use pagepass_http::Status;

use super::Site;
use crate::cmd::serve::glob::Cover;
use crate::cmd::serve::options::{AccessRule, Who};
use crate::net::Network;
use crate::net::link::Right;

/// Who is asking, as far as the rules care.
#[derive(Clone, Default)]
pub struct Visitor {
    pub address: Option<IpAddr>,
    /// Of a user or a token. Only once it has been verified.
    pub name: Option<Box<str>>,
    pub link: Option<Box<Grant>>,
}

/// All that a link allows.
#[derive(Clone)]
pub struct Grant {
    pub right: Right,
    /// The URL path of a file, or with a final slash of a folder.
    pub scope: Vec<u8>,
}

impl Grant {
    pub fn is_for_folder(&self) -> bool {
        self.scope.ends_with(b"/")
    }

    fn covers(&self, path: &[u8]) -> bool {
        if self.is_for_folder() { path.starts_with(&self.scope) } else { path == self.scope }
    }
}

impl Visitor {
    /// `needs_secret` holds where no rule does.
    fn passes(&self, rules: &[AccessRule], needs_secret: bool, path: &[u8]) -> bool {
        // Whoever holds the key has waived the rules for what it signed, but not those further in.
        let vouched = self.link.as_ref().filter(|_| self.name.is_none());
        let by_default = !needs_secret || self.name.is_some() || vouched.is_some();
        let admits = |rule: &AccessRule| {
            let is_waived = vouched.is_some_and(|link| {
                rule.paths.as_ref().is_none_or(|paths| paths.cover(&link.scope) != Cover::No)
            });
            let is_listed = rule.who.iter().any(|who| self.is(who));
            is_waived || (is_listed && (by_default || !rule.only_restricts))
        };
        for rule in rules.iter().rev() {
            match rule.paths.as_ref().map_or(Cover::No, |paths| paths.cover(path)) {
                Cover::Exact => return admits(rule),
                Cover::Alike if !admits(rule) => return false,
                _ => {}
            }
        }
        let mut whole = rules.iter().filter(|rule| rule.paths.is_none()).peekable();
        if whole.peek().is_some() { whole.any(admits) } else { by_default }
    }

    fn is(&self, who: &Who) -> bool {
        match who {
            Who::Anyone => true,
            Who::Users => self.name.is_some(),
            Who::Named(name) => self.name.as_deref() == Some(name),
            Who::From(network) => {
                self.address.is_some_and(|it| Network::any_holds(&[*network], it))
            }
        }
    }
}

impl Site {
    /// `path` is a decoded URL path. A writer must be a reader too, or a rename would open any file.
    pub fn permits(&self, visitor: &Visitor, right: Right, path: &[u8]) -> bool {
        let may_write = || self.upload.is_some() && visitor.passes(&self.writers, true, path);
        visitor.link.as_ref().is_none_or(|link| link.right == right && link.covers(path))
            && visitor.passes(&self.readers, self.private, path)
            && (right == Right::Read || may_write())
    }

    /// The same for a path that the request does not name, and so has not met the fixed replies.
    pub fn permits_indirectly(&self, visitor: &Visitor, right: Right, path: &[u8]) -> bool {
        let reply = self.replies.iter().rfind(|reply| reply.is_for(path));
        reply.is_none_or(|reply| reply.status < Status::BAD_REQUEST)
            && self.permits(visitor, right, path)
    }

    /// Whether a rename would take what is at `from` out from under a rule that keeps readers away.
    pub fn would_expose(&self, from: &[u8], to: &[u8]) -> bool {
        let strict = self.readers.iter().filter(|rule| !rule.who.contains(&Who::Anyone));
        let mut globs = strict.filter_map(|rule| rule.paths.as_ref());
        globs.any(|glob| glob.cover(from) != Cover::No && glob.cover(to) == Cover::No)
    }

    /// Whether anybody is kept from reading anything.
    pub fn guards_reads(&self) -> bool {
        self.private || !self.readers.is_empty()
    }

    /// Whether two of its paths may differ in who gets at them.
    pub fn has_rules_by_path(&self) -> bool {
        !self.replies.is_empty() || self.rules().any(|rule| rule.paths.is_some())
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = &AccessRule> {
        self.readers.iter().chain(&self.writers)
    }
}
