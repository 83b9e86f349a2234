//! Lists, manifests and rates say what happened, and no more.

use pagepass_testkit::{Daemon, bytes, eventually, need};

use crate::network::{both_ways, scene_with};
use crate::resume::has_journal;
use crate::scene::{MIB, Scene};

#[test]
fn a_host_is_told_to_list_only_what_is_sent() {
    for args in ["-aT", "-rT --preserve=links"].iter().flat_map(|f| both_ways(f, "s", "d")) {
        let scene = scene_with("exec");
        let list =
            |flag: &str| scene.sh(&format!("$P copy {flag} {args} | cut -d\\' -f4 | sort | xargs"));
        scene.sh("mkdir s; cd s; echo a > a; ln a hard; ln -s a soft; mkfifo fifo; touch empty
            echo b > b; seq 99999 > large");
        scene.copy(&args);
        assert_eq!([list("--dry-run"), list("-v")], ["\n", "\n"], "{args}");

        scene.sh("cd s; echo c > b; ln -sf b soft; ln large also; touch large; echo new > new");
        let state = || scene.sh("find d -printf '%p %i %C@\\n' | sort");
        let (before, planned) = (state(), list("--dry-run"));
        assert_eq!(state(), before);
        // Whichever of its two names comes first is sent or kept, and the other is linked.
        assert!(
            ["d/also d/b d/new d/soft\n", "d/also d/b d/large d/new d/soft\n"].contains(&&*planned),
            "{planned}"
        );
        assert_eq!(list("-v"), planned);
    }
}

#[test]
fn a_manifest_lists_the_files_that_were_skipped_too() {
    need!("b3sum");
    let flags = "-auT --manifest m";
    for args in both_ways(flags, "s", "d").into_iter().chain([format!("{flags} s d")]) {
        let scene = scene_with("exec");
        scene.sh("mkdir s; cd s; echo a > a; ln a hard; echo b > b; touch empty");
        scene.copy(&args);
        scene.sh("echo newer > d/b; touch -d tomorrow d/b");
        scene.copy(&args);
        assert_eq!(scene.sh("sort m"), scene.sh("b3sum d/* | sort"), "{args}");
    }
}

#[test]
fn what_was_finished_is_neither_made_nor_listed_again() {
    let scene = Scene::new();
    scene.sh("mkdir -p s/later; cd s; touch empty{1..20}; ln -s x link");
    (0..40).for_each(|index| scene.write(&format!("s/later/{index}"), bytes(index, 60_000)));
    let copy = Daemon::start(&mut scene.command("-a -j1 --reflink=never --rate-limit 200K s d"));
    eventually("some work is noted", || has_journal(&scene, "."));
    drop(copy);
    let list = |flag: &str| scene.sh(&format!("$P copy -a --reflink=never {flag} s d | sort"));
    let planned = list("--dry-run");
    assert!(planned.contains("later") && !planned.contains("empty") && !planned.contains("link"));
    assert_eq!(list("-v"), planned);
    assert_eq!(scene.list("d"), scene.list("s"));
}

#[test]
fn the_rate_leaves_out_what_needed_no_copying() {
    need!("script");
    let scene = Scene::new();
    scene.sh("mkdir d; truncate -s 100G skipped; touch d/skipped");
    scene.write("f", bytes(1, MIB / 4));
    let copy = "$P copy -n -j1 --reflink=never --rate-limit 400K skipped f d";
    let screen = scene.sh(&format!("script -qec \"{copy}\" /dev/null < /dev/null"));
    assert!(screen.contains("100.00 GiB") && screen.contains("KiB/s]"), "{screen:?}");
    assert!(!screen.contains("MiB/s]") && !screen.contains("GiB/s]"), "{screen:?}");
}
