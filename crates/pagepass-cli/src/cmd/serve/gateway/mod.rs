//! Passing a client's request to an upstream, for either version of HTTP.
//!
//! The handler makes a [`Forward`], and a [`Call`] carries it out over an `origin::Exchange`. The
//! call decides what becomes of the response's head. Bodies are moved by the protocols, in their
//! `forward` modules, since only they know the framing.

mod tunnel;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use pagepass_http::{OwnedRequest, Status, field};

pub use self::tunnel::Tunnel;
use super::access_log::{Note, UpstreamNote};
use super::context::Context;
use super::deferred::{Answer, answer_again};
use super::downstream::Downstream;
use super::handler::{Decided, Forward, Requester};
use super::origin::{BodyLength, Exchange, Fault, Head, Hold};
use super::response::Response;
use super::site::Site;
use super::store::{Attempt, Landing, Progress};

pub struct Call {
    pub exchange: Exchange,
    site: Arc<Site>,
    /// The origin that is asked for permission, if that is what this is.
    permits: Option<u64>,
    client: Option<IpAddr>,
    path: Vec<u8>,
    original: Option<Box<(OwnedRequest, Requester)>>,
    /// What it does for the store.
    attempt: Option<Box<Attempt>>,
    start: Instant,
    /// The client waits to be asked for a body that the upstream will not ask for.
    owes_continue: bool,
    /// What was wrong with the client's body.
    refusal: Option<(Status, &'static str)>,
}

/// What a call has come to. Any status and fields are in the worker's `response`.
pub enum Step {
    Wait,
    /// A response of the 100s. Ask again at once.
    Interim,
    /// 101: the rest is a [`Tunnel`].
    Switch,
    /// Its body follows through the exchange.
    Head(Head),
    /// The call is over, and the request has been answered in another way.
    Answered(Answer),
}

/// Why the handler must see the request again.
enum Rerun {
    Decided(Decided),
    Landed(Landing),
}

impl From<Decided> for Rerun {
    fn from(decided: Decided) -> Self {
        Self::Decided(decided)
    }
}

/// What the fields of a head have asked of us.
#[derive(Default)]
struct Wishes {
    has_date: bool,
    is_stream: bool,
    file: Option<Vec<u8>>,
}

impl Call {
    pub fn new(forward: Forward, has_body: bool, client: &Downstream, now: Instant) -> Self {
        let Forward { site, origin, mut request, asks_permission, path, original, errand, .. } =
            forward;
        if has_body && !asks_permission {
            if !forward.has_length {
                request.body = BodyLength::Unknown;
            }
            // An application that expects no body would take it for the next client's request.
            request.taints |= forward.seldom_has_body;
        }
        let owes_continue = has_body && forward.expects_continue && request.hold != Hold::Nowhere;
        let (permits, dial) =
            (asks_permission.then_some(origin.id), request.dial(client.token, forward.client));
        let mut exchange = Exchange::new(origin, request, client.token, dial, now);
        if !has_body {
            exchange.end_body();
        }
        if !client.transport.is_plain() {
            exchange.set_encrypted();
        }
        let attempt = errand.map(|it| Box::new(Attempt::new(it, has_body, client.token, now)));
        let (client, start) = (forward.client, now);
        Self {
            exchange,
            site,
            permits,
            client,
            path,
            original,
            attempt,
            start,
            owes_continue,
            refusal: None,
        }
    }

    /// Whether the client's body goes to this call. If not, it is for a later one.
    pub fn takes_body(&self) -> bool {
        self.permits.is_none()
    }

    /// Checks the size of the client's body so far, and ends it if it `is_whole`.
    pub fn count_body(&mut self, is_whole: bool) {
        if self.exchange.body_len() > self.site.max_body {
            self.refuse(Status::CONTENT_TOO_LARGE, "the body is over max-upload");
        } else if is_whole {
            self.exchange.end_body();
        }
    }

    /// The client's body cannot be passed on. The upstream will see it cut.
    pub fn refuse(&mut self, status: Status, why: &'static str) {
        self.refusal = Some((status, why));
    }

    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Gets as far as the next head. `stream` comes back with the result of any job.
    pub fn advance(
        &mut self,
        client: &mut Downstream,
        stream: u32,
        mut note: Option<&mut Note>,
        context: &mut Context<'_>,
    ) -> Step {
        let decided = match self.refusal {
            Some((status, why)) => Decided::Refused(status, why),
            None => match self.next_head(note.as_deref_mut(), context) {
                Ok(step) => return step,
                Err(Rerun::Decided(decided)) => decided,
                Err(Rerun::Landed(landing)) => {
                    let (request, mut requester) =
                        *self.original.take().expect("kept for the store");
                    requester.landing = Some(Box::new(landing));
                    let answer = request
                        .with(|it| answer_again(it, requester, client, stream, note, context));
                    return Step::Answered(answer);
                }
            },
        };
        let Some((request, mut requester)) = self.original.take().map(|original| *original) else {
            let (status, why) = match decided {
                Decided::Refused(status, why) => (status, why),
                _ => unreachable!("the request is kept where a server can decide on it"),
            };
            let response = &mut context.local.response;
            *response = Response::explained(status, why);
            self.site.headers.push_matching(&self.path, status, &mut response.extra);
            return Step::Answered(Answer::Ready);
        };
        if let Decided::Permitted { fields, .. } = &decided {
            let is_user = |name: &[u8]| name.to_ascii_lowercase().ends_with(b"user");
            let user = field::lines(fields).find(|(name, _)| is_user(name));
            requester.facts.user = user.map(|(_, user)| user.into()).or(requester.facts.user);
        }
        requester.decided = Some(Box::new(decided));
        Step::Answered(
            request.with(|it| answer_again(it, requester, client, stream, note, context)),
        )
    }

    /// `Err` if the upstream's response is not the one to send.
    fn next_head(
        &mut self,
        mut note: Option<&mut Note>,
        context: &mut Context<'_>,
    ) -> Result<Step, Rerun> {
        context.local.response.reset();
        if std::mem::take(&mut self.owes_continue) {
            context.local.response.status = Status::CONTINUE;
            return Ok(Step::Interim);
        }
        let (mut lines, mut wishes) =
            (std::mem::take(&mut context.local.response.extra), Wishes::default());
        let (site, path) = (&*self.site, &self.path);
        let mut field = |name: &[u8], value: &[u8]| {
            if wishes.note(name, value) {
                site.pass_field(path, name, value, &mut lines);
            }
        };
        let start = self.start;
        let progress = match &mut self.attempt {
            None => Progress::Head(self.exchange.head(context, &mut field)),
            Some(attempt) => {
                attempt.head(&mut self.exchange, context, &mut field, |it, status, context| {
                    record(it, start, status, note.as_deref_mut(), context);
                })
            }
        };
        context.local.response.extra = lines;
        let head = match progress {
            Progress::Head(head) => head,
            Progress::Landed(landing) => return Err(Rerun::Landed(landing)),
        };
        let head = match head {
            Ok(None) => return Ok(Step::Wait),
            Ok(Some(head)) if head.status < Status::OK && head.status.0 != 101 => {
                context.local.response.status = head.status;
                return if self.takes_body() {
                    Ok(Step::Interim)
                } else {
                    self.next_head(note, context)
                };
            }
            Ok(Some(head)) => Ok(head),
            Err(fault) => Err(fault),
        };
        record(&self.exchange, start, head.as_ref().ok().map(|head| head.status), note, context);
        let head = head.and_then(|head| match wishes.file {
            Some(_) if self.site.internal.is_empty() && self.takes_body() => Err(Fault::broken(
                "it sent X-Accel-Redirect, which is off (name the folder with accel-redirect)",
            )),
            _ => Ok(head),
        });
        let head = head.map_err(|fault| {
            self.report(&fault, context);
            Decided::Refused(fault.status, "")
        })?;
        let local = &mut *context.local;
        let lines = &mut local.response.extra;
        match (self.permits.zip(self.site.auth.as_ref()), wishes.file) {
            (Some((by, auth)), _) if (200..300).contains(&head.status.0) => {
                let is_copied = |name: &[u8]| {
                    auth.copied.iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
                };
                let mut fields = Vec::new();
                let copied = field::lines(lines).filter(|(name, _)| is_copied(name));
                copied.for_each(|(name, value)| field::push_bytes(&mut fields, name, value));
                return Err(Decided::Permitted { by, fields }.into());
            }
            (None, Some(target)) => {
                return Err(Decided::Send { target, fields: lines.clone() }.into());
            }
            _ => {}
        }
        if wishes.is_stream {
            self.exchange.set_stream();
        }
        self.attempt.iter().for_each(|attempt| attempt.push_status(lines));
        if !wishes.has_date {
            lines.extend_from_slice(local.date.line());
        }
        if !self.site.headers.0.is_empty() {
            self.site.headers.push_matching(&self.path, head.status, lines);
        }
        local.response.status = head.status;
        local.stats.count_response(head.status);
        Ok(if head.status == Status::SWITCHING_PROTOCOLS { Step::Switch } else { Step::Head(head) })
    }

    /// Tells the operator why the upstream's response failed or was cut.
    pub fn report(&self, fault: &Fault, context: &Context<'_>) {
        context.stats().count_fault(fault.status);
        self.exchange
            .report(fault, |line| self.client.iter().for_each(|&it| _ = line.ip("client", it)));
    }
}

/// Tells the metrics and the access log how an upstream did that was needed at `start`.
fn record(
    exchange: &Exchange,
    start: Instant,
    status: Option<Status>,
    note: Option<&mut Note>,
    context: &Context<'_>,
) {
    let waited = context.now() - start;
    context.stats().upstream_seconds.observe(waited);
    if let Some(note) = note.filter(|note| note.is_written()) {
        let (backend, connect) =
            (exchange.backend().cloned(), exchange.connected.map(|at| at - start));
        note.upstream = Some(Box::new(UpstreamNote { backend, status, connect, head: waited }));
    }
}

impl Wishes {
    /// Returns whether the field is for the client too.
    fn note(&mut self, name: &[u8], value: &[u8]) -> bool {
        if let Some(wish) = field::after("x-accel-", name) {
            if wish.eq_ignore_ascii_case(b"redirect") {
                self.file = Some(value.into());
            }
            self.is_stream |= wish.eq_ignore_ascii_case(b"buffering") && value == b"no";
            return false;
        }
        self.has_date |= name.eq_ignore_ascii_case(b"date");
        self.is_stream |= name.eq_ignore_ascii_case(b"content-type")
            && field::after("text/event-stream", value).is_some();
        true
    }
}
