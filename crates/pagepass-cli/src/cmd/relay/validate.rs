//! The faults that only show once all the settings are read.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use super::capture::MIN_SIZE;
use super::options::{Options, RouteOptions};
use crate::base::config::Located;
use crate::base::failure::Failure;
use crate::daemon::upstream::{Balance, Health};
use crate::net::{Address, Endpoint};

/// A key, and what is wrong with it.
type Fault = (&'static str, String);

fn fault<T>(key: &'static str, message: impl Display) -> Result<T, Fault> {
    Err((key, message.to_string()))
}

/// The name of a route in logs and metrics, and by which a reload knows it.
pub fn name(route: &RouteOptions) -> String {
    let server_name = || route.server_name.first().map(|name| name.0.clone());
    let address = || route.listen.first().map(Address::to_string);
    route.name.clone().or_else(server_name).or_else(address).unwrap_or_default()
}

pub fn validate(options: &Options, from_file: bool) -> Result<(), Failure> {
    let mut taken = Taken::default();
    for Located { value: route, place } in &options.route {
        let checked =
            backends(route).and_then(|()| settings(route)).and_then(|()| taken.add(route));
        checked.map_err(|(key, message)| match from_file {
            true => place.failure(format_args!("{key} {message}")),
            false => Failure::usage(format_args!("--{key} {message}")),
        })?;
    }
    if options.capture_size.is_some_and(|size| size.0 < MIN_SIZE) {
        return Err(
            Failure::usage("capture-size has no room for a packet").remedy("use 64K or more")
        );
    }
    Ok(())
}

fn backends(route: &RouteOptions) -> Result<(), Fault> {
    if route.listen.is_empty() {
        return fault("listen", "is missing (give an address such as 127.0.0.1:5432)");
    }
    if route.balance == Some(Balance::PathHash) {
        return fault("balance", "cannot go by a path, which only HTTP has (use source-hash)");
    }
    if route.transparent && route.tproxy {
        return fault("transparent", "is for REDIRECT, and tproxy for TPROXY (keep one)");
    }
    if route.is_transparent() {
        let key = if route.tproxy { "tproxy" } else { "transparent" };
        if !route.to.is_empty() || !route.backup.is_empty() || route.health.is_some() {
            return fault(key, "has no backends (remove to, backup and health)");
        }
        if route.listen.iter().any(|address| address.port().is_none()) {
            return fault(key, "needs TCP (listen on a port, not a Unix socket)");
        }
    } else if route.to.is_empty() {
        return fault("to", "is missing (give a backend such as 10.0.0.1:5432)");
    }
    let to = route.to.iter().map(|target| ("to", &target.endpoint));
    let backup = route.backup.iter().map(|target| ("backup", &target.endpoint));
    let mut seen = HashSet::new();
    for (key, endpoint) in to.chain(backup).chain(route.mirror.iter().map(|to| ("mirror", to))) {
        if !seen.insert(endpoint) {
            return fault(key, format_args!("repeats {endpoint} (name each address once)"));
        }
        if matches!(endpoint, Endpoint::Tcp { port: 0, .. }) {
            return fault(key, format_args!("has port 0 in {endpoint} (give the real port)"));
        }
        if route.listen.iter().any(|address| reaches(endpoint, address)) {
            return fault(key, format_args!("leads back to this route (change {endpoint})"));
        }
    }
    Ok(())
}

fn reaches(endpoint: &Endpoint, address: &Address) -> bool {
    let (host, port) = match endpoint {
        Endpoint::Unix(path) => return matches!(address, Address::Unix(ours) if ours == path),
        Endpoint::Tcp { host, port } => (host.replace("localhost", "127.0.0.1"), *port),
    };
    let is_ours = |ip: IpAddr| match address {
        Address::Tcp(ours) if !ours.ip().is_unspecified() => ours.ip() == ip,
        Address::Tcp(ours) => ip.is_loopback() && ip.is_ipv4() == ours.is_ipv4(),
        _ => ip.is_loopback(),
    };
    address.port() == Some(port) && host.parse().is_ok_and(is_ours)
}

fn settings(route: &RouteOptions) -> Result<(), Fault> {
    if route.name.as_ref().is_some_and(|name| name.trim().is_empty()) {
        return fault("name", "is empty (write one, or leave the key out)");
    }
    for (key, time) in [
        ("health-interval", route.health_interval),
        ("resolve-interval", route.resolve_interval),
        ("connect-timeout", route.connect_timeout),
    ] {
        if time.is_some_and(|time| time.0 < Duration::from_millis(10)) {
            return fault(key, "is too short (use 10ms or more)");
        }
    }
    let (health, is_checked) = (route.health.as_ref(), route.health.is_some());
    let is_database = health.and_then(Health::role).is_some();
    let is_postgres = matches!(health, Some(Health::Postgres(_)));
    let has_socket = route.listen.iter().any(|address| address.port().is_none());
    for (key, is_given, needs, has) in [
        ("health-port", route.health_port.is_some(), "health", is_checked),
        ("failback", route.failback.is_some(), "health", is_checked),
        ("close-on-down", route.close_on_down.is_some(), "health", is_checked),
        ("health-send", route.health_send.is_some(), "health to tcp", health == Some(&Health::Tcp)),
        (
            "health-expect",
            route.health_expect.is_some(),
            "health to tcp or a path",
            is_checked && !is_database,
        ),
        ("health-user", route.health_user.is_some(), "health to postgres or redis", is_database),
        (
            "health-password-file",
            route.health_password_file.is_some(),
            "health to postgres or redis",
            is_database,
        ),
        ("health-database", route.health_database.is_some(), "health to postgres", is_postgres),
        ("socket-mode", route.socket_mode.is_some(), "listen to a Unix socket", has_socket),
        ("socket-group", route.socket_group.is_some(), "listen to a Unix socket", has_socket),
        ("mirror-share", route.mirror_share.is_some(), "mirror", route.mirror.is_some()),
        ("mirror-buffer", route.mirror_buffer.is_some(), "mirror", route.mirror.is_some()),
        ("health-interval", route.health_interval.is_some(), "health", is_checked),
        ("health-threshold", route.health_threshold.is_some(), "health", is_checked),
    ] {
        if is_given && !has {
            return fault(key, format_args!("does nothing alone (set {needs} too)"));
        }
    }
    if route.mirror_buffer.is_some_and(|size| !(64 << 10..=1 << 30).contains(&size.0)) {
        return fault("mirror-buffer", "is out of range (use 64K to 1G)");
    }
    // The kernel's range for TCP_KEEPIDLE.
    if route
        .keepalive
        .is_some_and(|time| !time.0.is_zero() && !(1..32768).contains(&time.0.as_secs()))
    {
        return fault("keepalive", "is out of range (use 1s to 9h, or 0 for none)");
    }
    Ok(())
}

/// What the routes so far have claimed.
#[derive(Default)]
struct Taken<'a> {
    names: HashSet<String>,
    first_at: HashMap<&'a Address, &'a RouteOptions>,
    /// `None` is the route for every other name.
    server_names: HashSet<(&'a Address, Option<&'a str>)>,
}

impl<'a> Taken<'a> {
    fn add(&mut self, route: &'a RouteOptions) -> Result<(), Fault> {
        for address in &route.listen {
            if self.first_at.entry(address).or_insert(route).accept_proxy != route.accept_proxy {
                let remedy = "give them all the same list";
                return fault(
                    "accept-proxy",
                    format_args!("differs among the routes on {address} ({remedy})"),
                );
            }
            if self.first_at[address].tproxy != route.tproxy {
                return fault(
                    "tproxy",
                    format_args!("differs among the routes on {address} (set it in all)"),
                );
            }
            if route.server_name.is_empty() && !self.server_names.insert((address, None)) {
                let remedy = "choose another address, or add a server-name";
                return fault("listen", format_args!("repeats {address} ({remedy})"));
            }
            for name in &route.server_name {
                if !self.server_names.insert((address, Some(&name.0))) {
                    return fault(
                        "server-name",
                        format_args!("repeats {} on {address} (keep one)", name.0),
                    );
                }
            }
        }
        if !self.names.insert(name(route)) {
            return fault(
                "name",
                format_args!("{:?} is taken (give each route its own)", name(route)),
            );
        }
        Ok(())
    }
}
