//! `HOST:PATH`, with a script in place of ssh, so that either end can be killed.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use pagepass_testkit::{Daemon, Signal, assert_same, bytes, eventually, need, skip};
use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags};

use crate::failures::frozen;
use crate::resume::has_journal;
use crate::scene::{MIB, PAGEPASS, Scene, methods, number};
use crate::tree::{assert_alike, grow, paths};

const HOST: &str = "127.0.0.1";

/// A scene with the shell `./rsh`, which runs the far end in the same directory after `prefix`.
pub fn scene_with(prefix: &str) -> Scene {
    let scene = Scene::new();
    let connection = format!("SSH_CONNECTION='{HOST} 1 {HOST} 22' BINARY='{PAGEPASS}'");
    scene.sh(&format!(
        "cat > rsh <<'END'\n#!/bin/sh\necho $$ > far.pid; shift 2; export {connection}\n{prefix} '{PAGEPASS}' \"$@\"\nEND\nchmod +x rsh"
    ));
    scene
}

/// The same copy as a push and as a pull.
pub fn both_ways(flags: &str, from: &str, to: &str) -> [String; 2] {
    [format!("-e ./rsh {flags} {from} {HOST}:{to}"), format!("-e ./rsh {flags} {HOST}:{from} {to}")]
}

fn far_end(scene: &Scene) -> Option<Pid> {
    Pid::from_raw(std::fs::read_to_string(scene.path("far.pid")).ok()?.trim().parse().ok()?)
}

fn await_far_exit(scene: &Scene) {
    let Some(pid) = far_end(scene) else { return };
    let stat = || std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()));
    eventually("the far end exits", || stat().map_or(true, |stat| stat.contains(") Z ")));
}

#[test]
fn random_trees_arrive_whole_under_every_flag() {
    let flags = [
        "",
        "--plain -j1",
        "--ssh-only --verify",
        "--plain --direct --verify",
        "--inplace --sync",
        "--verify --allow-changing --plain",
    ];
    for (seed, flags) in flags.into_iter().enumerate() {
        let scene = scene_with("exec");
        grow(&scene.path("src"), 50 + seed as u64, 80);
        scene.write("src/large", bytes(1, 17 * MIB + 1));
        let args = &both_ways(&format!("-afT {flags}"), "src", "dst")[seed % 2];
        for _ in 0..2 {
            scene.copy(args);
            // Holes are found anew where the bytes must be read in order.
            if !flags.contains("--allow-changing") {
                assert_alike(&scene.path("dst"), &scene.path("src"));
            }
        }
        assert_same(&scene.read("dst/large"), &scene.read("src/large"));
    }
}

#[test]
fn more_files_than_fit_on_offer_are_pipelined() {
    let scene = scene_with("exec");
    scene.sh("mkdir src; cd src; seq 6000 | split -l1 -a4");
    assert_eq!(number(&scene.copy(&both_ways("-r --plain", "src", "dst")[0]), "files"), 6000);
    scene.sh("diff -r src dst");
}

#[test]
fn plain_is_zero_copy_and_says_so() {
    let scene = scene_with("exec");
    scene.write("f", bytes(2, 20 * MIB));
    let [pushed, pulled] = both_ways("--plain", "f", "g").map(|args| {
        let totals = scene.copy(&args);
        scene.sh("cmp f g; rm g");
        totals
    });
    assert_eq!(
        (methods(&pushed), &pushed["network"]["streams"]),
        ("sendfile".to_owned(), &4.into())
    );
    assert_eq!(pulled["network"]["far_methods"]["sendfile"]["bytes"], 20 * MIB);
    assert!(number(&pulled["methods"]["splice"], "bytes") > 19 * MIB);
    assert_eq!(methods(&scene.copy(&both_ways("", "f", "g")[0])), "read-write");
}

#[test]
fn a_large_file_goes_around_the_receivers_page_cache_and_resumes() {
    need!("mkfs.ext4");
    let mut scene = scene_with("exec");
    if !scene.mount_image("to", "ext4") {
        skip!("cannot mount an image");
    }
    scene.sh("head -c 256M /dev/urandom > f; echo 'an unaligned end' >> f");
    let [push, pull] = both_ways("--plain", "f", "to");
    let direct = |totals: &serde_json::Value| totals["methods"]["direct"]["bytes"].as_u64();
    assert!(direct(&scene.copy(&format!("--verify {pull}"))) > Some(200 << 20));
    scene.sh("cmp f to/f; rm to/f; sync -f to");
    assert_eq!(direct(&scene.copy(&format!("--method splice {pull}"))), None);
    scene.sh("cmp f to/f; rm to/f; sync -f to");

    // Under this limit a frame is not a whole number of blocks.
    let near =
        Daemon::start(&mut scene.command(&format!("--retries 0 --rate-limit 9999999 {push}")));
    eventually("some work is noted", || has_journal(&scene, "to"));
    Blow::KillFar.strike(&scene, near);
    assert!(number(&scene.copy(&pull), "resumed_bytes") > 0);
    scene.sh("cmp f to/f");
}

#[test]
fn kernel_tls_is_zero_copy_too() {
    if let Err(why) = pagepass_tls::kernel_support() {
        skip!("{why}");
    }
    let scene = scene_with("exec");
    scene.write("f", bytes(3, 3 * MIB));
    let totals = scene.copy(&both_ways("--ktls", "f", "g")[0]);
    assert_eq!(
        (methods(&totals), &totals["network"]["protection"]),
        ("sendfile".into(), &"kernel TLS".into())
    );
    assert_same(&scene.read("g"), &scene.read("f"));
}

#[test]
fn holes_and_unchanged_files_are_not_sent() {
    for flags in ["-aT", "-rT"] {
        for args in both_ways(flags, "src", "dst") {
            let scene = scene_with("exec");
            scene.write("src/large", bytes(4, 2 * MIB));
            scene.write("src/small", "small");
            scene.sh("printf hello > src/sparse; truncate -s 64M src/sparse");
            assert!(number(&scene.copy(&args), "bytes") < 3 * MIB);
            assert!(scene.stored("dst/sparse") < MIB as u64);
            let again = scene.copy(&args);
            assert_eq!((number(&again, "bytes"), number(&again, "skipped")), (0, 3));
            // Neither the size nor the mtime gives these away.
            scene.tamper("src/small", 0);
            scene.sh("chmod 600 src/large");
            assert_eq!(number(&scene.copy(&args), "bytes"), 5);
            scene.tamper("dst/large", 9);
            assert_eq!(number(&scene.copy(&format!("--verify {args}")), "bytes"), 2 * MIB);
            scene.sh("diff -r src dst");
            if flags == "-aT" {
                assert_alike(&scene.path("dst"), &scene.path("src"));
            }
        }
    }
}

#[test]
fn the_local_flags_hold_across_the_network() {
    need!("b3sum");
    for way in 0..2 {
        let scene = scene_with("exec");
        let args = |flags: &str, from: &str, to: &str| both_ways(flags, from, to)[way].clone();
        scene
            .sh("mkdir -p src/d dst/src; echo new | tee src/{a,b.tmp,d/c}; echo older > dst/src/a");
        let flags = "-rn --exclude=b.tmp";
        let planned = scene
            .sh(&format!("$P copy {} | sort", args(&format!("{flags} --dry-run"), "src", "dst")));
        assert_eq!((planned.lines().count(), scene.list("dst/src")), (2, "a".to_owned()));
        scene.copy(&args(&format!("{flags} --manifest sums"), "src", "dst"));
        assert_eq!(
            (scene.list("dst/src"), scene.read("dst/src/a")),
            ("a d d/c".into(), b"older\n".into())
        );
        assert_eq!(scene.sh("b3sum --check sums | sort"), "dst/src/a: OK\ndst/src/d/c: OK\n");
        scene.copy(&args("", "/proc/version", "version"));
        assert_same(&scene.read("version"), &std::fs::read("/proc/version").unwrap());
        scene.fails(&args("", "missing", "dst"), 1, "cannot read 'missing': no such file");
        scene.fails(&args("", "src", "dst"), 1, "use -r");
        scene.fails(&args("", "src/a", "no/such"), 1, "cannot create 'no/such'");
        scene.fails(&args("-r", "src", "version"), 1, "it is not a directory");
    }
}

#[test]
fn a_full_disk_at_the_receiver_leaves_the_old_file_and_the_rest_goes_on() {
    let mut scene = scene_with("exec");
    if !scene.mount_tmpfs("small", "1M") {
        skip!("cannot mount a tmpfs");
    }
    scene.write("src/f", bytes(5, 30 * MIB));
    scene.write("src/empty", "");
    scene.write("small/f", "old");
    for args in ["", "--plain", "--ssh-only"]
        .iter()
        .flat_map(|flag| both_ways(&format!("-rT {flag}"), "src", "small"))
    {
        scene.fails(&args, 1, "cannot write 'small/f': no space left");
        assert_eq!((scene.list("small"), scene.read("small/f")), ("empty f".into(), b"old".into()));
    }
}

#[test]
fn a_source_that_shrinks_or_is_overwritten_is_an_error_at_once() {
    for change in ["truncate -s 1K f", "echo x 1<> f"] {
        let scene = scene_with("exec");
        scene.write("f", bytes(6, 20 * MIB));
        scene.write("to/f", "old");
        let mut copy = frozen(&scene, &both_ways("--plain", "f", "to")[0], "to/.f.pagepass-part");
        scene.sh(change);
        copy.signal(Signal::CONT);
        copy.line("cannot copy 'f': it changed");
        assert_eq!(
            (copy.wait().code(), scene.list("to"), scene.read("to/f")),
            (Some(1), "f".into(), b"old".into())
        );
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Blow {
    KillNear,
    KillFar,
    CutStream,
}

impl Blow {
    pub const ALL: [Self; 3] = [Self::KillNear, Self::KillFar, Self::CutStream];

    /// Returns the near end's exit code.
    pub fn strike(self, scene: &Scene, mut near: Daemon) -> Option<i32> {
        let far = far_end(scene).and_then(|pid| process::pidfd_open(pid, PidfdFlags::empty()).ok());
        match (self, &far) {
            (Self::KillFar, Some(far)) => drop(process::pidfd_send_signal(far, Signal::KILL)),
            (Self::CutStream, Some(far)) if cut_a_stream(far) => {}
            _ if near.is_running() => near.signal(Signal::KILL),
            _ => {}
        }
        let code = near.wait().code();
        await_far_exit(scene);
        let _ = std::fs::remove_file(scene.path("far.pid"));
        code
    }
}

fn cut_a_stream(process: &std::os::fd::OwnedFd) -> bool {
    let mut fds =
        (3..64).filter_map(|fd| process::pidfd_getfd(process, fd, PidfdGetfdFlags::empty()).ok());
    fds.any(|fd| {
        matches!(net::getpeername(&fd), Ok(Some(_)))
            && net::shutdown(&fd, net::Shutdown::Both).is_ok()
    })
}

#[test]
fn a_large_file_resumes_after_a_kill_or_a_cut() {
    for (way, blow) in (0..2).flat_map(|way| Blow::ALL.map(|blow| (way, blow))) {
        let (scene, data) = (scene_with("exec"), bytes(7, 24 * MIB));
        scene.write("f", &data);
        scene.write("to/f", "old");
        let args = &both_ways("--plain", "f", "to")[way];
        let near =
            Daemon::start(&mut scene.command(&format!("--retries 0 --rate-limit 4M {args}")));
        eventually("some work is noted", || has_journal(&scene, "to"));
        assert_ne!(blow.strike(&scene, near), Some(0));
        assert_eq!(scene.read("to/f"), b"old");
        let totals = scene.copy(args);
        assert!(number(&totals, "resumed_bytes") > 0, "{blow:?}");
        assert_eq!(number(&totals, "resumed_bytes") + number(&totals, "bytes"), data.len());
        assert_same(&scene.read("to/f"), &data);
        assert_eq!(scene.list("to"), "f");
    }
}

#[test]
fn a_soak_of_kills_cuts_and_changes_ends_with_every_byte() {
    let mut rng = fastrand::Rng::with_seed(8);
    for (way, args) in both_ways("-afT --plain", "src", "dst").iter().enumerate() {
        let scene = scene_with("exec");
        grow(&scene.path("src"), 60 + way as u64, 120);
        let mut versions = vec![bytes(8, 12 * MIB)];
        scene.write("src/large", &versions[0]);
        if way == 0 {
            scene.sh("mkdir dst");
        }
        for _ in 0..9 {
            let near =
                Daemon::start(&mut scene.command(&format!("--retries 0 --rate-limit 30M {args}")));
            std::thread::sleep(Duration::from_millis(rng.u64(..250)));
            rng.choice(Blow::ALL).unwrap().strike(&scene, near);
            for file in
                paths(&scene.path("src")).iter().filter(|path| path.is_file() && !path.is_symlink())
            {
                let copy = scene.path("dst").join(file.strip_prefix(scene.path("src")).unwrap());
                if let Some(found) =
                    std::fs::read(copy).ok().filter(|found| !versions.contains(found))
                {
                    assert_same(&found, &std::fs::read(file).unwrap());
                }
            }
            if rng.u8(..3) == 0 {
                scene.tamper("src/large", rng.u64(..MIB as u64));
                versions.push(scene.read("src/large"));
            }
        }
        scene.copy(args);
        assert_alike(&scene.path("dst"), &scene.path("src"));
    }
}

#[test]
fn an_unreachable_port_falls_back_to_the_shell() {
    let scene = scene_with("exec unshare -n sh -c 'ip link set lo up; exec \"$0\" \"$@\"'");
    if !scene
        .program("unshare")
        .args(["-n", "ip", "link"])
        .output()
        .is_ok_and(|out| out.status.success())
    {
        skip!("cannot make a network namespace");
    }
    // Bound and not listening, so that the port is ours and refuses.
    let closed = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&closed, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let port = SocketAddr::try_from(net::getsockname(&closed).unwrap()).unwrap().port();
    scene.write("f", bytes(9, 3 * MIB));
    for args in both_ways(&format!("--port {port}"), "f", "g") {
        scene.fails(&args, 0, &format!("cannot reach port {port}"));
        scene.sh("cmp f g; rm g");
    }
}

#[test]
fn a_far_end_that_is_something_else_is_explained() {
    for (prefix, text) in [
        ("printf 'PAGEPASS\\000\\011%034d' 0; cat > /dev/null; :", "speaks version 9"),
        ("echo Welcome to this machine; exec", "start-up files"),
    ] {
        scene_with(prefix).fails(&both_ways("", "rsh", "g")[0], 1, text);
    }
    let scene = Scene::new();
    scene.fails("-e ./missing f host:", 1, "cannot run ./missing");
    scene.fails("a:f b:f", 2, "both ends are on other machines");
    scene.fails("a:f b:f .", 2, "different machines");
    scene.fails("-- f -oProxyCommand=x:f", 2, "is not a host");
    scene.write("12:30.log", "x");
    scene.copy("12:30.log ./13:30.log");
}
