//! The collector's files.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use pagepass_testkit::{Daemon, assert_same, eventually, is_root, run, skip};

use crate::rig::{Rig, await_metric, lines, stderr};

#[test]
fn files_are_rotated_by_size_between_lines() {
    for (size, count) in [(1000, 500), (500_000, 100_000)] {
        let rig = Rig::new();
        rig.append("app.log", &lines(0..count));
        let (_collector, address) = rig.collect(&["--rotate-size", &size.to_string()]);
        run(&mut rig.shipper("app.log", address, &["--once", "--plain"]));
        let segments = rig.segments("app.log");
        assert_same(&segments.concat(), &lines(0..count));
        assert!(segments.iter().all(|bytes| bytes.len() <= size && bytes.ends_with(b"\n")));
        assert_eq!(segments.len(), lines(0..count).len() / size + 1);
    }
}

#[test]
fn keep_deletes_the_oldest_segments() {
    let rig = Rig::new();
    rig.append("app.log", b"1\n2\n3\n4\n5\n");
    let (_collector, address) = rig.collect(&["--rotate-size", "2", "--keep", "2"]);
    run(&mut rig.shipper("app.log", address, &["--once"]));
    assert_eq!(rig.collected_names(), ["app.log", "app.log.000003", "app.log.000004"]);
    assert_eq!(fs::read(rig.copy_of("app.log.000003")).unwrap(), b"3\n");
}

#[test]
fn a_collected_file_that_is_moved_away_is_left_alone() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    rig.append("app.log", b"one\n");
    let follower = rig.follow("app.log", address, &[]);
    await_metric(&follower, "follow_lag_bytes", 0);
    fs::rename(rig.copy_of("app.log"), rig.path("archive")).unwrap();
    rig.append("app.log", b"two\n");
    rig.expect("app.log", b"two\n");
    assert_eq!(fs::read(rig.path("archive")).unwrap(), b"one\n");
}

#[test]
fn two_followers_share_a_host_but_not_a_source() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    rig.append("a.log", b"a\n");
    let _first = rig.follow("a.log", address, &[]);
    rig.expect("a.log", b"a\n");
    rig.append("b.log", b"b\n");
    let mut second = crate::rig::pagepass();
    second.arg("follow").arg(rig.log("*.log")).arg("--state").arg(rig.path("second"));
    second.args(["--once", "--host", "web", "--to", &address.to_string(), "--token-file"]);
    let output = second.arg(rig.path("token")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr(&output).contains("another follower is shipping it"));
    assert_eq!([rig.collected("a.log"), rig.collected("b.log")], [b"a\n", b"b\n"]);
}

#[test]
fn no_link_in_the_directory_is_followed() {
    let rig = Rig::new();
    fs::create_dir_all(rig.copy_of("")).unwrap();
    fs::create_dir(rig.log("sub")).unwrap();
    fs::create_dir(rig.path("outside")).unwrap();
    symlink(rig.path("outside"), rig.copy_of("sub")).unwrap();
    symlink(rig.path("outside/a.log"), rig.copy_of("a.log")).unwrap();
    ["a.log", "sub/b.log", "fine.log"].iter().for_each(|name| rig.append(name, b"one\n"));
    let (_collector, address) = rig.collect(&[]);
    let follower = rig.follow("**/*.log", address, &[]);
    follower.nth_line(1, "move the link, file or directory that is in the way");
    rig.expect("fine.log", b"one\n");
    assert_eq!(fs::read_dir(rig.path("outside")).unwrap().count(), 0);
    fs::remove_file(rig.copy_of("sub")).unwrap();
    rig.expect("sub/b.log", b"one\n");
}

struct Mount(PathBuf);

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
fn a_full_disk_is_reported_at_both_ends_and_loses_nothing() {
    if !is_root() {
        skip!("mounting a small file system needs root");
    }
    for flags in [&["--plain"][..], &[]] {
        let (rig, text) = (Rig::new(), lines(0..300_000));
        fs::create_dir(rig.path("out")).unwrap();
        let mount = |options| {
            let mut command = Command::new("mount");
            command.args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(rig.path("out"));
            command.status().unwrap().success()
        };
        if !mount("size=5m") {
            skip!("tmpfs cannot be mounted here");
        }
        let _mount = Mount(rig.path("out"));
        rig.append("app.log", &text);
        let (collector, address) = rig.collect(&[]);
        let follower = rig.follow("app.log", address, flags);
        assert!(follower.line("no space left on device").contains("app.log"));
        collector.line("no space left on device");
        assert!(text.starts_with(&rig.collected("app.log")));
        assert!(mount("remount,size=20m"));
        rig.expect("app.log", &text);
    }
}

#[test]
fn bytes_whose_record_cannot_be_written_are_not_acknowledged() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let rig = Rig::new();
    let (collector, address) = rig.collect(&[]);
    let limit = |current| {
        let pid = Pid::from_raw(collector.pid() as i32);
        prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    };
    rig.append("app.log", b"one\n");
    let follower = rig.follow("app.log", address, &[]);
    await_metric(&follower, "follow_lag_bytes", 0);
    // Room for the log, but not for the journal.
    limit(Some(50));
    rig.append("app.log", b"two\n");
    follower.line("collect.journal: file too large");
    await_metric(&follower, "follow_lag_bytes", 4);
    limit(None);
    await_metric(&follower, "follow_lag_bytes", 0);
    assert_eq!(rig.collected("app.log"), b"one\ntwo\n");
}

#[test]
fn a_follower_over_the_limit_waits_for_a_place() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&["--max-followers", "1"]);
    let first = crate::peer::Peer::connect(address, "other").unwrap();
    rig.append("app.log", b"one\n");
    let follower = Daemon::start(&mut rig.shipper("app.log", address, &[]));
    follower.line("too many followers (raise --max-followers)");
    drop(first);
    eventually("the line arrives", || rig.collected("app.log") == b"one\n");
}
