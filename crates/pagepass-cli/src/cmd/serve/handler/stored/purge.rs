//! `PURGE`.

use pagepass_http::{Known, Status, field};

use crate::cmd::serve::halt::{Halt, Lane};
use crate::cmd::serve::handler::Exchange;
use crate::cmd::serve::site::Proxy;

impl Exchange<'_> {
    /// Carries out a PURGE, and returns whether the request was one. It has a secret of its own.
    pub(in crate::cmd::serve::handler) fn purge(&mut self, proxy: &Proxy) -> Result<bool, Halt> {
        let (Some(store), Some(rules), "PURGE") =
            (self.settings.store, &proxy.store, self.request.method_name)
        else {
            return Ok(false);
        };
        let token = rules.purge_token.as_ref();
        let token = token
            .ok_or(Halt::Refuse(Status::FORBIDDEN, "purging is off (set purge-token-file)"))?;
        let offered =
            self.request.value(Known::Authorization).and_then(|it| field::after("bearer ", it));
        if !offered.is_some_and(|offered| token.matches(offered.trim_ascii())) {
            self.response.field("WWW-Authenticate", "Bearer realm=\"pagepass\"");
            return Err(Halt::Refuse(Status::UNAUTHORIZED, "send the purge token"));
        }
        self.files.need(Lane::Disk)?;
        let (site, is_prefix) = (&self.site.name, self.request.target.ends_with(b"*"));
        let text = match self.path.strip_suffix(b"*").filter(|_| is_prefix) {
            None => format!("purged: {}\n", store.purge(site, self.request.target)),
            Some(prefix) => match store.purge_prefix(site, prefix) {
                Ok(true) => "purged the prefix\n".into(),
                Ok(false) => {
                    return Err(Halt::Refuse(
                        Status::SERVICE_UNAVAILABLE,
                        "too many purges are under way",
                    ));
                }
                Err(_) => {
                    return Err(Halt::Refuse(
                        Status::INTERNAL_SERVER_ERROR,
                        "the purge cannot be written to the disk",
                    ));
                }
            },
        };
        self.response.content("text/plain; charset=utf-8", text.into_bytes());
        Ok(true)
    }
}
