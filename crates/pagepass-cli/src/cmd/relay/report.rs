//! What the relay tells its operator: a log line per connection, and metrics.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use pagepass::Method;

use super::End;
use super::client::Client;
use super::counters::{Counters, Outcome};
use super::ending::{Ending, Reason};
use super::plan::{Plan, Route};
use super::tunnel::Tunnel;
use crate::base::failure::reason;
use crate::daemon::log::Record;
use crate::daemon::metrics::{Page, PerWorker};
use crate::daemon::upstream::{Backend, Balancer};

/// In the order of [`Tunnel::moved`].
const METHODS: [Method; 2] = [Method::Splice, Method::ReadWrite];

pub fn describe(
    line: &mut Record<'_>,
    client: &Client,
    route: Option<&Route>,
    tunnel: Option<&Tunnel>,
    ending: Ending,
    now: Instant,
) {
    line.text("route", route.map_or("", |route| &route.name));
    match client.address {
        Some(address) => line.display("client", address),
        None => line.text("client", "unix"),
    };
    if let Some(name) = &client.server_name {
        line.text("server_name", &**name);
    }
    match tunnel.map(|tunnel| (&tunnel.upstream.lease, tunnel.upstream.address)) {
        Some((Some(lease), _)) => line.text("backend", &lease.backend().label),
        Some((None, Some(address))) => line.display("backend", address),
        _ => line.text("backend", ""),
    };
    let [up, down] = End::BOTH.map(|end| tunnel.map_or([0, 0], |tunnel| tunnel.moved(end)));
    let (spliced, copied) = (up[0] + down[0], up[1] + down[1]);
    line.number("from_client", up[0] + up[1]).number("from_backend", down[0] + down[1]);
    line.text("method", METHODS[usize::from(spliced <= copied)].name()).number("spliced", spliced);
    line.seconds("seconds", now - client.started);
    line.text("closed_by", ending.by.map_or("relay", End::name));
    line.text("reason", Reason::NAMES[ending.reason as usize]);
    if let Some(errno) = ending.error {
        line.text("error", reason(&errno.into()));
    }
}

pub fn render(page: &mut Page, plan: &Plan, unrouted: &PerWorker<Counters>) {
    connections(page, plan, unrouted);
    backends(page, plan);
    mirrors(page, plan);
    if let Some((written, dropped)) = plan.capture.as_ref().map(|capture| capture.packets()) {
        page.counter("relay_capture_packets_total", "Captured packets, by what became of them.");
        page.sample(&[("outcome", "written")], written).sample(&[("outcome", "dropped")], dropped);
    }
}

fn per_route(page: &mut Page, plan: &Plan, value: impl Fn(&Route) -> u64) {
    for route in &plan.routes {
        page.sample(&[("route", &route.name)], value(route));
    }
}

fn connections(page: &mut Page, plan: &Plan, unrouted: &PerWorker<Counters>) {
    let accepted = |route: &Route| route.counters.sum(|counters| &counters.accepted);
    let closed =
        |set: &PerWorker<Counters>, reason: usize| set.sum(|counters| &counters.closed[reason]);
    per_route(page.counter("relay_connections_total", "Clients routed."), plan, accepted);
    per_route(
        page.gauge("relay_open_connections", "Clients routed and not closed."),
        plan,
        |route| {
            let closed: u64 =
                (0..Reason::NAMES.len()).map(|reason| closed(&route.counters, reason)).sum();
            accepted(route).saturating_sub(closed)
        },
    );
    page.gauge("relay_queued_connections", "Clients that wait for a backend's slot.");
    per_route(page, plan, |route| route.upstream.queue.len() as u64);

    page.counter(
        "relay_closed_total",
        "Connections that ended; the route is empty if none was chosen.",
    );
    let routes = plan.routes.iter().map(|route| (&*route.name, &route.counters));
    for (name, counters) in routes.chain([("", unrouted)]) {
        for (index, reason) in Reason::NAMES.iter().enumerate() {
            page.sample(&[("route", name), ("reason", reason)], closed(counters, index));
        }
    }
    page.counter("relay_bytes_total", "Bytes relayed, counted as they move.");
    for route in &plan.routes {
        for (from, method) in End::BOTH.into_iter().flat_map(|from| [(from, 0), (from, 1)]) {
            let labels = [
                ("route", &*route.name),
                ("from", from.name()),
                ("method", METHODS[method].name()),
            ];
            page.sample(&labels, route.counters.sum(|counters| &counters.bytes[from][method]));
        }
    }
}

fn backends(page: &mut Page, plan: &Plan) {
    let per_backend = |page: &mut Page, value: fn(&Balancer, &Backend) -> u64| {
        for route in &plan.routes {
            let balancer = &route.upstream.balancer;
            for backend in balancer.backends() {
                page.sample(
                    &[("route", &route.name), ("backend", &backend.label)],
                    value(balancer, backend),
                );
            }
        }
    };
    page.gauge("relay_backend_up", "0 while health checks fail or the name has no address.");
    per_backend(page, |balancer, backend| {
        (balancer.is_up(backend) && !backend.addresses().is_empty()).into()
    });
    page.gauge("relay_backend_open_connections", "Slots in use.");
    per_backend(page, |_, backend| backend.open.load(Relaxed) as u64);
    page.counter("relay_backend_connections_total", "Connections that the backend accepted.");
    per_backend(page, |_, backend| backend.connections.load(Relaxed));
    page.counter("relay_backend_failures_total", "Attempts to connect that failed.");
    per_backend(page, |_, backend| backend.failures.load(Relaxed));
}

fn mirrors(page: &mut Page, plan: &Plan) {
    let routes = plan.routes.iter().filter(|route| route.mirror.is_some());
    page.counter(
        "relay_mirrors_total",
        "Connections in the mirror's share, by how the mirror ended.",
    );
    for route in routes.clone() {
        for (index, outcome) in Outcome::NAMES.iter().enumerate() {
            let count = route.counters.sum(|counters| &counters.mirrors[index]);
            page.sample(&[("route", &route.name), ("outcome", outcome)], count);
        }
    }
    page.counter("relay_mirror_bytes_total", "Bytes written to mirrors.");
    for route in routes {
        page.sample(&[("route", &route.name)], route.counters.sum(|counters| &counters.mirrored));
    }
}
