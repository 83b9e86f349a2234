//! What a site's settings say about storing its upstream's responses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pagepass_http::field;

use super::proxy::origin;
use crate::base::failure::{Failure, reason};
use crate::cmd::serve::options::{FollowedHost, LifetimeRule, Options, UpstreamUrl, Variable};
use crate::cmd::serve::origin::Origin;
use crate::net::http::Url;
use crate::net::wire::Token;

/// How long the addresses of a redirect's host are used.
const LOOKUP_TIME: Duration = Duration::from_secs(30);

pub struct StoreRules {
    lifetimes: Vec<LifetimeRule>,
    followed: Vec<FollowedHost>,
    /// Seconds for which a stale object stands in for an origin that fails.
    pub stale: u64,
    pub purge_token: Option<Token>,
    /// Whether a request's rule tells the upstream who the user is.
    pub names_user: bool,
    /// Request fields in which the upstream gets something of the client that the client did not send.
    written: Vec<String>,
    /// The settings for the hosts of redirects.
    elsewhere: Options,
    origins: quick_cache::sync::Cache<String, (Arc<Origin>, Instant)>,
}

impl StoreRules {
    /// `None` for a site that does not use the store.
    pub fn new(options: &Options) -> Result<Option<Arc<Self>>, Failure> {
        if options.store.is_none() || options.store_bypass == Some(true) {
            return Ok(None);
        }
        let with = |is_meant: fn(Variable) -> bool| {
            let rules = options.proxy_header.iter();
            rules.filter(move |rule| {
                rule.parts().any(|(_, it)| it.is_some_and(|it| it.is_ok_and(is_meant)))
            })
        };
        let ruled =
            with(|it| matches!(it, Variable::Client | Variable::User | Variable::RequestId));
        let copied = options.forward_auth_header.iter().flat_map(|list| list.split([',', ' ']));
        let ours = ["x-forwarded-for", "x-request-id", "x-real-ip", "forwarded", "client-cert"];
        let written = ruled.map(|rule| &*rule.0.name).chain(copied).chain(ours);
        let rules = Self {
            lifetimes: options.store_lifetime.clone(),
            followed: options.store_follow.clone(),
            stale: options.store_stale.map_or(7 * 86_400, |time| time.0.as_secs()),
            purge_token: options.purge_token_file.as_deref().map(Token::read).transpose()?,
            names_user: with(|it| matches!(it, Variable::User)).next().is_some(),
            written: written.map(str::to_ascii_lowercase).collect(),
            elsewhere: Options {
                proxy_cacert: options.proxy_cacert.clone(),
                proxy_timeout: options.proxy_timeout,
                proxy_connect_timeout: options.proxy_connect_timeout,
                ..Options::default()
            },
            origins: quick_cache::sync::Cache::new(256),
        };
        // The system's authorities must be read before the sandbox hides them.
        if !rules.followed.is_empty() {
            let _ = super::proxy::tls(&rules.elsewhere, false);
        }
        Ok(Some(Arc::new(rules)))
    }

    /// In seconds, by the last rule for a decoded `path`.
    pub fn lifetime(&self, path: &[u8]) -> Option<u64> {
        self.lifetimes.iter().rev().find_map(|rule| rule.seconds_for(path))
    }

    pub fn follows(&self, url: &Url) -> bool {
        self.followed.iter().any(|host| host.covers(url))
    }

    /// Whether clients' own fields tell apart the responses that vary by `names`.
    pub fn can_vary_by(&self, names: &[u8]) -> bool {
        !field::members(names).any(|name| self.written.iter().any(|it| it.as_bytes() == name))
    }

    /// The server of a URL that is followed. Blocks, to look its name up.
    pub fn origin_of(&self, url: &Url) -> Result<Arc<Origin>, String> {
        let name = url.origin();
        let known = self.origins.get(&name).filter(|(_, since)| since.elapsed() < LOOKUP_TIME);
        if let Some((origin, _)) = known {
            return Ok(origin);
        }
        let upstream: UpstreamUrl = name.parse()?;
        let made =
            origin(format!("redirect to {name}"), &[&upstream], false, &self.elsewhere, None);
        let made = made.map_err(|failure| failure.to_string())?;
        let found = made.upstream.balancer.backends().try_for_each(|backend| backend.resolve());
        found.map_err(|error| format!("cannot resolve {}: {}", url.host(), reason(&error)))?;
        self.origins.insert(name, (Arc::clone(&made), Instant::now()));
        Ok(made)
    }
}
