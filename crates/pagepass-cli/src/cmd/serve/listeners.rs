//! The listening sockets: bound here or inherited, and kept across reloads.

use std::sync::Arc;

use super::options::Options;
use super::transport::Security;
use crate::base::failure::{Failure, say};
use crate::daemon::lifecycle::Inherited;
use crate::net::{Address, Listener, SocketAccess};
use crate::sys::socket::set_option;

/// The most unsent bytes that a socket holds. By default a download queues megabytes, which an
/// urgent HTTP/2 stream could not overtake and the access log would count as sent. It does not
/// limit what is in flight, so long paths still fill.
const UNSENT_BYTES: i32 = 16 << 10;

pub struct Listeners(Vec<Open>);

#[derive(Clone)]
struct Open {
    listener: Arc<Listener>,
    /// `None` for one that was inherited and has no use yet.
    role: Option<Role>,
    /// It came from the supervisor, and is served even if the settings do not name it.
    activated: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Http(Security),
    Metrics,
    Upgrade,
}

impl Listeners {
    pub fn inherited(listeners: impl Iterator<Item = Inherited>) -> Self {
        Self(
            listeners
                .map(|(listener, activated)| Open {
                    listener: Arc::new(listener),
                    role: None,
                    activated,
                })
                .collect(),
        )
    }

    /// The listeners that `options` ask for: those of `self` where they fit, else new ones.
    pub fn renewed(&self, options: &Options) -> Result<Self, Failure> {
        let (mut spare, mut open) = (self.0.clone(), Vec::new());
        let main = Role::Http(if options.has_tls() { Security::Tls } else { Security::Plain });
        let wanted = wanted(options, main, spare.iter().any(|open| open.activated));
        for (address, role) in &wanted {
            // Port 0 must not take a socket that another setting names outright.
            let fits = |open: &Open| {
                let bound = open.listener.address();
                let is_free = || {
                    open.role.is_none_or(|own| own == *role)
                        && !wanted.iter().any(|(named, _)| named == bound)
                };
                bound == address || (address.is_any_port_of(bound) && is_free())
            };
            let access =
                if matches!(role, Role::Http(_)) { access(options) } else { Default::default() };
            let (listener, activated) =
                match spare.iter().position(fits).map(|index| spare.remove(index)) {
                    Some(found) => (found.listener, found.activated),
                    None => (Arc::new(Listener::bind_for(address, access)?), false),
                };
            open.push(Open { listener, role: Some(*role), activated });
        }
        open.extend(
            spare
                .into_iter()
                .filter(|open| open.activated)
                .map(|open| Open { role: Some(main), ..open }),
        );
        let renewed = Self(open);
        for (listener, _) in renewed.tagged() {
            // Unix sockets have no such option.
            let _ = set_option(&listener, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, UNSENT_BYTES);
        }
        Ok(renewed)
    }

    /// Those that the workers accept on.
    pub fn tagged(&self) -> Vec<(Arc<Listener>, Security)> {
        let served = self.0.iter().filter_map(|open| match open.role {
            Some(Role::Http(security)) => Some((Arc::clone(&open.listener), security)),
            _ => None,
        });
        served.collect()
    }

    pub fn find(&self, role: Role) -> Option<Arc<Listener>> {
        self.0.iter().find(|open| open.role == Some(role)).map(|open| Arc::clone(&open.listener))
    }

    /// Each listener, and whether it was activated.
    pub fn all(&self) -> impl Iterator<Item = (&Arc<Listener>, bool)> {
        self.0.iter().map(|open| (&open.listener, open.activated))
    }

    /// The port of the first HTTPS listener that has one.
    pub fn https_port(&self) -> Option<u16> {
        self.tagged()
            .iter()
            .filter(|(_, security)| *security == Security::Tls)
            .find_map(|(listener, _)| listener.address().port())
    }

    /// Prints the URL of each listener that `before` did not serve in the same way.
    pub fn announce(&self, before: &Self, what: &str) {
        let before = before.tagged();
        for (listener, security) in self.tagged() {
            if !before.iter().any(|(old, was)| Arc::ptr_eq(old, &listener) && *was == security) {
                say(format_args!("serving {what} at {}", url(listener.address(), security)));
            }
        }
    }
}

pub fn access(options: &Options) -> SocketAccess<'_> {
    SocketAccess { mode: options.socket_mode, group: options.socket_group.as_deref() }
}

/// Every address that a start would bind.
pub fn addresses(options: &Options) -> Vec<Address> {
    let wanted = wanted(options, Role::Http(Security::Plain), false);
    wanted.into_iter().map(|(address, _)| address).collect()
}

fn wanted(options: &Options, main: Role, is_activated: bool) -> Vec<(Address, Role)> {
    let default = match () {
        () if is_activated || !options.listen.is_empty() => None,
        () if options.acme.is_empty() => Some(Address::Tcp(([127, 0, 0, 1], 8080).into())),
        // An authority comes to port 443, from outside.
        () => Some(Address::Everywhere(443)),
    };
    let main = options.listen.iter().cloned().chain(default).map(|address| (address, main));
    main.chain(
        options.listen_http.iter().map(|address| (address.clone(), Role::Http(Security::Plain))),
    )
    .chain(options.metrics.clone().map(|address| (address, Role::Metrics)))
    .chain(options.upgrade_socket.clone().map(|path| (Address::Unix(path), Role::Upgrade)))
    .collect()
}

fn url(address: &Address, security: Security) -> String {
    let scheme = match security {
        Security::Plain => "http",
        Security::Tls => "https",
    };
    match address {
        Address::Tcp(address) => format!("{scheme}://{address}/"),
        Address::Everywhere(port) => {
            format!("{scheme}://127.0.0.1:{port}/ and on every other address")
        }
        Address::Unix(_) => address.to_string(),
    }
}
