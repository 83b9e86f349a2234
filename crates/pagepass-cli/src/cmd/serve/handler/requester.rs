//! What is known of the other end, and what its request has been granted on earlier runs.

use std::net::IpAddr;
use std::sync::Arc;

use pagepass_http::Status;
use pagepass_tls::PeerCertificate;

use crate::cmd::serve::access_log::Facts;
use crate::cmd::serve::admission::Presence;
use crate::cmd::serve::admission::budget::Permit;
use crate::cmd::serve::files::Cold;
use crate::cmd::serve::site::{Holder, Visitor};
use crate::cmd::serve::store::Landing;

#[derive(Default)]
pub struct Requester {
    /// Behind any trusted proxies.
    pub client: Option<IpAddr>,
    /// The other end of the connection.
    pub peer: Option<IpAddr>,
    pub secure: bool,
    pub certificate: Option<Arc<PeerCertificate>>,
    /// The request's id, or 0 until one is needed.
    pub id: u64,
    /// Of a PUT: its place in the order of arrival.
    pub ticket: u64,
    pub facts: Facts,
    pub decided: Option<Box<Decided>>,
    /// What came of its last errand for the store, and how many it has had.
    pub landing: Option<Box<Landing>>,
    pub(super) waits: u8,
    /// Once the request has left its loop.
    pub presence: Option<Arc<Presence>>,
    pub permit: Option<Permit>,
    /// The file that it was put off for.
    pub cold: Option<Box<Cold>>,
    pub(super) visitor: Visitor,
    pub(super) proof: Proof,
    pub(super) is_secret_checked: bool,
    /// Whose secret `Authorization` has turned out to hold.
    pub(super) holder: Option<Arc<Holder>>,
    /// Against the site's rate.
    pub(super) is_counted: bool,
    pub(super) failed_attempts: u8,
}

/// How the visitor has shown who it is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Proof {
    #[default]
    None,
    Secret,
    Session,
    Link,
}

/// What came of asking another server.
pub enum Decided {
    /// The origin `by` lets the request pass, and has these lines for the upstream.
    Permitted {
        by: u64,
        fields: Vec<u8>,
    },
    /// The upstream wants the file at `target` sent, with these lines.
    Send {
        target: Vec<u8>,
        fields: Vec<u8>,
    },
    Refused(Status, &'static str),
}

impl Requester {
    pub fn new(client: Option<IpAddr>, peer: Option<IpAddr>, secure: bool) -> Self {
        let visitor = Visitor { address: client, ..Visitor::default() };
        Self { client, peer, secure, visitor, ..Self::default() }
    }

    pub(super) fn scheme(&self) -> &'static str {
        if self.secure { "https" } else { "http" }
    }

    /// For the run that follows another server's answer.
    pub(super) fn for_later(&self) -> Self {
        let (certificate, facts) = (self.certificate.clone(), self.facts.clone());
        Self {
            certificate,
            facts,
            visitor: self.visitor.clone(),
            holder: self.holder.clone(),
            decided: None,
            landing: None,
            presence: None,
            permit: None,
            cold: None,
            ..*self
        }
    }
}
