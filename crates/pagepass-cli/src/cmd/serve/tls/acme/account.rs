//! Signed requests to an ACME server (RFC 8555, sections 6 and 7.3).

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::base::failure::reason;
use crate::net::http::{Agent, Connection, Request, Url};

/// A chain is a few kilobytes.
const MAX_ANSWER: usize = 1 << 20;
/// Servers may refuse any nonce, and some test servers refuse half of them.
const NONCE_TRIES: usize = 20;

/// Why there is no certificate yet.
#[derive(Debug)]
pub struct Setback {
    pub why: String,
    /// The least that the authority wants us to wait.
    pub wait: Option<Duration>,
    /// Whether the authority has refused, so that going on with the same order is useless.
    pub is_final: bool,
}

impl Setback {
    pub fn refusal(why: String) -> Self {
        Self { why, wait: None, is_final: true }
    }
}

impl<T: Into<String>> From<T> for Setback {
    fn from(why: T) -> Self {
        Self { why: why.into(), wait: None, is_final: false }
    }
}

/// An error in the authority's words (RFC 8555, section 6.7).
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Problem {
    #[serde(rename = "type")]
    kind: String,
    pub detail: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Directory {
    new_nonce: String,
    new_account: String,
    pub new_order: String,
}

pub struct Answer {
    pub body: Vec<u8>,
    pub location: Option<String>,
    pub retry_after: Option<Duration>,
    status: u16,
}

impl Answer {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Setback> {
        serde_json::from_slice(&self.body)
            .map_err(|error| format!("the server's answer is not ACME: {error}").into())
    }
}

pub struct Account<'a> {
    agent: &'a Agent,
    key: &'a EcdsaKeyPair,
    pub directory: Directory,
    /// The account's URL, once the server has told it.
    id: Option<String>,
    nonce: Option<String>,
    idle: Option<Connection>,
}

impl<'a> Account<'a> {
    /// Finds the account of `key`, or makes it.
    pub fn open(
        agent: &'a Agent,
        directory: &Url,
        key: &'a EcdsaKeyPair,
        email: Option<&str>,
    ) -> Result<Self, Setback> {
        let mut account =
            Self { agent, key, directory: Directory::default(), id: None, nonce: None, idle: None };
        account.directory = accepted(account.exchange("GET", directory, None)?)?.json()?;
        let request = json!({ "termsOfServiceAgreed": true, "contact": contact(email) });
        let answer = account.post(&account.directory.new_account.clone(), Some(&request))?;
        account.id = Some(answer.location.ok_or("the server named no account")?);
        Ok(account)
    }

    /// An account that exists ignores the contact in [`open`](Self::open) (section 7.3.2).
    pub fn set_contact(&mut self, email: Option<&str>) -> Result<(), Setback> {
        let id = self.id.clone().expect("it is open");
        self.post(&id, Some(&json!({ "contact": contact(email) }))).map(drop)
    }

    /// What proves that a challenge's token was given to this account (section 8.1).
    pub fn key_authorization(&self, token: &str) -> String {
        let (x, y) = self.coordinates();
        // RFC 7638 fixes the order of the members, and allows no space.
        let jwk = format!(r#"{{"crv":"P-256","kty":"EC","x":"{x}","y":"{y}"}}"#);
        format!("{token}.{}", encode(digest(&SHA256, jwk.as_bytes())))
    }

    /// With no payload, this fetches the resource.
    pub fn post(&mut self, target: &str, payload: Option<&Value>) -> Result<Answer, Setback> {
        for _ in 0..NONCE_TRIES {
            if self.nonce.is_none() {
                accepted(self.exchange("HEAD", &secure(&self.directory.new_nonce)?, None)?)?;
            }
            let nonce = self.nonce.take().ok_or("the server gave no nonce")?;
            let body = self.sign(target, &nonce, payload)?;
            let answer = self.exchange("POST", &secure(target)?, Some(body.as_bytes()))?;
            let is_stale = |problem: Problem| problem.kind.ends_with(":badNonce");
            if answer.status != 400 || !answer.json().is_ok_and(is_stale) {
                return accepted(answer);
            }
        }
        Err("the server refuses its own nonces".into())
    }

    fn sign(&self, target: &str, nonce: &str, payload: Option<&Value>) -> Result<String, Setback> {
        let mut header = json!({ "alg": "ES256", "nonce": nonce, "url": target });
        match &self.id {
            Some(id) => header["kid"] = id.as_str().into(),
            None => {
                let (x, y) = self.coordinates();
                header["jwk"] = json!({ "crv": "P-256", "kty": "EC", "x": x, "y": y });
            }
        }
        let protected = encode(header.to_string());
        let payload = payload.map(|payload| encode(payload.to_string())).unwrap_or_default();
        let signed =
            self.key.sign(&SystemRandom::new(), format!("{protected}.{payload}").as_bytes());
        let signature = encode(signed.map_err(|_| "the account's key cannot sign")?);
        Ok(json!({ "protected": protected, "payload": payload, "signature": signature })
            .to_string())
    }

    fn coordinates(&self) -> (String, String) {
        // An uncompressed point: the byte 4, then x and y.
        let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
        (encode(x), encode(y))
    }

    fn exchange(
        &mut self,
        method: &str,
        url: &Url,
        body: Option<&[u8]>,
    ) -> Result<Answer, Setback> {
        let failed = |error| format!("cannot reach {url}: {}", reason(&error));
        let fields: &[_] =
            if body.is_some() { &[("Content-Type", "application/jose+json")] } else { &[] };
        let request = Request { method, url, fields, body };
        let mut response = self.agent.send(&request, self.idle.take()).map_err(failed)?;
        self.nonce = response.field("Replay-Nonce").map(Into::into);
        let answer = Answer {
            body: response.body(MAX_ANSWER).map_err(failed)?,
            location: response.field("Location").map(Into::into),
            retry_after: response.retry_after(),
            status: response.status,
        };
        self.idle = response.into_idle();
        Ok(answer)
    }
}

fn contact(email: Option<&str>) -> Vec<String> {
    email.iter().map(|email| format!("mailto:{email}")).collect()
}

fn accepted(answer: Answer) -> Result<Answer, Setback> {
    if (200..300).contains(&answer.status) {
        return Ok(answer);
    }
    let why = match answer.json::<Problem>() {
        Ok(Problem { detail, .. }) if !detail.is_empty() => format!("the authority says: {detail}"),
        _ => format!("the authority answered with status {}", answer.status),
    };
    let is_final = (400..500).contains(&answer.status) && ![408, 429].contains(&answer.status);
    Err(Setback { why, wait: answer.retry_after, is_final })
}

fn secure(text: &str) -> Result<Url, Setback> {
    let url = text.parse().ok().filter(Url::is_https);
    url.ok_or_else(|| format!("the authority points to {text:?}, which is no https URL").into())
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}
