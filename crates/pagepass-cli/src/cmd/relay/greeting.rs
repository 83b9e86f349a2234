//! The first stage of a connection: reading the PROXY header and the ClientHello that choose its route.

use std::sync::Arc;

use pagepass::internal::Buffer;
use pagepass_http::preamble::{hello, proxy};
use rustix::io::Errno;

use super::End;
use super::client::Client;
use super::ending::{Ending, Reason};
use super::plan::{Frontend, Route};

/// Read at a time: a whole ClientHello, and little of the payload behind it.
const READ: usize = 16 << 10;

pub struct Greeting {
    frontend: Arc<Frontend>,
    needs_proxy: bool,
}

impl Greeting {
    pub fn new(frontend: Arc<Frontend>) -> Self {
        Self { needs_proxy: frontend.expects_proxy(), frontend }
    }

    /// Reads until the route is known, or the client has sent no more. The parsers' own limits
    /// bound what is kept.
    pub fn advance(&mut self, client: &mut Client) -> Result<Option<Arc<Route>>, Ending> {
        if self.needs_proxy && !self.frontend.trusts(client.address) {
            return Err(Ending::relay(Reason::UntrustedProxy));
        }
        loop {
            if let Some(route) = self.parse(client).map_err(Ending::relay)? {
                return Ok(Some(route));
            }
            if !client.socket.readable {
                return Ok(None);
            }
            let mut buffer = Buffer::take();
            match rustix::io::read(&client.socket, &mut buffer[..READ]) {
                Ok(0) => return Err(Ending::of(End::Client, client.socket.error)),
                Ok(len) => client.early.extend_from_slice(&buffer[..len]),
                Err(Errno::AGAIN) => client.socket.readable = false,
                Err(errno) => return Err(Ending::of(End::Client, Some(errno))),
            }
        }
    }

    fn parse(&mut self, client: &mut Client) -> Result<Option<Arc<Route>>, Reason> {
        if self.needs_proxy {
            let header = proxy::parse(&client.early).map_err(|_| Reason::BadProxyHeader)?;
            let Some(header) = header else { return Ok(None) };
            if let Some(addresses) = header.addresses {
                client.address = Some(addresses.source);
                client.destination = Some(addresses.destination);
            }
            client.early.drain(..header.len);
            self.needs_proxy = false;
        }
        if self.frontend.expects_hello() {
            client.server_name = match hello::parse(&client.early) {
                Ok(None) => return Ok(None),
                Ok(Some(hello)) => hello.server_name.map(Into::into),
                Err(hello::Error::NotTls) => None,
                Err(_) => return Err(Reason::BadClientHello),
            };
        }
        let route = self.frontend.route(client.server_name.as_deref()).ok_or(Reason::NoRoute)?;
        Ok(Some(Arc::clone(route)))
    }
}
