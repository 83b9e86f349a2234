//! The page for Prometheus: the workers' counts, and what only the settings in force know.

use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use super::origin::spooled_bytes;
use super::settings::Settings;
use super::stats::{self, Stats};
use crate::daemon::metrics::{Page, PerWorker};
use crate::daemon::upstream::{Backend, Balancer};

pub fn render(settings: &Settings, stats: &PerWorker<Stats>, workers: usize, page: &mut Page) {
    stats::render(stats, workers, page);
    if let Some(https) = &settings.https {
        page.gauge("serve_certificate_expiry_seconds", "When a certificate ends, since 1970.");
        for (number, identity) in https.identities().iter().enumerate() {
            let name = identity.names().first().map_or("", String::as_str);
            let end = identity.validity().end.duration_since(UNIX_EPOCH).unwrap_or_default();
            page.sample(&[("name", name), ("number", &number.to_string())], end.as_secs());
        }
    }
    if let Some(store) = settings.store {
        stats::render_store(stats, page);
        store.render(page);
    }
    if settings.sites.origins().next().is_some() {
        stats::render_gateway(stats, page);
        page.gauge("serve_spool_bytes", "Bytes in the spool.").sample(&[], spooled_bytes());
        backends(settings, page);
    }
}

fn backends(settings: &Settings, page: &mut Page) {
    let upstreams = || settings.sites.origins().map(|origin| &*origin.upstream);
    let each = |page: &mut Page, value: fn(&Balancer, &Backend) -> u64| {
        for upstream in upstreams() {
            for backend in upstream.balancer.backends() {
                let name = upstream.name.trim_start_matches("site ");
                let labels = [("site", name), ("backend", &backend.label)];
                page.sample(&labels, value(&upstream.balancer, backend));
            }
        }
    };
    page.gauge("serve_backend_up", "0 while health checks fail or the name has no address.");
    each(page, |balancer, it| (balancer.is_up(it) && !it.addresses().is_empty()).into());
    page.gauge("serve_backend_open_requests", "Requests and tunnels that a backend has now.");
    each(page, |_, backend| backend.open.load(Relaxed) as u64);
    page.counter("serve_backend_requests_total", "Requests sent to a backend.");
    each(page, |_, backend| backend.requests.load(Relaxed));
    page.counter("serve_backend_connections_total", "Connections that a backend accepted.");
    each(page, |_, backend| backend.connections.load(Relaxed));
    page.counter("serve_backend_failures_total", "Connections that failed before any response.");
    each(page, |_, backend| backend.failures.load(Relaxed));
    page.gauge("serve_queued_requests", "Requests that wait for a backend with room.");
    for upstream in upstreams() {
        page.sample(&[("site", upstream.name.trim_start_matches("site "))], upstream.queue.len());
    }
}
