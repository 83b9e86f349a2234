//! From an order to a certificate (RFC 8555, sections 7.4 and 7.5).

use std::thread::sleep;
use std::time::{Duration, Instant};

use pagepass_tls::SigningRequest;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::account::{Account, Problem, Setback, encode};
use super::challenges::Challenges;
use crate::base::backoff::Backoff;

/// How long the authority may take over one validation, or over signing.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Deserialize)]
struct Order {
    status: String,
    authorizations: Vec<String>,
    finalize: String,
    certificate: Option<String>,
    error: Option<Problem>,
}

#[derive(Deserialize)]
struct Authorization {
    status: String,
    identifier: Identifier,
    challenges: Vec<Challenge>,
}

#[derive(Deserialize)]
struct Identifier {
    value: String,
}

#[derive(Deserialize)]
struct Challenge {
    #[serde(rename = "type")]
    kind: String,
    url: String,
    #[serde(default)]
    status: String,
    #[serde(default)]
    token: String,
    error: Option<Problem>,
}

/// An order that has been placed. It is kept until its certificate is, because an authority
/// issues only a few certificates a week for the same names.
#[derive(Clone, Deserialize, Serialize)]
pub struct Placed {
    url: String,
    /// The signing request in base64url, and its key as PEM.
    csr: String,
    key: String,
}

pub fn place(account: &mut Account<'_>, names: &[String]) -> Result<Placed, Setback> {
    let SigningRequest { der, key } = SigningRequest::new(names).map_err(|e| e.to_string())?;
    let identifiers: Vec<_> =
        names.iter().map(|name| json!({ "type": "dns", "value": name })).collect();
    let new_order = account.directory.new_order.clone();
    let answer = account.post(&new_order, Some(&json!({ "identifiers": identifiers })))?;
    Ok(Placed { url: answer.location.ok_or("the server named no order")?, csr: encode(der), key })
}

/// Takes an order on from whatever state it is in. Returns the text of one PEM file: the chain,
/// and its key.
pub fn complete(
    account: &mut Account<'_>,
    placed: &Placed,
    challenges: &Challenges,
) -> Result<Vec<u8>, Setback> {
    let mut order: Order = account.post(&placed.url, None)?.json()?;
    if order.status == "pending" {
        for url in &order.authorizations {
            authorize(account, url, challenges)?;
        }
        order = await_status(account, &placed.url, |order: &Order| order.status != "pending")?;
    }
    if order.status == "ready" {
        account.post(&order.finalize, Some(&json!({ "csr": placed.csr })))?;
    }
    let is_settled = |order: &Order| !["ready", "processing"].contains(&&*order.status);
    if !is_settled(&order) {
        order = await_status(account, &placed.url, is_settled)?;
    }
    let Some(certificate) = order.certificate else {
        let detail = order.error.unwrap_or_default().detail;
        return Err(Setback::refusal(format!("the order is {}: {detail}", order.status)));
    };
    let chain = account.post(&certificate, None)?.body;
    Ok([&chain, &b"\n"[..], placed.key.as_bytes()].concat())
}

fn authorize(account: &mut Account<'_>, url: &str, challenges: &Challenges) -> Result<(), Setback> {
    let authorization: Authorization = account.post(url, None)?.json()?;
    if authorization.status == "valid" {
        return Ok(());
    }
    let (name, kind) = (&authorization.identifier.value, challenges.kind());
    let challenge = authorization.challenges.iter().find(|challenge| challenge.kind == kind.name());
    let challenge = challenge.ok_or_else(|| {
        Setback::refusal(format!("the authority offers no {} for {name}", kind.name()))
    })?;
    let proof = account.key_authorization(&challenge.token);
    let _posted = challenges.post(name, &challenge.token, &proof)?;
    if challenge.status != "processing" {
        account.post(&challenge.url, Some(&json!({})))?;
    }

    let settled = await_status(account, url, |now: &Authorization| now.status != "pending")?;
    if settled.status == "valid" {
        return Ok(());
    }
    let problem = settled.challenges.into_iter().find_map(|challenge| challenge.error);
    let (detail, port) = (problem.unwrap_or_default().detail, kind.port());
    let why = format!("{name} was not validated: {detail} (port {port} of it must lead here)");
    Err(Setback::refusal(why))
}

fn await_status<T: serde::de::DeserializeOwned>(
    account: &mut Account<'_>,
    url: &str,
    is_settled: impl Fn(&T) -> bool,
) -> Result<T, Setback> {
    let start = Instant::now();
    let mut pause = Backoff::new(Duration::from_millis(250), Duration::from_secs(8), 2);
    while start.elapsed() < PATIENCE {
        let answer = account.post(url, None)?;
        let resource = answer.json()?;
        if is_settled(&resource) {
            return Ok(resource);
        }
        if let Some(wait) = answer.retry_after.filter(|&wait| wait > PATIENCE) {
            return Err(Setback { wait: Some(wait), .."the authority needs more time".into() });
        }
        sleep(answer.retry_after.unwrap_or_default().max(pause.take()));
    }
    Err("the authority did not finish within three minutes".into())
}
