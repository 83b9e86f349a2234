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
use crate::base::config;
use crate::base::failure::Failure;
use crate::daemon::log::Log;
use crate::daemon::metrics::PerWorker;
use crate::daemon::reactor;
use crate::daemon::upstream::{
    Backend, Balancer, Checks, Health, Login, Loyalty, Probe, Role, Upstream, Watch, period,
};
use crate::net::{Address, Network};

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
    /// The ports of its listeners, if TPROXY brings its clients.
    pub tproxy: Option<Vec<u16>>,
    allow: Vec<Network>,
    deny: Vec<Network>,
    /// The time between checks, if a backend that is down loses its connections.
    pub closes_on_down: Option<Duration>,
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
        let is_for_writes = options.health.as_ref().and_then(Health::role) == Some(Role::Primary);
        let stays = !options.failback.unwrap_or(!is_for_writes);
        let balancer = balancer.with_loyalty(Loyalty { is_exclusive: is_for_writes, stays });
        let closes_on_down = options.close_on_down.unwrap_or(is_for_writes);
        let upstream = Arc::new(Upstream {
            name: format!("route {name}"),
            balancer,
            queue: former.map(|route| Arc::clone(&route.upstream.queue)).unwrap_or_default(),
            queue_limit: options.queue.unwrap_or(1024),
            queue_timeout: period(options.queue_timeout, 30),
            connect_timeout: period(options.connect_timeout, 5),
            mark: options.mark,
            keeps_source: options.keep_source,
        });
        let mirror = options
            .mirror
            .as_ref()
            .map(|to| MirrorSettings::new(Backend::new(to.clone()), options));
        Self {
            generation: old.generation + 1,
            upstream,
            is_transparent: options.is_transparent(),
            tproxy: options
                .tproxy
                .then(|| options.listen.iter().filter_map(Address::port).collect()),
            allow: options.allow.clone(),
            deny: options.deny.clone(),
            closes_on_down: closes_on_down.then(|| period(options.health_interval, 2)),
            timeouts: Timeouts {
                preamble: period(options.preamble_timeout, 10),
                idle: period(options.idle_timeout, 3600),
                half_closed: period(options.half_closed_timeout, 300),
            },
            keepalive: Some(period(options.keepalive, 60))
                .filter(|_| options.keepalive.is_none_or(|time| !time.0.is_zero())),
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
        let own = [*preamble, *idle, *half_closed].into_iter().chain(self.closes_on_down);
        own.fold(to.queue_timeout.min(to.connect_timeout), Duration::min)
    }

    /// Looks up the names that have no address yet, which blocks.
    pub fn resolve(&self) {
        let mirror = self.mirror.iter().map(|mirror| &mirror.to);
        self.backends().chain(mirror).for_each(|backend| backend.resolve_if_new());
    }

    /// Starts the look-ups and health checks.
    pub fn watch(&self, options: &RouteOptions) -> Result<Vec<Watch>, Failure> {
        let checks = |probe| Checks {
            resolve_interval: period(options.resolve_interval, 10),
            threshold: options.health_threshold.map_or(2, Into::into),
            ..Checks::new(probe, options.health_interval)
        };
        let probe = probe(options)?;
        let backends = self.backends().map(|backend| (backend, probe.clone()));
        let all = backends.chain(self.mirror.iter().map(|mirror| (&mirror.to, None)));
        all.filter_map(|(to, probe)| Watch::start(&self.upstream, to, checks(probe)).transpose())
            .collect()
    }

    /// A client on a Unix socket has no address, and so is on no list.
    pub fn admits(&self, client: Option<SocketAddr>) -> bool {
        let listed = |list| client.is_some_and(|client| Network::any_holds(list, client.ip()));
        !listed(&self.deny) && (self.allow.is_empty() || listed(&self.allow))
    }
}

/// A route's health check, with its password read.
pub fn probe(options: &RouteOptions) -> Result<Option<Probe>, Failure> {
    let password = options.health_password_file.as_deref().map(config::read_text).transpose()?;
    let password = password.map(|text| text.trim_matches(['\r', '\n']).to_owned());
    let (user, database) = (options.health_user.clone(), options.health_database.clone());
    // Another port belongs to another program.
    let header = options.send_proxy.filter(|_| options.health_port.is_none());
    Ok(options.health.clone().map(|health| Probe {
        port: options.health_port,
        preamble: ProxyVersion::header(header, None),
        send: options.health_send.clone().map(|text| text.0).unwrap_or_default(),
        expect: options.health_expect.clone().map(|text| text.0),
        login: Login { user, password, database },
        ..Probe::new(health)
    }))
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
