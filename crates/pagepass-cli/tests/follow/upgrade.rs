//! Journals that version 0.1.0 (commit 413cf90) wrote still resume.
//!
//! It shipped lines 0..50 of `/proc/self/cwd/logs/app.log`, and after a rotation lines 50..150. The
//! follower's journal is from before the last 50, as if it had been killed.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use pagepass_testkit::run;

use crate::rig::{Rig, lines, pagepass, stderr};

const LOG: &str = "proc/self/cwd/logs/app.log";

/// Puts the journals in place, and the log as it would be after one more rotation.
fn restore(rig: &Rig) {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/follow/version-0.1.0");
    for (folder, name) in [("state", "follow.journal"), ("out/.pagepass", "collect.journal")] {
        fs::create_dir_all(rig.path(folder)).unwrap();
        fs::copy(stored.join(name), rig.path(folder).join(name)).unwrap();
    }
    let files = [("app.log.2", 0..50), ("app.log.1", 50..160), ("app.log", 160..170)];
    for ((name, numbers), seconds) in files.into_iter().zip(4_000_000_000..) {
        rig.append(name, &lines(numbers));
        // Later than the times in the journal, whatever this machine's clock says.
        let time = UNIX_EPOCH + Duration::from_secs(seconds);
        File::open(rig.log(name)).unwrap().set_modified(time).unwrap();
    }
}

fn follow(rig: &Rig, flags: &[&str]) -> Vec<u8> {
    let mut command = pagepass();
    command.args(["follow", &format!("/{LOG}"), "--state", "state", "--once"]).args(flags);
    let output = run(command.current_dir(rig.path("")));
    assert!(!stderr(&output).contains("gap"), "{}", stderr(&output));
    output.stdout
}

#[test]
fn the_follower_goes_on_from_its_old_journal() {
    let rig = Rig::new();
    restore(&rig);
    assert_eq!(follow(&rig, &[]), lines(100..170));
    assert_eq!(follow(&rig, &[]), b"");
}

#[test]
fn the_collector_hands_back_the_cursor_in_its_old_journal() {
    let rig = Rig::new();
    restore(&rig);
    let collected = rig.path("out/web").join(LOG);
    fs::create_dir_all(collected.parent().unwrap()).unwrap();
    fs::write(&collected, lines(0..150)).unwrap();
    let _collector = rig.collect_on_socket(&[]);
    follow(&rig, &["--to", &rig.socket(), "--host", "web", "--token-file", "token"]);
    assert_eq!(fs::read(collected).unwrap(), lines(0..170));
}

#[test]
fn the_logs_of_an_old_collector_can_be_read_and_go_on() {
    let rig = Rig::new();
    restore(&rig);
    let collected = rig.path("out/web").join(LOG);
    fs::create_dir_all(collected.parent().unwrap()).unwrap();
    fs::write(collected.with_extension("log.000001"), b"rotated long ago\n").unwrap();
    fs::write(&collected, lines(0..150)).unwrap();
    let collector = rig.collect_on_socket(&[]);
    let old = [&b"rotated long ago\n"[..], &lines(0..150)].concat();
    assert_eq!(rig.read("place", &[]).stdout, old);
    drop(collector);
    let _collector = rig.collect_on_socket(&[]);
    follow(&rig, &["--to", &rig.socket(), "--host", "web", "--token-file", "token"]);
    assert_eq!(rig.read("place", &[]).stdout, lines(150..170));
}
