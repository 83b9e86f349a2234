//! `X-Accel-Redirect`: sending the file that an upstream has chosen.

use pagepass_http::{Method, Request, Status, field, path};

use super::Exchange;
use crate::cmd::serve::files::{Files, Node};
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::options::mount::is_within;
use crate::daemon::log::errors;

/// They describe the upstream's own body, and not the file.
const OF_THE_BODY: [&str; 6] =
    ["accept-ranges", "content-encoding", "content-range", "date", "etag", "last-modified"];

impl Exchange<'_> {
    /// Answers with the file at `target`, as a GET of it would be, but with the upstream's `fields`.
    pub(super) fn send_chosen(&mut self, target: &[u8], fields: &[u8]) -> Result<(), Halt> {
        let (outer, mut path) = (self.request, Vec::new());
        let encoded = target.split(|&byte| byte == b'?').next().unwrap_or_default();
        let is_path = path::decode(encoded, &mut path).is_ok();
        let folders = self.site.internal.iter().filter(|it| is_within(&path, it.prefix()));
        let Some(site) = folders.filter(|_| is_path).max_by_key(|site| site.prefix().len()) else {
            let message = format!(
                "site {}: X-Accel-Redirect leads outside the paths of accel-redirect",
                self.site.name
            );
            errors::report("upstream", message, |line| _ = line.text("target", target));
            return Err(Halt::Refuse(Status::BAD_GATEWAY, ""));
        };
        let hidden = site.hides_path(&path);
        let method = if outer.method == Method::Head { "HEAD" } else { "GET" };
        let request = &Request::new(method, b"/", outer.authority, outer.version, outer.fields);
        let mut inner = Exchange {
            request,
            requester: self.requester,
            settings: self.settings,
            site,
            path: &path,
            candidate: self.candidate,
            files: match &mut self.files {
                Files::Cached(cache, now) => Files::Cached(cache, *now),
                Files::Blocking(lane) => Files::Blocking(*lane),
            },
            response: self.response,
        };
        match inner.find(&path, "")? {
            Node::File(document) if !hidden => inner.send(&document)?,
            Node::Absent(status) => return Err(Halt::Refuse(status, "")),
            _ => return Err(Halt::Refuse(Status::NOT_FOUND, "")),
        }
        self.merge(fields);
        Ok(())
    }

    fn merge(&mut self, theirs: &[u8]) {
        let response = &mut *self.response;
        let is_multipart = response.status == Status::PARTIAL_CONTENT && response.fields.is_none();
        let is_named = |name: &[u8], own: &str| name.eq_ignore_ascii_case(own.as_bytes());
        let theirs = field::lines(theirs).filter(|(name, _)| {
            let is_replaced = is_multipart && is_named(name, "content-type");
            !is_replaced && !OF_THE_BODY.iter().any(|own| is_named(name, own))
        });
        let mut merged = Vec::new();
        theirs.for_each(|(name, value)| field::push_bytes(&mut merged, name, value));
        let (rendered, given) = (response.fields.take(), merged.len());
        let ours = rendered.iter().flat_map(|fields| field::lines(&fields.text));
        for (name, value) in ours.chain(field::lines(&response.extra)) {
            if !field::lines(&merged[..given]).any(|(other, _)| other.eq_ignore_ascii_case(name)) {
                field::push_bytes(&mut merged, name, value);
            }
        }
        self.site.headers.push_matching(self.path, response.status, &mut merged);
        response.extra = merged;
    }
}
