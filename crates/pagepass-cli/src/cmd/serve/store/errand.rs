//! What a request that goes to the gateway does for the store.

use std::sync::Arc;
use std::time::Instant;

use pagepass_http::caching::is_among;
use pagepass_http::{Status, field};

use super::Store;
use super::flight::{Advice, Waiter};
use super::lead::{Lead, Own, Plan, Verdict};
use super::tasks::{self, Task};
use crate::cmd::serve::origin::{Exchange, Fault, Head, Host};
use crate::cmd::serve::site::Site;
use crate::daemon::reactor::Token;
use crate::net::http::Url;

pub enum Errand {
    /// The store stays out of it, for this reason of `Cache-Status`.
    Pass(&'static str),
    /// It may change what is at `target` on `authority`.
    Write {
        store: &'static Store,
        site: Arc<Site>,
        authority: Vec<u8>,
        target: Vec<u8>,
    },
    Wait(Waiter),
    Ask(Box<Plan>, &'static str),
}

/// What the handler is told when it runs again.
pub enum Landing {
    Own(Own),
    Advised(Advice),
}

/// An errand on its worker.
pub struct Attempt {
    errand: Errand,
    lead: Option<Box<Lead>>,
    owner: Token,
}

pub enum Progress {
    /// As from [`Exchange::head`].
    Head(Result<Option<Head>, Fault>),
    Landed(Landing),
}

impl Attempt {
    /// A request that `has_body` is never shared, whatever its method.
    pub fn new(errand: Errand, has_body: bool, owner: Token, now: Instant) -> Self {
        let (errand, lead) = match errand {
            Errand::Wait(_) | Errand::Ask(..) if has_body => (Errand::Pass("bypass"), None),
            Errand::Ask(plan, why) => {
                (Errand::Pass(why), Some(Box::new(Lead::new(*plan, owner, now))))
            }
            errand => (errand, None),
        };
        Self { errand, lead, owner }
    }

    /// Stands in for [`Exchange::head`]. If a response is to be passed on, `exchange` has it. `seen` is
    /// shown an exchange whose response went to the store instead.
    pub fn head<H: Host>(
        &mut self,
        exchange: &mut Exchange,
        host: &mut H,
        field: &mut impl FnMut(&[u8], &[u8]),
        seen: impl FnOnce(&Exchange, Option<Status>, &H),
    ) -> Progress {
        if let Errand::Wait(waiter) = &mut self.errand {
            return match waiter.advice(|| host.reactor().waker(self.owner)) {
                Some(advice) => Progress::Landed(Landing::Advised(advice)),
                None => Progress::Head(Ok(None)),
            };
        }
        let Some(mut lead) = self.lead.take() else {
            return Progress::Head(self.pass(exchange, host, field));
        };
        match lead.advance(host) {
            Verdict::Wait => {
                self.lead = Some(lead);
                Progress::Head(Ok(None))
            }
            Verdict::Pass(head, lines) => {
                field::lines(&lines).for_each(|(name, value)| field(name, value));
                match head.status < Status::OK {
                    true => self.lead = Some(lead),
                    false => *exchange = lead.fetch.exchange,
                }
                Progress::Head(Ok(Some(head)))
            }
            Verdict::Fail(fault) => {
                *exchange = lead.fetch.exchange;
                Progress::Head(Err(fault))
            }
            Verdict::Answer(own, fill) => {
                seen(&lead.fetch.exchange, own.status, host);
                if let Some((mut fill, coming)) = fill {
                    fill.adopt(lead.fetch, coming);
                    tasks::leave(Task::Fill(fill));
                }
                Progress::Landed(Landing::Own(own))
            }
            Verdict::StartOver => Progress::Landed(Landing::Advised(Advice::Ask)),
        }
    }

    /// Appends the `Cache-Status` of a response that is passed on.
    pub fn push_status(&self, lines: &mut Vec<u8>) {
        let why = if let Errand::Pass(why) = self.errand { why } else { "method" };
        field::push(lines, "Cache-Status", format!("pagepass; fwd={why}"));
    }

    /// A write that succeeds invalidates its target and the places that it names (RFC 9111, 4.4).
    fn pass(
        &self,
        exchange: &mut Exchange,
        host: &mut impl Host,
        field: &mut impl FnMut(&[u8], &[u8]),
    ) -> Result<Option<Head>, Fault> {
        let Errand::Write { store, site, authority, target } = &self.errand else {
            return exchange.head(host, field);
        };
        let mut named = Vec::new();
        let head = exchange.head(host, &mut |name, value| {
            if is_among(name, &["location", "content-location"]) {
                named.push(site.relocated(value).unwrap_or_else(|| value.into()));
            }
            field(name, value);
        })?;
        if head.as_ref().is_some_and(|head| (200..400).contains(&head.status.0)) {
            store.invalidate(&site.name, target);
            let base = format!("http://{}/", String::from_utf8_lossy(authority)).parse::<Url>();
            let base = base.and_then(|base| base.join(target)).ok();
            for (base, name) in base.iter().cycle().zip(named) {
                if let Some(url) = base.join(&name).ok().filter(|url| url.host() == base.host()) {
                    store.invalidate(&site.name, url.target().as_bytes());
                }
            }
        }
        Ok(head)
    }
}

/// A request that others may wait for goes on without its client.
impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(lead) = self.lead.take().filter(|lead| lead.plan.leave.flight.is_some()) {
            tasks::leave(Task::Lead(lead));
        }
    }
}
