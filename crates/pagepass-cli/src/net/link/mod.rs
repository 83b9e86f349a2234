//! Signed links, which `sign` makes and `serve` makes and honours. docs/sharing.md has the format.

mod terms;

use std::path::Path;

use aws_lc_rs::hmac;
use pagepass_http::path;

pub use self::terms::{Right, Terms};
use super::wire::Token;
use crate::base::failure::Failure;

/// The query parameter that holds a link's terms and signature.
pub const PARAMETER: &str = "link";

/// The first signs, and each is accepted, so that one can be rotated.
pub struct Keys(Vec<Token>);

impl Keys {
    pub fn read(file: &Path) -> Result<Self, Failure> {
        let keys: Vec<_> = Token::read_all(file)?.into_iter().map(|(_, key)| key).collect();
        // Whoever holds one link can try keys at any speed.
        if keys.iter().any(Token::is_weak) {
            let fault = format!("a key in {} has under 16 characters", file.display());
            return Err(Failure::new(fault).remedy("make one with: openssl rand -hex 32 > FILE"));
        }
        Ok(Self(keys))
    }

    /// The query, with its `?`, that makes a link of the decoded `path` on `host`.
    pub fn sign(&self, terms: &Terms<'_>, host: &[u8], path: &[u8]) -> Vec<u8> {
        let value = format!("{terms}.{}", signature(&self.0[0], terms, host, path).to_hex());
        let mut query = format!("?{PARAMETER}=").into_bytes();
        path::encode_segment(value.as_bytes(), &mut query);
        query
    }

    /// The terms of a link's decoded `value`, and the start of `path` that they were signed for.
    /// The caller looks at the time.
    pub fn verify<'v, 'p>(
        &self,
        value: &'v [u8],
        host: &[u8],
        path: &'p [u8],
    ) -> Option<(Terms<'v>, &'p [u8])> {
        let (terms, offered) = str::from_utf8(value).ok()?.rsplit_once('.')?;
        let (terms, offered) = (Terms::parse(terms)?, blake3::Hash::from_hex(offered).ok()?);
        let scope = terms.scope(path)?;
        let is_signed = self.0.iter().any(|key| signature(key, &terms, host, scope) == offered);
        is_signed.then_some((terms, scope))
    }

    /// A key for another purpose, which tells nothing of these.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, self.0[0].reveal().as_bytes())
    }
}

impl PartialEq for Keys {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().map(Token::reveal).eq(other.0.iter().map(Token::reveal))
    }
}

/// HMAC-SHA256, in a type that compares in constant time.
fn signature(key: &Token, terms: &Terms<'_>, host: &[u8], path: &[u8]) -> blake3::Hash {
    let text = [terms.to_string().as_bytes(), &host.to_ascii_lowercase(), path].join(&b'\n');
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.reveal().as_bytes()), &text);
    blake3::Hash::from_slice(tag.as_ref()).expect("SHA-256 gives 32 bytes")
}

/// Appends a URL without the signature of any link in it.
pub fn push_redacted(mut url: &[u8], out: &mut Vec<u8>) {
    const START: &[u8] = b"link=1.";
    let is_start = |url: &[u8], at: usize| url[at.saturating_sub(4)..].starts_with(START);
    while let Some(at) = memchr::memchr_iter(b'=', url).find(|&at| is_start(url, at)) {
        let end = memchr::memchr(b'&', &url[at..]).map_or(url.len(), |len| at + len);
        // A mail program may have joined anything to it, so its last dot says nothing.
        let is_kept = |part: &&[u8]| part.len() < 32;
        out.extend_from_slice(&url[..at]);
        out.extend(
            url[at..end].split_inclusive(|&byte| byte == b'.').take_while(is_kept).flatten(),
        );
        out.push(b'-');
        url = &url[end..];
    }
    out.extend_from_slice(url);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(pagepass_testkit::seeded(2000))]
        #[test]
        fn terms_have_one_spelling(
            text in r"1\.(read|write|)\.[+0-9]{1,3}\.[0-4]{1,2}\.[a.\n]{0,3}",
            path in "(/[ab]{0,2}){1,5}",
        ) {
            terms::check(&text, path.as_bytes());
        }
    }

    #[test]
    fn no_signature_is_left_in_a_url() {
        let link = format!("link=1.read.9.0.ann.{}", "a".repeat(64));
        let mut out = Vec::new();
        push_redacted(format!("/=f?zip&amp;{link}.&x=1&{link}").as_bytes(), &mut out);
        assert_eq!(out, b"/=f?zip&amp;link=1.read.9.0.ann.-&x=1&link=1.read.9.0.ann.-");
    }
}
