//! What is kept, for whom, and for how long.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pagepass_testkit::eventually;

use super::origin::Origin;
use super::*;
use crate::gateway::upstream::{OK, Upstream};

/// Answers with a new number each time, and with the request's `Reply` lines as its own.
fn counter() -> Upstream {
    let count = AtomicUsize::new(0);
    Upstream::new().answering(move |seen, _| {
        let asked = seen.fields.iter().filter(|(name, _)| name == "reply");
        let lines: String = asked.map(|(_, line)| format!("{line}\r\n")).collect();
        let (code, number) = (seen.field("code").unwrap_or("200"), count.fetch_add(1, Relaxed));
        format!("HTTP/1.1 {code} X\r\n{lines}Content-Length: 4\r\n\r\n{number:04}").into()
    })
}

/// Whether a request with the `second` fields gets the answer to one with the `first`.
fn is_reused(server: &Server, first: &[&str], second: &[&str]) -> bool {
    let path = format!("/{}", fastrand::u64(..));
    server.get(&path, first).body == server.get(&path, second).body
}

const MINUTE: &str = "Reply: Cache-Control: max-age=60";
const PUBLIC: &str = "Reply: Cache-Control: public, max-age=60";
const OLD: &str = "Reply: Last-Modified: Wed, 01 Jan 2020 00:00:00 GMT";

#[test]
fn what_was_meant_for_one_user_reaches_no_other() {
    let server = cache(&counter(), &["--store-lifetime=1h"]);
    let kept: [&[&str]; 5] = [
        &[],
        &[MINUTE],
        &[PUBLIC, "Authorization: a"],
        &[PUBLIC, "Cookie: a"],
        &[MINUTE, "Reply: Vary: A"],
    ];
    kept.iter().for_each(|first| assert!(is_reused(&server, first, &[]), "{first:?}"));
    let withheld: [&[&str]; 14] = [
        &["Authorization: a"],
        &[MINUTE, "Authorization: a"],
        &[MINUTE, "Cookie: session=a"],
        &[MINUTE, "Private-Token: a"],
        &["Reply: Cache-Control: max-age=60, must-revalidate", "Cookie: a"],
        &[PUBLIC, "Reply: Set-Cookie: session=a"],
        &["Reply: Cache-Control: max-age=60, PRIVATE"],
        &["Reply: Cache-Control: no-store"],
        &[MINUTE, "Cache-Control: no-store"],
        &[MINUTE, "Reply: Vary: X-Forwarded-For"],
        &[MINUTE, "Reply: Vary: A", "A: 1"],
        &[MINUTE, "Host: other"],
        &[MINUTE, "X-HTTP-Method-Override: DELETE"],
        &["Code: 404"],
    ];
    withheld.iter().for_each(|first| assert!(!is_reused(&server, first, &[]), "{first:?}"));
    // The origin never saw this field.
    assert!(!is_reused(&server, &[MINUTE, "Reply: Vary: A", "A: 1", "Connection: A"], &["A: 1"]));
    assert!(is_reused(&server, &[MINUTE], &["Cookie: a"]));
    assert!(!is_reused(&server, &[OLD], &["Cookie: a"]));
    assert!(!is_reused(&server, &[MINUTE, "Code: 404"], &["Authorization: a"]));
}

#[test]
fn those_who_waited_for_a_private_response_ask_for_their_own() {
    let upstream = Upstream::new();
    let server = cache(&upstream, &[]);
    let mut clients = [server.connect(), server.connect()];
    clients[0].begin("GET", "/a", &[]);
    let mut first = upstream.next().0;
    clients[1].begin("GET", "/a", &[]);
    first.send("HTTP/1.1 200 OK\r\nSet-Cookie: a\r\nCache-Control: max-age=9\r\nContent-Length: 4\r\n\r\nmi");
    upstream.next().0.send(OK);
    first.send("ne");
    assert_eq!(clients.map(|mut client| client.reply().text()), ["mine", "ok"]);
}

#[test]
fn a_hit_still_needs_the_sites_secret_and_its_auth_servers_leave() {
    let (site, token) = (Site::new(), "0123456789abcdef0123456789");
    site.write_beside("token", token);
    let server = cache_in(site, &counter(), &["--token-file=token"]);
    let secret = format!("Authorization: Bearer {token}");
    server.get("/a", &[MINUTE, &secret]);
    assert_eq!((status(&server.get("/a", &[&secret])), server.get("/a", &[]).status), ("hit", 401));

    let auth = format!("--forward-auth={}", counter());
    let server = cache(&counter(), &[&auth, "--forward-auth-header=Remote-User"]);
    assert!(is_reused(&server, &[MINUTE], &[]));
    assert!(!is_reused(&server, &[MINUTE, "Reply: Remote-User: a"], &[]));
    server.get("/a", &[MINUTE]);
    assert_eq!(server.get("/a", &["Code: 403"]).status, 403);
}

#[test]
fn a_rule_sets_a_lifetime_only_where_the_origin_states_none() {
    let server = cache(
        &counter(),
        &["--store-lifetime=*.deb 30d", "--store-lifetime=/dists/** 0", "--header=X-Ours: 1"],
    );
    let reuses = |path, fields| server.get(path, fields).body == server.get(path, fields).body;
    assert!(reuses("/a.deb", &[]) && reuses("/old", &[OLD]));
    assert!(!reuses("/b.deb", &["Reply: Cache-Control: max-age=0"]));
    assert!(!reuses("/dists/a.deb", &[OLD]) && !reuses("/plain", &[]));
    let reply = server.get("/a.deb", &[]);
    assert_eq!(
        reply.fields.iter().filter(|(name, _)| name == "date" || name == "x-ours").count(),
        2
    );
}

#[test]
fn a_stale_object_is_revalidated_and_stands_in_for_a_failing_origin_if_it_may() {
    let origin = Origin::new();
    let server = cache(&origin, &["--access-log=log", "--log-fields=store"]);
    let controls =
        ["max-age=0", "max-age=0, must-revalidate", "max-age=5, stale-if-error=1\r\nAge: 60"];
    for (number, control) in controls.iter().enumerate() {
        let path = format!("/{number}");
        origin.put_with(&path, b"old", &format!("Cache-Control: {control}\r\n"));
        assert_eq!(status(&server.get(&path, &[])), STORED);
        let reply = server.get(&path, &[]);
        assert_eq!((status(&reply), &*reply.text()), ("fwd=stale; fwd-status=304", "old"));
        assert_eq!(server.get(&path, &[&reply.echo("etag", "If-None-Match")]).status, 304);
    }
    origin.state().is_down = true;
    assert_eq!(["/0", "/1", "/2"].map(|path| server.get(path, &[]).status), [200, 502, 502]);
    assert_eq!(server.connect().ask("HEAD", "/0", &[], b"").field("content-length"), Some("3"));
    origin.state().is_down = false;
    origin.put("/0", b"new");
    assert_eq!(server.get("/0", &[]).text(), "new");
    eventually("the log tells", || {
        let log = std::fs::read_to_string(server.beside("log")).unwrap();
        ["miss", "revalidated", "stale", "pass"]
            .iter()
            .all(|it| log.contains(&format!("store={it}")))
    });
    assert_eq!(server.metric("store_requests_total{result=\"revalidated\"}"), 6);
}

#[test]
fn stale_while_revalidate_answers_at_once_and_refreshes_once() {
    let upstream = Upstream::new();
    let server = cache(&upstream, &[]);
    let mut client = server.connect();
    client.begin("GET", "/a", &[]);
    let lines = "Cache-Control: max-age=5, stale-while-revalidate=600\r\nConnection: close\r\nContent-Length: 3";
    upstream.next().0.send(format!("HTTP/1.1 200 OK\r\nAge: 9\r\n{lines}\r\n\r\nold"));
    client.reply();
    (0..3).for_each(|_| assert_eq!(client.get("/a").text(), "old"));
    upstream.next().0.send(format!("HTTP/1.1 200 OK\r\n{lines}\r\n\r\nnew"));
    eventually("it is refreshed", || client.get("/a").text() == "new");
    assert!(upstream.is_untouched());
}

#[test]
fn a_write_invalidates_and_a_response_that_it_overtook_is_not_stored() {
    let server = cache(&counter(), &[]);
    let before = ["/a", "/b", "/c"].map(|path| server.get(path, &[MINUTE]).body);
    server.connect().ask("POST", "/a", &["Reply: Location: b"], b"x");
    server.connect().ask("POST", "/c", &["Code: 500"], b"x");
    let after = ["/a", "/b", "/c"].map(|path| server.get(path, &[]).body);
    assert_eq!([0, 1, 2].map(|at| before[at] == after[at]), [false, false, true]);

    let upstream = Upstream::new();
    let server = cache(&upstream, &[]);
    let (mut reader, mut writer) = (server.connect(), server.connect());
    reader.begin("GET", "/a", &[]);
    let mut slow = upstream.next().0;
    writer.begin("DELETE", "/a", &[]);
    upstream.next().0.send(OK);
    writer.reply();
    slow.send("HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nContent-Length: 3\r\n\r\nold");
    assert_eq!(reader.reply().text(), "old");
    assert_eq!(server.get("/a", &["Cache-Control: only-if-cached"]).status, 504);
}

#[test]
fn redirects_are_followed_to_listed_hosts_without_secrets_or_the_targets_lifetime() {
    let (cdn, unlisted) = (Origin::new(), Upstream::new());
    let spy = Upstream::echo();
    cdn.put("/blob", b"one");
    let listed = [&cdn.upstream, &spy].map(|it| format!("--store-follow={}", it.address));
    let flags =
        [&listed[0], &listed[1], "--store-lifetime=/fixed 1h", "--proxy-header=X-Key: secret"];
    let server = cache(&counter(), &flags);
    let via = |path, to: String, more| {
        server.get(path, &["Code: 302", &format!("Reply: Location: {to}"), more])
    };
    let blob = |path| via(path, format!("{cdn}/blob"), "A: b");
    assert_eq!([blob("/fixed"), blob("/fixed")].each_ref().map(status), [STORED, "hit"]);
    assert_eq!(
        [blob("/latest"), blob("/latest")].each_ref().map(status),
        [STORED, "fwd=stale; fwd-status=304"]
    );
    cdn.put("/blob", b"two");
    assert_eq!([blob("/fixed").text(), blob("/latest").text()], ["one", "two"]);

    let told = via("/spy", format!("{spy}/"), "Authorization: secret").text();
    assert!(
        told.starts_with("GET / ") && !told.contains("secret") && !told.contains("forwarded"),
        "{told}"
    );
    assert_eq!(via("/mine", format!("{cdn}/blob"), "Authorization: a").text(), "two");
    assert_eq!(server.get("/mine", &["Cache-Control: only-if-cached, max-stale"]).status, 504);
    assert_eq!(via("/other", format!("{unlisted}/"), "A: b").status, 302);
    assert!(unlisted.is_untouched());
}

#[test]
fn two_tiers_with_a_hash_of_the_path_fetch_and_keep_each_object_once() {
    let origin = Origin::new();
    let shards = [cache(&origin, &[]), cache(&origin, &[])];
    let [first, second] = shards.each_ref().map(|shard| shard.url(""));
    let edge = |a: &String, b| cache(a, &[&format!("--proxy=/={b}"), "--proxy-balance=path-hash"]);
    let edges = [edge(&first, &second), edge(&second, &first)];
    for path in (0..40).map(|number| format!("/{number}")) {
        origin.put(&path, path.as_bytes());
        edges.iter().for_each(|edge| assert_eq!(edge.get(&path, &[]).text(), path));
    }
    assert_eq!(origin.state().requests, 40);
    assert!(shards.iter().all(|shard| shard.metric("store_objects") > 0));
}

#[test]
fn neither_a_header_rule_nor_a_trusted_proxy_makes_one_response_anothers() {
    let flags = ["--store-lifetime=1h", "--header=Cache-Control:", "--trusted-proxy=127.0.0.1"];
    let server = cache(&counter(), &flags);
    assert!(is_reused(&server, &["Reply: Cache-Control: max-age=0"], &[]));
    assert!(!is_reused(&server, &["Reply: Cache-Control: private"], &[]));
    assert!(is_reused(
        &server,
        &["X-Forwarded-For: 10.0.0.1", "Forwarded: for=a;host=b"],
        &["Forwarded: host=b"]
    ));
    for told in ["X-Forwarded-Host: a", "X-Forwarded-User: a", "Forwarded: host=a"] {
        assert!(!is_reused(&server, &[told], &[]) && is_reused(&server, &[told], &[told]));
    }
}
