//! From an order to a certificate (RFC 8555, sections 7.4 and 7.5).

use std::thread::sleep;
use std::time::{Duration, Instant};

use pagepass_tls::SigningRequest;
use serde::Deserialize;
use serde_json::json;

use super::account::{Account, Problem, Setback, encode};
use super::challenges::Challenges;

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
    token: String,
    error: Option<Problem>,
}

/// Returns the text of one PEM file: the chain for `names`, and its new key.
pub fn obtain(
    account: &mut Account<'_>,
    names: &[String],
    challenges: &Challenges,
) -> Result<Vec<u8>, Setback> {
    let identifiers: Vec<_> =
        names.iter().map(|name| json!({ "type": "dns", "value": name })).collect();
    let new_order = account.directory.new_order.clone();
    let answer = account.post(&new_order, Some(&json!({ "identifiers": identifiers })))?;
    let order: Order = answer.json()?;
    let order_url = answer.location.ok_or("the server named no order")?;
    for url in &order.authorizations {
        authorize(account, url, challenges)?;
    }

    await_status(account, &order_url, |order: &Order| order.status != "pending")?;
    let request = SigningRequest::new(names).map_err(|error| error.to_string())?;
    account.post(&order.finalize, Some(&json!({ "csr": encode(&request.der) })))?;
    let is_settled = |order: &Order| !["ready", "processing"].contains(&&*order.status);
    let order = await_status(account, &order_url, is_settled)?;
    let Some(certificate) = order.certificate else {
        let detail = order.error.unwrap_or_default().detail;
        return Err(format!("the order is {}: {detail}", order.status).into());
    };
    let chain = account.post(&certificate, None)?.body;
    Ok([&chain, &b"\n"[..], request.key.as_bytes()].concat())
}

fn authorize(account: &mut Account<'_>, url: &str, challenges: &Challenges) -> Result<(), Setback> {
    let authorization: Authorization = account.post(url, None)?.json()?;
    if authorization.status == "valid" {
        return Ok(());
    }
    let (name, kind) = (&authorization.identifier.value, challenges.kind());
    let challenge = authorization.challenges.iter().find(|challenge| challenge.kind == kind.name());
    let challenge =
        challenge.ok_or_else(|| format!("the authority offers no {} for {name}", kind.name()))?;
    let proof = account.key_authorization(&challenge.token);
    let _posted = challenges.post(name, &challenge.token, &proof)?;
    account.post(&challenge.url, Some(&json!({})))?;

    let settled = await_status(account, url, |now: &Authorization| now.status != "pending")?;
    if settled.status == "valid" {
        return Ok(());
    }
    let problem = settled.challenges.into_iter().find_map(|challenge| challenge.error);
    let (detail, port) = (problem.unwrap_or_default().detail, kind.port());
    Err(format!("{name} was not validated: {detail} (port {port} of it must lead here)").into())
}

fn await_status<T: serde::de::DeserializeOwned>(
    account: &mut Account<'_>,
    url: &str,
    is_settled: impl Fn(&T) -> bool,
) -> Result<T, Setback> {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(250));
    while start.elapsed() < PATIENCE {
        let answer = account.post(url, None)?;
        let resource = answer.json()?;
        if is_settled(&resource) {
            return Ok(resource);
        }
        sleep(answer.retry_after.unwrap_or_default().clamp(pause, PATIENCE));
        pause = (pause * 2).min(Duration::from_secs(8));
    }
    Err("the authority did not finish within three minutes".into())
}
