//! What each worker counts, and how Prometheus sees it.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pagepass::Method;
use pagepass::internal::Tally;
use pagepass_http::Status;

use crate::daemon::metrics::{Counter, Histogram, Page, PerWorker};

const SENT_BY: [Method; 4] = [Method::Sendfile, Method::Splice, Method::Mmap, Method::ReadWrite];

/// The sites that are counted apart. Slot 0 is for any more, and for requests that are for none.
const SITES: usize = 256;

/// The name of each slot from 1 on. A site keeps its slot, and so its counts, across reloads.
static SITE_NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn slot_of(site: &str) -> u16 {
    let mut names = SITE_NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if names.len() < SITES - 1 && !names.iter().any(|name| name == site) {
        names.push(site.into());
    }
    names.iter().position(|name| name == site).map_or(0, |at| at as u16 + 1)
}

/// What the store did for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreResult {
    Hit,
    /// It shared another request's fetch.
    Collapsed,
    Revalidated,
    Stale,
    /// Some of its bytes had to be fetched.
    Partial,
    Miss,
    /// The response was not stored.
    Pass,
}

/// In the order of [`StoreResult`].
const STORE_RESULTS: [&str; 7] =
    ["hit", "collapsed", "revalidated", "stale", "partial", "miss", "pass"];

impl StoreResult {
    pub fn name(self) -> &'static str {
        STORE_RESULTS[self as usize]
    }
}

#[derive(Default)]
struct SiteStats {
    responses: [Counter; 5],
    bytes: Counter,
}

struct PerSite(Box<[SiteStats]>);

impl Default for PerSite {
    fn default() -> Self {
        Self((0..SITES).map(|_| SiteStats::default()).collect())
    }
}

#[derive(Default)]
pub struct Stats {
    pub accepted: Counter,
    pub open: Counter,
    pub refused: Counter,
    pub timeouts: Counter,
    pub cut: Counter,
    pub cache_hits: Counter,
    pub cache_misses: Counter,
    pub cache_entries: Counter,
    pub cache_watches: Counter,
    pub jobs: Counter,
    pub received_spliced: Counter,
    pub received_copied: Counter,
    pub spooled: Counter,
    pub retries: Counter,
    pub upstream_seconds: Histogram,
    seconds: Histogram,
    sites: PerSite,
    /// To upstreams: spliced and copied.
    forwarded: [Counter; 2],
    stored: [Counter; STORE_RESULTS.len()],
    saved_bytes: Counter,
    /// 502 to 504.
    faults: [Counter; 3],
    /// 1xx to 5xx.
    responses: [Counter; 5],
    pub sent_from_memory: Counter,
    /// In the order of `SENT_BY`.
    sent: [Counter; 4],
}

impl Stats {
    pub fn count_response(&self, status: Status) {
        self.responses[class_of(status)].add(1);
    }

    /// A request whose response has left, with its body's bytes and its time.
    pub fn count_request(&self, slot: u16, (status, bytes, time): (Status, u64, Duration)) {
        let site = &self.sites.0[usize::from(slot)];
        site.responses[class_of(status)].add(1);
        site.bytes.add(bytes);
        // A tunnel's time is its life, and no latency.
        if status != Status::SWITCHING_PROTOCOLS {
            self.seconds.observe(time);
        }
    }

    pub fn count_stored(&self, result: StoreResult, bytes: u64) {
        self.stored[result as usize].add(1);
        if !matches!(result, StoreResult::Partial | StoreResult::Miss | StoreResult::Pass) {
            self.saved_bytes.add(bytes);
        }
    }

    pub fn count_forwarded(&self, bytes: u64, of_them_spliced: u64) {
        self.forwarded[0].add(of_them_spliced);
        self.forwarded[1].add(bytes - of_them_spliced);
    }

    pub fn count_fault(&self, status: Status) {
        self.faults[usize::from(status.0.clamp(502, 504) - 502)].add(1);
    }

    pub fn count_sent(&self, tally: Tally) {
        self.sent_from_memory.add(tally.memory);
        self.sent_by(Method::Sendfile).add(tally.sendfile);
        self.sent_by(Method::Mmap).add(tally.mmap);
        self.sent_by(Method::ReadWrite).add(tally.read_write);
    }

    pub fn sent_by(&self, method: Method) -> &Counter {
        &self.sent[SENT_BY.iter().position(|&listed| listed == method).expect("a way to a socket")]
    }
}

fn class_of(status: Status) -> usize {
    usize::from(status.0 / 100).clamp(1, 5) - 1
}

fn render_sites(stats: &PerWorker<Stats>, page: &mut Page) {
    let names = SITE_NAMES.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let sites = || [""].into_iter().chain(names.iter().map(String::as_str)).enumerate();
    page.counter("serve_site_responses_total", "Finished requests, by site and class of status.");
    for ((slot, name), class) in sites().flat_map(|site| (0..5).map(move |class| (site, class))) {
        let labels = [("site", name), ("status", &format!("{}xx", class + 1))];
        page.sample(&labels, stats.sum(|stats| &stats.sites.0[slot].responses[class]));
    }
    page.counter("serve_site_sent_bytes_total", "Bytes of their bodies, by site.");
    for (slot, name) in sites() {
        page.sample(&[("site", name)], stats.sum(|stats| &stats.sites.0[slot].bytes));
    }
    let family = ("serve_request_seconds", "From a request's head to its response's last byte.");
    Histogram::render(page, family, stats, |stats| &stats.seconds);
}

pub fn render_store(stats: &PerWorker<Stats>, page: &mut Page) {
    page.counter("serve_store_requests_total", "Finished requests, by what the store did.");
    for (at, result) in STORE_RESULTS.into_iter().enumerate() {
        page.sample(&[("result", result)], stats.sum(|stats| &stats.stored[at]));
    }
    page.counter("serve_store_saved_bytes_total", "Bytes of bodies that no origin had to send.")
        .sample(&[], stats.sum(|stats| &stats.saved_bytes));
}

/// What all upstreams share.
pub fn render_gateway(stats: &PerWorker<Stats>, page: &mut Page) {
    let family =
        ("serve_upstream_seconds", "From needing an upstream to having its response's head.");
    Histogram::render(page, family, stats, |stats| &stats.upstream_seconds);
    page.counter("serve_upstream_faults_total", "Responses that failed or were cut, by status.");
    for at in 0..3 {
        page.sample(&[("status", &(502 + at).to_string())], stats.sum(|stats| &stats.faults[at]));
    }
    page.counter("serve_upstream_retries_total", "Requests that were sent again.")
        .sample(&[], stats.sum(|stats| &stats.retries));
    page.counter(
        "serve_forwarded_bytes_total",
        "Bytes of bodies from clients to upstreams, by method.",
    );
    for (at, method) in [Method::Splice, Method::ReadWrite].into_iter().enumerate() {
        page.sample(&[("method", method.name())], stats.sum(|stats| &stats.forwarded[at]));
    }
    page.counter("serve_spooled_bytes_total", "Bytes written to the spool.")
        .sample(&[], stats.sum(|stats| &stats.spooled));
}

pub fn render(stats: &PerWorker<Stats>, workers: usize, page: &mut Page) {
    render_sites(stats, page);
    page.counter("serve_responses_total", "Responses, by class of status.");
    for class in 1..5 {
        page.sample(
            &[("status", &format!("{}xx", class + 1))],
            stats.sum(|stats| &stats.responses[class]),
        );
    }
    page.counter("serve_sent_bytes_total", "Bytes sent, heads included, by method.");
    page.sample(&[("method", "memory")], stats.sum(|stats| &stats.sent_from_memory));
    for (index, method) in SENT_BY.into_iter().enumerate() {
        page.sample(&[("method", method.name())], stats.sum(|stats| &stats.sent[index]));
    }
    page.counter("serve_received_bytes_total", "Bytes of uploads written, by method.")
        .sample(&[("method", Method::Splice.name())], stats.sum(|stats| &stats.received_spliced))
        .sample(&[("method", Method::ReadWrite.name())], stats.sum(|stats| &stats.received_copied));
    page.gauge("serve_connections", "Open connections, by worker.");
    for worker in 0..workers {
        page.sample(&[("worker", &worker.to_string())], stats.of(worker).open.get());
    }
    let mut counter = |name, help, field: fn(&Stats) -> &Counter| {
        page.counter(name, help).sample(&[], stats.sum(field));
    };
    counter("serve_connections_total", "Connections accepted.", |stats| &stats.accepted);
    counter("serve_refused_total", "Connections refused at a limit.", |stats| &stats.refused);
    counter("serve_timeouts_total", "Connections closed for a slow request or a stall.", |stats| {
        &stats.timeouts
    });
    counter(
        "serve_cut_total",
        "Responses cut short, as a file changed or an upstream failed.",
        |stats| &stats.cut,
    );
    counter("serve_cache_hits_total", "Lookups answered by the file cache.", |stats| {
        &stats.cache_hits
    });
    counter("serve_cache_misses_total", "Lookups that opened a file.", |stats| &stats.cache_misses);
    counter("serve_jobs_total", "Pieces of work handed to other threads.", |stats| &stats.jobs);
    page.gauge("serve_cache_entries", "Paths in the file caches.")
        .sample(&[], stats.sum(|stats| &stats.cache_entries));
    page.gauge("serve_cache_watches", "Watches held with inotify.")
        .sample(&[], stats.sum(|stats| &stats.cache_watches));
}
