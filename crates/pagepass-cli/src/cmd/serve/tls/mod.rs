//! HTTPS: which certificates the server has, and how they change while it runs.

mod acme;
mod certificates;
mod plan;
mod redirect;

use std::io;
use std::sync::mpsc::Sender;

use pagepass_tls::{
    ACME_PROTOCOL, Client, ClientAuthorities, Identity, Offload, Server, Session, Version,
    kernel_support,
};

use self::acme::{Authority, Challenges};
use self::certificates::CertificateSources;
pub use self::plan::Plan;
use crate::base::failure::{Failure, say};

/// ALPN names, best first.
const PROTOCOLS: &[&[u8]] = &[b"h2", b"http/1.1", b"http/1.0", ACME_PROTOCOL];

/// What the workers need.
pub struct Https {
    server: Server,
    offload: Offload,
    /// Where plain requests are sent, if they are.
    redirect_port: Option<u16>,
    challenges: Option<Challenges>,
    sources: CertificateSources,
}

impl Https {
    /// The certificates in use now.
    pub fn identities(&self) -> Vec<Identity> {
        self.sources.all()
    }

    pub fn accept(&self) -> io::Result<Session> {
        let mut session = self.server.accept()?;
        session.offload(self.offload);
        Ok(session)
    }
}

/// What outlasts a reload.
pub struct TlsState {
    sources: CertificateSources,
    /// It holds the keys of the session tickets, which stand for the checks that they passed.
    server: Option<(Server, (Version, Option<ClientAuthorities>))>,
    self_signed: Option<(Identity, Vec<String>)>,
    acme: Option<Acme>,
}

struct Acme {
    authority: Authority,
    trust: Client,
    challenges: Challenges,
    /// Once its thread runs.
    names: Option<Sender<Vec<String>>>,
}

impl TlsState {
    /// Does what a confined process could not. It starts no thread.
    pub fn new(plan: Option<&Plan>) -> Result<Self, Failure> {
        if plan.is_some_and(|plan| plan.in_kernel) {
            match kernel_support() {
                Ok(support) if support.key_updates => say("kernel TLS is on"),
                Ok(_) => say("kernel TLS is on; this kernel cannot change a connection's key"),
                Err(why) => say(format_args!("kernel TLS is off, so files are copied: {why}")),
            }
        }
        let (sources, mut acme) = (CertificateSources::default(), None);
        if let Some((authority, _)) = plan.and_then(|plan| plan.acme.clone()) {
            let challenges = Challenges::new(authority.challenge, sources.certificates.clone());
            acme = Some(Acme { trust: authority.trust()?, authority, challenges, names: None });
        }
        Ok(Self { sources, server: None, self_signed: None, acme })
    }

    /// Puts a plan into effect, at the start or in a reload; if that fails, the old one stays.
    /// `bound_port` is that of the first HTTPS listener.
    pub fn apply(
        &mut self,
        plan: Option<Plan>,
        bound_port: Option<u16>,
    ) -> Result<Option<Https>, Failure> {
        let wanted =
            plan.as_ref().and_then(|plan| plan.acme.as_ref()).map(|(authority, _)| authority);
        if wanted != self.acme.as_ref().map(|acme| &acme.authority) {
            let message = "of the acme settings, only the list of names can change in a reload";
            return Err(Failure::new(message).remedy("restart"));
        }
        let Some(plan) = plan else { return Ok(None) };
        let server = self.server((plan.oldest, plan.clients))?;
        let self_signed = plan.self_signed.map(|names| self.self_signed(names)).transpose()?;
        if let (Some(acme), Some((_, names))) = (&mut self.acme, plan.acme) {
            acme.ask_for(names, &self.sources)?;
        }
        self.sources.set_own(plan.files, self_signed);
        Ok(Some(Https {
            server,
            sources: self.sources.clone(),
            offload: if plan.in_kernel { Offload::Send } else { Offload::None },
            redirect_port: plan.redirects.then(|| plan.public_port.or(bound_port).unwrap_or(443)),
            challenges: self.acme.as_ref().map(|acme| acme.challenges.clone()),
        }))
    }

    fn server(&mut self, checks: (Version, Option<ClientAuthorities>)) -> Result<Server, Failure> {
        if let Some((server, _)) = self.server.as_ref().filter(|(_, was)| *was == checks) {
            return Ok(server.clone());
        }
        let server = Server::asking(
            self.sources.certificates.clone(),
            PROTOCOLS,
            checks.0,
            checks.1.as_ref(),
        );
        Ok(self.server.insert((server.map_err(Failure::new)?, checks)).0.clone())
    }

    /// The same one for as long as the names are, so that a browser's exception holds.
    fn self_signed(&mut self, names: Vec<String>) -> Result<Identity, Failure> {
        if let Some((identity, _)) = self.self_signed.as_ref().filter(|(_, were)| *were == names) {
            return Ok(identity.clone());
        }
        let identity = Identity::self_signed(&names).map_err(Failure::new)?;
        let fingerprint = identity.fingerprint().map(|byte| format!("{byte:02X}")).join(":");
        say(format_args!("the self-signed certificate has the SHA-256 {fingerprint}"));
        Ok(self.self_signed.insert((identity, names)).0.clone())
    }
}

impl Acme {
    fn ask_for(&mut self, names: Vec<String>, sources: &CertificateSources) -> Result<(), Failure> {
        if let Some(thread) = &self.names {
            return thread
                .send(names)
                .map_err(|_| Failure::new("ACME has stopped").remedy("restart"));
        }
        let (authority, trust) = (self.authority.clone(), self.trust.clone());
        self.names =
            Some(acme::start(authority, trust, names, self.challenges.clone(), sources.clone())?);
        Ok(())
    }
}
