//! TLS to backends.

use std::io;

use pagepass_tls::{Client, Session};

use super::Backend;
use crate::net::Endpoint;

#[derive(Clone)]
pub struct Tls {
    pub client: Client,
    /// What certificates must be for, if not each backend's own host.
    pub name: Option<String>,
}

impl Tls {
    pub fn connect(&self, backend: &Backend) -> io::Result<Session> {
        self.client.connect(match (&self.name, &backend.endpoint) {
            (Some(name), _) | (None, Endpoint::Tcp { host: name, .. }) => name,
            (None, Endpoint::Unix(_)) => "localhost",
        })
    }
}
