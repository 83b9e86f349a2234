//! The listening sockets, kept across reloads.

use std::sync::Arc;

use super::settings::Options;
use super::transport::Door;
use crate::failure::{Failure, say};
use crate::net::{Address, Listener};
use crate::sys::socket::set_option;

/// The most unsent bytes that a socket holds. By default a download queues megabytes, and each
/// acknowledgement then sends more from an interrupt; this way the loop sends them in a few large
/// bursts. It does not limit what is in flight, so long paths still fill.
const UNSENT_BYTES: i32 = 16 << 10;

#[derive(Default)]
pub struct Listeners {
    /// Each with the address as it was asked for, where the port may be 0.
    open: Vec<(Address, Arc<Listener>, Door)>,
}

impl Listeners {
    /// The listeners that `options` ask for: those of `self` where they fit, else new ones.
    pub fn renewed(&self, options: &Options) -> Result<Self, Failure> {
        let (mut spare, mut open) = (self.open.clone(), Vec::new());
        for (address, door) in wanted(options) {
            let listener = match spare.iter().position(|(asked, ..)| *asked == address) {
                Some(index) => spare.remove(index).1,
                None => Arc::new(Listener::bind(&address)?),
            };
            // Unix sockets have no such option.
            let _ = set_option(&listener, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, UNSENT_BYTES);
            open.push((address, listener, door));
        }
        Ok(Self { open })
    }

    pub fn tagged(&self) -> Vec<(Arc<Listener>, Door)> {
        self.open.iter().map(|(_, listener, door)| (Arc::clone(listener), *door)).collect()
    }

    /// The port of the first HTTPS listener that has one.
    pub fn https_port(&self) -> Option<u16> {
        self.open.iter().find_map(|(_, listener, door)| match (listener.address(), door) {
            (Address::Tcp(address), Door::Tls) => Some(address.port()),
            (Address::Everywhere(port), Door::Tls) => Some(*port),
            _ => None,
        })
    }

    /// Prints the URL of each listener that `before` did not have.
    pub fn announce(&self, before: &Self, what: &str) {
        for (_, listener, door) in &self.open {
            if !before.open.iter().any(|(_, old, was)| Arc::ptr_eq(old, listener) && was == door) {
                say(format_args!("serving {what} at {}", url(listener.address(), *door)));
            }
        }
    }
}

fn wanted(options: &Options) -> Vec<(Address, Door)> {
    // An authority comes to port 443, from outside.
    let default = match options.acme.is_empty() {
        true => [Address::Tcp(([127, 0, 0, 1], 8080).into())],
        false => [Address::Everywhere(443)],
    };
    let main = if options.listen.is_empty() { &default[..] } else { &options.listen };
    let door = if options.has_tls() { Door::Tls } else { Door::Plain };
    let plain = options.listen_http.iter().map(|address| (address.clone(), Door::Plain));
    main.iter().map(|address| (address.clone(), door)).chain(plain).collect()
}

fn url(address: &Address, door: Door) -> String {
    let scheme = match door {
        Door::Plain => "http",
        Door::Tls => "https",
    };
    match address {
        Address::Tcp(address) => format!("{scheme}://{address}/"),
        Address::Everywhere(port) => {
            format!("{scheme}://127.0.0.1:{port}/ and on every other address")
        }
        Address::Unix(_) => address.to_string(),
    }
}
