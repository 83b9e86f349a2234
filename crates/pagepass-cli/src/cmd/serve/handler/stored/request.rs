//! What a request tells the store: which object it means, who asks, and what it would take.

use pagepass_http::caching::{Credentials, Directives, is_among};
use pagepass_http::{Field, Known, field};

use crate::cmd::serve::clients::is_trusted;
use crate::cmd::serve::handler::{Decided, Exchange};
use crate::cmd::serve::site::StoreRules;
use crate::cmd::serve::store::Store;

/// Fields other than `Authorization` by which origins are known to tell their users apart.
const CREDENTIALS: [&str; 9] = [
    "cookie",
    "client-cert",
    "x-api-key",
    "api-key",
    "x-auth-token",
    "private-token",
    "job-token",
    "x-jfrog-art-api",
    "x-nuget-apikey",
];
/// Fields that make a GET something else.
const NO_READ: [&str; 4] =
    ["upgrade", "x-http-method-override", "x-http-method", "x-method-override"];

impl Exchange<'_> {
    /// Writes the object's name to `candidate`. `None` if the store must stay out of it.
    pub(super) fn read_request(&mut self, rules: &StoreRules) -> Option<(Directives, Credentials)> {
        let (request, requester, name) = (self.request, &*self.requester, &mut *self.candidate);
        Store::begin_name(&self.site.name, request.target, name);
        name.extend_from_slice(if requester.secure { b"https://" } else { b"http://" });
        name.extend(request.authority.iter().map(u8::to_ascii_lowercase));
        if is_trusted(&self.settings.trusted, requester.peer) {
            push_forwarded(request.fields, name);
        }

        let decided = requester.decided.as_deref();
        let is_vouched =
            matches!(decided, Some(Decided::Permitted { fields, .. }) if !fields.is_empty());
        let is_named = rules.names_user && requester.facts.user.is_some();
        let mut credentials = match request.has(Known::Authorization) && !self.site.guards_reads() {
            _ if is_vouched || is_named || requester.certificate.is_some() => Credentials::Other,
            true => Credentials::Authorization,
            false => Credentials::None,
        };
        let (mut asked, mut has_control, mut has_pragma) = (Directives::default(), false, false);
        for line in request.fields {
            let is = |names: &[&str]| is_among(line.name.as_bytes(), names);
            if is(&["cache-control"]) {
                asked.add(line.value);
                has_control = true;
            } else if is(&CREDENTIALS) {
                credentials = Credentials::Other;
            }
            has_pragma |= is(&["pragma"]) && line.value.eq_ignore_ascii_case(b"no-cache");
            // No upstream is told of a wish for HTTP/2.
            asked.no_store |= is(&NO_READ) && line.value != b"h2c";
        }
        asked.no_cache |= has_pragma && !has_control;
        let has_body = request.has(Known::TransferEncoding)
            || request.values(Known::ContentLength).any(|len| field::number(len) != Some(0));
        (!asked.no_store && !has_body).then_some((asked, credentials))
    }
}

/// Appends what a trusted proxy tells the upstream, but for the client's address. It is hashed, since
/// it may hold a token.
fn push_forwarded(fields: &[Field<'_>], name: &mut Vec<u8>) {
    let mut told = Vec::new();
    for line in fields {
        let own = line.name.as_bytes();
        if is_among(own, &["forwarded"]) {
            let pairs = line.value.split(|byte| b",;".contains(byte)).map(<[u8]>::trim_ascii);
            let kept =
                pairs.filter(|it| field::after("for=", it).or(field::after("by=", it)).is_none());
            kept.for_each(|pair| field::push(&mut told, "forwarded", pair));
        } else if field::after("x-forwarded-", own).is_some_and(|rest| !is_among(rest, &["for"]))
            || is_among(own, &["x-original-url", "x-rewrite-url"])
        {
            field::push_bytes(&mut told, &own.to_ascii_lowercase(), line.value);
        }
    }
    if !told.is_empty() {
        name.push(b' ');
        name.extend_from_slice(blake3::hash(&told).to_hex().as_bytes());
    }
}
