//! A directory as a page, as JSON, or as an archive.

mod order;
mod page;
mod selection;
mod text;

use pagepass_http::{Known, Status, path};
use rustix::io::Errno;

use self::page::State;
use self::text::Text;
use super::Exchange;
use super::archive::{Archive, Format};
use super::file::push_disposition;
use super::requester::Proof;
use crate::cmd::serve::body::Body;
use crate::cmd::serve::files::directory::{self, Entries, Entry, Walk};
use crate::cmd::serve::files::{Node, status_of, with_descriptors};
use crate::cmd::serve::halt::{Halt, Lane};
use crate::cmd::serve::root::Patience;
use crate::net::link::{self, Right};

/// A listing of up to this many entries is about as large as one part of any body, and needs no permit.
const FREE_ENTRIES: usize = 1000;
const HTML: &str = "text/html; charset=utf-8";

impl Exchange<'_> {
    /// Lists a folder whether or not it has an index, for those who must see what it holds: its
    /// writers, and the holder of a link to it. False for other requests.
    pub(super) fn list_despite_index(&mut self) -> Result<bool, Halt> {
        let site = self.site;
        let is_shared = self.requester.visitor.link.is_some();
        let may_apply = is_shared || site.upload.is_some();
        if !may_apply || !self.path.ends_with(b"/") || !site.listing || site.spa.is_some() {
            return Ok(false);
        }
        if !is_shared && self.asks_for("list") {
            self.authorize(Right::Write, self.path)?;
        } else if !is_shared {
            // A web site that is deployed by PUT looks the same to those who deploy it.
            if site.trusts_uploads {
                return Ok(false);
            }
            self.response.field("Vary", "Cookie");
            if self.requester.proof != Proof::Session || !self.may(Right::Write) {
                return Ok(false);
            }
        }
        match self.find(self.path, "")? {
            Node::Directory => self.list().map(|()| true),
            _ => Ok(false),
        }
    }

    pub(super) fn list(&mut self) -> Result<(), Halt> {
        self.identify()?;
        match Format::ALL.into_iter().find(|format| self.asks_for(format.name())) {
            Some(format) => self.send_archive(format)?,
            None => self.send_entries()?,
        }
        self.finish_listing();
        Ok(())
    }

    /// The page that a link for uploads leads to. It tells nothing of what is there.
    pub(super) fn offer_upload(&mut self) {
        let state = State { is_drop_box: true, ..self.state() };
        self.set_page(&state, Entries::default());
        self.finish_listing();
    }

    fn finish_listing(&mut self) {
        let is_personal = self.requester.proof != Proof::None || self.site.has_rules_by_path();
        self.response
            .field("Cache-Control", if is_personal { "private, no-cache" } else { "no-cache" });
        self.site.headers.push_matching(self.path, Status::OK, &mut self.response.extra);
    }

    fn send_archive(&mut self, format: Format) -> Result<(), Halt> {
        self.requester.permit.as_ref().ok_or(Halt::WouldBlock(Lane::Budget))?;
        let (query, mut chosen) = (self.request.query(), None);
        if selection::is_asked_for(query) {
            selection::apply(query, chosen.insert(self.entries()?))?;
        }
        let visitor = Some(self.requester.visitor.clone());
        let walk = Walk::new(self.site, self.path, visitor, chosen).map_err(refusal)?;
        let permit = self.requester.permit.take().expect("it was there above");
        let archive = Archive::new(format, self.site, (self.path, walk), self.tail(), permit);
        self.response.field("Content-Type", format.content_type());
        let name = [&archive.name[..], format.name().as_bytes()].join(&b'.');
        push_disposition(&mut self.response.extra, &name);
        self.response.body = Body::Stream(Box::new(archive));
        Ok(())
    }

    fn send_entries(&mut self) -> Result<(), Halt> {
        let mut entries = self.entries()?;
        self.requester.permit.iter_mut().for_each(|permit| permit.resize(entries.bytes()));
        let first_choice = self.request.list(Known::Accept).next().unwrap_or_default();
        if self.asks_for("json") || first_choice.starts_with(b"application/json") {
            entries.sort_by(order::by_bytes);
            self.set_text("application/json", Text::json(self.path, entries, self.link_query()));
        } else {
            entries.sort_by(order::natural);
            let state = State { version: selection::version(&entries), ..self.state() };
            self.set_page(&state, entries);
        }
        self.response.field("Vary", "Accept");
        Ok(())
    }

    fn set_page(&mut self, state: &State, entries: Entries) {
        self.response.field("Content-Security-Policy", page::policy(state));
        let scope = self.requester.visitor.link.as_ref().map_or(1, |link| link.scope.len());
        let head = page::head(self.path, scope, state, entries.len());
        self.set_text(HTML, Text::page(head, entries, state.query.clone()));
    }

    fn set_text(&mut self, content_type: &str, mut text: Text) {
        text.permit = self.requester.permit.take();
        if text.permit.is_none() {
            return self.response.content(content_type, text.part(usize::MAX).0);
        }
        self.response.field("Content-Type", content_type);
        self.response.body = Body::Stream(Box::new(text));
    }

    fn state(&self) -> State {
        let (site, visitor) = (self.site, &self.requester.visitor);
        let user = visitor.name.as_deref().filter(|_| visitor.link.is_none()).map(String::from);
        State {
            query: self.link_query(),
            has_accounts: site.credentials.is_some() && visitor.link.is_none(),
            has_session: self.requester.proof == Proof::Session,
            may_write: self.may(Right::Write),
            may_share: site.link_keys.is_some() && user.is_some(),
            max_upload: site.upload.filter(|_| visitor.link.is_none() || self.may(Right::Write)),
            user,
            ..State::default()
        }
    }

    /// What carries the request's link on to the next, with its `?`. It is safe in HTML.
    fn link_query(&self) -> String {
        let Some(value) = self.link().filter(|_| self.requester.visitor.link.is_some()) else {
            return String::new();
        };
        let mut query = format!("?{}=", link::PARAMETER).into_bytes();
        path::encode_segment(&value, &mut query);
        String::from_utf8_lossy(&query).into()
    }

    /// With the sites that are mounted here among them.
    fn entries(&self) -> Result<Entries, Halt> {
        self.files.need(Lane::Compute)?;
        let (site, visitor) = (self.site, &self.requester.visitor);
        let root = with_descriptors(|| site.root.open(Patience::Wait)).map_err(refusal)?;
        let has_permit = self.requester.permit.is_some();
        let most = if has_permit { directory::MOST_ENTRIES } else { FREE_ENTRIES };
        let mut entries = match Entries::read(&root, site, self.path, Some(visitor), most) {
            Err(Errno::TOOBIG) if !has_permit => return Err(Halt::WouldBlock(Lane::Budget)),
            entries => entries.map_err(refusal)?,
        };
        // A link holds for one site.
        let shown = |prefix: &&Vec<u8>| {
            visitor.link.is_none() && site.permits(visitor, Right::Read, prefix)
        };
        let mounts = site.nested.iter().filter(shown).filter_map(|it| it.strip_prefix(self.path));
        for name in mounts.filter(|name| !name.contains(&b'/') && !site.hides(name)) {
            entries.push(name, Entry::default());
        }
        Ok(entries)
    }

    fn asks_for(&self, name: &str) -> bool {
        path::parameter(self.request.query(), name).is_some()
    }
}

fn refusal(errno: Errno) -> Halt {
    match errno {
        Errno::TOOBIG => {
            Halt::Refuse(Status::FORBIDDEN, "the directory has over 1,000,000 entries")
        }
        errno => Halt::Refuse(status_of(errno), ""),
    }
}
