//! Reading objects while they arrive.

use std::io::Read;
use std::process::{Command, Stdio};

use pagepass_testkit::{assert_same, bytes, eventually, need};

use super::origin::Origin;
use super::*;
use crate::gateway::upstream::{Upstream, chunked};
use crate::support::Client;

const MIB: usize = 1 << 20;
const FRESH: &str = "Cache-Control: max-age=3600\r\nAccept-Ranges: bytes\r\n";

fn whole(etag: &str, len: usize) -> String {
    format!("HTTP/1.1 200 OK\r\n{FRESH}ETag: \"{etag}\"\r\nContent-Length: {len}\r\n\r\n")
}

fn part(etag: &str, body: &[u8], range: std::ops::Range<usize>) -> Vec<u8> {
    let (first, last, size, len) = (range.start, range.end - 1, body.len(), range.len());
    let lines = format!("Content-Range: bytes {first}-{last}/{size}\r\nContent-Length: {len}");
    let head = format!("HTTP/1.1 206 Part\r\n{FRESH}ETag: \"{etag}\"\r\n{lines}\r\n\r\n");
    [head.as_bytes(), &body[range]].concat()
}

fn begin(server: &Server, fields: &[&str]) -> Client {
    let mut client = server.connect();
    client.begin("GET", "/a", fields);
    client
}

/// What a client gets before its connection ends, in whatever way.
fn until_cut(client: &mut Client) -> Vec<u8> {
    let mut got = Vec::new();
    let _ = client.0.read_to_end(&mut got);
    got
}

#[test]
fn all_clients_read_one_fetch_as_it_arrives_though_the_first_leaves() {
    let (upstream, body) = (Upstream::new(), bytes(1, 2 * MIB));
    let server = cache(&upstream, &["--stall-timeout=1s"]);
    let first = begin(&server, &[]);
    let (mut peer, _) = upstream.next();
    let mut clients: Vec<_> = (0..20).map(|_| begin(&server, &[])).collect();
    rustix::net::sockopt::set_socket_linger(first.0.get_ref(), Some(Default::default())).unwrap();
    drop(first);
    peer.send(whole("1", body.len())).send(&body[..1000]);
    clients.push(begin(&server, &[]));
    for client in &mut clients {
        assert_eq!(status(&client.head()), "fwd=miss; collapsed");
        assert_same(&client.bytes(1000), &body[..1000]);
    }
    // Waiting for the origin is no stall of theirs.
    std::thread::sleep(std::time::Duration::from_secs(2));
    std::thread::scope(|scope| {
        for client in &mut clients {
            scope.spawn(|| assert_same(&client.bytes(body.len() - 1000), &body[1000..]));
        }
        peer.send(&body[1000..]);
    });
    assert_eq!(status(&server.get("/a", &[])), "hit");
    assert!(upstream.is_untouched());
    assert!(server.sent_by("sendfile") >= 21 * body.len() as u64);
    assert_eq!(server.metric("store_fetched_bytes_total"), body.len() as u64);
    eventually("all are counted", || {
        server.metric("store_saved_bytes_total") == 22 * body.len() as u64
    });
}

#[test]
fn a_body_of_unstated_length_is_followed_by_every_protocol_and_method() {
    need!("curl");
    let body = bytes(2, MIB);
    let plain = ["--http1.0", "--http1.1", "--http2-prior-knowledge"];
    let ways = [
        ("http", "--method=sendfile", &plain[..]),
        ("http", "--method=read-write", &plain),
        ("https", "--tls-cert=site.pem", &["--http1.1", "--http2"]),
    ];
    for (scheme, flag, versions) in ways {
        let (upstream, site) = (Upstream::new(), Site::new());
        let certificate = crate::tls::certify(&site, "site", &["localhost"]);
        let server = cache_in(site, &upstream, &[flag]);
        let url = format!("{scheme}://localhost:{}/a", server.address.port());
        let curl = |version| {
            let mut curl = Command::new("curl");
            curl.args(["-qsSfN", "--noproxy", "*", "--cacert", &certificate, version, &url]);
            curl.stdout(Stdio::piped()).spawn().unwrap()
        };
        let mut readers: Vec<_> = versions.iter().copied().map(curl).collect();
        let (mut peer, wire) = (upstream.next().0, chunked(&body, &[100, 70_000]));
        peer.send(format!("HTTP/1.1 200 OK\r\n{FRESH}Transfer-Encoding: chunked\r\n\r\n"))
            .send(&wire[..200]);
        for reader in &mut readers {
            let mut start = [0; 100];
            reader.stdout.as_mut().unwrap().read_exact(&mut start).unwrap();
            assert_same(&start, &body[..100]);
        }
        peer.send(&wire[200..]);
        for output in readers.into_iter().map(|reader| reader.wait_with_output().unwrap()) {
            assert!(output.status.success());
            assert_same(&output.stdout, &body[100..]);
        }
        assert_same(&curl(versions[1]).wait_with_output().unwrap().stdout, &body);
        assert!(upstream.is_untouched());
    }
}

#[test]
fn a_cut_fetch_resumes_by_range_with_no_client_left() {
    let (upstream, body) = (Upstream::new(), bytes(3, MIB));
    let server = cache(&upstream, &[]);
    let mut client = begin(&server, &[]);
    upstream.next().0.send(whole("1", MIB)).send(&body[..50_000]);
    client.head();
    drop(client);
    let (mut peer, seen) = upstream.next();
    assert_eq!(
        (seen.field("range"), seen.field("if-range")),
        (Some("bytes=50000-1048575"), Some("\"1\""))
    );
    peer.send(part("1", &body, 50_000..MIB));
    assert_same(&server.get("/a", &[]).body, &body);
}

#[test]
fn an_origin_that_ignores_ranges_is_resumed_all_the_same() {
    let (upstream, body) = (Upstream::new(), bytes(4, MIB));
    let server = cache(&upstream, &[]);
    let mut client = begin(&server, &[]);
    upstream.next().0.send(whole("1", MIB)).send(&body[..300_000]);
    upstream.next().0.send(whole("1", MIB)).send(&body);
    assert_same(&client.reply().body, &body);
}

#[test]
fn two_versions_are_never_joined() {
    let (old, new) = (bytes(5, 200_000), bytes(6, 200_000));
    let longer = [&new[..], b"more"].concat();
    let answers = [
        [whole("2", new.len()).as_bytes(), &new].concat(),
        part("2", &new, 50_000..200_000),
        part("1", &longer, 50_000..200_000),
        part("1", &new, 60_000..200_000),
    ];
    for answer in answers {
        let upstream = Upstream::new();
        let server = cache(&upstream, &[]);
        let mut client = begin(&server, &[]);
        upstream.next().0.send(whole("1", old.len())).send(&old[..50_000]);
        let mut peer = upstream.next().0;
        let _ = std::io::Write::write_all(peer.0.0.get_mut(), &answer);
        client.head();
        assert_same(&until_cut(&mut client), &old[..50_000]);
        drop(peer);
        let mut client = begin(&server, &[]);
        let (mut peer, seen) = upstream.next();
        assert_eq!(seen.field("range"), None);
        peer.send(whole("2", new.len())).send(&new);
        assert_same(&client.reply().body, &new);
    }
}

#[test]
fn a_cut_body_without_a_validator_is_cut_for_its_readers_and_forgotten() {
    let upstream = Upstream::new();
    let server = cache(&upstream, &[]);
    for _ in 0..2 {
        let mut client = begin(&server, &[]);
        upstream.next().0.send(format!(
            "HTTP/1.1 200 OK\r\n{FRESH}Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"
        ));
        client.head();
        assert_eq!(until_cut(&mut client), b"2\r\nab\r\n");
    }
}

#[test]
fn a_range_far_ahead_of_a_fetch_gets_its_own_and_the_first_stops_there() {
    let (upstream, body) = (Upstream::new(), bytes(7, 4 * MIB));
    let server = cache(&upstream, &[]);
    let mut client = begin(&server, &[]);
    let mut first = upstream.next().0;
    first.send(whole("1", body.len())).send(&body[..1000]);
    client.head();
    let mut ranger = begin(&server, &["Range: bytes=3145728-"]);
    let (mut second, seen) = upstream.next();
    assert_eq!(seen.field("range"), Some("bytes=3145728-4194303"));
    second.send(part("1", &body, 3 * MIB..4 * MIB));
    assert_same(&ranger.reply().body, &body[3 * MIB..]);
    first.send(&body[1000..3 * MIB]);
    assert_same(&client.bytes(body.len()), &body);
    assert!(first.is_closed());
}

#[test]
fn ranges_of_a_cold_object_add_up_across_a_restart() {
    let (origin, body) = (Origin::new(), bytes(8, 12 * MIB));
    origin.put("/a", &body);
    let server = cache(&origin, &[]);
    for result in ["fwd=miss; stored; fwd-status=206", "hit"] {
        let reply = server.get("/a", &["Range: bytes=9000000-9099999"]);
        assert_eq!((reply.status, status(&reply)), (206, result));
        assert_same(&reply.body, &body[9_000_000..9_100_000]);
    }
    assert_eq!(origin.state().sent, 100_000);
    settle(&server);
    let server = restart(server, &origin, &[]);
    assert_same(&server.get("/a", &[]).body, &body);
    assert_eq!(origin.state().sent, body.len());
    let reply = server.get("/a", &["Range: bytes=0-1,5-6"]);
    assert!(reply.field("content-type").unwrap().starts_with("multipart/byteranges"));
    assert_eq!(server.get("/a", &["Range: bytes=99999999-"]).status, 416);
}

#[test]
fn a_stored_part_of_an_older_version_costs_no_client_its_response() {
    let (origin, new) = (Origin::new(), bytes(10, MIB));
    origin.put("/a", &bytes(9, MIB));
    let server = cache(&origin, &[]);
    server.get("/a", &["Range: bytes=0-99999"]);
    settle(&server);
    origin.put("/a", &new);
    assert_same(&server.get("/a", &[]).body, &new);
}

/// Clients ask for random ranges while responses are cut, files change, objects are evicted and the
/// server is killed. Each gets the start of what its head promised, from the version that it named.
#[test]
fn seeded_faults_never_give_a_wrong_byte() {
    let (origin, mut rng) = (Origin::new(), fastrand::Rng::with_seed(19));
    let bodies: Vec<_> =
        (0..40).map(|seed| bytes(seed, [900, 200_000, 3 * MIB][seed as usize % 3])).collect();
    let flags = ["--store-size=7M", "--error-log=off"];
    let (mut server, mut versions, mut whole) = (cache(&origin, &flags), 0, 0);
    origin.state().cuts = Some(rng.fork());
    for round in 0..12 {
        for _ in 0..if round == 0 { 9 } else { 2 } {
            origin.put(&format!("/{}", versions % 9), &bodies[versions]);
            versions += 1;
        }
        let ask = |address, mut rng: fastrand::Rng| {
            let (file, mut client) = (rng.usize(..9), Client::connect(address));
            let first = if rng.bool() { 0 } else { rng.usize(..bodies[file].len()) };
            let range = format!("Range: bytes={first}-");
            let fields = [
                "Connection: close",
                if first > 0 { &range } else { "A: b" },
                ["A: b", "Cache-Control: no-cache"][rng.usize(..4) / 3],
            ];
            client.begin("GET", &format!("/{file}"), &fields);
            (client, first)
        };
        let clients: Vec<_> = (0..12).map(|_| ask(server.address, rng.fork())).collect();
        let check = |(mut client, first): (Client, usize)| {
            let got = until_cut(&mut client);
            let Some(end) = got.windows(4).position(|it| it == b"\r\n\r\n") else { return 0 };
            let head = String::from_utf8_lossy(&got[..end]);
            let Some(version) = head.split('"').nth(1) else { return 0 };
            let body = &bodies[version.parse::<usize>().unwrap() - 1];
            let expected = &body[if head.starts_with("HTTP/1.1 206") { first } else { 0 }..];
            assert_same(&got[end + 4..], &expected[..got.len() - end - 4]);
            usize::from(got.len() - end - 4 == expected.len())
        };
        server = std::thread::scope(|scope| {
            let readers: Vec<_> =
                clients.into_iter().map(|it| scope.spawn(move || check(it))).collect();
            if round % 3 == 1 {
                std::thread::sleep(std::time::Duration::from_millis(rng.u64(..60)));
                server = restart(server, &origin, &flags);
            }
            whole += readers.into_iter().map(|reader| reader.join().unwrap()).sum::<usize>();
            server
        });
    }
    assert!(whole >= 60, "only {whole} responses were whole");
}

#[test]
fn a_range_far_ahead_in_an_object_without_a_validator_passes() {
    let upstream = Upstream::new();
    let server = cache(&upstream, &[]);
    let mut client = begin(&server, &[]);
    let mut first = upstream.next().0;
    first.send(format!("HTTP/1.1 200 OK\r\n{FRESH}Content-Length: 9000000\r\n\r\n"));
    client.head();
    let mut ranger = begin(&server, &["Range: bytes=8999999-"]);
    let lines = "Content-Range: bytes 8999999-8999999/9000000\r\nContent-Length: 1";
    upstream.next().0.send(format!("HTTP/1.1 206 Part\r\n{lines}\r\n\r\nz"));
    assert_eq!(ranger.reply().outcome(), (206, &b"z"[..]));
}

#[test]
fn a_drain_lets_readers_on_every_worker_finish() {
    let (upstream, body) = (Upstream::new(), bytes(11, MIB));
    let server = cache(&upstream, &[]);
    let mut first = begin(&server, &[]);
    let mut peer = upstream.next().0;
    peer.send(whole("1", MIB));
    first.head();
    let mut second = begin(&server, &[]);
    second.head();
    rustix::net::sockopt::set_socket_linger(first.0.get_ref(), Some(Default::default())).unwrap();
    drop(first);
    server.daemon.signal(pagepass_testkit::Signal::TERM);
    eventually("it stops listening", || std::net::TcpStream::connect(server.address).is_err());
    peer.send(&body);
    assert_same(&second.bytes(MIB), &body);
}
