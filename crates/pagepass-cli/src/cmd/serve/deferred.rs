//! Answering a request on its loop, or if that would wait, on its way through the other lanes.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pagepass_http::{Method, OwnedRequest, Request, Status};

use super::access_log::{LateFacts, Note};
use super::admission::budget::{self, Permit};
use super::admission::{Presence, Waiter, logins};
use super::clients;
use super::context::{Context, Done, Pools, Reply};
use super::downstream::Downstream;
use super::files::{Cold, Files};
use super::halt::{Lane, WouldBlock};
use super::handler::{self, Forward, Handoff, Requester, Scratch};
use super::live::take_ticket;
use super::response::Response;
use super::settings::Settings;

/// The nice value of the compute and login lanes, so that they take only what the loops leave.
const COMPUTE_NICE: i32 = 10;
/// The memory of all waiting requests: 50,000 ordinary ones, or 2,000 with the largest head.
const MOST_BYTES: usize = 64 << 20;
/// What one takes beside its head.
const OVERHEAD: usize = 1 << 10;
/// A client that has stopped sending may have left, or may be waiting. It is answered unless its
/// request has had to wait this long.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(1);

/// The most requests that one thread loads files for. Their opens wait for the disk one by one.
const BATCH: usize = 16;

static BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This turn's requests for [`Lane::Batch`].
    #[allow(clippy::vec_box, reason = "they come and go boxed")]
    static GATHERED: RefCell<Vec<Box<Deferred>>> = const { RefCell::new(Vec::new()) };
}

/// Whether [`answer`] could answer at once.
pub enum Answer {
    /// It is in the worker's `response`.
    Ready,
    /// A [`Done::Response`], [`Done::Upload`] or [`Done::Forward`] will come.
    Later(Recall),
    Forward(Box<Forward>),
}

/// Withdraws one request from the lines, while its connection stays. It is still answered, with a
/// refusal.
#[derive(Clone, Default)]
pub struct Recall(Arc<AtomicBool>);

impl Recall {
    pub fn withdraw(&self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs the handler: here if that takes no waiting, else on a copy of the request elsewhere.
/// `stream` comes back with the result. The note, if there is one, is for [`Context::log`].
pub fn answer(
    request: &Request<'_>,
    client: &mut Downstream,
    stream: u32,
    context: &mut Context<'_>,
) -> (Answer, Option<Note>) {
    let (now, local) = (context.reactor.now(), &mut *context.local);
    let address = clients::behind_proxies(request, client.peer, &local.settings.trusted);
    let mut requester = Requester::new(address, client.peer, !client.transport.is_plain());
    requester.certificate = client.transport.certificate().cloned();
    let mut note =
        local.log.as_mut().map(|log| log.begin(Some((request, &mut requester.id)), address, now));
    if request.method == Method::Put {
        requester.ticket = take_ticket();
    }
    client.has_written |= matches!(request.method, Method::Put | Method::Delete);
    (answer_again(request, requester, client, stream, note.as_mut(), context), note)
}

/// As [`answer`], for a request that another server has decided on.
#[inline]
pub fn answer_again(
    request: &Request<'_>,
    mut requester: Requester,
    client: &mut Downstream,
    stream: u32,
    note: Option<&mut Note>,
    context: &mut Context<'_>,
) -> Answer {
    let (now, local) = (context.reactor.now(), &mut *context.local);
    if requester.decided.is_some() {
        // That server may have just written the file.
        local.cache.suspect();
    }
    let files = Files::Cached(&mut local.cache, now);
    let (settings, scratch) = (&local.settings, &mut local.scratch);
    match handler::answer(request, &mut requester, settings, files, scratch, &mut local.response) {
        Ok(handoff) => {
            note.into_iter().zip([requester.facts]).for_each(|(note, facts)| note.learn(facts));
            match handoff {
                Some(Handoff::Forward(forward)) => Answer::Forward(forward),
                _ => Answer::Ready,
            }
        }
        Err(WouldBlock(lane)) => {
            local.stats.jobs.add(1);
            let shared = (Arc::clone(&local.settings), local.pools.clone());
            let reply = context.reply_to(client.token, stream);
            let mut deferred = Deferred::new(request, requester, client.presence(), shared, reply);
            deferred.facts = note.map(|note| note.learn_later(deferred.requester.facts.clone()));
            let recall = deferred.recall.clone();
            deferred.begin(lane);
            Answer::Later(recall)
        }
    }
}

/// Sends off the requests that this loop has gathered. Call it before the loop waits.
pub fn send_batch() {
    let mut batch = GATHERED.take();
    let Some(pool) = batch.first().map(|first| first.pools.disk.clone()) else { return };
    pool.run(move || {
        for step in [Cold::start, Cold::finish] {
            let wanted = batch.iter_mut().filter(|deferred| !deferred.is_abandoned());
            wanted.filter_map(|deferred| deferred.requester.cold.as_deref_mut()).for_each(step);
        }
        batch.into_iter().for_each(|deferred| deferred.run(Lane::Batch));
    });
}

struct Deferred {
    request: OwnedRequest,
    requester: Requester,
    presence: Arc<Presence>,
    recall: Recall,
    /// A PUT or DELETE is carried out even if its client has left.
    writes: bool,
    /// When it joined the line that it is in.
    since: Instant,
    settings: Arc<Settings>,
    pools: Pools,
    reply: Reply,
    /// Where the access log looks for what is learnt on the way.
    facts: Option<LateFacts>,
    weight: Weight,
}

/// Counts towards [`MOST_BYTES`] until it is dropped.
struct Weight(usize);

impl Drop for Weight {
    fn drop(&mut self) {
        BYTES.fetch_sub(self.0, Relaxed);
    }
}

impl Deferred {
    fn new(
        request: &Request<'_>,
        mut requester: Requester,
        presence: Arc<Presence>,
        (settings, pools): (Arc<Settings>, Pools),
        reply: Reply,
    ) -> Box<Self> {
        let fields = request.fields.iter().map(|field| field.name.len() + field.value.len() + 64);
        let weight = Weight(OVERHEAD + request.target.len() + fields.sum::<usize>());
        BYTES.fetch_add(weight.0, Relaxed);
        requester.presence = Some(Arc::clone(&presence));
        let writes = matches!(request.method, Method::Put | Method::Delete);
        let (request, since) = (OwnedRequest::new(request), Instant::now());
        Box::new(Self {
            request,
            requester,
            presence,
            recall: Recall::default(),
            writes,
            since,
            settings,
            pools,
            reply,
            facts: None,
            weight,
        })
    }

    /// Sends a new request on its way, unless too many are.
    fn begin(self: Box<Self>, lane: Lane) {
        if BYTES.load(Relaxed) - self.weight.0 >= MOST_BYTES {
            return self
                .refuse(Status::SERVICE_UNAVAILABLE, "too many requests are waiting; try again");
        }
        self.join(lane);
    }

    fn join(mut self: Box<Self>, lane: Lane) {
        self.since = Instant::now();
        match lane {
            Lane::Batch => {
                GATHERED.with_borrow_mut(|batch| batch.push(self));
                if GATHERED.with_borrow(Vec::len) == BATCH {
                    send_batch();
                }
            }
            Lane::Login => logins::wait(self.requester.client, self),
            Lane::Disk => self.pools.disk.clone().run(move || self.run(lane)),
            Lane::Compute => self.pools.compute.clone().run(move || self.run(lane)),
            Lane::Budget => budget::wait(Arc::clone(&self.presence), self),
        }
    }

    fn run(mut self: Box<Self>, lane: Lane) {
        if self.is_abandoned() {
            return self.refuse(Status::SERVICE_UNAVAILABLE, "the server is too busy; try again");
        }
        if matches!(std::thread::current().name(), Some("compute" | "login")) {
            // On Linux this is per thread. Failing leaves the lane as important as the loops.
            let _ = rustix::process::setpriority_process(None, COMPUTE_NICE);
        }
        let mut response = Response::new(Status::OK);
        let result = self.request.with(|request| {
            let (files, scratch) = (Files::Blocking(lane), &mut Scratch::default());
            handler::answer(
                request,
                &mut self.requester,
                &self.settings,
                files,
                scratch,
                &mut response,
            )
        });
        let done = match result {
            Ok(None) => Done::Response(response),
            Ok(Some(Handoff::Upload(upload))) => Done::Upload(upload),
            Ok(Some(Handoff::Forward(forward))) => Done::Forward(forward),
            Err(WouldBlock(lane)) => return self.join(lane),
        };
        if let Some(facts) = &self.facts {
            facts.get_or_init(|| self.requester.facts.clone());
        }
        self.reply.send(done);
    }
}

impl Waiter for Deferred {
    fn is_abandoned(&self) -> bool {
        let has_left = || self.presence.has_finished() && self.since.elapsed() > BENEFIT_OF_DOUBT;
        self.presence.is_closed() || (!self.writes && (self.recall.0.load(Relaxed) || has_left()))
    }

    fn refuse(self: Box<Self>, status: Status, why: &'static str) {
        let mut response = Response::explained(status, why);
        response.field("Retry-After", "1");
        self.reply.send(Done::Response(response));
    }

    fn resume(mut self: Box<Self>, permit: Option<Permit>) {
        if permit.is_none() {
            return self.run(Lane::Login);
        }
        self.requester.permit = permit;
        self.join(Lane::Disk);
    }
}
