//! Which method each command would take, given what the trials found.

use serde::Serialize;

use super::finding::{Finding, Status};
use crate::fs::kind::{Class, FileSystem};

#[derive(Serialize)]
pub struct Choice {
    pub command: &'static str,
    pub case: &'static str,
    /// `None` where a trial that decides it could not be made.
    pub method: Option<&'static str>,
    pub why: String,
}

/// A method, the mechanisms that it needs, and what speaks for it.
type Rung = (&'static str, &'static [&'static str], &'static str);

const COPYING: Rung = ("read-write", &[], "it works on everything");
const SENDING: &[Rung] = &[
    ("sendfile", &["sendfile"], "the socket takes the file's own pages"),
    ("mmap", &["mmap"], "it saves one of the two copies"),
    COPYING,
];
const RECEIVING: &[Rung] =
    &[("splice", &["pipes", "splice"], "the bytes go from the socket to the file"), COPYING];
const PASSING: &[Rung] = &[("splice", &["pipes"], "page references pass through a pipe"), COPYING];
const BY_THREAD: &[Rung] = &[("memory", &[], "FUSE can stall a loop, so another thread reads")];
const ENCRYPTING: Rung = ("read-write", &[], "TLS is done in user space");

pub fn choose(mechanisms: &[Finding], file_system: FileSystem) -> Vec<Choice> {
    let works = |name: &str| mechanisms.iter().any(|m| m.name == name && m.status == Status::Ok);
    let is_watched = works("inotify")
        && matches!(file_system.class(), Class::Memory | Class::Disk | Class::Layered);
    let small: &[Rung] = match is_watched {
        _ if !works("openat2") => {
            &[("memory", &[], "the cache is off without openat2, so each request reads them")]
        }
        true => &[("memory", &[], "they are cached, and inotify says when they change")],
        false => {
            &[("memory", &[], "they are read for each request, since changes here raise no event")]
        }
    };
    let (served, served_with_ktls): (&[Rung], &[Rung]) = match file_system.class() {
        Class::Fuse => (BY_THREAD, BY_THREAD),
        _ => (SENDING, &[("sendfile", &["ktls", "sendfile"], "the kernel encrypts"), ENCRYPTING]),
    };
    let within: &[Rung] = &[
        ("reflink", &["reflink"], "no byte moves"),
        ("copy-file-range", &["copy-file-range"], "the kernel copies"),
        PASSING[0],
        COPYING,
    ];
    let direct: &[Rung] = &[("direct", &["o-direct"], "the page cache stays as it was"), COPYING];
    let rdma: &[Rung] =
        &[("rdma", &["rdma"], "the card writes to the other machine's memory"), ENCRYPTING];
    let noticing: &[Rung] = match works("inotify") {
        true => &[("inotify", &[], "a new line is seen at once")],
        false => &[("polling", &[], "changes here raise no event, so it looks every second")],
    };
    let cases: [(_, _, &[Rung]); 18] = [
        ("serve", "files up to 8 KiB", small),
        ("serve", "larger files", served),
        ("serve", "HTTPS", &[ENCRYPTING]),
        ("serve", "HTTPS with --ktls", served_with_ktls),
        ("serve", "uploads", RECEIVING),
        ("relay", "16 KiB and more at a time", PASSING),
        ("copy", "within this file system", within),
        ("copy", "to another file system", PASSING),
        ("copy", "with --direct", direct),
        ("copy", "to HOST:PATH", &[ENCRYPTING]),
        ("copy", "to HOST:PATH with --plain", SENDING),
        ("copy", "to HOST:PATH with --rdma=auto", rdma),
        ("copy", "from an http:// URL", RECEIVING),
        ("pipe", "from a pipe", PASSING),
        ("follow", "noticing changes", noticing),
        ("follow", "to collect", &[ENCRYPTING]),
        ("follow", "to collect with --plain", SENDING),
        ("collect", "from follow --plain", RECEIVING),
    ];
    cases.map(|(command, case, ladder)| descend(command, case, ladder, mechanisms)).into()
}

fn descend(
    command: &'static str,
    case: &'static str,
    ladder: &[Rung],
    mechanisms: &[Finding],
) -> Choice {
    let mut passed_over = Vec::new();
    for &(method, needs, merit) in ladder {
        // Small pipes still splice, whereas a device that cannot be opened is of no use.
        let is_usable = |m: &Finding| {
            m.status == Status::Ok || (m.status == Status::Warning && m.name == "pipes")
        };
        match mechanisms.iter().find(|m| needs.contains(&&*m.name) && !is_usable(m)) {
            Some(Finding { name, status: Status::Unknown, .. }) => {
                let why = format!("{name} could not be tried");
                return Choice { command, case, method: None, why };
            }
            Some(lack) => passed_over.push(format!("no {}", lack.name)),
            None => {
                passed_over.push(merit.to_owned());
                return Choice { command, case, method: Some(method), why: passed_over.join("; ") };
            }
        }
    }
    unreachable!("every ladder ends in a rung that needs nothing")
}
