//! From a request to a response, for every version of HTTP.
//!
//! The same code runs on the loops and off them. Where it would have to wait, it gives up with
//! [`WouldBlock`] before changing anything, and is run again from the start on a lane that may.

mod archive;
mod compress;
mod file;
mod listing;
mod sibling;

use std::net::IpAddr;
use std::sync::Arc;

use pagepass_http::{Known, Method, Request, Status, mime, path};

use super::admission::budget::Permit;
use super::admission::{Presence, logins};
use super::files::{Cold, Files, Node};
use super::halt::{Halt, Lane, WouldBlock};
use super::response::Response;
use super::settings::Settings;
use super::site::Site;
use super::upload::{self, Upload};
use crate::net::Network;

/// What is known of the other end, and what its request has been granted on earlier lanes.
pub struct Requester {
    /// Behind any trusted proxies.
    pub client: Option<IpAddr>,
    secure: bool,
    /// Once the request has left its loop.
    pub presence: Option<Arc<Presence>>,
    pub permit: Option<Permit>,
    /// The file that it was put off for.
    pub cold: Option<Box<Cold>>,
    /// Once its secret has been checked.
    is_admitted: Option<bool>,
    failed_attempts: u8,
}

impl Requester {
    pub fn new(client: Option<IpAddr>, secure: bool) -> Self {
        Self {
            client,
            secure,
            presence: None,
            permit: None,
            cold: None,
            is_admitted: None,
            failed_attempts: 0,
        }
    }
}

/// Room for paths, reused so that a hot request allocates nothing.
#[derive(Default)]
pub struct Scratch {
    path: Vec<u8>,
    candidate: Vec<u8>,
}

/// One request to one site.
struct Exchange<'a> {
    request: &'a Request<'a>,
    requester: &'a mut Requester,
    settings: &'a Settings,
    site: &'a Arc<Site>,
    /// Decoded.
    path: &'a [u8],
    /// The path of the file being tried: `path`, or an index or page that stands in for it.
    candidate: &'a mut Vec<u8>,
    files: Files<'a>,
    response: &'a mut Response,
}

/// Fills in `response`, or returns the upload that takes the request's body and answers after it.
pub fn answer<'a>(
    request: &'a Request<'a>,
    requester: &'a mut Requester,
    settings: &'a Settings,
    files: Files<'a>,
    scratch: &'a mut Scratch,
    response: &'a mut Response,
) -> Result<Option<Box<Upload>>, WouldBlock> {
    response.reset();
    let Scratch { path, candidate } = scratch;
    let Some(site) = route(request, requester, settings, path, response) else { return Ok(None) };
    let mut exchange =
        Exchange { request, requester, settings, site, path, candidate, files, response };
    match exchange.handle() {
        Ok(Some(upload)) => return Ok(Some(upload)),
        Ok(None) => {}
        Err(Halt::WouldBlock(lane)) => return Err(WouldBlock(lane)),
        Err(Halt::Refuse(status, why)) => exchange.refuse(status, why)?,
    }
    // A file's own fields have had the rules applied already.
    if !matches!(
        exchange.response.status,
        Status::OK | Status::PARTIAL_CONTENT | Status::NOT_MODIFIED
    ) {
        site.headers.push_matching(
            exchange.path,
            exchange.response.status,
            &mut exchange.response.extra,
        );
    }
    Ok(None)
}

/// Decodes the path and finds its site, or answers a request that is for no site.
fn route<'a>(
    request: &Request<'_>,
    requester: &Requester,
    settings: &'a Settings,
    path: &mut Vec<u8>,
    response: &mut Response,
) -> Option<&'a Arc<Site>> {
    if request.method == Method::Unknown || request.method_name == "CONNECT" {
        response.explain(Status::NOT_IMPLEMENTED, "the method is not one that a file server has");
    } else if request.target == b"*" {
        response.status = Status::NO_CONTENT;
        response.field("Allow", allowed(settings.sites.iter().any(|site| site.upload.is_some())));
    } else if let Err(bad) = path::decode(request.path(), path) {
        response.explain(Status::BAD_REQUEST, bad.why());
    } else if settings.health.as_ref() == Some(path) {
        response.field("Cache-Control", "no-store");
        response.content("text/plain; charset=utf-8", &b"healthy\n"[..]);
    } else if let Some(https) = settings.https.as_ref().filter(|_| !requester.secure)
        && https.answer_plain(request, response)
    {
        return None;
    } else if let Some(site) = settings.sites.choose(request.host(), path) {
        return Some(site);
    } else {
        response.explain(Status::NOT_FOUND, "no site is served at this host and path");
    }
    None
}

fn allowed(writable: bool) -> &'static str {
    if writable { "GET, HEAD, OPTIONS, PUT, DELETE" } else { "GET, HEAD, OPTIONS" }
}

impl Exchange<'_> {
    fn handle(&mut self) -> Result<Option<Box<Upload>>, Halt> {
        let (request, site) = (self.request, self.site);
        let listed = |networks| {
            self.requester.client.is_some_and(|client| Network::any_holds(networks, client))
        };
        if listed(&site.deny) || !(site.allow.is_empty() || listed(&site.allow)) {
            return Err(Halt::Refuse(Status::FORBIDDEN, "this address is not allowed"));
        }
        let writes = matches!(request.method, Method::Put | Method::Delete);
        if request.method == Method::Options {
            // Before the password, since a browser's preflight never carries one.
            self.response.status = Status::NO_CONTENT;
            self.response.field("Allow", allowed(site.upload.is_some()));
            return Ok(None);
        }
        if self.redirect_by_rule() {
            return Ok(None);
        }
        if request.method == Method::Unsupported || (writes && site.upload.is_none()) {
            self.response.field("Allow", allowed(site.upload.is_some()));
            return Err(Halt::Refuse(Status::METHOD_NOT_ALLOWED, ""));
        }
        if writes || site.private {
            self.authorize()?;
        }
        let inside = site.inside(self.path);
        let hidden = inside.split(|&byte| byte == b'/').any(|name| site.hides(name));
        match request.method {
            _ if hidden && writes => {
                return Err(Halt::Refuse(Status::FORBIDDEN, "the name is hidden"));
            }
            _ if hidden => return Err(Halt::Refuse(Status::NOT_FOUND, "")),
            Method::Put => {
                self.files.need(Lane::Disk)?;
                return upload::put(request, site, self.path, self.response);
            }
            Method::Delete => {
                self.files.need(Lane::Disk)?;
                upload::delete(request, site, self.path, self.response)?;
            }
            _ => self.read()?,
        }
        Ok(None)
    }

    fn authorize(&mut self) -> Result<(), Halt> {
        let offered = self.request.value(Known::Authorization).filter(|value| !value.is_empty());
        if let (Some(credentials), Some(offered), None) =
            (&self.site.credentials, offered, self.requester.is_admitted)
        {
            let has_turn = matches!(self.files, Files::Blocking(Lane::Login));
            let verdict = (has_turn || logins::is_open_to(self.requester.client))
                .then(|| credentials.admit(offered, has_turn));
            self.requester.is_admitted =
                Some(verdict.flatten().ok_or(Halt::WouldBlock(Lane::Login))?);
            if self.requester.is_admitted == Some(false) {
                logins::count_wrong_guess(self.requester.client);
            }
        }
        if self.requester.is_admitted == Some(true) {
            return Ok(());
        }
        self.response.field("WWW-Authenticate", "Basic realm=\"pagepass\", charset=\"UTF-8\"");
        self.response.field("WWW-Authenticate", "Bearer realm=\"pagepass\"");
        Err(Halt::Refuse(Status::UNAUTHORIZED, "send the token, or a user name and password"))
    }

    fn redirect_by_rule(&mut self) -> bool {
        let mut rules = self.site.redirects.iter();
        let found = rules
            .find_map(|rule| Some((rule.status, rule.location(self.path, self.request.query())?)));
        found.map(|(status, location)| self.redirect(status, &location)).is_some()
    }

    fn redirect(&mut self, status: Status, location: &[u8]) {
        self.response.field("Location", location);
        self.response.explain(status, "");
    }

    /// GET and HEAD.
    fn read(&mut self) -> Result<(), Halt> {
        let (site, is_directory) = (self.site, self.path.ends_with(b"/"));
        if is_directory {
            for index in &site.index {
                match self.find(self.path, index)? {
                    Node::File(document) => return self.send(&document),
                    Node::Absent(Status::NOT_FOUND) | Node::Directory => {}
                    Node::Absent(status) => return Err(Halt::Refuse(status, "")),
                }
            }
        }
        // `None` for a directory.
        let absent = match self.find(self.path, "")? {
            Node::File(document) => return self.send(&document),
            Node::Directory => None,
            Node::Absent(status) => Some(status),
        };
        // Site generators write `page.html` beside a `page/` that holds its children.
        if site.clean_urls
            && !is_directory
            && self.path != site.prefix()
            && let Node::File(document) = self.find(self.path, ".html")?
        {
            return self.send(&document);
        }
        match absent {
            None if !is_directory => {
                let mut location = Vec::new();
                path::encode(self.path, &mut location);
                location.push(b'/');
                path::tidy(self.request.query(), &mut location);
                self.redirect(Status::MOVED_PERMANENTLY, &location);
                Ok(())
            }
            None if site.listing && site.spa.is_none() => self.list(),
            None | Some(Status::NOT_FOUND) => self.fall_back(),
            Some(status) => Err(Halt::Refuse(status, "")),
        }
    }

    /// A single-page app gets its page for its own routes. A missing script or image must stay a
    /// 404, or HTML would be cached under its name.
    fn fall_back(&mut self) -> Result<(), Halt> {
        let is_asset = mime::of(self.path) != mime::UNKNOWN;
        let wants_page =
            self.request.list(Known::Accept).any(|kind| kind.starts_with(b"text/html"));
        if is_asset && self.site.spa.is_some() {
            self.response.field("Vary", "Accept");
        }
        let page = self.site.spa.as_ref().filter(|_| wants_page || !is_asset);
        match page.map(|page| self.find(page, "")).transpose()? {
            Some(Node::File(document)) => self.send(&document),
            _ => Err(Halt::Refuse(Status::NOT_FOUND, "")),
        }
    }

    fn find(&mut self, path: &[u8], suffix: &str) -> Result<Node, WouldBlock> {
        self.candidate.clear();
        self.candidate.extend_from_slice(path);
        self.candidate.extend_from_slice(suffix.as_bytes());
        self.files.find(self.site, self.candidate, &mut self.requester.cold)
    }

    fn refuse(&mut self, status: Status, why: &str) -> Result<(), WouldBlock> {
        if status == Status::SERVICE_UNAVAILABLE {
            self.response.field("Retry-After", "1");
        }
        let page = self.site.error_pages.iter().find(|(with, _)| *with == status);
        if let Some(Node::File(document)) = page.map(|(_, page)| self.find(page, "")).transpose()? {
            match self.set_body(&document.plain, 0..document.plain.size()) {
                Ok(()) => {
                    self.response.status = status;
                    document.push_description(&mut self.response.extra);
                    return Ok(());
                }
                Err(Halt::WouldBlock(lane)) => return Err(WouldBlock(lane)),
                Err(Halt::Refuse(..)) => {}
            }
        }
        self.response.explain(status, why);
        Ok(())
    }
}
