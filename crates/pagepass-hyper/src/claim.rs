//! How `serve` knows that a response's body is still the file's.

use std::sync::{Arc, Mutex, Weak};

use axum::body::{Body, HttpBody};
use axum::http::HeaderValue;
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use axum::response::Response;
use pagepass::internal::tokio::FileSend;
use pagepass_http::field;

use crate::body::{Content, FileBody, Slot};
use crate::lock;
use crate::sys::Identity;

/// Below this, one read and one write cost less than `sendfile` and the checks before it.
const SMALLEST: u64 = 32 << 10;

/// A response extension: "if the body is still this one, its bytes are this content".
#[derive(Clone)]
pub(crate) struct Claim {
    /// Dead once the body is dropped, after which another could have its identity.
    content: Weak<Slot>,
    body: Identity,
    /// The length and the encoding as they went into a transparent layer.
    vouched: Option<(Option<u64>, Option<HeaderValue>)>,
}

impl Claim {
    /// Makes `content` the body of `response`.
    pub fn attach(response: &mut Response, content: Content) {
        let is_worth_it = pagepass::internal::ZERO_COPY && content.len() >= SMALLEST;
        let slot = Arc::new(Mutex::new(Some(content)));
        let content = Arc::downgrade(&slot);
        *response.body_mut() = Body::new(FileBody(slot));
        if is_worth_it && let Some(body) = Identity::of(response.body()) {
            response.extensions_mut().insert(Self { content, body, vouched: None });
        }
    }

    /// Takes the content out of a body that is untouched, and that the headers frame exactly.
    pub fn redeem(response: &mut Response) -> Option<(Content, FileSend)> {
        let slot = Self::remove_if_true(response)?.content.upgrade()?;
        let headers = response.headers();
        let mut lengths = headers.get_all(CONTENT_LENGTH).iter();
        let len = field::number(lengths.next()?.as_bytes())?;
        let is_plain = lengths.next().is_none() && !headers.contains_key(TRANSFER_ENCODING);
        let mut slot = lock(&slot);
        let send = slot.as_ref().filter(|content| is_plain && content.len() == len)?.sender()?;
        Some((slot.take()?, send))
    }

    /// Before a transparent layer sees the response.
    pub fn vouch(response: &mut Response) {
        if let Some(claim) = Self::remove_if_true(response) {
            let vouched = Some(outline(response));
            response.extensions_mut().insert(Self { vouched, ..claim });
        }
    }

    /// After it: the layer's own body stands for the file's, unless it has visibly changed it.
    pub fn renew(response: &mut Response) {
        if let Some(claim) = response.extensions_mut().remove::<Self>()
            && claim.vouched == Some(outline(response))
            && let Some(body) = Identity::of(response.body())
        {
            response.extensions_mut().insert(Self { body, vouched: None, ..claim });
        }
    }

    fn remove_if_true(response: &mut Response) -> Option<Self> {
        let claim = response.extensions_mut().remove::<Self>()?;
        (claim.content.strong_count() > 0 && Identity::of(response.body())? == claim.body)
            .then_some(claim)
    }
}

fn outline(response: &Response) -> (Option<u64>, Option<HeaderValue>) {
    (response.body().size_hint().exact(), response.headers().get(CONTENT_ENCODING).cloned())
}
