//! Connections that break, or go silent, under a copy with `HOST:PATH`.

use pagepass_testkit::{Daemon, Signal, assert_same, bytes, eventually};
use rustix::process::{Pid, kill_process};

use crate::network::{Blow, both_ways, scene_with};
use crate::resume::has_journal;
use crate::scene::{MIB, Scene, number};

/// The first connection passes through two `cat`s, which are its network. They outlive the shell,
/// as a network outlives ssh.
const THROUGH_CATS: &str = r#"if mkdir first 2> /dev/null; then
    mkfifo first/in first/out; exec 3<&0
    cat <&3 > first/in 2> /dev/null & echo $! > first/cats
    cat < first/out 2> /dev/null & echo $! >> first/cats
    sh -c 'echo $$ > first/far; exec "$@"' - "$BINARY" "$@" < first/in > first/out 2> /dev/null &
    exec sleep 100
fi
exec"#;

/// The stopped network of a scene, which is cleared away at the end.
struct Silence(Vec<Pid>);

impl Silence {
    fn of(scene: &Scene) -> Self {
        let cats = String::from_utf8(scene.read("first/cats")).unwrap();
        let cats: Vec<_> =
            cats.lines().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect();
        cats.iter().for_each(|&cat| kill_process(cat, Signal::STOP).unwrap());
        Self(cats)
    }
}

impl Drop for Silence {
    fn drop(&mut self) {
        self.0.iter().for_each(|&cat| _ = kill_process(cat, Signal::KILL));
    }
}

fn start(scene: &Scene, args: &str, dir: &str) -> Daemon {
    let totals = std::fs::File::create(scene.path("totals")).unwrap();
    let near =
        Daemon::start(scene.command(&format!("--json --rate-limit 4M {args}")).stdout(totals));
    eventually("some work is noted", || scene.path(dir).exists() && has_journal(scene, dir));
    near
}

fn totals(scene: &Scene) -> serde_json::Value {
    serde_json::from_slice(&scene.read("totals")).unwrap()
}

#[test]
fn a_broken_connection_is_made_again_and_the_copy_goes_on() {
    for (way, blow) in [(0, Blow::KillFar), (1, Blow::CutStream)] {
        let scene = scene_with("exec");
        scene.write("s/large", bytes(1, 3 * MIB));
        scene.write("s/a", "small");
        let args = &both_ways("-a --plain --manifest m", "s", "d")[way];
        let near = start(&scene, args, ".d.pagepass-part");
        assert_eq!(blow.strike(&scene, near), Some(0));
        assert_eq!(scene.sh("diff -r s d; cut -c67- m | sort"), "d/a\nd/large\n");
        assert_eq!(totals(&scene)["network"]["reconnects"], 1);
        assert!(number(&totals(&scene), "resumed_bytes") > 0);
    }
}

#[test]
fn a_second_connection_does_not_copy_into_what_the_first_has_made() {
    let scene = scene_with("exec");
    scene.write("s/f", bytes(2, 2 * MIB));
    let near =
        Daemon::start(&mut scene.command(&both_ways("-r --inplace --rate-limit 4M", "s", "d")[0]));
    eventually("the copy has begun", || scene.path("d/f").exists());
    assert_eq!(Blow::KillFar.strike(&scene, near), Some(0));
    scene.sh("diff -r s d");
}

#[test]
fn a_pipe_is_not_read_a_second_time() {
    for args in both_ways("--rate-limit 1M", "fifo", "g") {
        let scene = scene_with("exec");
        scene.sh("mkfifo fifo");
        let _writer =
            Daemon::start(scene.program("sh").args(["-c", "exec cat /dev/zero 1<> fifo"]));
        let near = Daemon::start(&mut scene.command(&args));
        eventually("the copy has begun", || scene.path(".g.pagepass-part").exists());
        assert_eq!(Blow::KillFar.strike(&scene, near), Some(1));
        assert!(!scene.path("g").exists());
    }
}

#[test]
fn a_silent_link_is_given_up_after_the_stall_timeout() {
    let (scene, data) = (scene_with(THROUGH_CATS), bytes(3, 3 * MIB));
    scene.write("f", &data);
    let mut near = start(&scene, &both_ways("--ssh-only --stall-timeout 1s", "f", "g")[0], ".");
    let _silence = Silence::of(&scene);
    near.line("connecting again");
    assert_eq!(near.wait().code(), Some(0));
    assert!(number(&totals(&scene), "resumed_bytes") > 0);
    assert_same(&scene.read("g"), &data);
}

#[test]
fn an_orphaned_far_end_gives_way_to_the_next_command() {
    let (scene, data) = (scene_with(THROUGH_CATS), bytes(4, 3 * MIB));
    scene.write("f", &data);
    let args = &both_ways("--ssh-only --stall-timeout 1h", "f", "g")[0];
    let near = start(&scene, args, ".");
    let _silence = Silence::of(&scene);
    drop(near);
    scene.sh("kill $(< far.pid); kill -0 $(< first/far)");
    assert!(number(&scene.copy(args), "resumed_bytes") > 0);
    assert_same(&scene.read("g"), &data);
}

#[test]
fn an_end_that_is_only_busy_is_not_taken_for_dead() {
    let scene = scene_with("exec");
    scene.sh("mkfifo fifo");
    let _writer =
        Daemon::start(scene.program("sh").args(["-c", "exec > fifo; sleep 3; echo late"]));
    scene.copy(&both_ways("--stall-timeout 2s --retries 0", "fifo", "g")[1]);
    assert_eq!(scene.read("g"), b"late\n");
}

#[test]
fn the_retries_come_to_an_end() {
    let scene = scene_with("echo >> tries; [ $(wc -l < tries) = 1 ] || exit 255\nexec");
    scene.write("f", bytes(5, 9 * MIB));
    let near = start(&scene, &both_ways("--retries 2", "f", "g")[0], ".");
    assert_eq!(Blow::KillFar.strike(&scene, near), Some(1));
    assert_eq!(scene.read("tries").len(), 3);
}
