//! What the collector deletes, and what a consumer is told of that.

use std::fs;

use pagepass_testkit::eventually;

use crate::consumers::consume;
use crate::rig::{Rig, await_same, lines, stderr};
use crate::usage::fails;

fn missed(said: &str) -> usize {
    let counts = said.split("missed ").skip(1).map(|rest| rest.split(' ').next().unwrap());
    counts.map(|count| count.parse::<usize>().unwrap()).sum()
}

#[test]
fn the_oldest_files_go_to_keep_the_size_and_every_missed_byte_is_told() {
    let rig = Rig::new();
    let _collector = rig.collect_on_socket(&["--keep-size", "100K"]);
    assert_eq!(rig.read("place", &[]).stdout, b"");
    let (old, new) = (lines(0..100), lines(100..10_000));
    for (name, log) in [("old.log", &old), ("new.log", &new)] {
        rig.append(name, log);
        rig.ship();
    }
    let size = || -> u64 {
        let files = fs::read_dir(rig.copy_of("")).unwrap();
        files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum()
    };
    eventually("the size is kept", || size() <= 100 << 10);
    let output = rig.read("place", &[]);
    assert!(output.stdout.len() > 80 << 10 && output.stdout.starts_with(b"line "));
    assert!(new.ends_with(&output.stdout));
    assert_eq!(missed(&stderr(&output)) + output.stdout.len(), old.len() + new.len());
    assert_eq!(missed(&stderr(&rig.read("place", &[]))), 0);
    assert_eq!(missed(&stderr(&rig.read("newcomer", &[]))), 0);
}

#[test]
fn an_old_log_goes_with_its_directory_and_goes_on_where_it_was() {
    let (rig, flags) = (Rig::new(), ["--keep-for", "2s"]);
    let collector = rig.collect_on_socket(&flags);
    assert_eq!(rig.read("late", &[]).stdout, b"");
    let prompt = consume(&rig, "prompt", &[]);
    let _follower = rig.follow("app.log", rig.socket(), &[]);
    rig.append("app.log", &lines(0..10));
    await_same(&lines(0..10), || fs::read(rig.path("prompt")).unwrap());
    eventually("the directories are gone", || !rig.path("out/web").exists());
    drop(collector);
    let _collector = rig.collect_on_socket(&[]);
    assert_eq!(missed(&stderr(&rig.read("late", &[]))), lines(0..10).len());
    rig.append("app.log", &lines(10..20));
    await_same(&lines(0..20), || fs::read(rig.path("prompt")).unwrap());
    assert_eq!(rig.read("late", &[]).stdout, lines(10..20));
    assert!(!prompt.lines().concat().contains("missed"), "{:?}", prompt.lines());
}

#[test]
fn what_others_delete_is_told_too() {
    let rig = Rig::new();
    let collector = rig.collect_on_socket(&["--rotate-size", "200"]);
    rig.read("place", &[]);
    rig.append("app.log", &lines(0..50));
    rig.ship();
    let mut segments = rig.segments("app.log");
    fs::remove_file(rig.copy_of("app.log.000002")).unwrap();
    let output = rig.read("place", &[]);
    assert_eq!(missed(&stderr(&output)), segments.remove(1).len());
    assert_eq!(output.stdout, segments.concat());
    drop(collector);
    fs::remove_dir_all(rig.path("out")).unwrap();
    let _collector = rig.collect_on_socket(&[]);
    rig.append("app.log", &lines(50..60));
    rig.ship();
    let output = rig.read("place", &[]);
    assert_eq!(output.stdout, lines(50..60));
    assert!(stderr(&output).contains("an unknown number of bytes"));
}

#[test]
fn a_limit_without_its_unit_is_refused() {
    fails(&mut Rig::new().collector("0", &["--keep-for", "30"]), 2, "as in 30d");
    fails(&mut Rig::new().collector("0", &["--keep-size", "500"]), 2, "give a unit");
}
