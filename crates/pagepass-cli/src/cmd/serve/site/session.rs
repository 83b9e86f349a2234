//! The cookie that keeps a browser signed in: `EXPIRES.NAME.MAC`.
//!
//! The server keeps no state. The MAC covers the user's secret, so changing or removing that ends
//! the session.

use std::sync::LazyLock;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use pagepass_http::Request;

use super::Site;
use super::credentials::Holder;
use crate::base::machine::unix_time;
use crate::net::wire::Token;

const NAME_PREFIX: &str = "pagepass-session-";
const LIFETIME_SECONDS: u64 = 7 * 86_400;
const PURPOSE: &str = "pagepass session 1";

/// Without link keys, which replicas share and restarts keep, sessions end with the process.
static KEY: LazyLock<[u8; 32]> =
    LazyLock::new(|| blake3::derive_key(PURPOSE, Token::random().reveal().as_bytes()));

impl Site {
    /// The value of `Set-Cookie` that signs `holder` in, or with none signs out.
    pub fn session_cookie(
        &self,
        request: &Request<'_>,
        holder: Option<&Holder>,
        secure: bool,
    ) -> String {
        let value = holder.map_or("; Max-Age=0".into(), |holder| {
            let expires = unix_time() + LIFETIME_SECONDS;
            let name = BASE64_URL_SAFE_NO_PAD.encode(&holder.name);
            format!("{expires}.{name}.{}", self.mac(holder, expires).to_hex())
        });
        let secure = if secure { "; Secure" } else { "" };
        format!("{}={value}; Path=/; HttpOnly; SameSite=Lax{secure}", self.cookie_name(request))
    }

    /// Whom the request's cookie signs in.
    pub fn session(&self, request: &Request<'_>) -> Option<&Holder> {
        let credentials = self.credentials.as_ref()?;
        let lines = request.fields.iter().filter(|field| field.name.eq_ignore_ascii_case("cookie"));
        let mut ours = lines.flat_map(|field| pairs(field.value)).filter(|pair| is_ours(pair));
        ours.find_map(|pair| {
            let (name, value) = str::from_utf8(pair).ok()?.split_once('=')?;
            let mut parts = value.splitn(3, '.').filter(|_| name == self.cookie_name(request));
            let expires = parts.next()?.parse().ok().filter(|&at: &u64| at > unix_time())?;
            let user = BASE64_URL_SAFE_NO_PAD.decode(parts.next()?).ok()?;
            let offered = blake3::Hash::from_hex(parts.next()?).ok()?;
            let mut named = credentials.holders().filter(|holder| holder.name.as_bytes() == user);
            named.find(|holder| self.mac(holder, expires) == offered)
        })
    }

    /// Sites that have the same secrets share a cookie. Browsers do not tell ports apart, so the
    /// name does.
    fn cookie_name(&self, request: &Request<'_>) -> String {
        let mut hasher = blake3::Hasher::new();
        for file in self.credentials.iter().flat_map(|it| it.files.iter().flatten()) {
            hasher.update(file.as_os_str().as_encoded_bytes());
        }
        format!("{NAME_PREFIX}{}", &hasher.update(request.authority).finalize().to_hex()[..8])
    }

    fn mac(&self, holder: &Holder, expires: u64) -> blake3::Hash {
        let key = self.link_keys.as_ref().map_or_else(|| *KEY, |keys| keys.derive(PURPOSE));
        blake3::keyed_hash(&key, &[&expires.to_be_bytes()[..], holder.digest.as_bytes()].concat())
    }
}

/// The value of a `Cookie` field without our sessions, if it has any. They are no upstream's to see.
pub fn without_sessions(value: &[u8]) -> Option<Vec<u8>> {
    let others = || pairs(value).filter(|pair| !is_ours(pair)).collect::<Vec<_>>().join(&b"; "[..]);
    pairs(value).any(is_ours).then(others)
}

fn pairs(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|&byte| byte == b';').map(<[u8]>::trim_ascii)
}

fn is_ours(pair: &[u8]) -> bool {
    pair.starts_with(NAME_PREFIX.as_bytes())
}
