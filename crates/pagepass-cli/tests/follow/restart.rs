//! Either end stops or is killed.

use std::fs;
use std::os::unix::fs::MetadataExt;

use pagepass_testkit::{run, skip};

use crate::rig::{Rig, await_metric, lines, stderr, stop};

#[test]
fn a_line_that_a_restart_interrupts_arrives_as_one() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    rig.append("app.log", b"ab");
    let follower = rig.follow("app.log", address, &[]);
    rig.expect("app.log", b"ab");
    stop(follower);
    let _follower = rig.follow("app.log", address, &[]);
    rig.append("app.log", b"c\n");
    rig.expect("app.log", b"abc\n");
}

#[test]
fn a_new_file_on_the_old_inode_is_read_from_the_start_even_if_it_starts_the_same() {
    let rig = Rig::new();
    let inode = || rig.log("app.log").metadata().unwrap().ino();
    let follow = || run(&mut rig.follower("app.log", &["--once"]));
    rig.append("app.log", &lines(0..10));
    if rig.log("app.log").metadata().unwrap().created().is_err() {
        skip!("this file system keeps no time of birth");
    }
    // Another test can take the freed inode first.
    for count in 10..30 {
        assert_eq!(follow().stdout, lines(0..count));
        let old = inode();
        fs::remove_file(rig.log("app.log")).unwrap();
        rig.append("app.log", &lines(0..count + 1));
        if inode() == old {
            let output = follow();
            assert_eq!(output.stdout, lines(0..count + 1));
            return assert!(stderr(&output).contains("while it was not followed is lost"));
        }
    }
    skip!("this file system does not reuse inodes");
}

#[test]
fn a_killed_follower_goes_on_where_the_collector_is() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    for round in 0..3 {
        let _killed_on_drop = rig.follow("app.log", address, &[]);
        rig.append("app.log", &lines(round * 10..(round + 1) * 10));
        rig.expect("app.log", &lines(0..(round + 1) * 10));
    }
}

#[test]
fn a_follower_that_lost_its_state_repeats_nothing() {
    let rig = Rig::new();
    let (collector, address) = rig.collect(&[]);
    rig.append("app.log", &lines(0..10));
    run(&mut rig.shipper("app.log", address, &["--once"]));
    collector.line("left");
    fs::remove_dir_all(rig.path("state")).unwrap();
    rig.append("app.log", &lines(10..20));
    run(&mut rig.shipper("app.log", address, &["--once"]));
    assert_eq!(rig.collected("app.log"), lines(0..20));
}

#[test]
fn what_a_killed_collector_had_not_synced_comes_again_once() {
    let rig = Rig::new();
    let collector = rig.collect_on_socket(&["--sync-interval", "1h"]);
    rig.append("app.log", &lines(0..10));
    let follower = rig.follow("app.log", rig.socket(), &[]);
    rig.expect("app.log", &lines(0..10));
    await_metric(&follower, "follow_lag_bytes", lines(0..10).len() as u64);
    drop(collector);
    // What a power cut can leave past the last sync.
    fs::write(rig.copy_of("app.log"), [0; 5000]).unwrap();
    let _collector = rig.collect_on_socket(&[]);
    await_metric(&follower, "follow_lag_bytes", 0);
    assert_eq!(rig.collected("app.log"), lines(0..10));
}

#[test]
fn a_collector_that_stops_keeps_all_that_it_wrote() {
    let rig = Rig::new();
    let collector = rig.collect_on_socket(&["--sync-interval", "1h"]);
    rig.append("app.log", &lines(0..10));
    let follower = rig.follow("app.log", rig.socket(), &[]);
    rig.expect("app.log", &lines(0..10));
    stop(collector);
    drop(follower);
    let _collector = rig.collect_on_socket(&[]);
    assert_eq!(rig.collected("app.log"), lines(0..10));
}

#[test]
fn a_new_collector_gets_only_what_the_old_one_lacked() {
    let rig = Rig::new();
    for numbers in [0..10, 10..20] {
        let (collector, address) = rig.collect(&[]);
        rig.append("app.log", &lines(numbers.clone()));
        run(&mut rig.shipper("app.log", address, &["--once"]));
        assert_eq!(rig.collected("app.log"), lines(numbers));
        stop(collector);
        fs::remove_dir_all(rig.path("out")).unwrap();
    }
}
