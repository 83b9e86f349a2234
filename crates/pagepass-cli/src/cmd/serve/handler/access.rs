//! Who may use a site: by address, certificate, rate, secret, session and link.

use std::net::IpAddr;
use std::time::Instant;

use pagepass_http::{Known, Status, field, path};

use super::requester::Proof;
use super::{Exchange, target};
use crate::base::machine::unix_time;
use crate::cmd::serve::admission::logins;
use crate::cmd::serve::files::Files;
use crate::cmd::serve::halt::{Halt, Lane};
use crate::cmd::serve::site::{Grant, Visitor};
use crate::net::Network;
use crate::net::link::{self, Right};

/// What the page gives a browser in place of the password that it is to forget: `signed-out:-`.
pub const SIGNED_OUT: &[u8] = b"Basic c2lnbmVkLW91dDot";

impl<'a> Exchange<'a> {
    /// The checks that need no secret.
    pub(super) fn admit(&mut self) -> Result<(), Halt> {
        let (site, requester) = (self.site, &mut *self.requester);
        let listed =
            |networks| requester.client.is_some_and(|client| Network::any_holds(networks, client));
        if listed(&site.deny) || !(site.allow.is_empty() || listed(&site.allow)) {
            return Err(Halt::Refuse(Status::FORBIDDEN, "this address is not allowed"));
        }
        match &requester.certificate {
            None if site.needs_certificate => {
                return Err(Halt::Refuse(
                    Status::FORBIDDEN,
                    "this site needs a client certificate",
                ));
            }
            Some(certificate) if requester.facts.user.is_none() => {
                requester.facts.user = certificate.name.as_ref().map(|name| name.as_bytes().into());
            }
            _ => {}
        }
        if let Some(rate) = &site.rate
            && !requester.is_counted
        {
            let early = rate.admit(requester.client, Instant::now()).err();
            requester.is_counted = early.is_none();
            if let Some(early) = early {
                self.response.field("Retry-After", (early.as_secs() + 1).to_string());
                return Err(Halt::Refuse(Status::TOO_MANY_REQUESTS, "slow down"));
            }
        }
        Ok(())
    }

    /// Passes if the visitor has `right` at `path`. A secret is checked only if it matters.
    pub(super) fn authorize(&mut self, right: Right, path: &[u8]) -> Result<(), Halt> {
        let site = self.site;
        let knows_nobody = site.credentials.is_none() && site.link_keys.is_none();
        if right == Right::Read && knows_nobody && !site.guards_reads() {
            return Ok(());
        }
        self.recognise()?;
        let permits = |visitor: &Visitor| site.permits(visitor, right, path);
        // A listing or an index may have come for this turn, and would not get as far on it.
        let has_turn = matches!(self.files, Files::Blocking(Lane::Login));
        if right == Right::Write || has_turn || !permits(&self.requester.visitor) {
            self.identify()?;
        }
        let visitor = &self.requester.visitor;
        let why = match self.requester.proof {
            proof if permits(visitor) => {
                // Shared caches know to keep out only if they see `Authorization`.
                if proof != Proof::Secret && right == Right::Read && !permits(&Visitor::default()) {
                    self.response.field("Cache-Control", "private");
                }
                return Ok(());
            }
            Proof::None if site.credentials.is_some() => return Err(self.challenge()),
            Proof::Link => "this link does not allow that",
            _ if !site.permits(visitor, Right::Read, path) => "you are not among the readers here",
            _ => "you are not among the writers here",
        };
        Err(Halt::Refuse(Status::FORBIDDEN, why))
    }

    /// The same for a request to an upstream, which may read its path in another way.
    pub(super) fn authorize_any_reading(&mut self) -> Result<(), Halt> {
        self.authorize(Right::Read, self.path)?;
        if self.site.readers.iter().any(|rule| rule.paths.is_some()) {
            let dotted = Halt::Refuse(Status::BAD_REQUEST, "the path has a . or .. in it");
            self.authorize(
                Right::Read,
                &target::loosest_reading(self.request.path()).ok_or(dotted)?,
            )?;
        }
        Ok(())
    }

    pub(super) fn may(&self, right: Right) -> bool {
        self.site.permits(&self.requester.visitor, right, self.path)
    }

    /// Finds out who the visitor is, by whatever it has sent.
    pub(super) fn identify(&mut self) -> Result<(), Halt> {
        self.recognise()?;
        if self.requester.proof == Proof::None { self.check_secret() } else { Ok(()) }
    }

    /// Looks for a link or a session, which cost little and cannot be guessed. Neither counts for an
    /// upstream, whose forms we cannot keep from being forged.
    pub(super) fn recognise(&mut self) -> Result<(), Halt> {
        let site = self.site;
        if self.requester.proof != Proof::None || site.proxy.is_some() {
            return Ok(());
        }
        let Some((keys, value)) =
            site.link_keys.as_ref().and_then(|keys| Some((keys, self.link()?)))
        else {
            if let Some(holder) = site.session(self.request) {
                self.requester.visitor.name = Some(holder.name.as_str().into());
                self.requester.facts.user = Some(holder.name.as_bytes().into());
                self.requester.proof = Proof::Session;
            }
            return Ok(());
        };
        let refuse = |why| Halt::Refuse(Status::FORBIDDEN, why);
        // A link to a folder does not reach the sites that are mounted below it.
        let (terms, scope) = keys
            .verify(&value, self.request.host(), self.path)
            .filter(|(_, scope)| scope.len() > site.prefix().len())
            .ok_or(refuse("this link is not valid here; check that it was copied whole"))?;
        let name = Some(terms.by).filter(|name| !name.is_empty());
        let logged = name.map_or("link".into(), |name| format!("link:{name}"));
        self.requester.facts.user = Some(logged.as_bytes().into());
        let is_user =
            |name| site.credentials.iter().flat_map(|it| it.holders()).any(|it| it.name == name);
        if terms.expires <= unix_time() {
            return Err(refuse("this link has expired; ask for a new one"));
        } else if name.is_some_and(|name| !is_user(name)) {
            return Err(refuse("the user who made this link is gone; ask for a new one"));
        }
        let link = Some(Box::new(Grant { right: terms.right, scope: scope.into() }));
        self.requester.visitor = Visitor { address: None, name: name.map(Into::into), link };
        self.requester.proof = Proof::Link;
        Ok(())
    }

    /// The decoded link in the query, valid or not.
    pub(super) fn link(&self) -> Option<Vec<u8>> {
        // Only what the access log knows to redact counts as one.
        let value = path::parameter(self.request.query(), link::PARAMETER)?;
        value.starts_with(b"1.").then(|| path::decode_value(value).unwrap_or_default())
    }

    /// Checks `Authorization`, once for each request.
    pub(super) fn check_secret(&mut self) -> Result<(), Halt> {
        let offered = self.request.value(Known::Authorization);
        let offered = offered.filter(|&value| !value.is_empty() && value != SIGNED_OUT);
        let requester = &mut *self.requester;
        let (Some(credentials), Some(offered), false) =
            (&self.site.credentials, offered, requester.is_secret_checked)
        else {
            return Ok(());
        };
        let has_turn = matches!(self.files, Files::Blocking(Lane::Login));
        let verdict = (has_turn || logins::is_open_to(requester.client))
            .then(|| credentials.admit(offered, has_turn));
        requester.holder = verdict.flatten().ok_or(Halt::WouldBlock(Lane::Login))?.cloned();
        requester.is_secret_checked = true;
        let Some(holder) = &requester.holder else {
            logins::count_wrong_guess(requester.client);
            return Ok(());
        };
        (requester.visitor.name, requester.proof) =
            (Some(holder.name.as_str().into()), Proof::Secret);
        // A certificate says more than a token without a name.
        if holder.is_named() || requester.facts.user.is_none() {
            requester.facts.user = Some(holder.name.as_bytes().into());
        }
        Ok(())
    }

    pub(super) fn challenge(&mut self) -> Halt {
        // The page has its own form, which the browser's box would cover.
        if !self.is_from_page() {
            self.offer_basic();
        }
        self.response.field("WWW-Authenticate", "Bearer realm=\"pagepass\"");
        Halt::Refuse(Status::UNAUTHORIZED, "send the token, or a user name and password")
    }

    pub(super) fn offer_basic(&mut self) {
        self.response.field("WWW-Authenticate", "Basic realm=\"pagepass\", charset=\"UTF-8\"");
    }

    /// Refuses a change that another origin's page has a browser ask for, with rights that the page
    /// itself need not have: a session, a remembered password, or the browser's address.
    pub(super) fn check_origin(&self) -> Result<(), Halt> {
        let (request, proof) = (self.request, self.requester.proof);
        let is_bearer = || {
            request
                .value(Known::Authorization)
                .is_some_and(|it| field::after("bearer ", it).is_some())
        };
        let Some(origin) = self.field("origin") else { return Ok(()) };
        if proof == Proof::Link || (proof == Proof::Secret && is_bearer()) {
            return Ok(());
        }
        let mut rules = self.site.headers.0.iter().filter(|rule| rule.is_for(self.path));
        let welcome =
            rules.rfind(|rule| rule.name.eq_ignore_ascii_case("access-control-allow-origin"));
        let authority = field::after("http://", origin).or(field::after("https://", origin));
        let is_own = match self.field("sec-fetch-site") {
            _ if authority.is_none() => false,
            Some(site) => site == b"same-origin",
            // A proxy may have changed `Host`. Without CORS, only our own origin can send the page's field.
            None => {
                authority == Some(request.authority) || (welcome.is_none() && self.is_from_page())
            }
        };
        let is_welcome = welcome.is_some_and(|rule| match rule.value.as_bytes() {
            // Under this, a browser sends no password but one that the script gave it.
            b"*" => proof == Proof::Secret,
            named => named == origin && authority.is_some(),
        });
        if !is_own && !is_welcome {
            return Err(Halt::Refuse(
                Status::FORBIDDEN,
                "the request comes from another site's page",
            ));
        } else if proof == Proof::None && request.method_name != "POST" && !self.is_host_ours() {
            let why = "to write without a secret under this name, list it in the site's hosts";
            return Err(Halt::Refuse(Status::FORBIDDEN, why));
        }
        Ok(())
    }

    /// Anybody can point a public name at this server, and so share an origin with it.
    fn is_host_ours(&self) -> bool {
        let host = String::from_utf8_lossy(self.request.host());
        let is_local =
            !host.contains('.') || host.ends_with(".local") || host.parse::<IpAddr>().is_ok();
        is_local || self.requester.secure || self.site.has_hosts()
    }

    fn is_from_page(&self) -> bool {
        self.field("x-requested-with") == Some(b"pagepass")
    }

    /// The first value of a field that is too rare to be [`Known`].
    pub(super) fn field(&self, name: &str) -> Option<&'a [u8]> {
        let found = self.request.fields.iter().find(|it| it.name.eq_ignore_ascii_case(name));
        found.map(|field| field.value)
    }
}
