//! The file cache: never stale, and bounded.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::symlink;

use pagepass_testkit::{Signal, assert_same, bytes, eventually, need, skip};

use crate::siblings::pack;
use crate::support::{Client, F, Mount, Server, Site};

/// Asks until the answer comes from the cache.
fn heat(server: &Server, client: &mut Client, path: &str) {
    eventually("the path is cached", || {
        let misses = server.metric("cache_misses_total");
        client.get(path);
        server.metric("cache_misses_total") == misses
    });
}

fn relink(site: &Site, target: &str, link: impl AsRef<std::path::Path>) {
    symlink(target, site.beside("link")).unwrap();
    fs::rename(site.beside("link"), link).unwrap();
}

/// Changes the tree under `d/` in one of the ways that people do. Many fail for want of a file.
fn change(site: &Site, random: &mut fastrand::Rng) -> std::io::Result<()> {
    let mut directory = || ["d/a", "d/b", "d/a/c"][random.usize(..3)];
    let (one, other) = (directory(), directory());
    let (file, second) =
        (site.path(one).join(["x", "y"][random.usize(..2)]), site.path(other).join("y"));
    let content = bytes(random.u64(..), [0, 10, 10, 3000, 70_000][random.usize(..5)]);
    match random.u8(..12) {
        0..=2 => fs::create_dir_all(site.path(one)).and_then(|()| fs::write(file, content)),
        3 => OpenOptions::new().append(true).open(file)?.write_all(&content),
        4 => OpenOptions::new().write(true).open(file)?.write_all(&content),
        5 => fs::write(site.path("d/next"), content)
            .and_then(|()| fs::rename(site.path("d/next"), file)),
        6 => fs::remove_file(file),
        7 => fs::rename(file, second),
        8 => fs::rename(site.path(one), site.path(other)),
        9 => fs::remove_dir_all(site.path(one)),
        10 => {
            // Through a hard link in a directory that is never asked for.
            let _ = fs::remove_file(site.path("d/hard"));
            fs::hard_link(file, site.path("d/hard"))
                .and_then(|()| fs::write(site.path("d/hard"), content))
        }
        _ => {
            let _ = fs::remove_file(site.path("d/next"));
            symlink(&one[2..], site.path("d/next"))
                .and_then(|()| fs::rename(site.path("d/next"), site.path("d/link")))
        }
    }
}

fn no_reply_is_stale(server: &Server, seed: u64, changes: usize) {
    let (mut random, mut clients) =
        (fastrand::Rng::with_seed(seed), [server.connect(), server.connect()]);
    for step in 0..changes {
        let _ = change(server, &mut random);
        for name in
            ["d/a/x", "d/a/y", "d/b/x", "d/b/y", "d/a/c/x", "d/b/c/y", "d/link/x", "d/link/y"]
        {
            let reply = clients[random.usize(..2)].get(&format!("/{name}"));
            match fs::read(server.path(name)) {
                Ok(content) => assert!(
                    reply.outcome() == (200, &content),
                    "{name} at step {step}: {}",
                    reply.status
                ),
                Err(_) => assert_eq!(reply.status, 404, "{name} at step {step}"),
            }
        }
    }
}

#[test]
fn no_reply_is_stale_while_files_change_at_random() {
    let server = Site::new().serve(&["--workers", "2"]);
    no_reply_is_stale(&server, 1, 600);
    assert!(server.metric("cache_hits_total") > 1000, "the cache was hardly tested");
}

#[test]
fn no_reply_is_stale_with_few_watches_or_no_cache() {
    no_reply_is_stale(&Site::new().serve(&["--cache-watches", "8"]), 2, 200);
    let server = Site::new().serve(&["--cache-size", "0"]);
    no_reply_is_stale(&server, 3, 100);
    assert_eq!(server.metric("cache_hits_total"), 0);
}

#[test]
fn no_reply_is_stale_on_a_tmpfs_or_an_overlay_below_the_root() {
    let site = Site::new();
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| site.beside(name));
    site.write_beside("lower/a/x", "from the lower layer");
    [&upper, &work].into_iter().for_each(|path| fs::create_dir(path).unwrap());
    let layers = format!("lowerdir={lower},upperdir={upper},workdir={work}");
    for command in
        [&["mount", "-t", "tmpfs", "none"][..], &["mount", "-t", "overlay", "none", "-o", &layers]]
    {
        let site = Site::new();
        let Some(_mount) = Mount::new(command, &site.path("d")) else {
            skip!("cannot mount {}", command[2])
        };
        let mounted = site.serve(&[]);
        no_reply_is_stale(&mounted, 4, 150);
        assert!(mounted.metric("cache_hits_total") > 100, "nothing on {} was cached", command[2]);
    }
}

#[test]
fn fuse_is_never_cached_and_never_read_on_the_loop() {
    need!("bindfs");
    let site = Site::new();
    let (backing, large) = (site.beside("backing"), bytes(5, 3 << 20));
    site.write_beside("backing/large", &large);
    let options = "attr_timeout=0,entry_timeout=0";
    let Some(_mount) = Mount::new(&["bindfs", "-o", options, &backing], &site.path("d")) else {
        skip!("cannot mount FUSE")
    };
    let server = site.serve(&[]);
    // Behind the mount's back, where inotify sees nothing.
    for content in ["one", "two", "three", "four", "five"] {
        server.write_beside("backing/x", content);
        assert_eq!(server.get("/d/x", &[]).text(), content);
    }
    assert_same(&server.get("/d/large", &[]).body, &large);
    no_reply_is_stale(&server, 6, 40);
    assert_eq!((server.metric("cache_hits_total"), server.sent_by("sendfile")), (0, 0));
}

#[test]
fn swapping_the_roots_symlink_or_a_directory_above_it_swaps_the_site() {
    let site = Site::new();
    for name in ["app/one/F", "app/two/F", "next/current/F"] {
        site.write_beside(name, name);
    }
    relink(&site, "one", site.beside("app/current"));
    let mut command =
        site.command(&["app/current", "--listen", "0", "--metrics", "0", "--workers", "1"]);
    let server = site.start(&mut command);
    let mut client = server.connect();
    heat(&server, &mut client, "/F");
    relink(&server, "two", server.beside("app/current"));
    assert_eq!(client.get("/F").text(), "app/two/F");
    heat(&server, &mut client, "/F");
    fs::rename(server.beside("app"), server.beside("old")).unwrap();
    assert_eq!(client.get("/F").status, 404);
    fs::rename(server.beside("next"), server.beside("app")).unwrap();
    assert_eq!(client.get("/F").text(), "next/current/F");
}

#[test]
fn a_sibling_that_appears_or_goes_is_noticed() {
    let server = Site::new().serve(&[]);
    let mut client = server.connect();
    heat(&server, &mut client, "/F");
    server.write("F.gz", pack("gz", F));
    assert_eq!(server.get("/F", &["Accept-Encoding: gzip"]).body, pack("gz", F));
    heat(&server, &mut client, "/F");
    fs::remove_file(server.path("F.gz")).unwrap();
    assert_eq!(server.get("/F", &["Accept-Encoding: gzip"]).body, F);
}

#[test]
fn the_first_sibling_in_a_directory_of_many_misses_is_noticed() {
    let site = Site::new();
    (0..300).for_each(|n| site.write(format!("d/{n}"), "plain"));
    let server = site.serve(&[]);
    let mut client = server.connect();
    (0..598).for_each(|n| assert_eq!(client.get(&format!("/d/{}", n / 2)).text(), "plain"));
    let threads = fs::read_dir(format!("/proc/{}/task", server.daemon.pid())).unwrap();
    let mut names =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("comm")).ok());
    assert!(names.any(|name| name == "survey\n"), "the directory was never surveyed");
    server.write("d/299.gz", pack("gz", "plain"));
    assert_eq!(server.get("/d/299", &["Accept-Encoding: gzip"]).body, pack("gz", "plain"));
}

#[test]
fn a_change_lost_in_an_overflow_of_events_is_still_seen() {
    let limit: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    if limit > 100_000 {
        skip!("the event queue holds {limit}");
    }
    let server = Site::new().serve(&[]);
    let mut client = server.connect();
    server.write("a", "");
    heat(&server, &mut client, "/F");
    server.daemon.freeze();
    for _ in 0..=limit / 4 {
        fs::rename(server.path("a"), server.path("b"))
            .and_then(|()| fs::rename(server.path("b"), server.path("a")))
            .unwrap();
    }
    server.write("F", "changed");
    server.daemon.signal(Signal::CONT);
    assert_eq!(client.get("/F").text(), "changed");
}

#[test]
fn a_store_through_a_mapping_is_seen_once_the_body_expires() {
    need!("python3");
    let server = Site::new().serve(&[]);
    let script = "import mmap, signal, sys, time\nf = open(sys.argv[1], 'r+b')\nm = mmap.mmap(f.fileno(), 0)\nm[0] = 65\n\
                  signal.signal(signal.SIGUSR1, lambda *_: m.write(b'B'))\nprint('ready', file=sys.stderr, flush=True)\ntime.sleep(600)";
    let writer = pagepass_testkit::Daemon::start(
        std::process::Command::new("python3").args(["-c", script]).arg(server.path("F")),
    );
    writer.line("ready");
    let mut client = server.connect();
    heat(&server, &mut client, "/F");
    assert_eq!(client.get("/F").text(), "A123456789");
    writer.signal(Signal::USR1);
    eventually("the store shows", || client.get("/F").text() == "B123456789");

    // Once the page is clean the server stops reading it, and goes by the mtime.
    File::open(server.path("F")).unwrap().sync_all().unwrap();
    for _ in 0..25 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        client.get("/F");
    }
    writer.signal(Signal::USR1);
    eventually("the next store shows", || client.get("/F").text() == "BB23456789");
}

#[test]
fn a_scan_neither_flushes_the_cache_nor_passes_the_cap_on_watches() {
    let site = Site::new();
    (0..600).for_each(|n| site.write(format!("cold/{n}"), "x"));
    (0..100).for_each(|n| site.write(format!("warm/{n}"), "x"));
    (0..10).for_each(|n| site.write(format!("hot/{n}"), "x"));
    let server = site.serve(&["--cache-watches", "64"]);
    let mut client = server.connect();
    // These fill the cache, so that whatever the scan brought in would push something out.
    (0..100).for_each(|n| heat(&server, &mut client, &format!("/warm/{n}")));
    (0..20).for_each(|n| heat(&server, &mut client, &format!("/hot/{}", n % 10)));
    (0..1200).for_each(|n| assert_eq!(client.get(&format!("/cold/{}", n / 2)).status, 200));
    let misses = server.metric("cache_misses_total");
    (0..10).for_each(|n| assert_eq!(client.get(&format!("/hot/{n}")).status, 200));
    assert_eq!(server.metric("cache_misses_total"), misses);

    // A file that becomes popular still gets in.
    heat(&server, &mut client, "/cold/599");
    let infos = fs::read_dir(format!("/proc/{}/fdinfo", server.daemon.pid())).unwrap();
    let watches: usize = infos
        .filter_map(|info| fs::read_to_string(info.ok()?.path()).ok())
        .map(|info| info.matches("inotify wd:").count())
        .sum();
    assert!((20..=64).contains(&watches), "{watches} watches");
}

#[test]
fn a_popular_file_gets_in_when_directories_have_taken_the_watches() {
    let site = Site::new();
    let paths = |n| ["first", "second"].map(|name| format!("{n}/a/b/c/{name}"));
    (0..40).flat_map(paths).for_each(|path| site.write(path, "x"));
    let server = site.serve(&["--cache-watches", "64"]);
    let mut client = server.connect();
    // The first entry's weight has the directories' watches. Once it is gone, the second keeps them
    // and weighs almost nothing.
    for [first, second] in (0..40).map(paths) {
        heat(&server, &mut client, &format!("/{first}"));
        heat(&server, &mut client, &format!("/{second}"));
        fs::remove_file(server.path(&first)).unwrap();
        assert_eq!(client.get(&format!("/{first}")).status, 404);
    }
    assert!(server.metric("cache_watches") <= 64);
}

#[test]
fn eviction_and_deletion_do_not_cut_a_transfer_and_the_file_is_then_closed() {
    let (site, content) = (Site::new(), bytes(7, 4 << 20));
    site.write("large", &content);
    let server = site.serve(&[]);
    heat(&server, &mut server.connect(), "/large");
    let mut client = Client::narrow(server.address);
    client.begin("GET", "/large", &[]).head();
    fs::remove_file(server.path("large")).unwrap();
    assert_eq!(server.get("/large", &[]).status, 404);
    assert_same(&client.bytes(content.len()), &content);
    eventually("the file is closed", || {
        !server.daemon.descriptors().iter().any(|path| path.contains("large"))
    });
}

#[test]
fn a_hot_request_allocates_nothing() {
    // glibc's own counter of calls to malloc, which reports at exit.
    let allocations = |requests: usize| {
        let site = Site::new();
        site.write("large", [0; 100_000]);
        site.write("index.html", [0; 5000]);
        let mut command =
            site.command(&["root", "--listen", "0", "--workers", "1", "--access-log", "log"]);
        // A guard allocates, so a range of a file that is not in memory is sent without one.
        command.arg("--immutable");
        let mut server = site.start(command.env("LD_PRELOAD", "libmemusage.so"));
        let mut client = server.connect();
        for (path, field) in [
            ("/F", "A: b"),
            ("/", "Accept-Encoding: br"),
            ("/F", "If-None-Match: *"),
            ("/large", "Range: bytes=5-9"),
        ] {
            (0..requests)
                .for_each(|_| assert!(client.ask("GET", path, &[field], b"").status < 400));
        }
        drop(client);
        server.daemon.signal(Signal::TERM);
        server.daemon.wait();
        let is_missing =
            server.daemon.lines().iter().any(|line| line.contains("cannot be preloaded"));
        let line = (!is_missing).then(|| server.daemon.line(" malloc|"))?;
        Some(line.split_whitespace().find_map(|word| word.parse::<u64>().ok()).unwrap())
    };
    let (Some(few), Some(many)) = (allocations(10), allocations(1010)) else {
        skip!("there is no libmemusage.so")
    };
    // What is left follows the clock: timers, and batches of log lines.
    assert!(many < few + 400, "{few} allocations, then {many} with 4,000 more requests");
}

#[test]
fn warm_loads_the_chosen_files() {
    let site = Site::new();
    let files = ["d/a.bin", "b.txt"].map(|name| {
        site.write(name, bytes(8, 5 << 20));
        let file = File::open(site.path(name)).unwrap();
        crate::transfers::evict(&file);
        file
    });
    let cached =
        || files.each_ref().map(|file| pagepass::internal::page_cache::is_cached(file, 0, 5 << 20));
    if cached() != [Some(false); 2] {
        skip!("this file system cannot evict pages, or cannot say so");
    }
    let server = site.serve(&["--warm", "*.bin"]);
    server.daemon.line("warmed 5 MiB");
    assert_eq!(cached(), [Some(true), Some(false)]);
}
