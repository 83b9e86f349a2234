//! Kills, and running the same command again.

use std::fs;
use std::time::Duration;

use pagepass_testkit::{Daemon, assert_same, bytes, eventually, run};

use crate::scene::{MIB, Scene, number};
use crate::tree::{assert_alike, grow, paths};

/// Kills a slow copy once a journal in `dir` holds a few records.
fn interrupt(scene: &Scene, args: &str, dir: &str) {
    let _copy = Daemon::start(&mut scene.command(&format!("--rate-limit 4M {args}")));
    eventually("some work is noted", || has_journal(scene, dir));
}

pub fn has_journal(scene: &Scene, dir: &str) -> bool {
    fs::read_dir(scene.path(dir)).unwrap().flatten().any(|entry| {
        let is_journal = entry.file_name().as_encoded_bytes().ends_with(b".pagepass-log");
        is_journal && entry.metadata().is_ok_and(|meta| meta.len() >= 64 + 3 * 16)
    })
}

#[test]
fn a_large_file_resumes_where_it_was() {
    for flags in ["--reflink=never", "--direct --verify", "--method sendfile"] {
        let (scene, data) = (Scene::new(), bytes(1, 24 * MIB + 7));
        scene.write("f", &data);
        scene.write("to/f", "old");
        interrupt(&scene, &format!("{flags} f to"), "to");
        assert_eq!(scene.read("to/f"), b"old");
        let totals = scene.copy(&format!("{flags} f to"));
        assert!(number(&totals, "resumed_bytes") > 0);
        assert_eq!(number(&totals, "resumed_bytes") + number(&totals, "bytes"), data.len());
        assert_same(&scene.read("to/f"), &data);
        assert_eq!(scene.list("to"), "f");
    }
}

#[test]
fn resuming_starts_over_when_anything_has_changed() {
    let changes: [fn(&Scene); 4] = [
        |scene| scene.tamper("f", 5),
        |scene| scene.write("f", "short"),
        |scene| drop(scene.sh("rm to/.f.pagepass-part")),
        |scene| drop(scene.sh("ln -sf ../f to/.f.pagepass-part")),
    ];
    for change in changes {
        let scene = Scene::new();
        scene.write("f", bytes(2, 24 * MIB));
        scene.sh("mkdir to");
        interrupt(&scene, "--reflink=never f to", "to");
        change(&scene);
        assert_eq!(number(&scene.copy("--reflink=never f to"), "resumed_bytes"), 0);
        assert_same(&scene.read("to/f"), &scene.read("f"));
        assert_eq!(scene.list("to"), "f");
    }
}

#[test]
fn a_new_tree_resumes_and_takes_up_changes() {
    let scene = Scene::new();
    (0..300)
        .for_each(|index| scene.write(&format!("src/{}/{index}", index % 3), bytes(index, 60_000)));
    interrupt(&scene, "-a --reflink=never src dst", ".");
    assert!(!scene.path("dst").exists());
    // Whatever was finished, some of it is now stale and some is gone.
    (0..300).step_by(7).for_each(|index| scene.tamper(&format!("src/{}/{index}", index % 3), 0));
    scene.sh("rm src/*/*5; touch .dst.pagepass-part/stray; mkdir -p .dst.pagepass-part/gone/too");
    assert!(number(&scene.copy("-a --reflink=never src dst"), "resumed_bytes") > 0);
    assert_alike(&scene.path("dst"), &scene.path("src"));
    assert_eq!(scene.sh("ls -A"), "dst\nsrc\n");
}

#[test]
fn a_kill_at_any_moment_leaves_old_or_whole_files() {
    let mut rng = fastrand::Rng::with_seed(3);
    for seed in 0..3 {
        let scene = Scene::new();
        grow(&scene.path("src"), 30 + seed, 150);
        let is_file =
            |path: &std::path::PathBuf| path.symlink_metadata().is_ok_and(|meta| meta.is_file());
        let files: Vec<_> = paths(&scene.path("src")).into_iter().filter(is_file).collect();
        let copy_of = |file: &std::path::Path| {
            scene.path("dst").join(file.strip_prefix(scene.path("src")).unwrap())
        };
        // Some files and directories are there already.
        for file in files.iter().filter(|_| seed > 0 && rng.u8(..4) == 0) {
            fs::create_dir_all(copy_of(file).parent().unwrap()).unwrap();
            fs::write(copy_of(file), "old").unwrap();
        }
        for _ in 0..8 {
            let copy = Daemon::start(&mut scene.command("-aTf --rate-limit 30M src dst"));
            std::thread::sleep(Duration::from_millis(rng.u64(..160)));
            drop(copy);
            for file in &files {
                if let Some(found) = fs::read(copy_of(file)).ok().filter(|found| found != b"old") {
                    assert_same(&found, &fs::read(file).unwrap());
                }
            }
        }
        scene.copy("-aTf src dst");
        assert_alike(&scene.path("dst"), &scene.path("src"));
        assert_eq!(scene.sh("ls -A"), "dst\nsrc\n");
    }
}

#[test]
fn copies_that_race_for_one_name_leave_one_whole_file() {
    let scene = Scene::new();
    let contents = [0, 1, 2, 3].map(|seed| bytes(seed, 2 * MIB));
    std::thread::scope(|scope| {
        for (index, content) in contents.iter().enumerate() {
            scene.write(&format!("from/{index}"), content);
            let mut command = scene.command(&format!("--rate-limit 20M from/{index} f"));
            scope.spawn(move || run(&mut command));
        }
    });
    assert!(contents.contains(&scene.read("f")));
    assert_eq!(scene.sh("ls -A"), "f\nfrom\n");
}
