//! What the page asks for by POST: signing in and out, and links.

use pagepass_http::{Known, Status, field, path};

use super::Exchange;
use super::access::SIGNED_OUT;
use crate::base::machine::unix_time;
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::site::Visitor;
use crate::net::link::{Right, Terms};

/// The longest that a user's link works. Only the holder of the key can sign for longer.
const LONGEST_LINK_SECONDS: u64 = 366 * 86_400;

impl Exchange<'_> {
    /// False if the request is for none of these.
    pub(super) fn manage_account(&mut self) -> Result<bool, Halt> {
        let asks_for = |name| path::parameter(self.request.query(), name).is_some();
        let action = match () {
            _ if self.request.method_name != "POST" || self.site.credentials.is_none() => {
                return Ok(false);
            }
            _ if asks_for("sign-in") => Self::sign_in,
            _ if asks_for("sign-out") => Self::sign_out,
            _ if asks_for("sign") => Self::make_link,
            _ => return Ok(false),
        };
        self.response.field("Cache-Control", "no-store");
        action(self).map(|()| true)
    }

    fn sign_in(&mut self) -> Result<(), Halt> {
        self.check_secret()?;
        self.check_origin()?;
        let Some(holder) = self.requester.holder.clone() else { return Err(self.challenge()) };
        let cookie = self.site.session_cookie(self.request, Some(&holder), self.requester.secure);
        self.response.field("Set-Cookie", cookie);
        self.response.status = Status::NO_CONTENT;
        Ok(())
    }

    /// A browser forgets a password from its own box only when it is asked for one and another is taken.
    fn sign_out(&mut self) -> Result<(), Halt> {
        self.recognise()?;
        self.check_origin()?;
        let cookie = self.site.session_cookie(self.request, None, self.requester.secure);
        self.response.field("Set-Cookie", cookie);
        if self.request.value(Known::Authorization) != Some(SIGNED_OUT) {
            self.offer_basic();
            return Err(Halt::Refuse(Status::UNAUTHORIZED, "signed out"));
        }
        self.response.status = Status::NO_CONTENT;
        Ok(())
    }

    fn make_link(&mut self) -> Result<(), Halt> {
        let (site, query) = (self.site, self.request.query());
        let keys = site.link_keys.as_ref();
        let keys = keys.ok_or(Halt::Refuse(Status::FORBIDDEN, "the site has no link-key-file"))?;
        let right = path::parameter(query, "sign").and_then(Right::from_name);
        let seconds = path::parameter(query, "seconds").and_then(field::number);
        let (Some(right), Some(seconds @ 1..=LONGEST_LINK_SECONDS)) = (right, seconds) else {
            let why = "ask like ?sign=read&seconds=3600 or ?sign=write, for at most 366 days";
            return Err(Halt::Refuse(Status::BAD_REQUEST, why));
        };
        self.identify()?;
        self.check_origin()?;
        let visitor = &self.requester.visitor;
        // A link that could make links would never expire.
        let Some(name) = visitor.name.clone().filter(|_| visitor.link.is_none()) else {
            return Err(self.challenge());
        };
        // What the user may do only from this network stays in it.
        let abroad = Visitor { name: Some(name.clone()), ..Visitor::default() };
        if self.is_hidden() || !site.permits(&abroad, right, self.path) {
            return Err(Halt::Refuse(Status::FORBIDDEN, "you may not share this"));
        } else if right == Right::Write && site.trusts_uploads {
            let why = "a stranger's page would run with your rights here, under trust-uploads";
            return Err(Halt::Refuse(Status::FORBIDDEN, why));
        }
        let terms = Terms::new(right, unix_time() + seconds, self.path, &name);
        let mut text = keys.sign(&terms, self.request.host(), self.path);
        text.push(b'\n');
        self.response.content("text/plain; charset=utf-8", text);
        Ok(())
    }
}
