//! Rotation by rename and by copy, watched and unwatched.

use std::fs;
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use pagepass_testkit::{Daemon, Signal, eventually, need, run};

use crate::rig::{Rig, await_metric, lines, metric, stop};

const STYLES: [&str; 9] = [
    "create",
    "nocreate",
    "copytruncate",
    "create, compress",
    "copytruncate, compress",
    "copytruncate, compress, delaycompress",
    "copytruncate, extension .log",
    "copytruncate, extension .log, compress",
    "create, extension .log, compress, delaycompress",
];

#[test]
fn a_million_lines_outlast_a_rename_and_a_receiver_that_stalls_for_ten_seconds() {
    let rig = Rig::new();
    let (collector, address) = rig.collect(&[]);
    let follower = rig.follow("app.log", address, &["--plain", "--linger", "1s"]);
    follower.line("shipping to");
    collector.freeze();
    rig.append("app.log", &lines(0..600_000));
    await_metric(&follower, "follow_files", 1);
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", &lines(600_000..1_000_000));
    fs::remove_file(rig.log("app.log.1")).unwrap();
    std::thread::sleep(Duration::from_secs(10));
    collector.signal(Signal::CONT);
    rig.expect("app.log", &lines(0..1_000_000));
}

#[test]
fn logrotate_loses_and_repeats_nothing_even_if_the_pattern_matches_its_files() {
    need!("logrotate");
    for style in STYLES {
        let rig = Rig::new();
        let (_collector, address) = rig.collect(&[]);
        rig.append("app.log", &lines(0..100));
        let follower = rig.follow("*", address, &[]);
        for round in 1..5 {
            rig.logrotate(style);
            rig.append("app.log", &lines(round * 100..(round + 1) * 100));
        }
        rig.expect("app.log", &lines(0..500));
        assert_eq!(metric(&follower, "follow_gaps_total"), 0, "{style}");
        stop(follower);
        assert_eq!(rig.collected("app.log"), lines(0..500), "{style}");
        assert_eq!(rig.collected_names(), ["app.log"], "{style}");
    }
}

#[test]
fn rotations_while_no_follower_runs_are_made_up_for_in_order() {
    need!("logrotate");
    for style in STYLES {
        let rig = Rig::new();
        let (_collector, address) = rig.collect(&[]);
        rig.append("app.log", &lines(0..50));
        let follower = rig.follow("app.log", address, &[]);
        rig.expect("app.log", &lines(0..50));
        stop(follower);
        rig.append("app.log", &lines(50..100));
        for round in 1..4 {
            rig.logrotate(style);
            rig.append("app.log", &lines(round * 100..(round + 1) * 100));
        }
        let follower = rig.follow("app.log", address, &[]);
        rig.expect("app.log", &lines(0..400));
        assert_eq!(metric(&follower, "follow_gaps_total"), 0, "{style}");
    }
}

#[test]
fn rotated_files_in_another_directory_are_found_when_it_is_named() {
    need!("logrotate");
    let rig = Rig::new();
    let follow = || rig.follower("app.log", &["--once", "--rotated-dir", "old"]).output().unwrap();
    rig.append("app.log", &lines(0..50));
    assert_eq!(follow().stdout, lines(0..50));
    rig.append("app.log", &lines(50..100));
    rig.logrotate("copytruncate, dateext, olddir old, createolddir");
    rig.append("app.log", &lines(100..150));
    assert_eq!(follow().stdout, lines(50..150));
}

#[test]
fn a_writer_that_is_slow_to_reopen_loses_nothing() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    let mut slow = rig.writer("app.log");
    let _follower = rig.follow("app.log", address, &[]);
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", b"new\n");
    rig.expect("app.log", b"new\n");
    slow.write_all(b"late\n").unwrap();
    rig.expect("app.log", b"new\nlate\n");
}

#[test]
fn a_line_that_a_rotation_splits_is_joined() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    rig.append("app.log", b"one\ntw");
    let _follower = rig.follow("app.log", address, &[]);
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", b"o\n");
    rig.expect("app.log", b"one\ntwo\n");
}

#[test]
fn a_file_renamed_to_another_matching_name_is_not_shipped_again() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    rig.append("app.log", &lines(0..10));
    let follower = rig.follow("*.log", address, &["--linger", "0"]);
    rig.rename("app.log", "app-first.log");
    rig.append("app.log", &lines(10..20));
    rig.expect("app.log", &lines(0..20));
    stop(follower);
    rig.rename("app.log", "app-second.log");
    rig.append("app.log", &lines(20..30));
    let follower = rig.follow("*.log", address, &["--linger", "0"]);
    rig.expect("app.log", &lines(0..30));
    stop(follower);
    assert_eq!(rig.collected_names(), ["app.log"]);
}

#[test]
fn rotated_files_from_before_the_first_start_are_shipped_only_if_they_match() {
    for (pattern, expected) in [("app.log", &b"new\n"[..]), ("*", b"old\nnew\n")] {
        let rig = Rig::new();
        rig.append("app.log.1", b"old\n");
        rig.append("app.log", b"new\n");
        let (_collector, address) = rig.collect(&[]);
        pagepass_testkit::run(&mut rig.shipper(pattern, address, &["--once"]));
        assert_eq!(rig.collected("app.log"), expected);
        assert_eq!(rig.collected_names(), ["app.log"]);
    }
}

#[test]
fn hundreds_of_rotations_wait_for_a_collector_that_is_down() {
    let rig = Rig::new();
    let _follower = rig.follow("app.log", rig.socket(), &[]);
    for number in 0..200 {
        rig.append("app.log", &lines(number..number + 1));
        rig.rename("app.log", &format!("app.log-2025{number:04}"));
    }
    let _collector = rig.collect_on_socket(&[]);
    rig.expect("app.log", &lines(0..200));
}

/// Dozens of these files share one time stamp, and between bursts there is no live file.
#[test]
fn bursts_of_rotations_are_shipped_once_across_restarts() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    let mut follower = rig.follow("app.log", address, &[]);
    for burst in 0..4 {
        if burst % 2 == 0 {
            follower.freeze();
        }
        for number in burst * 50..(burst + 1) * 50 {
            rig.append("app.log", &lines(number..number + 1));
            rig.rename("app.log", &format!("app.log-2025{number:04}"));
        }
        follower.signal(Signal::CONT);
        rig.expect("app.log", &lines(0..(burst + 1) * 50));
        if burst == 1 {
            // Long enough for a checkpoint, and for the tick that closes the delivered files.
            std::thread::sleep(Duration::from_millis(2500));
            stop(follower);
            follower = rig.follow("app.log", address, &[]);
        }
    }
    stop(follower);
    assert_eq!(rig.collected("app.log"), lines(0..200));
}

#[test]
fn logs_whose_names_only_look_rotated_stay_logs_of_their_own() {
    let others = ["app-1.log", "app.2.log", "app-2025-01-31.log"];
    for pattern in ["*.log", "app.log"] {
        let rig = Rig::new();
        let (_collector, address) = rig.collect(&[]);
        rig.writer("app.log");
        let follower = rig.follow(pattern, address, &[]);
        for name in others.into_iter().chain(["app.log"]) {
            rig.append(name, format!("starting\n{name}\n").as_bytes());
        }
        rig.rename("app.log", "app.log.1");
        rig.append("app.log", b"more\n");
        rig.expect("app.log", b"starting\napp.log\nmore\n");
        for name in others.iter().filter(|_| pattern == "*.log") {
            rig.expect(name, format!("starting\n{name}\n").as_bytes());
        }
        stop(follower);
        assert_eq!(rig.collected("app.log"), b"starting\napp.log\nmore\n");
    }
}

#[test]
fn a_missed_file_that_starts_like_the_live_one_is_no_copy_of_it() {
    let rig = Rig::new();
    let follow = || run(&mut rig.follower("app.log", &["--once"])).stdout;
    rig.append("app.log", b"one\n");
    if rig.log("app.log").metadata().unwrap().created().is_err() {
        pagepass_testkit::skip!("this file system keeps no time of birth");
    }
    follow();
    rig.rename("app.log", "app.log.2");
    rig.append("app.log.1", b"starting\n");
    std::thread::sleep(Duration::from_millis(20));
    rig.append("app.log", b"starting\nready\n");
    assert_eq!(follow(), b"starting\nstarting\nready\n");
}

#[test]
fn more_logs_rotate_than_could_be_open_twice_and_late_writes_still_arrive() {
    let (rig, names) = (Rig::new(), (0..150).map(|n| format!("{n}.log")).collect::<Vec<_>>());
    let limited = |flags: &[&str]| {
        let (plain, mut command) = (rig.follower("*.log", flags), Command::new("sh"));
        command.args(["-c", r#"ulimit -n 256 && exec "$@""#, "sh"]);
        command.arg(plain.get_program()).args(plain.get_args()).stdout(rig.writer("out"));
        command
    };
    let rotate_all = |round: u64| {
        for (name, n) in names.iter().zip(round * 300..) {
            rig.append(name, &lines(n..n + 1));
            rig.rename(name, &format!("{name}-2025010{round}"));
            rig.append(name, &lines(n + 150..n + 151));
        }
    };
    let arrived = || {
        let text = fs::read_to_string(rig.log("out")).unwrap();
        let mut numbers: Vec<u64> =
            text.lines().filter_map(|line| line.split(' ').nth(1)?.parse().ok()).collect();
        numbers.sort_unstable();
        numbers
    };
    names.iter().for_each(|name| rig.append(name, format!("{name}\n").as_bytes()));
    let follower = Daemon::start(&mut limited(&[]));
    follower.line("following 150");
    rotate_all(0);
    eventually("every log goes on", || arrived().len() >= 300);
    for (name, n) in names.iter().zip(300..) {
        rig.append(format!("{name}-20250100"), &lines(2 * n - 300..2 * n - 298));
    }
    eventually("the late writes arrive", || arrived().len() >= 600);
    stop(follower);
    rotate_all(2);
    run(&mut limited(&["--once"]));
    assert_eq!(arrived(), (0..900).collect::<Vec<_>>());
}
