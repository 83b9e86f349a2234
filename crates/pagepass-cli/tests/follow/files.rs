//! Finding files, and carrying their bytes by every method.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, Instant};

use pagepass_testkit::{Daemon, bytes, eventually, run, skip};

use crate::rig::{Rig, await_metric, lines, metric, stderr};

/// Ships binary data, and checks the bytes and the methods that carried most of them.
fn carries(flags: &[&str], collector_flags: &[&str], (left, arrived): (&str, &str), path: &str) {
    let (rig, data) = (Rig::new(), bytes(1, 9 << 20));
    rig.append("app.log", &data);
    let (collector, address) = rig.collect(collector_flags);
    let follower = rig.follow("app.log", address, flags);
    rig.expect("app.log", &data);
    follower.line(path);
    assert!(metric(&follower, &format!("follow_sent_bytes_total{{method=\"{left}\"")) > 7 << 20);
    let received = format!("collect_received_bytes_total{{method=\"{arrived}\"");
    assert!(metric(&collector, &received) > 7 << 20);
}

#[test]
fn plain_bytes_leave_by_sendfile_and_arrive_by_splice() {
    carries(&["--plain"], &[], ("sendfile", "splice"), "(plain, zero-copy)");
}

#[test]
fn tls_is_the_default_and_copies() {
    carries(&[], &["--require-tls"], ("read-write", "read-write"), "(TLS, copying)");
}

#[test]
fn every_fallback_gives_the_same_bytes() {
    let copying = ["--method", "read-write"];
    carries(&["--plain", "--method", "mmap"], &copying, ("mmap", "read-write"), "(plain, copying)");
    carries(&["--plain", "--method", "read-write"], &[], ("read-write", "read-write"), "copying");
}

#[test]
fn kernel_tls_is_zero_copy() {
    let arrived = match pagepass_tls::kernel_support() {
        Ok(support) if support.key_updates => "splice",
        Ok(_) => "read-write",
        Err(why) => skip!("{why}"),
    };
    carries(&["--ktls"], &["--ktls"], ("sendfile", arrived), "(kernel TLS, zero-copy)");
}

#[test]
fn new_files_and_directories_are_found_as_they_appear() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    let follower = rig.follow("later/**/*.log", address, &["--exclude", "debug*"]);
    fs::create_dir_all(rig.log("later/a/b")).unwrap();
    for name in ["later/debug.log", "later/.hidden.log", "later/other.txt"] {
        rig.append(name, b"left out\n");
    }
    for name in ["later/top.log", "later/a/b/deep.log"] {
        rig.append(name, name.as_bytes());
        rig.expect(name, name.as_bytes());
    }
    assert_eq!(metric(&follower, "follow_files"), 2);
}

#[test]
fn odd_names_stay_what_they_are() {
    let rig = Rig::new();
    let names = [&b"a b'\"$(x)\n"[..], b"\xff\xfe", b"a[1]"].map(OsStr::from_bytes);
    names.iter().for_each(|name| rig.append(name, name.as_bytes()));
    let (_collector, address) = rig.collect(&[]);
    let literal = run(&mut rig.shipper("a[1]", address, &["--once"]));
    assert!(stderr(&literal).contains("following 1 file"));
    run(&mut rig.shipper("*", address, &["--once"]));
    for name in names {
        assert_eq!(fs::read(rig.copy_of(name)).unwrap(), name.as_bytes());
    }
}

#[test]
fn a_link_is_followed_through_its_targets_rotation() {
    let rig = Rig::new();
    fs::create_dir(rig.log("pod")).unwrap();
    rig.append("pod/0.log", &lines(0..5));
    symlink("pod/0.log", rig.log("app.log")).unwrap();
    let (_collector, address) = rig.collect(&[]);
    let _follower = rig.follow("*.log", address, &[]);
    rig.rename("pod/0.log", "pod/0.log.20250131-120000");
    rig.append("pod/0.log.20250131-120000", &lines(5..10));
    rig.expect("app.log", &lines(0..10));
    rig.append("pod/0.log", &lines(10..15));
    rig.expect("app.log", &lines(0..15));
}

#[test]
fn a_swapped_directory_link_is_a_rotation() {
    let rig = Rig::new();
    for (release, text) in [("one", lines(0..5)), ("two", lines(5..10))] {
        fs::create_dir(rig.log(release)).unwrap();
        rig.append(format!("{release}/app.log"), &text);
    }
    symlink("one", rig.log("current")).unwrap();
    let (_collector, address) = rig.collect(&[]);
    let _follower = rig.follow("current/app.log", address, &[]);
    symlink("two", rig.log("next")).unwrap();
    rig.rename("next", "current");
    rig.expect("current/app.log", &lines(0..10));
}

#[test]
fn a_fifo_among_the_files_holds_nothing_up() {
    let rig = Rig::new();
    run(Command::new("mkfifo").arg(rig.log("fifo.log")));
    rig.append("app.log", b"one\n");
    assert_eq!(run(&mut rig.follower("*.log", &["--once"])).stdout, b"one\n");
}

#[test]
fn lost_events_lose_no_bytes() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    let (mut a, mut b) = (rig.writer("a.log"), rig.writer("b.log"));
    let follower = rig.follow("*.log", address, &[]);
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let count = queue.trim().parse::<usize>().unwrap().min(100_000);
    follower.freeze();
    // Events merge only with their neighbour, so these overflow the queue.
    for _ in 0..count {
        [&mut a, &mut b]
            .iter_mut()
            .for_each(|file| std::io::Write::write_all(file, b"\n").unwrap());
    }
    rig.append("c.log", b"unannounced\n");
    follower.signal(pagepass_testkit::Signal::CONT);
    rig.expect("c.log", b"unannounced\n");
    rig.expect("a.log", &vec![b'\n'; count]);
}

#[test]
fn without_inotify_it_says_so_and_polls() {
    let in_namespace = |script: &str| {
        let mut command = Command::new("unshare");
        command.args(["--user", "--map-root-user", "sh", "-c", script, "sh"]);
        command
    };
    for limit in ["instances", "watches"] {
        // This limit is the new namespace's own.
        let script = format!(r#"echo 0 > /proc/sys/user/max_inotify_{limit} && exec "$@""#);
        if !in_namespace(&script).arg("true").status().is_ok_and(|status| status.success()) {
            skip!("no user namespace can be made here");
        }
        let rig = Rig::new();
        let (_collector, address) = rig.collect(&[]);
        let plain = rig.shipper("*.log", address, &["--poll", "20ms"]);
        let follower =
            Daemon::start(in_namespace(&script).arg(plain.get_program()).args(plain.get_args()));
        follower.line(&format!("raise fs.inotify.max_user_{limit}"));
        follower.line("following");
        rig.append("app.log", b"one\n");
        rig.expect("app.log", b"one\n");
        rig.rename("app.log", "app.log.1");
        rig.append("app.log", b"two\n");
        rig.expect("app.log", b"one\ntwo\n");
    }
}

#[test]
fn hundreds_of_files_arrive_and_then_nothing_runs() {
    let rig = Rig::new();
    (0..600).for_each(|n| rig.append(format!("{n}.log"), &lines(n..n + 2)));
    let (collector, address) = rig.collect(&[]);
    let follower = rig.follow("*.log", address, &[]);
    (0..600).for_each(|n| rig.expect(&format!("{n}.log"), &lines(n..n + 2)));
    eventually("the collector closes its files", || collector.descriptors().len() < 30);
    eventually("neither process has run for longer than its longest timer", || {
        let before = [&follower, &collector].map(|process| process.cpu_time());
        std::thread::sleep(Duration::from_millis(1200));
        before == [&follower, &collector].map(|process| process.cpu_time())
    });
}

#[test]
fn a_deleted_file_is_finished_and_let_go() {
    let rig = Rig::new();
    rig.append("app.log", &lines(0..10));
    let follower = rig.follow("*.log", rig.socket(), &["--linger", "0"]);
    fs::remove_file(rig.log("app.log")).unwrap();
    let _collector = rig.collect_on_socket(&[]);
    rig.expect("app.log", &lines(0..10));
    await_metric(&follower, "follow_files", 0);
    assert!(!follower.descriptors().iter().any(|target| target.contains("app.log")));
}

#[test]
fn the_lag_of_each_file_is_shown_until_it_is_delivered() {
    let rig = Rig::new();
    let follower = rig.follow("*.log", rig.socket(), &[]);
    rig.append("app.log", &lines(0..10));
    let lag = format!("follow_lag_bytes{{file=\"{}\"}}", rig.log("app.log").display());
    await_metric(&follower, &lag, lines(0..10).len() as u64);
    assert_eq!(metric(&follower, "follow_connected"), 0);
    let _collector = rig.collect_on_socket(&[]);
    await_metric(&follower, &lag, 0);
    assert_eq!(rig.collected("app.log"), lines(0..10));
}

#[test]
fn from_end_skips_only_what_the_first_start_finds() {
    let rig = Rig::new();
    let follow = || run(&mut rig.follower("*.log", &["--once", "--from-end"])).stdout;
    rig.append("app.log", b"old\nbeg");
    assert_eq!(follow(), b"");
    rig.append("app.log", b"un\n");
    assert_eq!(follow(), b"begun\n");
    rig.append("new.log", b"all\n");
    assert_eq!(follow(), b"all\n");
}

#[test]
fn the_rate_limit_holds_and_files_take_turns() {
    let (rig, flood) = (Rig::new(), lines(0..20_000));
    rig.append("a.log", &flood);
    rig.append("b.log", b"one\n");
    rig.append("c.log", &flood);
    let start = Instant::now();
    let output = run(&mut rig.follower("*.log", &["--once", "--rate-limit", "1MB"]));
    assert!(start.elapsed().as_secs_f64() > 2.0 * flood.len() as f64 / 1e6 - 0.1);
    assert!(output.stdout[..100_000].split(|&byte| byte == b'\n').any(|line| line == b"one"));
    assert_eq!(output.stdout.len(), 2 * flood.len() + 4);
}
