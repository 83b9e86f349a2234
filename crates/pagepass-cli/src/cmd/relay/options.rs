//! The settings as they are given. Each flag is also a key of the file, so one struct reads both.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::values::{Mode, NamedTarget, ProxyVersion, Sender, ServerName, Share};
use crate::base::config::{self, Layered, Located};
use crate::base::failure::Failure;
use crate::base::units::{Size, Time};
use crate::daemon::log::Format;
use crate::daemon::upstream::{Balance, Escaped, Health, Target};
use crate::net::{Address, Endpoint, Network, SocketAccess, SocketMode};

#[derive(clap::Args)]
pub struct Args {
    /// Read routes and settings from the [relay] table of a TOML file
    #[arg(long, short, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Check the settings and exit
    #[arg(long)]
    pub check: bool,
    #[command(flatten, next_help_heading = "Route")]
    route: RouteOptions,
    /// Send TLS clients that ask for NAME (or *.NAME) to ADDR, and the others to --to
    #[arg(long, value_name = "NAME=ADDR")]
    sni: Vec<NamedTarget>,
    #[command(flatten, next_help_heading = "Process")]
    process: Options,
}

/// The `[relay]` table.
#[derive(clap::Args, Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Options {
    /// Event loops [default: one a core]
    #[arg(long, value_name = "N")]
    pub workers: Option<NonZeroUsize>,
    /// Clients at one time; more wait to be accepted [default: what ulimit -n allows]
    #[arg(long, value_name = "N")]
    pub max_connections: Option<NonZeroUsize>,
    /// How long SIGTERM waits for open connections [default: 30s]
    #[arg(long, value_name = "TIME")]
    pub drain_timeout: Option<Time>,
    /// Show Prometheus metrics at this address
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<Address>,
    /// Append a line per connection; - is stderr [default: stderr if it is a terminal]
    #[arg(long, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
    /// The form of those lines; alone, it logs to stderr [default: text]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub log_format: Option<Format>,
    /// Write both directions of every connection as pcapng
    #[arg(long, value_name = "FILE")]
    pub capture: Option<PathBuf>,
    /// Start a new capture file at this size [default: 256M]
    #[arg(long, value_name = "SIZE")]
    pub capture_size: Option<Size>,
    /// Older capture files to keep [default: 3]
    #[arg(long, value_name = "N")]
    pub capture_keep: Option<u16>,
    /// Take over the listeners of the relay that answers on this Unix socket, then answer on it
    #[arg(long, value_name = "PATH")]
    pub upgrade_socket: Option<PathBuf>,
    /// Become this user once the ports are bound
    #[arg(long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
    #[arg(skip)]
    pub route: Vec<Located<RouteOptions>>,
}

/// One `[[relay.route]]`.
#[derive(clap::Args, Clone, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "kebab-case")]
pub struct RouteOptions {
    #[arg(skip)]
    pub name: Option<String>,
    /// Where to listen: PORT (loopback), :PORT (everywhere), HOST:PORT or unix:PATH
    #[arg(long, short, value_name = "ADDR")]
    pub listen: Vec<Address>,
    /// The permissions of its Unix sockets, such as 660 [default: by the umask]
    #[arg(long, value_name = "MODE")]
    pub socket_mode: Option<SocketMode>,
    /// The group of those sockets
    #[arg(long, value_name = "GROUP")]
    pub socket_group: Option<String>,
    /// Relay only these addresses
    #[arg(long, value_name = "NETWORK", value_delimiter = ',')]
    pub allow: Vec<Network>,
    /// Refuse these addresses, even if allowed
    #[arg(long, value_name = "NETWORK", value_delimiter = ',')]
    pub deny: Vec<Network>,
    #[arg(skip)]
    pub server_name: Vec<ServerName>,
    /// The backends, each as ADDR[,weight=N][,max=N]
    #[arg(long, short, value_name = "ADDR", num_args = 1..)]
    pub to: Vec<Target>,
    /// Backends for when none of --to is up
    #[arg(long, value_name = "ADDR", num_args = 1..)]
    pub backup: Vec<Target>,
    /// Instead of --to, connect to where a redirected connection was going
    #[arg(long)]
    pub transparent: bool,
    /// Take connections from a TPROXY rule; without --to, connect to where they were going
    #[arg(long)]
    pub tproxy: bool,
    /// Connect from each client's own address
    #[arg(long)]
    pub keep_source: bool,
    /// Put this firewall mark on outgoing connections, to exempt them from the redirect
    #[arg(long, value_name = "N")]
    pub mark: Option<u32>,
    /// How a backend is chosen [default: round-robin]
    #[arg(long, value_name = "HOW", ignore_case = true)]
    pub balance: Option<Balance>,
    /// Clients that may wait while every backend is at its max [default: 1024]
    #[arg(long, value_name = "N")]
    pub queue: Option<usize>,
    /// How long each may wait [default: 30s]
    #[arg(long, value_name = "TIME")]
    pub queue_timeout: Option<Time>,
    /// Check backends: tcp, a GET of /PATH, or postgres or redis for a primary, or with :replica
    #[arg(long, value_name = "CHECK")]
    pub health: Option<Health>,
    /// Check this port in place of each backend's own
    #[arg(long, value_name = "PORT")]
    pub health_port: Option<NonZeroU16>,
    /// What a tcp check sends; it may have \r, \n and \xHH
    #[arg(long, value_name = "TEXT")]
    pub health_send: Option<Escaped>,
    /// What the reply to a tcp or HTTP check must hold
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub health_expect: Option<Escaped>,
    /// The user of a database's check [default: postgres, or Redis's default]
    #[arg(long, value_name = "NAME")]
    pub health_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, value_name = "FILE")]
    pub health_password_file: Option<PathBuf>,
    /// The database of a postgres check [default: postgres]
    #[arg(long, value_name = "NAME")]
    pub health_database: Option<String>,
    /// Go back to a backend when it recovers [default: true, but false in a check for a primary]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub failback: Option<bool>,
    /// Reset the connections of a backend that is down [default: only in a check for a primary]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub close_on_down: Option<bool>,
    /// The time between checks [default: 2s]
    #[arg(long, value_name = "TIME")]
    pub health_interval: Option<Time>,
    /// Checks in a row that take a backend down or bring it back [default: 2]
    #[arg(long, value_name = "N")]
    pub health_threshold: Option<NonZeroU32>,
    /// The time between look-ups of a name [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub resolve_interval: Option<Time>,
    /// For each attempt to connect, and for each health check [default: 5s]
    #[arg(long, value_name = "TIME")]
    pub connect_timeout: Option<Time>,
    /// For a client's PROXY header and ClientHello [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub preamble_timeout: Option<Time>,
    /// Reset a connection that moves nothing for this long; 0 is never [default: 1h]
    #[arg(long, value_name = "TIME")]
    pub idle_timeout: Option<Time>,
    /// The same, once one direction has ended [default: 5m]
    #[arg(long, value_name = "TIME")]
    pub half_closed_timeout: Option<Time>,
    /// Probe both peers after this much silence; 0 is never [default: 60s]
    #[arg(long, value_name = "TIME")]
    pub keepalive: Option<Time>,
    /// Name the client to the backend in a PROXY protocol header
    #[arg(long, value_name = "VERSION", ignore_case = true)]
    pub send_proxy: Option<ProxyVersion>,
    /// Expect a PROXY header from these networks (or unix), and refuse other clients
    #[arg(long, value_name = "NETWORK", value_delimiter = ',')]
    pub accept_proxy: Vec<Sender>,
    /// Copy what clients send to this address, and discard its replies
    #[arg(long, value_name = "ADDR")]
    pub mirror: Option<Endpoint>,
    /// The share of connections to mirror [default: 100%]
    #[arg(long, value_name = "PERCENT")]
    pub mirror_share: Option<Share>,
    /// How far a connection's mirror may fall behind before it is cut [default: 4M]
    #[arg(long, value_name = "SIZE")]
    pub mirror_buffer: Option<Size>,
    /// auto copies small messages and splices bulk; splice or copy forces one [default: auto]
    #[arg(long, value_name = "METHOD")]
    pub method: Option<Mode>,
}

impl RouteOptions {
    /// Whether it connects to where each client was going.
    pub fn is_transparent(&self) -> bool {
        self.transparent || (self.tproxy && self.to.is_empty())
    }

    pub fn socket_access(&self) -> SocketAccess<'_> {
        SocketAccess { mode: self.socket_mode, group: self.socket_group.as_deref() }
    }
}

impl Args {
    /// Reads the file, if there is one, and lays the flags over it.
    pub fn options(&self) -> Result<Options, Failure> {
        let Some(path) = &self.config else {
            return Ok(Options { route: self.routes(), ..self.process.clone() });
        };
        if self.route != RouteOptions::default() || !self.sni.is_empty() {
            return Err(Failure::usage("a route's flags cannot be used with --config")
                .remedy("write them as keys under [[relay.route]]"));
        }
        let options = self.process.over_file(Some(path))?.value;
        if options.route.is_empty() {
            return Err(Failure::new(format_args!("{}: there is no route", path.display()))
                .remedy("add [[relay.route]] with listen and to"));
        }
        Ok(options)
    }

    /// A route for each name of `--sni`, and one for `--to`.
    fn routes(&self) -> Vec<Located<RouteOptions>> {
        let mut routes: Vec<RouteOptions> = Vec::new();
        for NamedTarget { name, target } in &self.sni {
            match routes.iter_mut().find(|route| route.server_name[0] == *name) {
                Some(route) => route.to.push(target.clone()),
                None => routes.push(RouteOptions {
                    server_name: vec![name.clone()],
                    to: vec![target.clone()],
                    backup: Vec::new(),
                    transparent: false,
                    ..self.route.clone()
                }),
            }
        }
        let RouteOptions { to, backup, .. } = &self.route;
        if routes.is_empty() || !to.is_empty() || !backup.is_empty() || self.route.is_transparent()
        {
            routes.push(RouteOptions { name: Some("default".into()), ..self.route.clone() });
        }
        routes.into_iter().map(|route| Located::flag("--listen", route)).collect()
    }
}

impl Layered for Options {
    const TABLE: &str = "relay";

    fn fill_from(&mut self, file: Self) {
        let flags = std::mem::take(self);
        *self = Self {
            workers: flags.workers.or(file.workers),
            max_connections: flags.max_connections.or(file.max_connections),
            drain_timeout: flags.drain_timeout.or(file.drain_timeout),
            metrics: flags.metrics.or(file.metrics),
            access_log: flags.access_log.or(file.access_log),
            log_format: flags.log_format.or(file.log_format),
            capture: flags.capture.or(file.capture),
            capture_size: flags.capture_size.or(file.capture_size),
            capture_keep: flags.capture_keep.or(file.capture_keep),
            upgrade_socket: flags.upgrade_socket.or(file.upgrade_socket),
            user: flags.user.or(file.user),
            route: file.route,
        };
    }

    fn anchor(&mut self, file: &Path) {
        let mut paths: Vec<_> = self.capture.iter_mut().chain(&mut self.upgrade_socket).collect();
        paths.extend(self.access_log.iter_mut().filter(|path| *path != Path::new("-")));
        let mut addresses: Vec<_> = self.metrics.iter_mut().collect();
        for Located { value: route, .. } in &mut self.route {
            addresses.extend(&mut route.listen);
            paths.extend(&mut route.health_password_file);
            let targets = route.to.iter_mut().chain(&mut route.backup);
            for endpoint in targets.map(|target| &mut target.endpoint).chain(&mut route.mirror) {
                if let Endpoint::Unix(path) = endpoint {
                    paths.push(path);
                }
            }
        }
        for address in addresses {
            if let Address::Unix(path) = address {
                paths.push(path);
            }
        }
        paths.into_iter().for_each(|path| *path = config::beside(file, path));
    }
}
