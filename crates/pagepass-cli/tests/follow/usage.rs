//! Mistakes on the command line.

use std::process::Command;

use crate::rig::{Rig, pagepass, stderr};

#[track_caller]
pub fn fails(command: &mut Command, code: i32, words: &str) {
    let output = command.output().unwrap();
    assert!(stderr(&output).contains(words), "{}", stderr(&output));
    assert_eq!(output.status.code(), Some(code));
}

#[test]
fn each_mistake_is_named_with_its_remedy() {
    let rig = Rig::new();
    fails(&mut rig.follower("", &[]), 2, "logs/*', with the quotes");
    fails(&mut rig.follower("[a", &[]), 2, "is not a pattern");
    fails(&mut rig.follower("/dev/null", &[]), 2, "use pagepass pipe");
    fails(&mut rig.follower("a", &["--rate-limit", "0"]), 2, "ships nothing");
    fails(&mut rig.follower("a", &["--to", &rig.socket(), "--host", "a/b"]), 2, "give --host");
    fails(&mut rig.shipper("a", rig.socket(), &["--once"]), 1, "cannot ship to");
    fails(
        pagepass().arg("collect").arg(rig.path("out")).args(["--listen", ":0"]),
        2,
        "--token-file",
    );
    let (_collector, address) = rig.collect(&["--require-tls"]);
    fails(&mut rig.shipper("a", address, &["--plain"]), 1, "leave out --plain");
}

#[test]
fn a_state_directory_serves_one_process_and_one_version() {
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    fails(&mut rig.collector("0", &[]), 1, "in use by another pagepass");
    let follower = rig.follow("app.log", address, &[]);
    fails(&mut rig.follower("app.log", &[]), 1, "in use by another pagepass");
    drop(follower);
    std::fs::write(rig.path("state/follow.journal"), "pagepass follow 2\n").unwrap();
    fails(&mut rig.follower("app.log", &[]), 1, "of another version");
}
