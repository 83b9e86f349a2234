//! Who may use a site: by address, certificate, rate and secret.

use std::time::Instant;

use pagepass_http::{Known, Status};

use super::Exchange;
use crate::cmd::serve::admission::logins;
use crate::cmd::serve::files::Files;
use crate::cmd::serve::halt::{Halt, Lane};
use crate::cmd::serve::site::Admitted;
use crate::net::Network;

impl Exchange<'_> {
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

    pub(super) fn authorize(&mut self) -> Result<(), Halt> {
        let offered = self.request.value(Known::Authorization).filter(|value| !value.is_empty());
        if let (Some(credentials), Some(offered), None) =
            (&self.site.credentials, offered, self.requester.is_admitted)
        {
            let has_turn = matches!(self.files, Files::Blocking(Lane::Login));
            let verdict = (has_turn || logins::is_open_to(self.requester.client))
                .then(|| credentials.admit(offered, has_turn));
            let verdict = verdict.flatten().ok_or(Halt::WouldBlock(Lane::Login))?;
            self.requester.is_admitted = Some(!matches!(verdict, Admitted::No));
            match verdict {
                Admitted::No => logins::count_wrong_guess(self.requester.client),
                Admitted::Token => {}
                Admitted::User(name) => self.requester.facts.user = Some(name.as_bytes().into()),
            }
        }
        if self.requester.is_admitted == Some(true) {
            return Ok(());
        }
        self.response.field("WWW-Authenticate", "Basic realm=\"pagepass\", charset=\"UTF-8\"");
        self.response.field("WWW-Authenticate", "Bearer realm=\"pagepass\"");
        Err(Halt::Refuse(Status::UNAUTHORIZED, "send the token, or a user name and password"))
    }
}
