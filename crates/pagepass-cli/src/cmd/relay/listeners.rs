//! The listening sockets: bound here or taken over, and kept across reloads.

use std::collections::HashMap;
use std::sync::Arc;

use super::options::Options;
use crate::base::failure::Failure;
use crate::daemon::socket;
use crate::net::{Address, Listener, SocketAccess};

/// By the address asked for, so that port 0 keeps its port over a reload.
#[derive(Default)]
pub struct Listeners {
    pub open: HashMap<Address, Arc<Listener>>,
    /// Those that are set for TPROXY, which takes a right that `--user` gives up.
    transparent: Vec<Address>,
}

impl Listeners {
    /// Those that the routes ask for: of `self` or of `inherited` where they fit, else new ones.
    pub fn renewed(
        &self,
        options: &Options,
        inherited: &mut Vec<Listener>,
    ) -> Result<Self, Failure> {
        let mut renewed = Self::default();
        let wanted =
            options.route.iter().flat_map(|route| route.listen.iter().map(move |to| (to, route)));
        // Port 0 must not take a socket that another route names outright.
        let (any, named): (Vec<_>, Vec<_>) =
            wanted.partition(|(address, _)| address.port() == Some(0));
        for (address, route) in named.into_iter().chain(any) {
            let listener = match renewed.open.get(address).or(self.open.get(address)) {
                Some(listener) => Arc::clone(listener),
                None => take_or_bind(inherited, address, route.socket_access())?,
            };
            if route.tproxy && !self.transparent.contains(address) {
                socket::set_transparent(&*listener).map_err(|error| {
                    Failure::cannot("take connections from TPROXY", error)
                        .remedy("grant CAP_NET_ADMIN")
                })?;
            }
            // A redirect can bring other machines' clients to a loopback address.
            if let (Address::Tcp(address), false) = (address, route.transparent || route.tproxy) {
                socket::skip_pacing_on_loopback(&*listener, *address);
            }
            renewed.transparent.extend(route.tproxy.then(|| address.clone()));
            renewed.open.insert(address.clone(), listener);
        }
        Ok(renewed)
    }
}

pub fn take_or_bind(
    inherited: &mut Vec<Listener>,
    address: &Address,
    access: SocketAccess<'_>,
) -> Result<Arc<Listener>, Failure> {
    let fits = |old: &Listener| old.address() == address || address.is_any_port_of(old.address());
    match inherited.iter().position(fits) {
        Some(at) => Ok(Arc::new(inherited.remove(at))),
        None => Listener::bind_for(address, access).map(Arc::new),
    }
}
