//! Turning a request into one for an upstream, or for the server that says who may pass.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use pagepass_http::{Field, Known, Method, OwnedRequest, Status, Version, field, hop, path};

use super::requester::{Decided, Requester};
use super::{Exchange, Handoff, target};
use crate::cmd::serve::clients::{is_trusted, push_address, push_request_id};
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::options::{RequestRule, Variable};
use crate::cmd::serve::origin::{self, BodyLength, Hold, Origin};
use crate::cmd::serve::site::{Auth, Proxy, Site, without_sessions};
use crate::cmd::serve::store::Errand;

/// A body up to this size is taken whole before a backend is chosen, so that a slow form does not
/// hold a worker of the application.
const GATHERED: u64 = 64 << 10;
/// A request that has passed this many proxies is going in circles.
const MOST_HOPS: usize = 16;

/// A request that is ready to be sent on.
pub struct Forward {
    pub site: Arc<Site>,
    pub origin: Arc<Origin>,
    /// Unless it `has_length`, only the protocol knows whether a body follows.
    pub request: origin::Request,
    pub has_length: bool,
    pub seldom_has_body: bool,
    /// It goes to `forward-auth`, and leaves the client's body where it is.
    pub asks_permission: bool,
    pub client: Option<IpAddr>,
    pub expects_continue: bool,
    /// Decoded, and kept only if the site has rules for responses.
    pub path: Vec<u8>,
    /// Kept only if the handler may have to see the request again.
    pub original: Option<Box<(OwnedRequest, Requester)>>,
    pub errand: Option<Errand>,
}

impl Exchange<'_> {
    pub(super) fn forward(&mut self, proxy: &Proxy) -> Result<Option<Handoff>, Halt> {
        let (request, site) = (self.request, self.site);
        let rest = target::below_prefix(request.path(), site).map_err(bad)?;
        let len = request.value(Known::ContentLength).and_then(field::number);
        let hops = hop::list(request.fields, "max-forwards").next().and_then(field::number);
        let hops = hops.filter(|_| request.method == Method::Options);
        if request.method_name == "TRACE" {
            return Err(Halt::Refuse(Status::NOT_IMPLEMENTED, "TRACE is not passed on"));
        } else if len.is_some_and(|len| len > site.max_body) {
            return Err(Halt::Refuse(Status::CONTENT_TOO_LARGE, "the body is over max-upload"));
        } else if hop::list(request.fields, "via").nth(MOST_HOPS).is_some() {
            return Err(Halt::Refuse(Status::LOOP_DETECTED, "the upstream leads back here"));
        } else if hops == Some(0) {
            self.response.status = Status::NO_CONTENT;
            return Ok(None);
        }
        let mut head = Vec::with_capacity(512);
        head.extend_from_slice(request.method_name.as_bytes());
        head.push(b' ');
        match &proxy.path {
            Some(start) => target::push_replaced(start, rest, &mut head),
            None if request.path().is_empty() => head.push(b'/'),
            None => head.extend_from_slice(request.path()),
        }
        head.extend_from_slice(request.query());
        head.extend_from_slice(b" HTTP/1.1\r\n");

        let rules: Vec<_> = proxy.rules.iter().filter(|rule| rule.0.is_for(self.path)).collect();
        let is_ruled = |name: &str| rules.iter().any(|it| !it.0.adds && is_alike(name, &it.0.name));
        // A server behind TLS is mostly one that has its own name, and answers only to that.
        let keeps_host = proxy.origin.tls.is_none() && !request.authority.is_empty();
        let mut has_host = keeps_host && !is_ruled("host");
        if has_host {
            field::push(&mut head, "Host", request.authority);
        }
        let is_stream = proxy.origin.is_http2 && is_grpc(request.fields);
        let expects_continue = request.has(Known::Expect) && request.version != Version::Http10;
        let hold = match len {
            _ if is_stream => Hold::Nowhere,
            _ if proxy.spools_requests => Hold::Spool,
            Some(..=GATHERED) if !expects_continue => Hold::Memory,
            _ => Hold::Nowhere,
        };
        self.push_fields(&mut head, |name| {
            is_ruled(name) || (hops.is_some() && is_alike(name, "max-forwards"))
        });
        hops.iter().for_each(|hops| field::push_number(&mut head, "Max-Forwards", hops - 1));
        if let Some(Decided::Permitted { fields, .. }) = self.requester.decided.as_deref() {
            head.extend_from_slice(fields);
        }
        for (at, rule) in rules.iter().enumerate() {
            let is_same = |it: &&RequestRule| !it.0.adds && is_alike(&it.0.name, &rule.0.name);
            let is_host = is_alike(&rule.0.name, "host");
            // Without one, each backend gets its own name.
            let is_left_out = is_host && (has_host || rule.0.value == "$proxy_host");
            if !is_left_out && !rules[at + 1..].iter().any(is_same) {
                has_host |= self.push_rule(rule, proxy, &mut head) && is_host;
            }
        }
        if expects_continue && hold == Hold::Nowhere {
            field::push(&mut head, "Expect", "100-continue");
        }
        let has_body = len.is_some_and(|len| len > 0) || request.has(Known::TransferEncoding);
        let upgrades = !has_body && !proxy.origin.is_http2 && self.push_upgrade(&mut head);
        if hop::list(request.fields, "te").any(|it| it.eq_ignore_ascii_case(b"trailers")) {
            head.extend_from_slice(b"TE: trailers\r\nConnection: TE\r\n");
        }
        // These schemes sign in the connection, and not the request.
        let signs_in = request.values(Known::Authorization).any(|value| {
            field::after("ntlm ", value).or(field::after("negotiate ", value)).is_some()
        });
        let needs_len = matches!(request.method_name, "POST" | "PUT" | "PATCH");
        let sent = origin::Request {
            head,
            has_host,
            body: len.or(needs_len.then_some(0)).map_or(BodyLength::None, BodyLength::Known),
            is_head: request.method == Method::Head,
            is_idempotent: !matches!(request.method, Method::Unsupported | Method::Unknown),
            upgrades,
            taints: signs_in,
            is_stream,
            hold,
        };
        let needs_original = !site.internal.is_empty() || !site.error_pages.is_empty();
        let mut forward = self.hand_on(&proxy.origin, sent, needs_original);
        forward.expects_continue = expects_continue;
        Ok(Some(Handoff::Forward(forward)))
    }

    /// The question to `auth`, unless it has said yes already.
    pub(super) fn ask_permission(&mut self, auth: &Auth) -> Result<Option<Handoff>, Halt> {
        let decided = self.requester.decided.as_deref();
        if matches!(decided, Some(Decided::Permitted { by, .. }) if *by == auth.origin.id) {
            return Ok(None);
        }
        // It must judge the path that will be used: as it was sent, or as files are found by it.
        let (request, mut target) = (self.request, Vec::new());
        if self.site.proxy.is_some() {
            target::below_prefix(request.path(), self.site).map_err(bad)?;
        }
        match self.site.serves_files {
            true => path::encode(self.path, &mut target),
            false => target.extend_from_slice(request.path()),
        }
        target.extend_from_slice(request.query());
        let mut head = format!("GET {} HTTP/1.1\r\n", auth.path).into_bytes();
        let asked = [
            ("X-Forwarded-Method", request.method_name.as_bytes()),
            ("X-Forwarded-Uri", &target),
            ("X-Original-Method", request.method_name.as_bytes()),
            ("X-Original-URI", &target),
        ];
        self.push_fields(&mut head, |name| {
            let starts = |start| field::after(start, name.as_bytes()).is_some();
            let is_about_body = starts("content-") || starts("if-") || is_alike(name, "range");
            is_about_body || asked.iter().any(|(ours, _)| is_alike(name, ours))
        });
        asked.iter().for_each(|(name, value)| field::push(&mut head, name, value));
        let sent = origin::Request { head, is_idempotent: true, ..origin::Request::default() };
        let mut forward = self.hand_on(&auth.origin, sent, true);
        forward.asks_permission = true;
        Ok(Some(Handoff::Forward(forward)))
    }

    fn hand_on(&self, origin: &Arc<Origin>, request: origin::Request, keeps: bool) -> Box<Forward> {
        let original = || Box::new((OwnedRequest::new(self.request), self.requester.for_later()));
        Box::new(Forward {
            site: Arc::clone(self.site),
            origin: Arc::clone(origin),
            request,
            has_length: self.request.has(Known::ContentLength),
            seldom_has_body: matches!(
                self.request.method,
                Method::Get | Method::Head | Method::Options
            ),
            asks_permission: false,
            client: self.requester.client,
            expects_continue: false,
            path: if self.site.headers.0.is_empty() { Vec::new() } else { self.path.into() },
            original: keeps.then(original),
            errand: None,
        })
    }

    /// Appends the client's fields and those that say who it is, but none that `is_replaced`.
    fn push_fields(&mut self, out: &mut Vec<u8>, is_replaced: impl Fn(&str) -> bool) {
        let (request, site) = (self.request, self.site);
        let trusts = is_trusted(&self.settings.trusted, self.requester.peer);
        let copied = site.auth.as_ref().map_or(&[][..], |auth| &auth.copied);
        let is_withheld = |name: &str| {
            is_ours(name, trusts)
                || copied.iter().any(|copied| is_alike(name, copied))
                || (site.guards_reads() && is_alike(name, "authorization"))
        };
        let (mut cookies, mut has_proto, mut has_host) = (Vec::new(), false, false);
        for Field { name, value } in hop::end_to_end(request.fields) {
            if is_withheld(name) || is_replaced(name) {
            } else if let Some(others) =
                is_alike(name, "cookie").then(|| without_sessions(value)).flatten()
            {
                cookies.extend((!others.is_empty()).then_some(Cow::Owned(others)));
            } else if request.version == Version::Http2 && *name == "cookie" {
                cookies.push(Cow::Borrowed(*value));
            } else {
                has_proto |= name.eq_ignore_ascii_case("x-forwarded-proto");
                has_host |= name.eq_ignore_ascii_case("x-forwarded-host");
                field::push(out, name, value);
            }
        }
        // HTTP/2 may split them, and HTTP/1 may not (RFC 9113, section 8.2.3).
        if !cookies.is_empty() {
            field::push(out, "Cookie", cookies.join(&b"; "[..]));
        }
        let mut push = |name: &str, value: &mut dyn FnMut(&mut Vec<u8>)| {
            if !is_replaced(name) {
                push_unless_empty(name, out, value);
            }
        };
        let requester = &mut *self.requester;
        push("X-Forwarded-For", &mut |out| {
            let start = out.len();
            for hop in request.list(Known::ForwardedFor).filter(|_| trusts) {
                out.extend(hop.iter().chain(b", "));
            }
            match requester.peer {
                Some(peer) => push_address(out, peer),
                None => out.truncate(start.max(out.len() - 2)),
            }
        });
        if !has_proto {
            push("X-Forwarded-Proto", &mut |out| out.extend(requester.scheme().as_bytes()));
        }
        if !has_host {
            push("X-Forwarded-Host", &mut |out| out.extend_from_slice(request.authority));
        }
        push("X-Request-Id", &mut |out| push_request_id(request, &mut requester.id, out));
        push("Via", &mut |out| {
            out.extend(request.version.name().trim_start_matches("HTTP/").as_bytes());
            out.extend_from_slice(b" pagepass");
        });
        // RFC 9440.
        if let Some(certificate) = &requester.certificate {
            let value = format!(":{}:", BASE64_STANDARD.encode(&certificate.der));
            push("Client-Cert", &mut |out| out.extend_from_slice(value.as_bytes()));
        }
    }

    /// Returns whether there was a value to append.
    fn push_rule(&mut self, rule: &RequestRule, proxy: &Proxy, out: &mut Vec<u8>) -> bool {
        let (request, requester) = (self.request, &mut *self.requester);
        push_unless_empty(&rule.0.name, out, &mut |out| {
            for (text, variable) in rule.parts() {
                out.extend_from_slice(text.as_bytes());
                match variable.and_then(Result::ok) {
                    None => {}
                    Some(Variable::Client) => {
                        requester.client.iter().for_each(|&it| push_address(out, it))
                    }
                    Some(Variable::Host) => out.extend_from_slice(request.host()),
                    Some(Variable::Authority) => out.extend_from_slice(request.authority),
                    Some(Variable::Scheme) => out.extend(requester.scheme().as_bytes()),
                    Some(Variable::Target) => out.extend_from_slice(request.target),
                    Some(Variable::User) => out.extend(requester.facts.user.iter().flatten()),
                    Some(Variable::RequestId) => push_request_id(request, &mut requester.id, out),
                    Some(Variable::Upstream) => {
                        let first = proxy.origin.upstream.balancer.backends().take(1);
                        first.for_each(|it| out.extend(proxy.origin.authority_of(it).as_bytes()));
                    }
                }
            }
        })
    }

    /// Passes on a wish to switch protocols, and returns whether there was one. A switch to another
    /// HTTP would carry requests that no rule has seen.
    fn push_upgrade(&self, out: &mut Vec<u8>) -> bool {
        let request = self.request;
        let asks = request.list(Known::Connection).any(|it| it.eq_ignore_ascii_case(b"upgrade"));
        if !asks || request.version != Version::Http11 {
            return false;
        }
        let is_http =
            |name| ["h2", "http", "tls"].iter().any(|it| field::after(it, name).is_some());
        let protocols: Vec<_> =
            hop::list(request.fields, "upgrade").filter(|it| !is_http(it)).collect();
        if !protocols.is_empty() {
            field::push(out, "Upgrade", protocols.join(&b", "[..]));
            field::push(out, "Connection", "Upgrade");
        }
        !protocols.is_empty()
    }
}

fn bad(why: &'static str) -> Halt {
    Halt::Refuse(Status::BAD_REQUEST, why)
}

fn push_unless_empty(name: &str, out: &mut Vec<u8>, value: &mut dyn FnMut(&mut Vec<u8>)) -> bool {
    let start = out.len();
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    let before = out.len();
    value(out);
    let has_value = out.len() > before;
    out.extend_from_slice(b"\r\n");
    if !has_value {
        out.truncate(start);
    }
    has_value
}

fn is_grpc(fields: &[Field<'_>]) -> bool {
    hop::list(fields, "content-type").any(|it| field::after("application/grpc", it).is_some())
}

/// Whether an application could take two names for one. CGI and WSGI turn `-` into `_`.
fn is_alike(name: &str, other: &str) -> bool {
    let fold = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    name.len() == other.len() && name.bytes().map(fold).eq(other.bytes().map(fold))
}

/// Whether a client's field is one that we write ourselves, or that only a trusted proxy may send.
fn is_ours(name: &str, is_trusted: bool) -> bool {
    // `Proxy` would become HTTP_PROXY in an application's environment.
    const ALWAYS: [&str; 7] = [
        "host",
        "expect",
        "proxy",
        "x-forwarded-for",
        "x-request-id",
        "content-length",
        "transfer-encoding",
    ];
    const OF_PROXIES: [&str; 6] = [
        "forwarded",
        "x-real-ip",
        "x-original-url",
        "x-rewrite-url",
        "client-cert",
        "client-cert-chain",
    ];
    let is_of_proxies = || {
        name.get(..12).is_some_and(|start| is_alike(start, "x-forwarded-"))
            || OF_PROXIES.iter().any(|own| is_alike(name, own))
    };
    ALWAYS.iter().any(|own| is_alike(name, own))
        || ((!is_trusted || name.contains('_')) && is_of_proxies())
}
