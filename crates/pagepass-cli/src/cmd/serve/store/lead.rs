//! Asking the origin on behalf of the store, and deciding what becomes of its response.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pagepass_http::caching::{self, Credentials, Policy, is_among};
use pagepass_http::{OwnedRequest, Status, field};

use super::Store;
use super::entry::{Entry, Stored, select};
use super::fetch::{self, Fetch, Source};
use super::fill::Fill;
use super::flight::Advice;
use super::index::{BodyId, Key};
use super::keeper::Chore;
use super::lookup::Leave;
use super::object::{FIRST_SLICE, Object, Version};
use super::record::Meta;
use crate::base::machine::unix_time;
use crate::cmd::serve::body::{GrowingFile, OpenFile};
use crate::cmd::serve::origin::{Fault, Head, Host, Job};
use crate::cmd::serve::root::Patience;
use crate::cmd::serve::stats::StoreResult;
use crate::daemon::reactor::Token;

/// A body of up to this size is kept in its record, if it comes within [`GATHER`] of its head.
/// In a file of its own, it would take a descriptor for as long as it is hot.
const INLINE: u64 = 32 << 10;
const GATHER: Duration = Duration::from_millis(20);

/// What the origin is asked.
pub enum Question {
    /// For the object, as the client did.
    Object,
    /// Whether this entry is still good.
    Validate(Arc<Entry>),
    /// For these bytes, which this entry lacks.
    Complete(Arc<Entry>, Range<u64>),
}

/// What the handler has decided to ask. Any thread may make one.
pub struct Plan {
    pub leave: Leave,
    pub source: Arc<Source>,
    /// The client's own, as lines.
    pub conditions: Vec<u8>,
    pub request: OwnedRequest,
    pub name: Vec<u8>,
    pub question: Question,
    /// What to answer with if the origin fails.
    pub fallback: Option<Arc<Entry>>,
    pub is_head: bool,
}

/// An entry that answers the request that was made for it, however old it is.
pub struct Own {
    pub entry: Arc<Entry>,
    pub result: StoreResult,
    /// The origin's, if it answered.
    pub status: Option<Status>,
    /// Lines for this client alone.
    pub cookies: Vec<u8>,
}

pub enum Verdict {
    Wait,
    /// The response is not for the store. If it is interim, go on.
    Pass(Head, Vec<u8>),
    Fail(Fault),
    /// With the fill that must take over the fetch, and the offsets of its body.
    Answer(Own, Option<(Box<Fill>, Range<u64>)>),
    /// The stored part was of no use, and is gone.
    StartOver,
}

pub struct Lead {
    pub plan: Plan,
    pub fetch: Fetch,
    owner: Token,
    asked: u64,
    gathering: Option<(Draft, Instant)>,
    creating: Option<(Job<io::Result<NewBody>>, Draft)>,
}

/// A response that is to be stored.
struct Draft {
    head: Head,
    raw: Vec<u8>,
    key: Key,
    meta: Meta,
    coming: Range<u64>,
    size: Option<u64>,
}

/// A body's file, which is removed unless it comes to be listed.
struct NewBody {
    store: &'static Store,
    key: Key,
    id: BodyId,
    file: Option<OpenFile>,
    is_listed: bool,
}

impl Drop for NewBody {
    fn drop(&mut self) {
        if !self.is_listed {
            self.store.add_chore(Chore::Discard(self.key, self.id));
        }
    }
}

impl Plan {
    fn conditions(&self) -> Vec<u8> {
        let mut lines = Vec::new();
        let mut keep = |is_kept: &dyn Fn(&[u8]) -> bool| {
            caching::push_lines(&mut lines, &self.conditions, is_kept)
        };
        let is_validator = |name: &[u8]| is_among(name, &["if-none-match", "if-modified-since"]);
        match &self.question {
            // A 304 would leave nothing to store, so those wait for the whole unless it is futile.
            Question::Object if self.leave.expects_pass || self.is_head => keep(&|_| true),
            Question::Object => keep(&|name| !is_validator(name)),
            Question::Validate(entry) => {
                keep(&|name| !is_validator(name));
                match (entry.field("etag"), entry.field("last-modified")) {
                    (Some(etag), _) => field::push(&mut lines, "If-None-Match", etag),
                    (None, Some(date)) => field::push(&mut lines, "If-Modified-Since", date),
                    (None, None) => {}
                }
            }
            Question::Complete(entry, gap) => {
                let slice = gap.start..gap.end.min(gap.start + FIRST_SLICE);
                entry
                    .version()
                    .iter()
                    .for_each(|it| fetch::push_range(&mut lines, &slice, &it.validator));
            }
        }
        lines
    }

    fn stored(&self) -> Option<&Arc<Entry>> {
        match &self.question {
            Question::Object => None,
            Question::Validate(entry) | Question::Complete(entry, _) => Some(entry),
        }
    }
}

impl Lead {
    pub fn new(plan: Plan, owner: Token, now: Instant) -> Self {
        let fetch = Fetch::new(&plan.source, plan.conditions(), plan.is_head, owner, now);
        Self { plan, fetch, owner, asked: unix_time(), gathering: None, creating: None }
    }

    pub fn set_owner(&mut self, owner: Token) {
        self.owner = owner;
        self.fetch.set_owner(owner);
    }

    pub fn advance(&mut self, host: &mut impl Host) -> Verdict {
        if let Some((draft, until)) = self.gathering.take() {
            return self.gather(draft, until, host);
        } else if let Some((job, draft)) = self.creating.take() {
            return match job.take() {
                Some(body) => self.begin_fill(draft, body),
                None => {
                    self.creating = Some((job, draft));
                    Verdict::Wait
                }
            };
        }
        match self.fetch.head(host) {
            Ok(None) => Verdict::Wait,
            Ok(Some((head, raw))) if head.status < Status::OK => Verdict::Pass(head, raw),
            Ok(Some((head, raw))) => self.judge(head, raw, host),
            Err(fault) => {
                self.plan.leave.advice = Advice::Fail(fault.status);
                let Some(stale) = self.fall_back(None) else { return Verdict::Fail(fault) };
                self.fetch.exchange.report(&fault, |_| {});
                stale
            }
        }
    }

    fn store(&self) -> &'static Store {
        self.plan.leave.store
    }

    fn fall_back(&mut self, status: Option<Status>) -> Option<Verdict> {
        let (entry, result) = (self.plan.fallback.take()?, StoreResult::Stale);
        Some(Verdict::Answer(Own { entry, result, status, cookies: Vec::new() }, None))
    }

    fn judge(&mut self, head: Head, raw: Vec<u8>, host: &mut impl Host) -> Verdict {
        let (status, now) = (head.status, unix_time());
        if matches!(status.0, 500 | 502..=504)
            && let Some(stale) = self.fall_back(Some(status))
        {
            self.plan.leave.advice = Advice::Fail(status);
            return stale;
        }
        let passed = self.plan.source.passed(&raw);
        if let (Status::NOT_MODIFIED, Question::Validate(entry)) = (status, &self.plan.question) {
            let mut lines = passed.unwrap_or_default();
            fetch::date(&mut lines, now);
            return Verdict::Answer(self.renew(entry, status, &lines, now), None);
        }
        let Some(mut lines) = passed.filter(|_| !self.plan.is_head) else {
            return self.pass(head, raw);
        };
        fetch::date(&mut lines, now);
        let Some((coming, size)) = fetch::extent(&head, &lines) else {
            return self.pass(head, raw);
        };
        let is_part = status == Status::PARTIAL_CONTENT;
        let version = Version::of(&lines, size).filter(|_| is_part || status == Status::OK);
        let kept_as = if is_part { Status::OK } else { status };
        let is_whole = !is_part || Some(coming.end - coming.start) == size;
        let Some((key, meta)) = self.describe(kept_as, &lines, is_part, now).filter(|_| {
            // A body that only a close ends cannot be told from one that was cut.
            (is_whole || version.is_some()) && !self.fetch.exchange.ends_with_close()
        }) else {
            return self.pass(head, raw);
        };

        // Another request may have begun the same version meanwhile.
        let known =
            self.store().get(key, Patience::Never).ok().flatten().or(self.plan.stored().cloned());
        if let Some(entry) =
            known.filter(|it| it.meta.name == meta.name && it.meta.selector == meta.selector)
            && version.is_some()
            && entry.version() == version
            && (is_part || entry.object().is_some_and(|it| !it.is_complete()))
            && !entry.object().is_some_and(|it| it.file.has_failed())
        {
            let own = self.renew(&entry, status, &lines, now);
            let claim = entry.object().and_then(|object| {
                object.set_takes_ranges(
                    is_part || own.entry.field("accept-ranges") == Some(b"bytes"),
                );
                object.claim(object.file.first_gap(coming.clone())?)
            });
            let wants_all = caching::value(&self.plan.conditions, "range").is_none();
            let fill = claim
                .map(|it| Fill::new(self.store(), Arc::clone(&self.plan.source), it, wants_all));
            return Verdict::Answer(own, fill.map(|fill| (Box::new(fill), coming)));
        }
        let is_unasked = is_part && matches!(self.plan.question, Question::Complete(..));
        if is_unasked || !self.store().admits(size.unwrap_or(0)) {
            return self.pass(head, raw);
        }
        self.store().passes.remove(&self.plan.leave.key);
        let draft = Draft { head, raw, key, meta, coming, size };
        if !is_whole || size.unwrap_or(0) > INLINE {
            return self.create(draft, host);
        }
        // A body of no stated size may be long, and its readers would wait for nothing.
        let until = host.reactor().now() + size.map_or(Duration::ZERO, |_| GATHER);
        self.gather(draft, until, host)
    }

    /// What to keep of a response, or `None` if it may not be kept or would be of no use.
    fn describe(
        &self,
        status: Status,
        lines: &[u8],
        is_part: bool,
        now: u64,
    ) -> Option<(Key, Meta)> {
        let (plan, policy, names) = (&self.plan, Policy::of(lines, now), caching::vary(lines));
        let Source { rules, path, credentials, .. } = &*plan.source;
        let can_validate = policy.modified.is_some() || caching::value(lines, "etag").is_some();
        let is_useful = policy.lifetime(status, || rules.lifetime(path)) > 0
            || policy.directives.stale_while_revalidate.is_some()
            || policy.directives.stale_if_error.is_some()
            || can_validate;
        if !is_useful || !policy.is_storable(status, *credentials) || !rules.can_vary_by(&names) {
            return None;
        }
        let (key, selector) = plan.request.with(|it| select(plan.leave.key.0, &names, it.fields));
        let mut kept = Vec::with_capacity(lines.len());
        caching::push_lines(&mut kept, lines, |name| {
            let is_of_part = is_among(name, &["content-range", "content-digest", "content-md5"]);
            !(is_among(name, &["age"]) || (is_part && is_of_part))
        });
        if is_part && caching::value(&kept, "accept-ranges").is_none() {
            field::push(&mut kept, "Accept-Ranges", "bytes");
        }
        let (birth, era) = (policy.birth(self.asked, now), plan.leave.stamp.era);
        Some((
            key,
            Meta { name: plan.name.clone(), selector, status: status.0, birth, era, lines: kept },
        ))
    }

    /// The origin has confirmed `entry`, with these `lines`.
    fn renew(&self, entry: &Entry, status: Status, lines: &[u8], now: u64) -> Own {
        let (merged, mut cookies) = (caching::updated(&entry.meta.lines, lines), Vec::new());
        caching::push_lines(&mut cookies, lines, caching::is_cookie);
        let described = self.describe(entry.status(), &merged, false, now);
        let renewed = match described.filter(|(key, _)| *key == entry.key) {
            Some((key, meta)) => {
                let renewed = Entry::new(key, meta, entry.body.clone());
                if self.store().insert(&renewed, self.plan.leave.stamp, true)
                    && status == Status::NOT_MODIFIED
                {
                    self.store().touch(&renewed, now);
                }
                renewed
            }
            None => {
                self.drop_if_anonymous(entry);
                let mut meta = Meta { birth: now, lines: Vec::new(), ..entry.meta.clone() };
                caching::push_lines(&mut meta.lines, &merged, |name| !is_among(name, &["age"]));
                Entry::new(entry.key, meta, entry.body.clone())
            }
        };
        let result = if status == Status::NOT_MODIFIED {
            StoreResult::Revalidated
        } else {
            StoreResult::Partial
        };
        Own { entry: renewed, result, status: Some(status), cookies }
    }

    /// What one user is told says nothing about what the others would be.
    fn drop_if_anonymous(&self, entry: &Entry) {
        if self.plan.source.credentials == Credentials::None {
            self.store().remove(entry.key, entry.body_id());
        }
    }

    fn pass(&mut self, head: Head, raw: Vec<u8>) -> Verdict {
        let status = head.status.0;
        match &self.plan.question {
            // The client did not ask for this range.
            Question::Complete(entry, _) if matches!(status, 206 | 416) => {
                self.drop_if_anonymous(entry);
                return Verdict::StartOver;
            }
            Question::Validate(entry) | Question::Complete(entry, _)
                if matches!(status, 200..=303 | 307 | 308 | 401 | 403 | 404 | 410)
                    && !(self.plan.is_head && (status != 200 || is_same(entry, &raw))) =>
            {
                self.drop_if_anonymous(entry);
            }
            _ => {}
        }
        // These answer one client's conditions, or a passing fault.
        if !self.plan.is_head && !matches!(status, 206 | 412 | 416 | 429 | 500..) {
            self.store().passes.insert(self.plan.leave.key, unix_time());
        }
        self.plan.leave.advice = Advice::Ask;
        Verdict::Pass(head, raw)
    }

    fn gather(&mut self, draft: Draft, until: Instant, host: &mut impl Host) -> Verdict {
        let (store, exchange) = (self.store(), &mut self.fetch.exchange);
        exchange.fill(false, host);
        let len = exchange.backlog().ready().len();
        if exchange.has_arrived() && len <= INLINE && draft.size.is_none_or(|size| size == len) {
            store.fetched.fetch_add(len, Relaxed);
            let body = Stored::Inline(exchange.backlog().take_front().0.into());
            let entry = Entry::new(draft.key, draft.meta, body);
            store.insert(&entry, self.plan.leave.stamp, false);
            return Verdict::Answer(fresh(entry, draft.head.status), None);
        } else if host.reactor().now() >= until {
            return self.create(draft, host);
        }
        host.reactor().wake_at(until, self.owner);
        self.gathering = Some((draft, until));
        Verdict::Wait
    }

    fn create(&mut self, draft: Draft, host: &mut impl Host) -> Verdict {
        let (store, key) = (self.store(), draft.key);
        let job = Job::start(host, self.owner, move || {
            let (id, file) = store.folder.create_body(key)?;
            let mut body = NewBody { store, key, id, file: None, is_listed: false };
            body.file = Some(OpenFile::growing(file.into())?);
            Ok(body)
        });
        self.creating = Some((job, draft));
        Verdict::Wait
    }

    fn begin_fill(&mut self, draft: Draft, body: io::Result<NewBody>) -> Verdict {
        let Draft { head, raw, key, meta, coming, size } = draft;
        let store = self.store();
        let mut body = body.map_err(|error| store.report("create an object", error)).ok();
        let Some((file, body)) = body.as_mut().and_then(|it| Some((it.file.take()?, it))) else {
            return self.pass(head, raw);
        };
        let object = Object::new(key, body.id, GrowingFile::new(Arc::new(file)), size, &meta.lines);
        let claim = object.claim(coming.clone());
        let entry = Entry::new(key, meta, Stored::Growing(object));
        body.is_listed = claim.is_some() && store.insert(&entry, self.plan.leave.stamp, false);
        let Some(claim) = claim.filter(|_| body.is_listed) else { return self.pass(head, raw) };
        let wants_all = size.is_none_or(|size| coming == (0..size));
        let fill = Fill::new(store, Arc::clone(&self.plan.source), claim, wants_all);
        Verdict::Answer(fresh(entry, head.status), Some((Box::new(fill), coming)))
    }
}

fn fresh(entry: Arc<Entry>, status: Status) -> Own {
    Own { entry, result: StoreResult::Miss, status: Some(status), cookies: Vec::new() }
}

/// Whether the answer to a HEAD describes `entry` (RFC 9111, section 4.3.5).
fn is_same(entry: &Entry, lines: &[u8]) -> bool {
    ["etag", "last-modified"].iter().all(|name| entry.field(name) == caching::value(lines, name))
}
