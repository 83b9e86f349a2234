//! The rules of `readers` and `writers`: `[GLOB=]WHO,...`.

use std::fmt;
use std::str::FromStr;

use super::Setting;
use crate::cmd::serve::glob::Paths;
use crate::net::Network;

crate::base::units::deserialize_by_parsing!(AccessRule);

#[derive(Clone, Debug)]
pub struct AccessRule {
    /// `None` for the whole site.
    pub paths: Option<Paths>,
    pub who: Vec<Who>,
    /// It was inherited by a site that has closed itself, and so waives no secret there.
    pub only_restricts: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Who {
    Anyone,
    /// Whoever has a token or a password.
    Users,
    Named(String),
    From(Network),
}

impl FromStr for AccessRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            format!(
                "{text:?} is not a rule (write it like alice,bob or '/hr=alice,10.0.0.0/8', or with anyone, users or nobody)"
            )
        };
        let (glob, list) = text.rsplit_once('=').map_or((None, text), |(a, b)| (Some(a.trim()), b));
        let mut who = Vec::new();
        for word in list.split(',').map(str::trim) {
            match (&*word.to_ascii_lowercase(), word.parse()) {
                ("nobody", _) => {}
                ("anyone", _) => who.push(Who::Anyone),
                ("users", _) => who.push(Who::Users),
                (_, Ok(network)) => who.push(Who::From(network)),
                _ if word.is_empty() || word.contains(['/', '*', ':']) => return Err(wrong()),
                _ => who.push(Who::Named(word.into())),
            }
        }
        if glob == Some("") {
            return Err(wrong());
        }
        Ok(Self { paths: glob.map(str::parse).transpose()?, who, only_restricts: false })
    }
}

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anyone => f.write_str("anyone"),
            Self::Users => f.write_str("users"),
            Self::Named(name) => f.write_str(name),
            Self::From(network) => network.fmt(f),
        }
    }
}

impl Setting for Vec<AccessRule> {
    fn is_set(&self) -> bool {
        !self.is_empty()
    }

    fn inherit(&mut self, outer: &Self) {
        inherit(self, outer, false);
    }
}

/// Puts `outer` before `own`. Rules for the whole site replace inherited ones, and the rest add up.
pub fn inherit(own: &mut Vec<AccessRule>, outer: &[AccessRule], only_restricts: bool) {
    let has_whole = own.iter().any(|rule| rule.paths.is_none());
    let kept = outer.iter().filter(|rule| rule.paths.is_some() || !has_whole);
    let marked = |rule: &AccessRule| AccessRule {
        only_restricts: rule.only_restricts || only_restricts,
        ..rule.clone()
    };
    own.splice(..0, kept.map(marked));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_that_was_mistyped_is_refused() {
        for text in ["", "/hr alice", "=alice", "/hr=", "a,,b", "10.0.0.0/33", "*", "[=a"] {
            assert!(text.parse::<AccessRule>().is_err(), "{text}");
        }
    }
}
