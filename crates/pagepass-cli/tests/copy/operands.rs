//! cp's rules for operands and links.

use crate::scene::{Scene, number};

const SETUP: &str = "mkdir -p d/sub e into/d; echo f > f; echo g > g; echo h > d/h; echo e > e/h
    echo old > into/f; echo old > into/d/old; ln -s f link; ln -s d dirlink; ln -s ../f d/up
    ln -s nowhere dangling; ln -s into intolink; touch -d 2001-01-01 f into/d/old";

/// Each line is run by cp and by us, in separate copies of [`SETUP`].
const LINES: &[&str] = &[
    "f new",
    "f g",
    "f into",
    "f into/",
    "f g into",
    "f intolink",
    "-t into f g",
    "f new/",
    "f g new",
    "f missing/new",
    "missing f into",
    "d new",
    "d f into",
    "-r d new",
    "-r d new/",
    "-r d/ new",
    "-r d into",
    "-r d/ into/",
    "-r d/. into",
    "-r d/. new",
    "-r d/sub/.. into",
    "-rT d into",
    "-rT d new",
    "-T f into",
    "-r d f",
    "-R d/. e/. into",
    "-r d into/d into/d/..",
    "f f",
    "f link",
    "link f",
    "-P link f",
    "g link",
    "g dangling",
    "link new",
    "-P link new",
    "-r link new",
    "-r dirlink new",
    "-r dirlink/ new",
    "-rH dirlink new",
    "-rL d new",
    "-rLP d new",
    "-aL d new",
    "-P link g",
    "dangling new",
    "-P dangling new",
    "-n f into",
    "-n g into",
    "-u f into",
    "-u g f",
    "d/h e/h into",
    "-r --preserve=mode,links d new",
];

#[test]
fn operands_follow_cp() {
    let state = "find . -printf '%p %y %l\\n' | sort; find . -type f | sort | xargs tail -v";
    let outcome = |program: &str, line: &str| {
        let run = format!("{program} {line} 2>/dev/null && echo done || echo failed");
        Scene::new().sh(&format!("{SETUP}; {run}; {state}"))
    };
    for line in LINES {
        // cp 9.2 to 9.4 call a skipped file a failure.
        let theirs =
            outcome(if line.starts_with("-n") { "n() { cp $@ || :; }; n" } else { "cp" }, line);
        assert_eq!(outcome("$P copy", line), theirs, "copy {line}");
    }
}

#[test]
fn nothing_is_copied_onto_or_into_itself() {
    let scene = Scene::new();
    scene.sh("mkdir -p d/sub; echo f > d/f; ln d/f hard; ln -s d/f soft; ln -s d dirlink");
    let before = scene.list(".");
    for flags in ["", "--inplace"] {
        for operands in ["d/f d/f", "d/f d", "d/f hard", "d/f soft", "soft d/f", "-P soft d/f"] {
            scene.fails(&format!("{flags} {operands}"), 1, "the same file");
        }
        for operands in ["d d", "d d/sub", "d dirlink/new", "d/. d", "-T d d"] {
            scene.fails(&format!("-r {flags} {operands}"), 1, "is this directory, or inside it");
        }
        scene.fails(&format!("-r {flags} d ."), 1, "the same directory");
    }
    assert_eq!((scene.list("."), scene.read("d/f")), (before, b"f\n".to_vec()));
}

#[test]
fn a_circle_of_links_is_named_and_the_rest_is_copied() {
    let scene = Scene::new();
    scene.sh("mkdir -p src/a; touch src/f; ln -s .. src/a/up");
    scene.fails("-rL src dst", 1, "'src/a/up': its links go round in a circle");
    assert_eq!(scene.list("dst"), "a f");
}

#[test]
fn wrong_usage_exits_with_2() {
    let scene = Scene::new();
    scene.fails("only", 2, "no destination");
    scene.fails("-T a b c", 2, "-T takes one source");
    scene.fails("--reflink --direct a b", 2, "may share the source's blocks");
    scene.fails("--rate-limit 0 a b", 2, "never end");
    scene.fails("--jobs 0 a b", 2, "--jobs");
    scene.fails("--method teleport a b", 2, "sendfile");
}

#[test]
fn a_dry_run_lists_what_a_real_one_does_and_changes_nothing() {
    let scene = Scene::new();
    scene.sh("mkdir -p src/d dst/src; touch src/{old,d/$'a\\nb'} dst/src/old; ln -s x src/l");
    let before = scene.list(".");
    let planned = scene.sh("$P copy -rn --dry-run src dst | sort");
    assert_eq!(scene.list("."), before);
    let expected = ["d", "d/a\\nb", "l"].map(|name| format!("'src/{name}' -> 'dst/src/{name}'"));
    let mut lines: Vec<_> = planned.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, expected);
    assert_eq!(scene.sh("$P copy -rnv src dst | sort"), planned);
    assert_eq!(number(&scene.copy("-rn src dst"), "skipped"), 3);
}

#[test]
fn streams_and_devices_are_read_and_written() {
    let scene = Scene::new();
    assert_eq!(scene.sh("echo piped | $P copy --verify /dev/stdin f; cat f"), "piped\n");
    assert_eq!(scene.sh("$P copy f /dev/stdout | cat"), "piped\n");
    assert_eq!(scene.sh("echo old > log; $P copy f /dev/stdout >> log; cat log"), "old\npiped\n");
    assert_eq!(
        scene.sh("mkfifo fifo; cat fifo & $P copy --sync f fifo; wait; test -p fifo"),
        "piped\n"
    );
}

#[test]
fn a_terminal_gets_a_bar_with_rate_and_time_left() {
    pagepass_testkit::need!("script");
    let scene = Scene::new();
    scene.write("f", vec![1; 600_000]);
    let screen = scene.sh("script -qec \"$P copy --rate-limit 1M f g\" /dev/null < /dev/null");
    assert!(["iB/s]", "100%", "ETA"].iter().all(|part| screen.contains(part)), "{screen:?}");
    assert_eq!(scene.sh("$P copy --rate-limit 2M f g 2>&1"), "");
}
