//! What a worker lends to the connection that it is driving.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use pagepass_http::Status;

use super::access_log::{AccessLog, Note};
use super::body::{Fetched, Queue};
use super::files::Cache;
use super::handler::{Forward, Scratch};
use super::origin;
use super::response::{Date, Response};
use super::root::Patience;
use super::settings::Settings;
use super::stats::Stats;
use super::stream::{Part, Stream};
use super::transport::Security;
use super::upload::{Receiver, Upload};
use crate::daemon::metrics::Handle;
use crate::daemon::reactor::{self, Mailbox, Pool, Token};

/// Spare send queues kept per worker, and the most memory that one may hold to be kept.
const SPARE_QUEUES: usize = 64;
const SPARE_QUEUE_BYTES: usize = 256 << 10;

pub type Reactor = reactor::Reactor<Message, Security>;

pub struct Context<'a> {
    pub reactor: &'a mut Reactor,
    pub local: &'a mut Local,
}

/// A worker's own state, apart from its connections.
pub struct Local {
    pub settings: Arc<Settings>,
    pub cache: Cache,
    /// If the access log or the metrics are on.
    pub log: Option<AccessLog>,
    pub date: Date,
    pub draining: bool,
    /// Where the handler leaves its result.
    pub response: Response,
    pub stats: Handle<Stats>,
    pub scratch: Scratch,
    #[allow(clippy::vec_box, reason = "connections hold them boxed, to stay small when idle")]
    queues: Vec<Box<Queue>>,
    pub pools: Pools,
    pub upstreams: origin::Pool,
}

/// The threads that all workers share. Kept apart so that one kind of work cannot starve another.
#[derive(Clone)]
pub struct Pools {
    pub disk: Pool,
    pub compute: Pool,
    upload: Pool,
}

pub enum Message {
    Done { token: Token, stream: u32, done: Done },
    Reload(Arc<Settings>),
}

/// The result of work done off the loop.
pub enum Done {
    /// The answer to a request that was put off, or to a finished upload.
    Response(Response),
    /// That request is a PUT, and its body is wanted.
    Upload(Box<Upload>),
    /// That request is for an upstream.
    Forward(Box<Forward>),
    Produced(io::Result<Part>),
    /// With stream 0, for the connection's own queue.
    Fetched(io::Result<Fetched>),
    Received(Box<Receiver>),
}

impl Pools {
    pub fn new(workers: usize) -> Self {
        Self {
            disk: Pool::new("disk", 64),
            compute: Pool::new("compute", workers.max(2)),
            upload: Pool::new("upload", 32),
        }
    }
}

impl Local {
    pub fn new(settings: Arc<Settings>, stats: Handle<Stats>, pools: Pools) -> Self {
        let mut upstreams = origin::Pool::new(pools.disk.clone(), stats.clone());
        upstreams.configure(settings.spool.clone());
        let is_noted = settings.log.is_some() || settings.has_metrics;
        Self {
            upstreams,
            cache: Cache::new(settings.cache, stats.clone()),
            log: is_noted.then(|| AccessLog::new(settings.log.as_ref(), stats.clone())),
            settings,
            date: Date::default(),
            draining: false,
            response: Response::new(Status::OK),
            stats,
            scratch: Scratch::default(),
            queues: Vec::new(),
            pools,
        }
    }

    /// Starts afresh under new settings. Transfers under way keep their files.
    pub fn reload(&mut self, settings: Arc<Settings>) {
        let new = Self::new(settings, self.stats.clone(), self.pools.clone());
        let old = std::mem::replace(self, new);
        (self.draining, self.upstreams) = (old.draining, old.upstreams);
        self.upstreams.configure(self.settings.spool.clone());
    }
}

impl Context<'_> {
    pub fn now(&self) -> Instant {
        self.reactor.now()
    }

    pub fn stats(&self) -> &Stats {
        &self.local.stats
    }

    /// An empty queue. [`return_queue`](Self::return_queue) spares the next caller an allocation.
    pub fn take_queue(&mut self) -> Box<Queue> {
        self.local.queues.pop().unwrap_or_else(|| {
            let mut queue = Box::<Queue>::default();
            queue.set_method(self.local.settings.method);
            queue
        })
    }

    pub fn return_queue(&mut self, mut queue: Box<Queue>) {
        if self.local.queues.len() < SPARE_QUEUES && queue.capacity() <= SPARE_QUEUE_BYTES {
            queue.clear();
            queue.set_method(self.local.settings.method);
            self.local.queues.push(queue);
        }
    }

    /// Writes a finished or failed exchange to the access log.
    pub fn log(&mut self, note: Note, status: Status, body_bytes: u64) {
        if let Some(log) = &mut self.local.log {
            log.finish(note, status, body_bytes, self.reactor.now());
        }
    }

    /// Runs `job` on a thread that may wait for a disk.
    pub fn on_disk(&self, token: Token, stream: u32, job: impl FnOnce() -> Done + Send + 'static) {
        self.run(&self.local.pools.disk, token, stream, job);
    }

    /// Runs `job`, which writes to an [`Upload`], on a thread kept for that.
    pub fn on_upload(
        &self,
        token: Token,
        stream: u32,
        job: impl FnOnce() -> Done + Send + 'static,
    ) {
        self.run(&self.local.pools.upload, token, stream, job);
    }

    /// Has the next part of a body made, for a [`Done::Produced`]: here, if that takes no waiting.
    pub fn produce(&mut self, token: Token, stream: u32, body: Stream) {
        match body.produce(self.take_queue(), Patience::Never) {
            Ok(part) => self.reply_to(token, stream).send(Done::Produced(part)),
            Err(body) => self.on_disk(token, stream, move || {
                let part = body.produce(Box::default(), Patience::Wait);
                Done::Produced(part.unwrap_or_else(|_| Err(io::ErrorKind::WouldBlock.into())))
            }),
        }
    }

    fn run(
        &self,
        pool: &Pool,
        token: Token,
        stream: u32,
        job: impl FnOnce() -> Done + Send + 'static,
    ) {
        self.stats().jobs.add(1);
        let reply = self.reply_to(token, stream);
        pool.run(move || reply.send(job()));
    }

    pub fn reply_to(&self, token: Token, stream: u32) -> Reply {
        Reply { mailbox: self.reactor.mailbox(), token, stream }
    }
}

impl origin::Host for Context<'_> {
    type Message = Message;
    type Tag = Security;

    fn parts(&mut self) -> (&mut Reactor, &mut origin::Pool) {
        (self.reactor, &mut self.local.upstreams)
    }
}

pub struct Reply {
    mailbox: Mailbox<Message, Security>,
    token: Token,
    stream: u32,
}

impl Reply {
    pub fn send(self, done: Done) {
        self.mailbox.send(Message::Done { token: self.token, stream: self.stream, done });
    }
}
