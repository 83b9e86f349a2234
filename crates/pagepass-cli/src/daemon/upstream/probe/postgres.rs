//! Asking PostgreSQL for its role: signing in, by SCRAM if it asks for that, and one query.

use std::io::{self, Read, Write};
use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use pagepass_tls::Client;

use super::{Login, Peer, REPLY};
use crate::daemon::upstream::Role;

const PROTOCOL: u32 = 3 << 16;
const TLS_REQUEST: u32 = 80_877_103;
/// The default is 4,096. Many more would keep a core busy with checks.
const MOST_ITERATIONS: u32 = 1_000_000;

pub fn role(peer: &mut Peer, login: &Login) -> io::Result<Role> {
    // As libpq does by default: encrypted where the server can, and not verified.
    send(peer, b"", &TLS_REQUEST.to_be_bytes())?;
    let mut answer = [0];
    peer.read_exact(&mut answer)?;
    match answer {
        [b'S'] => peer.secure(Client::unverified().connect("localhost")?)?,
        [b'N'] => {}
        _ => return Err(strange()),
    }
    let user = login.user.as_deref().unwrap_or("postgres");
    let database = login.database.as_deref().unwrap_or("postgres");
    let names = format!("user\0{user}\0database\0{database}\0application_name\0pagepass\0\0");
    send(peer, b"", &[&PROTOCOL.to_be_bytes(), names.as_bytes()].concat())?;
    sign_in(peer, user, login.password.as_deref())?;
    receive(peer, b'Z')?;
    send(peer, b"Q", b"select pg_is_in_recovery()\0")?;
    let row = receive(peer, b'D')?;
    receive(peer, b'Z')?;
    send(peer, b"X", b"")?;
    match row[..] {
        [.., b'f'] => Ok(Role::Primary),
        [.., b't'] => Ok(Role::Replica),
        _ => Err(strange()),
    }
}

fn sign_in(peer: &mut Peer, user: &str, password: Option<&str>) -> io::Result<()> {
    let request = receive(peer, b'R')?;
    let (kind, rest) = request.split_first_chunk().ok_or_else(strange)?;
    let md5 = |parts: [&[u8]; 2]| format!("{:x}", Md5::digest(parts.concat()));
    match (u32::from_be_bytes(*kind), password) {
        (0, _) => return Ok(()),
        (_, None) => {
            return Err(io::Error::other("it wants a password (add health-password-file)"));
        }
        (3, Some(password)) => send(peer, b"p", format!("{password}\0").as_bytes())?,
        (5, Some(password)) => {
            let stored = md5([password.as_bytes(), user.as_bytes()]);
            send(peer, b"p", format!("md5{}\0", md5([stored.as_bytes(), rest])).as_bytes())?;
        }
        (10, Some(password)) => scram(peer, password)?,
        _ => return Err(io::Error::other("it wants more than a password (use scram-sha-256)")),
    }
    if receive(peer, b'R')? == [0; 4] { Ok(()) } else { Err(strange()) }
}

/// RFC 5802 and 7677, without channel binding.
fn scram(peer: &mut Peer, password: &str) -> io::Result<()> {
    let mut nonce = [0; 18];
    aws_lc_rs::rand::fill(&mut nonce).map_err(|_| io::Error::other("there is no randomness"))?;
    let nonce = BASE64_STANDARD.encode(nonce);
    let first = format!("n=,r={nonce}");
    let len = (first.len() as u32 + 3).to_be_bytes();
    send(peer, b"p", &[b"SCRAM-SHA-256\0", &len[..], b"n,,", first.as_bytes()].concat())?;

    let challenge = receive(peer, b'R')?;
    let challenge = String::from_utf8_lossy(challenge.get(4..).unwrap_or_default());
    let part = |name| challenge.split(',').find_map(|part| part.strip_prefix(name));
    let both = part("r=").filter(|both| both.starts_with(&nonce)).ok_or_else(strange)?;
    let salt = part("s=").and_then(|salt| BASE64_STANDARD.decode(salt).ok()).ok_or_else(strange)?;
    let rounds = part("i=").and_then(|rounds| rounds.parse::<NonZeroU32>().ok());
    let rounds = rounds.filter(|rounds| rounds.get() <= MOST_ITERATIONS).ok_or_else(strange)?;

    let mut salted = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, rounds, &salt, password.as_bytes(), &mut salted);
    let sign = |key: &[u8], text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
    };
    let (key, last) = (sign(&salted, "Client Key"), format!("c=biws,r={both}"));
    let story = format!("{first},{challenge},{last}");
    let signature = sign(digest::digest(&digest::SHA256, key.as_ref()).as_ref(), &story);
    let proof: Vec<_> = key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
    send(peer, b"p", format!("{last},p={}", BASE64_STANDARD.encode(proof)).as_bytes())?;

    let expected = BASE64_STANDARD.encode(sign(sign(&salted, "Server Key").as_ref(), &story));
    if receive(peer, b'R')?.ends_with(expected.as_bytes()) { Ok(()) } else { Err(strange()) }
}

fn send(peer: &mut Peer, kind: &[u8], body: &[u8]) -> io::Result<()> {
    peer.write_all(&[kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat())
}

/// The body of the next message of this kind.
fn receive(peer: &mut Peer, wanted: u8) -> io::Result<Vec<u8>> {
    loop {
        let mut head = [0; 5];
        peer.read_exact(&mut head)?;
        let [kind, len @ ..] = head;
        let len = (u32::from_be_bytes(len) as usize).checked_sub(4).filter(|&len| len <= REPLY);
        let mut body = vec![0; len.ok_or_else(strange)?];
        peer.read_exact(&mut body)?;
        if kind == b'E' {
            let message = body.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(b"M"));
            let message = String::from_utf8_lossy(message.unwrap_or_default());
            return Err(io::Error::other(format!("it says: {message}")));
        } else if kind == wanted {
            return Ok(body);
        }
    }
}

fn strange() -> io::Error {
    io::Error::other("it does not answer as PostgreSQL does")
}
