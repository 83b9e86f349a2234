//! From a request to a response, for every version of HTTP.
//!
//! The same code runs on the loops and off them. Where it would have to wait, it gives up with
//! [`WouldBlock`] before changing anything, and is run again from the start on a lane that may.

mod accel;
mod access;
mod account;
mod archive;
mod change;
mod compress;
mod file;
mod forward;
mod listing;
mod live;
mod requester;
mod sibling;
mod stored;
mod target;

use std::sync::Arc;

use pagepass_http::{Known, Method, Request, Status, mime, path};

use self::change::Change;
pub use self::forward::Forward;
pub use self::requester::{Decided, Requester};
use super::files::{Files, Node};
use super::halt::{Halt, Lane, WouldBlock};
use super::options::FixedReply;
use super::response::Response;
use super::root::Patience;
use super::settings::Settings;
use super::site::Site;
use super::upload::Upload;
use crate::base::failure::Failure;
use crate::daemon::log::errors;
use crate::net::link::Right;

const UNKNOWN_METHOD: &str = "the method is not one that a file server has";

/// Who takes over a request that the handler does not answer itself.
pub enum Handoff {
    /// It takes the request's body, and answers after it.
    Upload(Box<Upload>),
    Forward(Box<Forward>),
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

/// Fills in `response`, or hands the request on.
pub fn answer<'a>(
    request: &'a Request<'a>,
    requester: &'a mut Requester,
    settings: &'a Settings,
    files: Files<'a>,
    scratch: &'a mut Scratch,
    response: &'a mut Response,
) -> Result<Option<Handoff>, WouldBlock> {
    response.reset();
    let Scratch { path, candidate } = scratch;
    let Some(site) = route(request, requester, settings, &files, path, response)? else {
        return Ok(None);
    };
    requester.facts.site = site.slot;
    let mut exchange =
        Exchange { request, requester, settings, site, path, candidate, files, response };
    match exchange.handle() {
        Ok(Some(handoff)) => return Ok(Some(handoff)),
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
    files: &Files<'_>,
    path: &mut Vec<u8>,
    response: &mut Response,
) -> Result<Option<&'a Arc<Site>>, WouldBlock> {
    let is_unknown = is_unknown(request) && settings.sites.origins().next().is_none();
    if is_unknown || request.method_name == "CONNECT" {
        response.explain(Status::NOT_IMPLEMENTED, UNKNOWN_METHOD);
    } else if request.target == b"*" {
        response.status = Status::NO_CONTENT;
        response.field("Allow", allowed(settings.sites.iter().any(|site| site.upload.is_some())));
    } else if let Err(bad) = path::decode(request.path(), path) {
        response.explain(Status::BAD_REQUEST, bad.why());
    } else if settings.health.as_ref() == Some(path) {
        report_health(settings, files, response)?;
    } else if let Some(https) = settings.https.as_ref().filter(|_| !requester.secure)
        && https.answer_plain(request, response)
    {
        return Ok(None);
    } else if let Some(site) = settings.sites.choose(request.host(), path) {
        return Ok(Some(site));
    } else {
        response.explain(Status::NOT_FOUND, "no site is served at this host and path");
    }
    Ok(None)
}

/// Upstreams do not count: if they did, one application's outage would take every server away.
fn report_health(
    settings: &Settings,
    files: &Files<'_>,
    response: &mut Response,
) -> Result<(), WouldBlock> {
    response.field("Cache-Control", "no-store");
    for root in settings.sites.with_roots().map(|site| &site.root) {
        let Err(errno) = root.open(files.patience()) else { continue };
        if files.patience() != Patience::Wait {
            return Err(WouldBlock(Lane::Disk));
        }
        let failure = Failure::cannot(format_args!("open the root {}", root.path.display()), errno);
        errors::report("file", failure, |_| {});
        response.explain(Status::SERVICE_UNAVAILABLE, "a root is gone");
        return Ok(());
    }
    response.content("text/plain; charset=utf-8", &b"healthy\n"[..]);
    Ok(())
}

fn is_unknown(request: &Request<'_>) -> bool {
    request.method == Method::Unknown && Change::of(request).is_none()
}

fn allowed(writable: bool) -> &'static str {
    if writable { "GET, HEAD, OPTIONS, PUT, DELETE, MKCOL, MOVE" } else { "GET, HEAD, OPTIONS" }
}

impl Exchange<'_> {
    fn handle(&mut self) -> Result<Option<Handoff>, Halt> {
        let site = self.site;
        match self.requester.decided.as_deref() {
            Some(&Decided::Refused(status, why)) => return Err(Halt::Refuse(status, why)),
            Some(Decided::Send { target, fields }) => {
                return self.send_chosen(&target.clone(), &fields.clone()).map(|()| None);
            }
            _ => self.admit()?,
        }
        if let Some(reply) = site.replies.iter().rfind(|reply| reply.is_for(self.path)) {
            return self.reply(reply).map(|()| None);
        }
        let Some(proxy) = &site.proxy else { return self.handle_with_files() };
        if self.purge(proxy)? || self.redirect_by_rule() {
            return Ok(None);
        }
        self.authorize_any_reading()?;
        if let Some(question) = self.ask_if_due()? {
            return Ok(Some(question));
        }
        let reads = matches!(self.request.method, Method::Get | Method::Head);
        let tries_files = site.serves_files && reads && !self.is_hidden();
        if tries_files && (self.send_live()? || self.send_if_there()?.is_ok()) {
            return Ok(None);
        }
        self.consult_store(proxy)
    }

    /// The question for `forward-auth`, if one is due.
    fn ask_if_due(&mut self) -> Result<Option<Handoff>, Halt> {
        self.site.auth.as_ref().map_or(Ok(None), |auth| self.ask_permission(auth))
    }

    fn is_hidden(&self) -> bool {
        self.site.hides_path(self.path)
    }

    fn reply(&mut self, reply: &FixedReply) -> Result<(), Halt> {
        if reply.text.is_empty() && reply.status >= Status::BAD_REQUEST {
            return Err(Halt::Refuse(reply.status, ""));
        }
        self.response.status = reply.status;
        if !reply.text.is_empty() && reply.status.has_content() {
            let text = format!("{}\n", reply.text);
            self.response.content("text/plain; charset=utf-8", text.into_bytes());
        }
        // Other statuses get the rules later.
        if reply.status == Status::OK {
            self.site.headers.push_matching(self.path, Status::OK, &mut self.response.extra);
        }
        Ok(())
    }

    fn handle_with_files(&mut self) -> Result<Option<Handoff>, Halt> {
        let (request, site) = (self.request, self.site);
        if is_unknown(request) {
            return Err(Halt::Refuse(Status::NOT_IMPLEMENTED, UNKNOWN_METHOD));
        }
        let change = Change::of(request);
        if request.method == Method::Options {
            // Before the password, since a browser's preflight never carries one.
            self.response.status = Status::NO_CONTENT;
            self.response.field("Allow", allowed(site.upload.is_some()));
            return Ok(None);
        }
        if self.manage_account()? || self.redirect_by_rule() {
            return Ok(None);
        }
        if request.method == Method::Unsupported || (change.is_some() && site.upload.is_none()) {
            self.response.field("Allow", allowed(site.upload.is_some()));
            return Err(Halt::Refuse(Status::METHOD_NOT_ALLOWED, ""));
        }
        let mut right = if change.is_some() { Right::Write } else { Right::Read };
        if site.link_keys.is_some() {
            self.recognise()?;
        }
        if let Some(link) = self.requester.visitor.link.as_ref().filter(|_| change.is_none()) {
            right = link.right;
            self.response.field("Referrer-Policy", "no-referrer");
        }
        self.authorize(right, self.path)?;
        if let Some(question) = self.ask_if_due()? {
            return Ok(Some(question));
        }
        match change {
            Some(change) => return self.change(change),
            None if self.is_hidden() || !site.serves_files => {
                return Err(Halt::Refuse(Status::NOT_FOUND, ""));
            }
            None if right == Right::Write => self.offer_upload(),
            None if self.list_despite_index()? => {}
            None if self.send_live()? => {}
            None => self.read()?,
        }
        Ok(None)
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

    /// Answers with the file that the path stands for. If there is none, the inner `Err` has the
    /// status that says so, or `None` for a directory.
    fn send_if_there(&mut self) -> Result<Result<(), Option<Status>>, Halt> {
        let (site, is_directory) = (self.site, self.path.ends_with(b"/"));
        if is_directory {
            for index in &site.index {
                match self.find(self.path, index)? {
                    Node::File(document) => return self.send(&document).map(Ok),
                    Node::Absent(Status::NOT_FOUND) | Node::Directory => {}
                    Node::Absent(status) => return Err(Halt::Refuse(status, "")),
                }
            }
        }
        let absent = match self.find(self.path, "")? {
            Node::File(document) => return self.send(&document).map(Ok),
            Node::Directory => None,
            Node::Absent(status) => Some(status),
        };
        // Site generators write `page.html` beside a `page/` that holds its children.
        if site.clean_urls
            && !is_directory
            && self.path != site.prefix()
            && let Node::File(document) = self.find(self.path, ".html")?
        {
            return self.send(&document).map(Ok);
        }
        Ok(Err(absent))
    }

    /// GET and HEAD.
    fn read(&mut self) -> Result<(), Halt> {
        let (site, is_directory) = (self.site, self.path.ends_with(b"/"));
        let Err(absent) = self.send_if_there()? else { return Ok(()) };
        if site.live.is_some() && absent == Some(Status::NOT_FOUND) {
            // The cache may not have heard yet of an upload that has just stopped arriving.
            self.files.need(Lane::Disk)?;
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
