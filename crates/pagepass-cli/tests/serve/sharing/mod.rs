//! Sharing files with people: rules, links, renames, archives, and the page in a browser.

mod archives;
mod changes;
mod links;
mod page;
mod page_uploads;
mod rules;

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::support::{Reply, Server, Site};

const KEY: &str = "a-key-that-is-long-enough";

/// Takes uploads from `ann` and `bob`, whose passwords are their names, and honours links.
fn shared(site: Site, flags: &[&str]) -> Server {
    site.write_beside("users", "ann:ann\nbob:bob\n");
    site.write_beside("key", KEY);
    site.serve(
        &[&["--upload", "--password-file", "users", "--link-key-file", "key"], flags].concat(),
    )
}

/// A request by `user`, or with "" by nobody. A PUT has a body.
fn ask(server: &Server, user: &str, method: &str, path: &str, fields: &[&str]) -> Reply {
    let secret =
        format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("{user}:{user}")));
    let fields: Vec<_> =
        fields.iter().copied().chain((!user.is_empty()).then_some(&*secret)).collect();
    server.connect().ask(method, path, &fields, if method == "PUT" { b"new" } else { b"" })
}

/// The statuses that nobody, ann and bob get, in that order.
fn statuses(server: &Server, method: &str, path: &str) -> [u16; 3] {
    ["", "ann", "bob"].map(|user| ask(server, user, method, path, &[]).status)
}

fn listed(reply: Reply) -> Vec<String> {
    let listing: Value = serde_json::from_slice(&reply.body).unwrap();
    let entries = listing["entries"].as_array().unwrap().iter();
    entries.map(|entry| entry["name"].as_str().unwrap().into()).collect()
}

/// The query that `pagepass sign` gives a URL.
fn sign(server: &Server, url: &str, flags: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pagepass"));
    command.args(["sign", "--link-key-file", &server.beside("key"), url]).args(flags);
    let link = String::from_utf8(pagepass_testkit::run(&mut command).stdout).unwrap();
    link.trim()[link.find('?').unwrap()..].into()
}

/// The names in a zip file, whose checksums Python has found right.
fn zipped(file: &str) -> Vec<String> {
    let script = "import sys, zipfile; z = zipfile.ZipFile(sys.argv[1]); assert not z.testzip(); print(*z.namelist(), sep='\\n')";
    let output =
        pagepass_testkit::run(Command::new("python3").args(["-X", "utf8", "-c", script, file]));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

fn contains(reply: &Reply, text: &str) -> bool {
    memchr::memmem::find(&reply.body, text.as_bytes()).is_some()
}
