//! The settings in force. A reload builds a new plan; open connections keep the route they began with.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::backend::Backend;
use super::balance::Balancer;
use super::capture::Capture;
use super::mirror::MirrorSettings;
use super::options::RouteOptions;
use super::queue::Queue;
use super::report::Counters;
use super::validate;
use super::values::{Mode, ProxyVersion, Sender};
use crate::base::units::Time;
use crate::daemon::log::Log;
use crate::daemon::metrics::PerWorker;
use crate::net::{Address, Network};

/// Stands for a timeout of 0: far off, yet safe to add to an `Instant`.
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);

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
    /// `None` on a transparent route.
    pub balancer: Option<Balancer>,
    pub mark: Option<u32>,
    pub queue_limit: usize,
    pub timeouts: Timeouts,
    pub keepalive: Option<Duration>,
    pub send_proxy: Option<ProxyVersion>,
    pub mirror: Option<MirrorSettings>,
    pub mode: Mode,
    // These two pass to the route of the same name in the next plan.
    pub queue: Arc<Queue>,
    pub counters: PerWorker<Counters>,
}

pub struct Timeouts {
    pub preamble: Duration,
    pub queue: Duration,
    pub connect: Duration,
    pub idle: Duration,
    pub half_closed: Duration,
}

impl Timeouts {
    pub fn shortest(&self) -> Duration {
        self.preamble.min(self.queue).min(self.connect).min(self.idle).min(self.half_closed)
    }
}

/// A time setting, or its default in seconds. 0 means never.
pub fn period(setting: Option<Time>, default: u64) -> Duration {
    let time = setting.map_or(Duration::from_secs(default), |time| time.0);
    if time.is_zero() { NEVER } else { time }
}

impl Route {
    /// The route that follows `old`'s route of the same name, with its counts and its backends' state.
    pub fn new(options: &RouteOptions, old: &Plan, workers: usize) -> Self {
        let name = validate::name(options);
        let former = old.route(&name);
        let backend = |endpoint: &_| {
            let mut known = former.into_iter().flat_map(|route| route.backends());
            let known = known.find(|backend| backend.endpoint == *endpoint);
            known.cloned().unwrap_or_else(|| Backend::new(endpoint.clone()))
        };
        let mirror = options
            .mirror
            .as_ref()
            .map(|to| MirrorSettings::new(Backend::new(to.clone()), options));
        Self {
            generation: old.generation + 1,
            balancer: (!options.transparent).then(|| Balancer::new(options, backend)),
            mark: options.mark,
            queue_limit: options.queue.unwrap_or(1024),
            timeouts: Timeouts {
                preamble: period(options.preamble_timeout, 10),
                queue: period(options.queue_timeout, 30),
                connect: period(options.connect_timeout, 5),
                idle: period(options.idle_timeout, 3600),
                half_closed: period(options.half_closed_timeout, 300),
            },
            keepalive: Some(period(options.keepalive, 60)).filter(|&time| time != NEVER),
            send_proxy: options.send_proxy,
            mirror,
            mode: options.method.unwrap_or_default(),
            queue: former.map(|route| Arc::clone(&route.queue)).unwrap_or_default(),
            counters: former
                .map_or_else(|| PerWorker::new(workers), |route| route.counters.clone()),
            name,
        }
    }

    pub fn backends(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.balancer.iter().flat_map(Balancer::backends)
    }
}

/// The routes behind one listener.
pub struct Entrance {
    pub address: Address,
    /// Its timeout applies until a route is chosen.
    pub first: Arc<Route>,
    proxies: Vec<Sender>,
    by_name: HashMap<String, Arc<Route>>,
    otherwise: Option<Arc<Route>>,
}

impl Entrance {
    /// One entrance for each address that the routes listen on.
    pub fn all<'a>(routes: impl Iterator<Item = (&'a RouteOptions, &'a Arc<Route>)>) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for (options, route) in routes {
            for address in &options.listen {
                let index = all.iter().take_while(|entrance| entrance.address != *address).count();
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
