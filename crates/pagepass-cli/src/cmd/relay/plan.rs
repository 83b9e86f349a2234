//! The settings in force. A reload builds a new plan; open connections keep the route they began with.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::capture::Capture;
use super::counters::Counters;
use super::options::RouteOptions;
use super::validate;
use super::values::{Mode, ProxyVersion, Sender};
use crate::base::failure::Failure;
use crate::base::units::Time;
use crate::daemon::log::Log;
use crate::daemon::metrics::PerWorker;
use crate::daemon::reactor;
use crate::daemon::upstream::{Backend, Balancer, Checks, Upstream, Watch};
use crate::net::{Address, Network};

/// Stands for a timeout of 0: far off, yet safe to add to an `Instant`.
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A worker's loop: it is sent each new plan, and a listener's tag is its routes.
pub type Reactor = reactor::Reactor<Arc<Plan>, Arc<Frontend>>;

#[derive(Default)]
pub struct Plan {
    /// Rises with each reload.
    pub generation: u64,
    pub routes: Vec<Arc<Route>>,
    pub max_connections: usize,
    /// The process's limit on open descriptors.
    pub descriptors: usize,
    pub log: Option<Log>,
    pub capture: Option<Capture>,
}

impl Plan {
    pub fn route(&self, name: &str) -> Option<&Arc<Route>> {
        self.routes.iter().find(|route| route.name == name)
    }
}

pub struct Route {
    pub name: String,
    pub generation: u64,
    /// A transparent route has one without backends.
    pub upstream: Arc<Upstream>,
    pub is_transparent: bool,
    pub timeouts: Timeouts,
    pub keepalive: Option<Duration>,
    pub send_proxy: Option<ProxyVersion>,
    pub mirror: Option<MirrorSettings>,
    pub mode: Mode,
    /// They pass to the route of the same name in the next plan.
    pub counters: PerWorker<Counters>,
}

pub struct Timeouts {
    pub preamble: Duration,
    pub idle: Duration,
    pub half_closed: Duration,
}

/// A route's mirror settings.
pub struct MirrorSettings {
    pub to: Arc<Backend>,
    share: f64,
    pub buffer: usize,
    offered: AtomicU64,
}

impl MirrorSettings {
    pub fn new(to: Arc<Backend>, options: &RouteOptions) -> Self {
        let share = options.mirror_share.map_or(1.0, |share| share.0);
        let buffer = options.mirror_buffer.map_or(4 << 20, |size| size.0 as usize);
        Self { to, share, buffer, offered: 0.into() }
    }

    /// Whether the next connection is in the share. They are evenly spaced, not drawn.
    pub fn takes_next(&self) -> bool {
        let count = self.offered.fetch_add(1, Relaxed) as f64;
        ((count + 1.0) * self.share).ceil() > (count * self.share).ceil()
    }
}

/// A time setting, or its default in seconds. 0 means never.
fn period(setting: Option<Time>, default: u64) -> Duration {
    let time = setting.map_or(Duration::from_secs(default), |time| time.0);
    if time.is_zero() { NEVER } else { time }
}

impl Route {
    /// The route that follows `old`'s route of the same name, with its counts and its backends' state.
    pub fn new(options: &RouteOptions, old: &Plan, workers: usize) -> Self {
        let name = validate::name(options);
        let former = old.route(&name);
        let balancer = Balancer::new(
            &options.to,
            &options.backup,
            options.balance.unwrap_or_default(),
            options.health.is_some(),
            former.map(|route| &route.upstream.balancer),
        );
        let upstream = Arc::new(Upstream {
            name: format!("route {name}"),
            balancer,
            queue: former.map(|route| Arc::clone(&route.upstream.queue)).unwrap_or_default(),
            queue_limit: options.queue.unwrap_or(1024),
            queue_timeout: period(options.queue_timeout, 30),
            connect_timeout: period(options.connect_timeout, 5),
            mark: options.mark,
        });
        let mirror = options
            .mirror
            .as_ref()
            .map(|to| MirrorSettings::new(Backend::new(to.clone()), options));
        Self {
            generation: old.generation + 1,
            upstream,
            is_transparent: options.transparent,
            timeouts: Timeouts {
                preamble: period(options.preamble_timeout, 10),
                idle: period(options.idle_timeout, 3600),
                half_closed: period(options.half_closed_timeout, 300),
            },
            keepalive: Some(period(options.keepalive, 60)).filter(|&time| time != NEVER),
            send_proxy: options.send_proxy,
            mirror,
            mode: options.method.unwrap_or_default(),
            counters: former
                .map_or_else(|| PerWorker::new(workers), |route| route.counters.clone()),
            name,
        }
    }

    pub fn backends(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.upstream.balancer.backends()
    }

    pub fn shortest_timeout(&self) -> Duration {
        let (Timeouts { preamble, idle, half_closed }, to) = (&self.timeouts, &self.upstream);
        to.queue_timeout.min(to.connect_timeout).min(*preamble).min(*idle).min(*half_closed)
    }

    /// Looks up the names that have no address yet, which blocks.
    pub fn resolve(&self) {
        let mirror = self.mirror.iter().map(|mirror| &mirror.to);
        self.backends().chain(mirror).for_each(|backend| backend.resolve_if_new());
    }

    /// Starts the look-ups and health checks.
    pub fn watch(&self, options: &RouteOptions) -> Result<Vec<Watch>, Failure> {
        let checks = |health| Checks {
            resolve_interval: period(options.resolve_interval, 10),
            health,
            health_interval: period(options.health_interval, 2),
            threshold: options.health_threshold.map_or(2, Into::into),
            preamble: ProxyVersion::header(self.send_proxy, None),
        };
        let backends = self.backends().map(|backend| (backend, options.health.clone()));
        let all = backends.chain(self.mirror.iter().map(|mirror| (&mirror.to, None)));
        all.filter_map(|(to, health)| Watch::start(&self.upstream, to, checks(health)).transpose())
            .collect()
    }
}

/// The routes behind one listener.
pub struct Frontend {
    pub address: Address,
    /// Its timeout applies until a route is chosen.
    pub first: Arc<Route>,
    proxies: Vec<Sender>,
    by_name: HashMap<String, Arc<Route>>,
    otherwise: Option<Arc<Route>>,
}

impl Frontend {
    /// One frontend for each address that the routes listen on.
    pub fn all<'a>(routes: impl Iterator<Item = (&'a RouteOptions, &'a Arc<Route>)>) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for (options, route) in routes {
            for address in &options.listen {
                let index = all.iter().take_while(|frontend| frontend.address != *address).count();
                if index == all.len() {
                    all.push(Self {
                        address: address.clone(),
                        first: Arc::clone(route),
                        proxies: options.accept_proxy.clone(),
                        by_name: HashMap::new(),
                        otherwise: None,
                    });
                }
                let names = options.server_name.iter();
                all[index].by_name.extend(names.map(|name| (name.0.clone(), Arc::clone(route))));
                if options.server_name.is_empty() {
                    all[index].otherwise = Some(Arc::clone(route));
                }
            }
        }
        all
    }

    pub fn expects_proxy(&self) -> bool {
        !self.proxies.is_empty()
    }

    pub fn expects_hello(&self) -> bool {
        !self.by_name.is_empty()
    }

    /// Whether `peer`, which is `None` on a Unix socket, may send a PROXY header.
    pub fn trusts(&self, peer: Option<SocketAddr>) -> bool {
        self.proxies.iter().any(|sender| match (*sender, peer) {
            (Sender::Network(network), Some(peer)) => Network::any_holds(&[network], peer.ip()),
            (sender, peer) => sender == Sender::Unix && peer.is_none(),
        })
    }

    /// The route of exactly this name, else of the longest wildcard, else the one without names.
    pub fn route(&self, name: Option<&str>) -> Option<&Arc<Route>> {
        let named = name.and_then(|name| {
            let wildcard = |(dot, _)| self.by_name.get(&format!("*{}", &name[dot..]));
            self.by_name.get(name).or_else(|| name.match_indices('.').find_map(wildcard))
        });
        named.or(self.otherwise.as_ref())
    }
}
