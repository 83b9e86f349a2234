//! `--store`, against a scripted upstream, an origin of files, and real package managers.

mod disk;
mod fills;
mod origin;
mod programs;
mod rules;

use std::fmt::Display;

use pagepass_testkit::eventually;

use crate::support::{Reply, Server, Site};

/// A server that stores in `store` what `upstream` answers for any path.
fn cache(upstream: &impl Display, flags: &[&str]) -> Server {
    cache_in(Site::new(), upstream, flags)
}

fn cache_in(site: Site, upstream: &impl Display, flags: &[&str]) -> Server {
    let proxy = format!("--proxy=/={upstream}");
    let own = [&proxy, "--store=store", "--listen=0", "--metrics=0", "--workers=2"];
    let mut command = site.command(&[&own, flags].concat());
    site.start(&mut command)
}

/// Waits until all that has been fetched is on the disk.
fn settle(server: &Server) {
    eventually("the store is saved", || server.metric("store_unsaved_objects") == 0);
}

/// Kills the server, and starts another on its store.
fn restart(
    Server { mut daemon, site, .. }: Server,
    upstream: &impl Display,
    flags: &[&str],
) -> Server {
    daemon.signal(pagepass_testkit::Signal::KILL);
    daemon.wait();
    cache_in(site, upstream, flags)
}

/// `Cache-Status`, without our name and the time left.
fn status(reply: &Reply) -> &str {
    let own = reply.fields.iter().rfind(|(name, _)| name == "cache-status").unwrap();
    own.1.trim_start_matches("pagepass; ").split("; ttl=").next().unwrap()
}

const STORED: &str = "fwd=miss; stored; fwd-status=200";
