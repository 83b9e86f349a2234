//! What each worker counts, and how Prometheus sees it.

use pagepass::Method;
use pagepass::internal::Tally;
use pagepass_http::Status;

use crate::daemon::metrics::{Counter, Page, PerWorker};

const SENT_BY: [Method; 4] = [Method::Sendfile, Method::Splice, Method::Mmap, Method::ReadWrite];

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
    /// 1xx to 5xx.
    responses: [Counter; 5],
    sent_from_memory: Counter,
    /// In the order of `SENT_BY`.
    sent: [Counter; 4],
}

impl Stats {
    pub fn count_response(&self, status: Status) {
        self.responses[usize::from(status.0 / 100).clamp(1, 5) - 1].add(1);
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

pub fn render(stats: &PerWorker<Stats>, workers: usize, page: &mut Page) {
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
        "Responses cut short, as a file changed or could not be read.",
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
