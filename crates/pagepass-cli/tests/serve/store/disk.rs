//! The folder: restarts, damage, its size, a disk that fails, and purges.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pagepass_testkit::{Signal, assert_same, bytes, eventually, is_root, skip};

use super::origin::Origin;
use super::*;
use crate::gateway::upstream::{Upstream, chunked};
use crate::support::{Client, Mount};

const TOKEN: &str = "0123456789abcdef0123456789";

fn files(site: &Site) -> Vec<PathBuf> {
    let list =
        |path: PathBuf| fs::read_dir(path).into_iter().flatten().map(|it| it.unwrap().path());
    list(site.beside("store").into()).flat_map(list).collect()
}

fn room(site: &Site) -> u64 {
    files(site).iter().filter_map(|path| path.metadata().ok()).map(|it| it.len()).sum()
}

#[test]
fn objects_outlive_a_kill_and_a_stop_under_the_sandbox() {
    let (origin, bodies) = (Origin::new(), [bytes(1, 0), bytes(2, 900), bytes(3, 300_000)]);
    let flags =
        [&["--sandbox"][..], if is_root() { &["--user=65534:65534"] } else { &[] }].concat();
    let site = Site::new();
    fs::set_permissions(site.beside(""), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let mut server = cache_in(site, &origin, &flags);
    for (number, body) in bodies.iter().enumerate() {
        origin.put(&format!("/{number}"), body);
        assert_eq!(status(&server.get(&format!("/{number}"), &[])), STORED);
    }
    server.daemon.signal(Signal::TERM);
    assert!(server.daemon.wait().success());
    let server = restart(cache_in(server.site, &origin, &flags), &origin, &flags);
    for (number, body) in bodies.iter().enumerate() {
        let reply = server.get(&format!("/{number}"), &[]);
        assert_eq!(status(&reply), "hit");
        assert_same(&reply.body, body);
    }
}

#[test]
fn what_a_power_cut_could_leave_is_a_miss() {
    let (origin, bodies) = (Origin::new(), [bytes(1, 900), bytes(2, 300_000)]);
    let damages: [fn(&PathBuf, Vec<u8>); 4] = [
        |path, bytes| fs::write(path, &bytes[..bytes.len() / 2]).unwrap(),
        |path, mut bytes| {
            let middle = bytes.len() / 2;
            bytes[middle..].fill(0);
            // A body is synced before a record names it.
            path.extension().map_or_else(|| fs::write(path, bytes).unwrap(), drop);
        },
        |path, _| fs::remove_file(path).unwrap(),
        |path, bytes| {
            fs::write(path, &bytes[..if path.extension().is_some() { 9 } else { 0 }]).unwrap()
        },
    ];
    let mut server = cache(&origin, &[]);
    bodies.iter().enumerate().for_each(|(number, body)| origin.put(&format!("/{number}"), body));
    for (damage, bodies_only) in damages.into_iter().zip([true, false, true, false]) {
        let before = origin.state().requests;
        for (number, body) in bodies.iter().enumerate() {
            assert_same(&server.get(&format!("/{number}"), &[]).body, body);
        }
        assert!(origin.state().requests > before);
        settle(&server);
        assert_eq!(files(&server).len(), 3);
        for path in files(&server).iter().filter(|it| !bodies_only || it.extension().is_some()) {
            damage(path, fs::read(path).unwrap());
        }
        server = restart(server, &origin, &[]);
    }
    assert_same(&server.get("/1", &[]).body, &bodies[1]);
}

#[test]
fn a_folder_of_other_files_or_another_version_is_refused() {
    for (name, text, cause) in [
        ("notes", "mine", "holds other files"),
        ("format", "pagepass store 2\n", "another version"),
    ] {
        let site = Site::new();
        let path = site.write_beside(&format!("store/{name}"), text);
        for mode in ["--check", "--workers=1"] {
            let output = site
                .command(&["--proxy=/=http://127.0.0.1:1", "--store=store", "--listen=0", mode])
                .output()
                .unwrap();
            assert!(
                !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause)
            );
        }
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
    let served = Site::new()
        .command(&["root", "--proxy=/a=http://127.0.0.1:1", "--store=root/s", "--check"])
        .output();
    assert!(String::from_utf8_lossy(&served.unwrap().stderr).contains("folder that is served"));
}

#[test]
fn a_scan_keeps_to_the_size_spares_hot_objects_and_cuts_no_reader() {
    let (origin, small, large) = (Origin::new(), bytes(1, 200_000), bytes(2, 7 << 20));
    let server = cache(&origin, &["--store-size=16M"]);
    origin.put("/large", &large);
    let mut slow = Client::narrow(server.address);
    slow.begin("GET", "/large", &[]).head();
    eventually("it is fetched", || server.metric("store_fetched_bytes_total") == 7 << 20);
    for number in (0..5).chain(0..150) {
        let path = format!("/{number}");
        origin.put(&path, &small);
        assert_same(&server.get(&path, &[]).body, &small);
        assert!(server.metric("store_bytes") <= 16 << 20);
    }
    eventually("the files follow", || room(&server) <= 16 << 20);
    (0..5).for_each(|number| assert_eq!(status(&server.get(&format!("/{number}"), &[])), "hit"));
    assert_eq!(server.get("/large", &["Cache-Control: only-if-cached"]).status, 504);
    assert_same(&slow.bytes(large.len()), &large);
}

#[test]
fn an_object_over_half_of_the_store_passes_whether_or_not_it_says_so() {
    let body = bytes(3, 3 << 20);
    let framed = [
        [format!("Content-Length: {}\r\n\r\n", body.len()).as_bytes(), &body].concat(),
        [&b"Transfer-Encoding: chunked\r\n\r\n"[..], &chunked(&body, &[90_000])].concat(),
    ];
    for rest in framed {
        let upstream = Upstream::new().answering(move |_, _| {
            [&b"HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\n"[..], &rest].concat()
        });
        let server = cache(&upstream, &["--store-size=2M"]);
        (0..2).for_each(|_| assert_same(&server.get("/a", &[]).body, &body));
        eventually("nothing is kept", || files(&server).is_empty());
    }
}

/// A server whose writes fail beyond 500 KiB.
fn with_small_files(upstream: &impl Display) -> Server {
    let (site, mut command) = (Site::new(), Command::new("bash"));
    command.current_dir(site.beside("")).args([
        "-c",
        "trap '' XFSZ; ulimit -f 500; exec \"$@\"",
        "-",
    ]);
    command.args([
        env!("CARGO_BIN_EXE_pagepass"),
        "serve",
        "--store=store",
        "--listen=0",
        "--metrics=0",
    ]);
    site.start(command.arg(format!("--proxy=/={upstream}")))
}

#[test]
fn without_a_disk_a_stalled_reader_is_left_to_a_fetch_of_its_own() {
    let (upstream, body) = (Upstream::new(), bytes(7, 16 << 20));
    let server = with_small_files(&upstream);
    let mut clients = [Client::narrow(server.address), server.connect()];
    clients.iter_mut().for_each(|client| _ = client.begin("GET", "/a", &[]));
    let mut peer = upstream.next().0;
    let lines =
        format!("Cache-Control: max-age=60\r\nETag: \"1\"\r\nContent-Length: {}", body.len());
    let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{lines}\r\n\r\n");
    peer.send(&head);
    clients.iter_mut().for_each(|client| _ = client.head());
    let again = [head.as_bytes(), &body].concat();
    let _upstream = upstream.answering(move |_, _| again.clone());
    std::thread::scope(|scope| {
        scope.spawn(|| _ = peer.send(&body));
        clients.iter_mut().rev().for_each(|client| assert_same(&client.bytes(body.len()), &body));
    });
}

#[test]
fn a_write_that_fails_half_way_costs_no_reader_its_response() {
    let (upstream, body) = (Upstream::new(), bytes(4, 3 << 20));
    let server = with_small_files(&upstream);
    let mut clients: Vec<_> = (0..3).map(|_| server.connect()).collect();
    clients.iter_mut().for_each(|client| _ = client.begin("GET", "/a", &[]));
    let mut peer = upstream.next().0;
    peer.send(format!(
        "HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nContent-Length: {}\r\n\r\n",
        body.len()
    ));
    clients.iter_mut().for_each(|client| _ = client.head());
    std::thread::scope(|scope| {
        for client in &mut clients {
            scope.spawn(|| assert_same(&client.bytes(body.len()), &body));
        }
        peer.send(&body);
    });
    server.daemon.line("requests pass through");
    assert_eq!((server.metric("store_faults_total"), server.metric("store_objects")), (1, 0));
}

#[test]
fn requests_pass_when_the_folder_is_gone() {
    let (origin, body) = (Origin::new(), bytes(5, 300_000));
    let server = cache(&origin, &[]);
    fs::remove_dir_all(server.beside("store")).unwrap();
    origin.put("/a", &body);
    (0..2).for_each(|_| assert_same(&server.get("/a", &[]).body, &body));
    server.daemon.line("requests pass through");
}

#[test]
fn the_store_leaves_a_small_disk_room_and_gives_way_to_others() {
    let (origin, site, body) = (Origin::new(), Site::new(), bytes(6, 500_000));
    let Some(_mount) = Mount::new(
        &["mount", "-t", "tmpfs", "-o", "size=8M", "none"],
        site.beside("store").as_ref(),
    ) else {
        skip!("this user may not mount");
    };
    let server = cache_in(site, &origin, &["--store-size=1G"]);
    for number in 0..30 {
        origin.put(&format!("/{number}"), &body);
        assert_same(&server.get(&format!("/{number}"), &[]).body, &body);
    }
    assert!(server.metric("store_evictions_total") > 0);
    let mut other = fs::File::create(server.beside("store/other")).unwrap();
    eventually("the store shrinks", || {
        let _ = std::io::Write::write_all(&mut other, &body);
        assert_same(&server.get("/0", &[]).body, &body);
        server.metric("store_bytes") < 7 << 20
    });
}

#[test]
fn a_purge_needs_its_token_covers_every_host_and_lasts() {
    let (origin, site) = (Origin::new(), Site::new());
    site.write_beside("token", TOKEN);
    let flags = ["--purge-token-file=token"];
    let mut server = cache_in(site, &origin, &flags);
    let paths = ["/a?1", "/a?2", "/p/1", "/%70/2", "/q"];
    paths.iter().for_each(|path| origin.put(path, b"x"));
    let hits = |server: &Server| {
        let is_hit = |path: &&str| {
            ["Host: a", "Host: b"].map(|host| status(&server.get(path, &[host])) == "hit")
        };
        paths
            .iter()
            .map(is_hit)
            .inspect(|both| assert_eq!(both[0], both[1]))
            .map(|it| it[0])
            .collect::<Vec<_>>()
    };
    let purge = |server: &Server, path, token: &str| {
        server.connect().ask("PURGE", path, &[&format!("Authorization: Bearer {token}")], b"")
    };
    assert_eq!(hits(&server), [false; 5]);
    assert_eq!(purge(&server, "/*", "wrong").status, 401);
    for restarts in [false, true] {
        assert_eq!(hits(&server), [true; 5]);
        settle(&server);
        assert_eq!(purge(&server, "/a?1", TOKEN).text(), "purged: 2\n");
        assert_eq!(purge(&server, "/p/*", TOKEN).status, 200);
        if restarts {
            server = restart(server, &origin, &flags);
            eventually("the files are swept", || files(&server).len() == 4);
        }
        assert_eq!(hits(&server), [false, true, false, false, true]);
    }
    assert_eq!(purge(&cache(&origin, &[]), "/*", TOKEN).status, 403);
}

#[test]
fn a_small_body_that_is_just_behind_its_head_gets_no_file_and_a_late_one_streams() {
    const HEAD: &str = "HTTP/1.1 200 OK\r\nCache-Control: max-age=99\r\nConnection: close\r\nContent-Length: 4\r\n\r\n";
    let upstream = Upstream::new();
    let server = cache(&upstream, &[]);
    let mut client = Client::connect(server.address);
    for number in 0..20 {
        client.begin("GET", &format!("/{number}"), &[]);
        let (mut peer, _) = upstream.next();
        peer.send(HEAD);
        std::thread::sleep(std::time::Duration::from_millis(3));
        peer.send("body");
        assert_eq!(client.reply().outcome(), (200, &b"body"[..]));
    }
    settle(&server);
    // On a busy machine, some are late.
    assert!(files(&server.site).len() < 35, "{:?}", files(&server.site));

    client.begin("GET", "/late", &[]);
    let (mut peer, _) = upstream.next();
    peer.send(HEAD).send("bo");
    assert_eq!((client.head().status, client.bytes(2)), (200, b"bo".into()));
    peer.send("dy");
    assert_eq!(client.bytes(2), b"dy");
}
