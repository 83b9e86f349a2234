//! What a plain listener answers when the server also has HTTPS.

use pagepass_http::{Method, Request, Status, path};

use super::Https;
use crate::cmd::serve::response::Response;

impl Https {
    /// Answers a request that came in the clear, unless it is to be served like any other.
    pub fn answer_plain(&self, request: &Request<'_>, response: &mut Response) -> bool {
        if let Some(proof) = self.challenges.as_ref().and_then(|all| all.answer(request.path())) {
            response.content("application/octet-stream", proof.into_bytes());
            return true;
        }
        let Some(port) = self.redirect_port else { return false };
        let host = request.host();
        let is_host = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._:[]".contains(byte);
        if host.is_empty() || !host.iter().all(is_host) {
            response.explain(Status::BAD_REQUEST, "this server wants HTTPS, and Host names none");
            return true;
        }
        let port = if port == 443 { String::new() } else { format!(":{port}") };
        let mut location = [b"https://", host, port.as_bytes()].concat();
        path::tidy(request.target, &mut location);
        response.field("Location", location);
        // After a 301, clients turn other methods into GET.
        let reads = matches!(request.method, Method::Get | Method::Head);
        response.explain(Status(if reads { 301 } else { 308 }), "");
        true
    }
}
