//! A request to the origin for the store, through any redirects that the site follows.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use pagepass_http::caching::{self, Credentials, Directives, Policy, is_among};
use pagepass_http::{Status, field};

use crate::base::machine::unix_time;
use crate::cmd::serve::origin::{Exchange, Fault, Head, Host, Job, Origin, Request};
use crate::cmd::serve::site::{Site, StoreRules};
use crate::daemon::reactor::Token;
use crate::net::http::Url;

const MOST_REDIRECTS: u8 = 5;
/// The fields that make a request ask for less than the whole.
const CONDITIONS: [&str; 6] =
    ["range", "if-range", "if-none-match", "if-modified-since", "if-match", "if-unmodified-since"];
/// All that another host is told of a request.
const HARMLESS: [&str; 5] = ["accept", "accept-encoding", "accept-language", "user-agent", "via"];

/// How to ask the origin for one object, as one client would.
pub struct Source {
    pub site: Arc<Site>,
    pub rules: Arc<StoreRules>,
    pub origin: Arc<Origin>,
    /// Without its conditions, once it has been through [`without_conditions`](Self::without_conditions).
    pub request: Request,
    /// Decoded.
    pub path: Vec<u8>,
    pub client: Option<IpAddr>,
    pub credentials: Credentials,
    pub splices: bool,
}

pub struct Fetch {
    pub exchange: Exchange,
    source: Arc<Source>,
    conditions: Vec<u8>,
    is_head: bool,
    owner: Token,
    redirected: Option<Box<Redirected>>,
}

struct Redirected {
    url: Url,
    /// It is on the site's own upstream.
    is_own: bool,
    count: u8,
    lookup: Option<Job<Result<Arc<Origin>, String>>>,
    /// The least that any redirect has allowed.
    lifetime: Option<u64>,
    is_shared: bool,
    may_be_stale: bool,
    vary: Vec<u8>,
}

impl Source {
    /// Takes the conditions out of the request, and returns them as lines.
    pub fn without_conditions(mut self) -> (Arc<Self>, Vec<u8>) {
        let (line, lines) = split_head(&self.request.head);
        let (mut head, mut conditions) = (line.to_vec(), Vec::new());
        caching::push_lines(&mut head, lines, |name| !is_among(name, &CONDITIONS));
        caching::push_lines(&mut conditions, lines, |name| is_among(name, &CONDITIONS));
        self.request.head = head;
        (Arc::new(self), conditions)
    }

    /// The lines of a response as the site passes them on. `None` if it is for the gateway to act on.
    pub(super) fn passed(&self, raw: &[u8]) -> Option<Vec<u8>> {
        let mut lines = Vec::new();
        for (name, value) in field::lines(raw) {
            let is_events = is_among(name, &["content-type"])
                && field::after("text/event-stream", value).is_some();
            let is_unbuffered = is_among(name, &["x-accel-buffering"]) && value == b"no";
            if is_events || is_unbuffered || is_among(name, &["x-accel-redirect"]) {
                return None;
            } else if field::after("x-accel-", name).is_none() {
                self.site.pass_field(&self.path, name, value, &mut lines);
            }
        }
        // A rule may hide these from clients, but not from the store.
        let Directives { private, no_store, .. } = Policy::of(raw, 0).directives;
        if (private || no_store) && caching::value(&lines, "cache-control").is_none() {
            field::push(&mut lines, "Cache-Control", "private");
        }
        Some(lines)
    }
}

impl Fetch {
    /// `conditions` are lines.
    pub fn new(
        source: &Arc<Source>,
        conditions: Vec<u8>,
        is_head: bool,
        owner: Token,
        now: Instant,
    ) -> Self {
        let (line, lines) = split_head(&source.request.head);
        let target = &line[memchr::memchr(b' ', line).unwrap_or(0)..];
        let method: &[u8] = if is_head { b"HEAD" } else { b"GET" };
        let head = [method, target, lines, &conditions].concat();
        let request = Request { head, is_head, ..source.request };
        let exchange = exchange(&source.origin, request, source.client, owner, now);
        Self { exchange, source: Arc::clone(source), conditions, is_head, owner, redirected: None }
    }

    pub fn set_owner(&mut self, owner: Token) {
        self.owner = owner;
        self.exchange.set_owner(owner);
    }

    /// As [`Exchange::head`], with the fields as lines.
    pub fn head(&mut self, host: &mut impl Host) -> Result<Option<(Head, Vec<u8>)>, Fault> {
        loop {
            if !self.has_exchange(host)? {
                return Ok(None);
            }
            let mut lines = Vec::new();
            let head = self
                .exchange
                .head(host, &mut |name, value| field::push_bytes(&mut lines, name, value));
            let Some(head) = head? else { return Ok(None) };
            if let Some(url) = self.destination(head.status, &lines) {
                self.follow(url, head.status, &lines, host)?;
                continue;
            }
            if let Some(redirected) = self.redirected.as_ref().filter(|_| head.status >= Status::OK)
            {
                lines = redirected.limit(&lines);
            }
            return Ok(Some((head, lines)));
        }
    }

    /// The URL of the request to the site's own upstream.
    fn first_url(&self) -> Option<Url> {
        let origin = &self.source.origin;
        let scheme = if origin.tls.is_some() { "https" } else { "http" };
        let authority = origin.authority_of(origin.upstream.balancer.backends().next()?);
        let base: Url = format!("{scheme}://{authority}/").parse().ok()?;
        base.join(self.source.request.target()).ok().filter(|url| url.same_origin(&base))
    }

    fn destination(&self, status: Status, lines: &[u8]) -> Option<Url> {
        if !matches!(status.0, 301..=303 | 307 | 308) || self.is_head {
            return None;
        }
        let from =
            self.redirected.as_ref().map(|it| it.url.clone()).or_else(|| self.first_url())?;
        let to = from.join(caching::value(lines, "location")?).ok()?;
        (self.source.rules.follows(&to) && (to.is_https() || !from.is_https())).then_some(to)
    }

    fn follow(
        &mut self,
        url: Url,
        status: Status,
        lines: &[u8],
        host: &mut impl Host,
    ) -> Result<(), Fault> {
        let (source, policy) = (&self.source, Policy::of(lines, unix_time()));
        let is_own = self.first_url().is_some_and(|first| first.same_origin(&url));
        let redirected = self.redirected.get_or_insert_with(|| {
            let (count, lookup, lifetime, vary) = Default::default();
            let url = url.clone();
            Box::new(Redirected {
                url,
                is_own,
                count,
                lookup,
                lifetime,
                is_shared: true,
                may_be_stale: true,
                vary,
            })
        });
        if redirected.count == MOST_REDIRECTS {
            return Err(Fault::broken(format_args!(
                "it redirects more than {MOST_REDIRECTS} times"
            )));
        }
        let lifetime = match policy.stated {
            _ if policy.directives.no_store => Some(0),
            None if matches!(status.0, 301 | 308) => None,
            stated => stated.or_else(|| source.rules.lifetime(&source.path)).or(Some(0)),
        };
        redirected.lifetime = lifetime.into_iter().chain(redirected.lifetime).min();
        redirected.is_shared &= policy.is_shared(source.credentials);
        redirected.may_be_stale &= policy.may_be_stale();
        caching::push_lines(&mut redirected.vary, lines, |name| is_among(name, &["vary"]));
        (redirected.url, redirected.count) = (url.clone(), redirected.count + 1);
        redirected.is_own = is_own;
        let (rules, own) = (Arc::clone(&source.rules), is_own.then(|| Arc::clone(&source.origin)));
        let find = move || own.map_or_else(|| rules.origin_of(&url), Ok);
        redirected.lookup = Some(Job::start(host, self.owner, find));
        Ok(())
    }

    /// False while the host of a redirect is being looked up.
    fn has_exchange(&mut self, host: &mut impl Host) -> Result<bool, Fault> {
        let Some(Redirected { url, lookup: lookup @ Some(_), .. }) = self.redirected.as_deref_mut()
        else {
            return Ok(true);
        };
        let Some(origin) = lookup.as_ref().and_then(Job::take) else { return Ok(false) };
        let (origin, source) = (origin.map_err(Fault::broken)?, &self.source);
        let is_own = origin.id == source.origin.id;
        let mut head = format!("GET {} HTTP/1.1\r\n", url.target()).into_bytes();
        let lines = split_head(&source.request.head).1;
        caching::push_lines(&mut head, lines, |name| is_own || is_among(name, &HARMLESS));
        head.extend_from_slice(&self.conditions);
        let has_host = is_own && source.request.has_host;
        let request = Request { head, has_host, is_head: false, ..source.request };
        self.exchange = exchange(&origin, request, source.client, self.owner, host.reactor().now());
        *lookup = None;
        Ok(true)
    }
}

impl Redirected {
    /// The last response's lines, made to allow no more than the redirects did. Its own lifetime is
    /// that of another URL.
    fn limit(&self, lines: &[u8]) -> Vec<u8> {
        let (policy, mut limited) = (Policy::of(lines, unix_time()), self.vary.clone());
        let own = policy.directives;
        let lifetime = self.lifetime.map(|most| policy.stated.unwrap_or(most).min(most));
        let control = match lifetime {
            _ if own.no_store => None,
            _ if own.private || !self.is_shared => Some("private".into()),
            None => None,
            Some(seconds) => {
                let public = if own.public { "public, " } else { "" };
                let is_strict = !self.may_be_stale || !policy.may_be_stale();
                let strict = if is_strict { ", proxy-revalidate" } else { "" };
                Some(format!("{public}max-age={seconds}{strict}"))
            }
        };
        caching::push_lines(&mut limited, lines, |name| {
            let is_replaced =
                control.is_some() && is_among(name, &["cache-control", "expires", "age", "date"]);
            // Another host's cookies are not this site's to set.
            !is_replaced && (self.is_own || !caching::is_cookie(name))
        });
        control.into_iter().for_each(|it| field::push(&mut limited, "Cache-Control", it));
        limited
    }
}

fn exchange(
    origin: &Arc<Origin>,
    request: Request,
    client: Option<IpAddr>,
    owner: Token,
    now: Instant,
) -> Exchange {
    let dial = request.dial(owner, client);
    Exchange::new(Arc::clone(origin), request, owner, dial, now)
}

/// The request line with its end, and the fields.
fn split_head(head: &[u8]) -> (&[u8], &[u8]) {
    head.split_at(memchr::memchr(b'\n', head).map_or(0, |at| at + 1))
}

/// Appends the lines that ask for `range` of one version, or else for the whole of a newer one.
pub fn push_range(out: &mut Vec<u8>, range: &std::ops::Range<u64>, validator: &[u8]) {
    field::push(out, "Range", format!("bytes={}-{}", range.start, range.end - 1));
    field::push(out, "If-Range", validator);
}

/// Which bytes a response with a body of `len` holds, and the size of the whole. A 206 that
/// contradicts itself holds none that can be trusted.
pub fn extent(head: &Head, lines: &[u8]) -> Option<(std::ops::Range<u64>, Option<u64>)> {
    let len = if head.has_body { head.len } else { Some(0) };
    if head.status != Status::PARTIAL_CONTENT {
        return Some((0..len.unwrap_or(u64::MAX), len));
    }
    let (range, size) =
        pagepass_http::range::parse_content_range(caching::value(lines, "content-range")?)?;
    len.is_none_or(|len| len == range.end - range.start).then_some((range, Some(size)))
}

/// Gives `lines` a `Date`, if they have none that can be read.
pub fn date(lines: &mut Vec<u8>, now: u64) {
    if caching::value(lines, "date").and_then(field::date).is_none() {
        let all = std::mem::take(lines);
        caching::push_lines(lines, &all, |name| !is_among(name, &["date"]));
        field::push_date(lines, "Date", now);
    }
}
