//! A request for an upstream, where there is a store: what may answer it, and what to ask if nothing.

mod purge;
mod reply;
mod request;

use std::sync::Arc;

use pagepass_http::caching::{Credentials, Directives};
use pagepass_http::{Method, OwnedRequest, Status};

use super::{Exchange, Forward, Handoff, target};
use crate::base::machine::unix_time;
use crate::cmd::serve::files::Files;
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::site::{Proxy, StoreRules};
use crate::cmd::serve::stats::StoreResult;
use crate::cmd::serve::store::{
    Advice, Entry, Errand, Found, Landing, Plan, Question, Source, Store, Turn,
};

/// How many requests of others one request waits for, before it makes its own.
const MOST_WAITS: u8 = 3;

/// The store as one request sees it.
#[derive(Clone, Copy)]
struct Visit<'a> {
    store: &'static Store,
    proxy: &'a Proxy,
    rules: &'a Arc<StoreRules>,
    asked: Directives,
    credentials: Credentials,
    now: u64,
}

/// What an entry is good for.
#[derive(Clone, Copy, PartialEq)]
enum Fitness {
    Fresh,
    /// Stale, and the client takes that.
    Accepted,
    /// Stale, and good while it is refreshed.
    Refreshable,
    /// Only if the origin fails.
    Fallback,
    Unfit,
}

impl Exchange<'_> {
    /// Answers from the store, or passes the request on.
    pub(super) fn consult_store(&mut self, proxy: &Proxy) -> Result<Option<Handoff>, Halt> {
        let (Some(store), Some(rules)) = (self.settings.store, &proxy.store) else {
            return self.forward(proxy);
        };
        let request = self.request;
        match request.method {
            Method::Get | Method::Head => {}
            Method::Options => return self.pass_by(proxy, Errand::Pass("method")),
            _ => {
                let (authority, target) = (request.authority.into(), request.target.into());
                return self.pass_by(
                    proxy,
                    Errand::Write { store, site: Arc::clone(self.site), authority, target },
                );
            }
        }
        if memchr::memmem::find(request.path(), b"/./").is_some() {
            return self.without_dots(proxy);
        }
        target::below_prefix(request.path(), self.site)
            .map_err(|why| Halt::Refuse(Status::BAD_REQUEST, why))?;
        let Some((asked, credentials)) = self.read_request(rules) else {
            return self.pass_by(proxy, Errand::Pass("bypass"));
        };
        let visit = Visit { store, proxy, rules, asked, credentials, now: unix_time() };
        let advice = match self.requester.landing.as_deref() {
            Some(Landing::Advised(advice)) => Some(*advice),
            Some(Landing::Own(own)) => {
                let (entry, result, status) = (Arc::clone(&own.entry), own.result, own.status);
                let Some(part) = self.part_of(&entry) else {
                    return self.pass_by(proxy, Errand::Pass("request"));
                };
                self.response.extra.extend_from_slice(&own.cookies);
                return self.send_stored(visit, &entry, part, result, status).map(|()| None);
            }
            None => None,
        };
        let mut may_share =
            matches!(advice, None | Some(Advice::Look)) && self.requester.waits < MOST_WAITS;
        loop {
            if let Some(handoff) = self.look_up(visit, advice, may_share)? {
                return Ok(handoff);
            }
            self.requester.waits += 1;
            may_share &= self.requester.waits < MOST_WAITS;
        }
    }

    /// apt asks a flat repository for `/./Packages`, which the gateway would refuse. Without those
    /// segments, the upstream gets the path that the site's rules have seen.
    fn without_dots(&mut self, proxy: &Proxy) -> Result<Option<Handoff>, Halt> {
        let segments = self.request.path().split_inclusive(|&byte| byte == b'/');
        let kept: Vec<_> =
            segments.filter(|it| *it != b"./").chain([self.request.query()]).collect();
        let (target, mut request) = (kept.concat(), *self.request);
        request.target = &target;
        let files = match &mut self.files {
            Files::Cached(cache, now) => Files::Cached(cache, *now),
            Files::Blocking(lane) => Files::Blocking(*lane),
        };
        let (requester, candidate, response) =
            (&mut *self.requester, &mut *self.candidate, &mut *self.response);
        Exchange { request: &request, requester, candidate, response, files, ..*self }
            .consult_store(proxy)
    }

    /// `None` if the store changed meanwhile.
    fn look_up(
        &mut self,
        visit: Visit<'_>,
        advice: Option<Advice>,
        may_share: bool,
    ) -> Result<Option<Option<Handoff>>, Halt> {
        let Visit { store, proxy, asked, credentials, .. } = visit;
        let found = store.find(self.candidate, self.request.fields, self.files.patience())?;
        let entry = found.entry.as_ref().filter(|entry| is_for(entry, credentials));
        let (mut question, mut fallback, mut why) = (Question::Object, None, "uri-miss");
        let mut may_share = may_share && self.request.method == Method::Get;
        if let Some(entry) = entry {
            let Some(part) = self.part_of(entry) else {
                return self.pass_by(proxy, Errand::Pass("request")).map(Some);
            };
            let lifetime =
                entry.policy.lifetime(entry.status(), || visit.rules.lifetime(self.path));
            let (fitness, gap) = (fitness(visit, entry, lifetime), part.first_gap(entry));
            let is_flowing =
                gap.is_none() || entry.object().is_some_and(|it| it.is_being_fetched());
            let result = match (fitness, &gap, advice) {
                _ if !is_flowing || (gap.is_some() && asked.only_if_cached) => None,
                (Fitness::Fresh, None, None) => Some(StoreResult::Hit),
                (Fitness::Fresh, Some(gap), _)
                    if !entry.object().is_some_and(|it| it.is_coming(gap.start)) =>
                {
                    Some(StoreResult::Partial)
                }
                (Fitness::Fresh, ..) => Some(StoreResult::Collapsed),
                (Fitness::Accepted | Fitness::Refreshable, ..) => Some(StoreResult::Stale),
                (Fitness::Fallback, None, Some(Advice::Fail(_))) => Some(StoreResult::Stale),
                _ => None,
            };
            if let Some(result) = result {
                if fitness == Fitness::Refreshable {
                    self.refresh(visit, &found, entry)?;
                }
                if gap.is_none() && advice.is_none() {
                    store.touch(entry, visit.now);
                }
                return self.send_stored(visit, entry, part, result, None).map(|()| Some(None));
            }
            fallback = (fitness != Fitness::Unfit && gap.is_none()).then(|| Arc::clone(entry));
            let is_resumable = entry.object().is_some_and(|it| it.version.is_some());
            (question, why) = match gap {
                _ if is_flowing => (
                    Question::Validate(Arc::clone(entry)),
                    if entry.age(visit.now) < lifetime { "request" } else { "stale" },
                ),
                Some(gap) if is_resumable && advice != Some(Advice::Ask) => {
                    (Question::Complete(Arc::clone(entry), gap), "partial")
                }
                _ => (Question::Object, "partial"),
            };
            // Another's answer would be too old for this request as well.
            may_share &=
                !is_flowing || (lifetime > 0 && asked.max_age != Some(0) && !asked.no_cache);
        } else if found.key.variant != 0 {
            why = "vary-miss";
        }
        if let Some(Advice::Fail(status)) = advice {
            return Err(Halt::Refuse(status, ""));
        } else if asked.only_if_cached {
            return Err(Halt::Refuse(Status::GATEWAY_TIMEOUT, "it is not stored"));
        }
        let Some(mut forward) = self.prepare(proxy)? else { return Ok(Some(None)) };
        let errand = match store.take_turn(&found, credentials != Credentials::None, may_share) {
            None => return Ok(None),
            Some(Turn::Wait(waiter)) => Errand::Wait(waiter),
            Some(Turn::Ask(leave)) => {
                let (source, conditions) = self.source(visit, &forward);
                let (request, name) = (OwnedRequest::new(self.request), self.candidate.clone());
                let is_head = self.request.method == Method::Head;
                Errand::Ask(
                    Box::new(Plan {
                        leave,
                        source,
                        conditions,
                        request,
                        name,
                        question,
                        fallback,
                        is_head,
                    }),
                    why,
                )
            }
        };
        self.requester.facts.store = Some(StoreResult::Pass);
        let mut later = self.requester.for_later();
        (later.decided, later.waits) = (self.requester.decided.take(), later.waits + 1);
        forward.original = Some(Box::new((OwnedRequest::new(self.request), later)));
        forward.errand = Some(errand);
        Ok(Some(Some(Handoff::Forward(forward))))
    }

    /// Has a stale entry revalidated in the background, unless that is under way.
    fn refresh(&mut self, visit: Visit<'_>, found: &Found, entry: &Arc<Entry>) -> Result<(), Halt> {
        if let Some(Turn::Ask(leave)) =
            visit.store.take_turn(found, visit.credentials != Credentials::None, true)
            && let Some(forward) = self.prepare(visit.proxy)?
        {
            visit.store.refresh(Box::new(Plan {
                leave,
                source: self.source(visit, &forward).0,
                conditions: Vec::new(),
                request: OwnedRequest::new(self.request),
                name: self.candidate.clone(),
                question: Question::Validate(Arc::clone(entry)),
                fallback: Some(Arc::clone(entry)),
                is_head: false,
            }));
        }
        Ok(())
    }

    fn prepare(&mut self, proxy: &Proxy) -> Result<Option<Box<Forward>>, Halt> {
        Ok(if let Some(Handoff::Forward(forward)) = self.forward(proxy)? {
            Some(forward)
        } else {
            None
        })
    }

    fn pass_by(&mut self, proxy: &Proxy, errand: Errand) -> Result<Option<Handoff>, Halt> {
        self.requester.facts.store = Some(StoreResult::Pass);
        let Some(mut forward) = self.prepare(proxy)? else { return Ok(None) };
        forward.errand = Some(errand);
        Ok(Some(Handoff::Forward(forward)))
    }

    /// With the client's conditions.
    fn source(&self, visit: Visit<'_>, forward: &Forward) -> (Arc<Source>, Vec<u8>) {
        let source = Source {
            site: Arc::clone(self.site),
            rules: Arc::clone(visit.rules),
            origin: Arc::clone(&forward.origin),
            request: forward.request.clone(),
            path: self.path.into(),
            client: forward.client,
            credentials: visit.credentials,
            splices: self.settings.method != pagepass::Method::ReadWrite,
        };
        source.without_conditions()
    }
}

/// Someone with credentials may be shown more than others, unless the origin has said how long all
/// may have this. That it is missing for others says nothing.
fn is_for(entry: &Entry, credentials: Credentials) -> bool {
    let is_for_all = entry.policy.stated.is_some() && entry.status() < Status::MOVED_PERMANENTLY;
    is_for_all || entry.policy.is_shared(credentials)
}

fn fitness(visit: Visit<'_>, entry: &Entry, lifetime: u64) -> Fitness {
    let (asked, given, age) = (visit.asked, entry.policy.directives, entry.age(visit.now));
    let is_young = !asked.no_cache && asked.max_age.is_none_or(|most| age <= most && most > 0);
    let within =
        |grace: Option<u64>| grace.is_some_and(|grace| age < lifetime.saturating_add(grace));
    if age < lifetime {
        let lasts = age + asked.min_fresh.unwrap_or(0) < lifetime;
        if is_young && lasts { Fitness::Fresh } else { Fitness::Fallback }
    } else if !entry.policy.may_be_stale() || entry.status().0 >= 500 {
        Fitness::Unfit
    } else if is_young && asked.min_fresh.is_none() && within(given.stale_while_revalidate) {
        Fitness::Refreshable
    } else if is_young && within(asked.max_stale) {
        Fitness::Accepted
    } else if within(asked.stale_if_error.or(given.stale_if_error).or(Some(visit.rules.stale))) {
        Fitness::Fallback
    } else {
        Fitness::Unfit
    }
}
