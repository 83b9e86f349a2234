//! The requests that change a site's files: PUT, DELETE, and WebDAV's MKCOL and MOVE.

use pagepass_http::{Method, Request, Status, field, path};

use super::{Exchange, Handoff};
use crate::cmd::serve::halt::{Halt, Lane};
use crate::cmd::serve::upload;
use crate::net::link::Right;

const HIDDEN: Halt = Halt::Refuse(Status::FORBIDDEN, "the name is hidden");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Put,
    Delete,
    MakeFolder,
    Move,
}

impl Change {
    pub fn of(request: &Request<'_>) -> Option<Self> {
        match (request.method, request.method_name) {
            (Method::Put, _) => Some(Self::Put),
            (Method::Delete, _) => Some(Self::Delete),
            (Method::Unknown, "MKCOL") => Some(Self::MakeFolder),
            (Method::Unknown, "MOVE") => Some(Self::Move),
            _ => None,
        }
    }
}

impl Exchange<'_> {
    /// For a visitor who may write at the request's path.
    pub(super) fn change(&mut self, change: Change) -> Result<Option<Handoff>, Halt> {
        let (request, site) = (self.request, self.site);
        self.check_origin()?;
        let link = self.requester.visitor.link.as_deref();
        let only_adds = link.is_some_and(|link| link.is_for_folder());
        if self.is_hidden() {
            return Err(HIDDEN);
        } else if link.is_some()
            && change != Change::Put
            && !(only_adds && change == Change::MakeFolder)
        {
            return Err(Halt::Refuse(Status::FORBIDDEN, "this link only takes uploads"));
        }
        self.files.need(Lane::Disk)?;
        match change {
            Change::Put => {
                let (path, ticket) = (self.path, self.requester.ticket);
                let upload = upload::put(request, site, path, only_adds, ticket, self.response)?;
                return Ok(upload.map(Handoff::Upload));
            }
            Change::Delete => upload::delete(request, site, self.path, self.response)?,
            Change::MakeFolder => upload::make_folder(site, self.path, self.response)?,
            Change::Move => self.rename()?,
        }
        Ok(None)
    }

    fn rename(&mut self) -> Result<(), Halt> {
        let (site, to) = (self.site, self.destination()?);
        self.requester.facts.destination = Some(to.as_slice().into());
        let refuse = |why| Err(Halt::Refuse(Status::FORBIDDEN, why));
        if self.settings.sites.choose(self.request.host(), &to).is_none_or(|it| it.id != site.id) {
            return refuse("the new name is in another site");
        } else if site.hides_path(&to) {
            return Err(HIDDEN);
        } else if site.auth.is_some() {
            return refuse("forward-auth cannot be asked about all that would move");
        }
        let may_write =
            |path: &[u8]| site.permits_indirectly(&self.requester.visitor, Right::Write, path);
        let check = |from: &[u8], to: &[u8]| {
            if !(may_write(from) && may_write(to)) {
                refuse("you may not write all that would move, under both names")
            } else if site.would_expose(from, to) {
                refuse("the new name would lift a rule that keeps readers out")
            } else {
                Ok(())
            }
        };
        upload::rename(self.request, site, (self.path, &to), check, self.response)
    }

    /// The decoded path of `Destination`, which is a URL of this host, a path, or a name beside the old one.
    fn destination(&self) -> Result<Vec<u8>, Halt> {
        let bad = |why| Halt::Refuse(Status::BAD_REQUEST, why);
        let given = self.field("destination").filter(|value| !value.is_empty());
        let given = given.ok_or(bad("give the new name in a Destination header"))?;
        let (mut encoded, mut decoded) = (Vec::new(), Vec::new());
        match field::after("http://", given).or(field::after("https://", given)) {
            Some(url) => {
                let rest =
                    url.strip_prefix(self.request.authority).filter(|it| it.starts_with(b"/"));
                encoded.extend(rest.ok_or(bad("the Destination is on another host"))?);
            }
            None if given.starts_with(b"/") => encoded.extend(given),
            None => {
                let own = self.path.strip_suffix(b"/").unwrap_or(self.path);
                path::encode(&own[..memchr::memrchr(b'/', own).unwrap_or(0)], &mut encoded);
                encoded.extend(b"/".iter().chain(given));
            }
        }
        if encoded.iter().any(|byte| b"?#".contains(byte)) {
            return Err(bad("write a ? or # in the Destination as %3F or %23"));
        }
        path::decode(&encoded, &mut decoded).map_err(|fault| bad(fault.why()))?;
        Ok(decoded)
    }
}
