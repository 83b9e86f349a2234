//! Files that lose bytes: the original bytes arrive, or a gap is counted.

use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;

use pagepass_testkit::{Daemon, Signal, eventually};
use rustix::fs::{FallocateFlags, fallocate};

use crate::rig::{Rig, await_metric, lines, metric};

#[test]
fn a_file_that_is_longer_after_its_truncation_is_still_read_from_the_start() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    rig.append("app.log", &lines(0..10));
    let follower = rig.follow("app.log", address, &[]);
    rig.expect("app.log", &lines(0..10));
    follower.freeze();
    rig.truncate("app.log", 0);
    rig.append("app.log", &lines(10..110));
    follower.signal(Signal::CONT);
    rig.expect("app.log", &lines(0..110));
    assert_eq!(metric(&follower, "follow_truncations_total"), 1);
}

#[test]
fn the_hole_of_a_writer_without_append_is_skipped() {
    // Less than a block leaves NULs but no hole.
    for (count, is_watched) in [(1, true), (10, false), (5000, true), (5000, false)] {
        let rig = Rig::new();
        let (_collector, address) = rig.collect(&[]);
        let mut writer = File::create(rig.log("app.log")).unwrap();
        writer.write_all(&lines(0..count)).unwrap();
        let follower = rig.follow("app.log", address, &["--plain"]);
        for round in 1..4 {
            rig.expect("app.log", &lines(0..round * count));
            if !is_watched {
                follower.freeze();
            }
            fs::copy(rig.log("app.log"), rig.log("app.log.1")).unwrap();
            rig.truncate("app.log", 0);
            writer.write_all(&lines(round * count..(round + 1) * count)).unwrap();
            follower.signal(Signal::CONT);
        }
        rig.expect("app.log", &lines(0..4 * count));
        assert_eq!(metric(&follower, "follow_gaps_total"), 0);
    }
}

#[test]
fn unsent_bytes_without_a_copy_are_a_gap_that_both_ends_count() {
    let rig = Rig::new();
    rig.append("app.log", &lines(0..100));
    let follower = rig.follow("app.log", rig.socket(), &[]);
    rig.truncate("app.log", 0);
    rig.append("app.log", b"after\n");
    follower.line("was truncated, and no rotated copy was found");
    let collector = rig.collect_on_socket(&[]);
    rig.expect("app.log", b"after\n");
    let lost = lines(0..100).len() as u64;
    assert_eq!(metric(&follower, "follow_gap_bytes_total"), lost);
    assert_eq!(metric(&collector, "collect_gap_bytes_total"), lost);
    follower.line(&format!("app.log: {lost} bytes were lost"));
    collector.line(&format!("app.log: the follower lost {lost} bytes"));
}

#[test]
fn what_was_written_between_the_copy_and_the_truncation_is_a_gap() {
    let rig = Rig::new();
    rig.append("app.log", &lines(0..100));
    fs::copy(rig.log("app.log"), rig.log("app.log.1")).unwrap();
    rig.append("app.log", &lines(100..103));
    let follower = rig.follow("app.log", rig.socket(), &[]);
    rig.truncate("app.log", 0);
    rig.append("app.log", b"after\n");
    follower.line("reading the rest from");
    let _collector = rig.collect_on_socket(&[]);
    rig.expect("app.log", &[&lines(0..100)[..], b"after\n"].concat());
    assert_eq!(metric(&follower, "follow_gap_bytes_total"), lines(100..103).len() as u64);
}

/// Whether bytes wait in a socket that was accepted at `address`.
fn is_queued(address: SocketAddr) -> bool {
    let local = format!("0100007F:{:04X}", address.port());
    fs::read_to_string("/proc/net/tcp").unwrap().lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let queued = fields[4].split_once(':').map(|(_, rx)| u64::from_str_radix(rx, 16).unwrap());
        fields[1] == local && queued > Some(20_000)
    })
}

/// Ships line 0, and calls `damage` while the pages of many more lines are in a stopped collector's
/// socket.
fn damage_in_flight(rig: &Rig, damage: impl FnOnce()) -> (Daemon, Daemon) {
    let (collector, address) = rig.collect(&[]);
    rig.append("app.log", &lines(0..1));
    let follower = rig.follow("app.log", address, &["--plain"]);
    rig.expect("app.log", &lines(0..1));
    collector.freeze();
    follower.freeze();
    rig.append("app.log", &lines(1..50_000));
    follower.signal(Signal::CONT);
    eventually("the offer is on its way", || is_queued(address));
    damage();
    collector.signal(Signal::CONT);
    await_metric(&follower, "follow_withdrawn_total", 1);
    (follower, collector)
}

#[test]
fn a_cut_through_pages_in_flight_gives_no_zeros() {
    let (rig, kept) = (Rig::new(), lines(0..500));
    let (follower, _collector) =
        damage_in_flight(&rig, || rig.truncate("app.log", kept.len() as u64));
    rig.expect("app.log", &kept);
    await_metric(&follower, "follow_gap_bytes_total", lines(500..50_000).len() as u64);
    rig.append("app.log", b"after\n");
    rig.expect("app.log", &[&kept[..], b"after\n"].concat());
}

#[test]
fn pages_in_flight_are_sent_again_from_the_rotated_copy() {
    let rig = Rig::new();
    let (follower, _collector) = damage_in_flight(&rig, || {
        fs::copy(rig.log("app.log"), rig.log("app.log.1")).unwrap();
        rig.truncate("app.log", 0);
        rig.append("app.log", &lines(50_000..50_010));
    });
    rig.expect("app.log", &lines(0..50_010));
    assert_eq!(metric(&follower, "follow_gaps_total"), 0);
}

#[test]
fn a_hole_punched_through_pages_in_flight_gives_no_zeros() {
    let (rig, all) = (Rig::new(), lines(0..50_000));
    let (follower, _collector) = damage_in_flight(&rig, || {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(rig.writer("app.log"), flags, 10_000, 200_000).unwrap();
    });
    rig.expect("app.log", &[&all[..10_000], &all[210_000..]].concat());
    assert_eq!(metric(&follower, "follow_gap_bytes_total"), 200_000);
}
