//! Asking Redis for its role.

use std::io::{self, BufRead, BufReader, Read, Write};

use super::{Login, Peer, REPLY};
use crate::daemon::upstream::Role;

pub fn role(peer: &mut Peer, login: &Login) -> io::Result<Role> {
    if let Some(password) = &login.password {
        let words = ["AUTH"].into_iter().chain(login.user.as_deref()).chain([&**password]);
        ask(peer, &words.collect::<Vec<_>>())?;
    }
    let info = ask(peer, &["INFO", "replication"])?;
    let says = |wanted| info.lines().any(|line| line == wanted);
    match (says("role:master"), says("master_link_status:up")) {
        (true, _) => Ok(Role::Primary),
        (false, true) => Ok(Role::Replica),
        (false, false) => Err(io::Error::other("it is a replica that has lost its primary")),
    }
}

/// Sends a command whose reply is one line, or one string.
fn ask(peer: &mut Peer, words: &[&str]) -> io::Result<String> {
    let strings = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len()));
    peer.write_all(format!("*{}\r\n{}", words.len(), strings.collect::<String>()).as_bytes())?;
    let (mut reply, mut line) = (BufReader::new(peer.take(REPLY as u64)), String::new());
    reply.read_line(&mut line)?;
    match line.trim_end().split_at_checked(1).map(|(kind, rest)| (kind, rest, rest.parse::<u64>()))
    {
        Some(("+", ..)) => Ok(line),
        Some(("-", why, _)) => Err(io::Error::other(format!("it says: {why}"))),
        Some(("$", _, Ok(len))) => io::read_to_string(reply.take(len.saturating_add(2))),
        _ => Err(io::Error::other("it does not answer as Redis does")),
    }
}
