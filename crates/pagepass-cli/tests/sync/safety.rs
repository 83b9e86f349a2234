//! What must hold when things go wrong.

use std::process::Stdio;
use std::time::Duration;

use pagepass_testkit::{assert_same, bytes, eventually};
use rustix::process::{Pid, Signal, kill_process};

use crate::scene::{MIB, Scene, number};
use crate::stage::{Stage, WAYS, Way, in_each_way};
use crate::tree::assert_alike;

fn far_end(stage: &Stage) -> Option<Pid> {
    Pid::from_raw(std::fs::read_to_string(stage.path("far.pid")).ok()?.trim().parse().ok()?)
}

fn await_far_exit(stage: &Stage) {
    let Some(pid) = far_end(stage) else { return };
    let stat = || std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()));
    eventually("the far end exits", || stat().map_or(true, |stat| stat.contains(") Z ")));
}

#[test]
fn nothing_is_deleted_after_an_error_in_reading() {
    for way in WAYS {
        let stage = Stage::on(Scene::unprivileged(), way);
        stage.sh("mkdir -p src/z dst/z; touch src/{new,z/f} dst/{extra,z/f}; echo x > src/zz");
        for (closed, flags) in
            [("z", "--delete"), ("z", "--delete-before"), ("zz", "--delete"), ("zz", "--delete -n")]
        {
            stage.sh(&format!("chmod 0 src/{closed}; rm -f dst/zz"));
            stage.ends(&format!("-r {flags} @src/ %dst"), 23, "nothing was deleted");
            stage.sh(&format!(
                "chmod 755 src/{closed}; test -e dst/extra -a -e dst/z/f -a -e dst/new"
            ));
        }
    }
}

#[test]
fn an_empty_source_deletes_only_when_told_to() {
    in_each_way(|stage| {
        stage.sh("mkdir src dst; touch dst/{a,b,c}");
        stage.totals("-a --delete @src/ %new");
        stage.sh("mkdir full; touch full/f new/extra; mkdir new/full; touch new/full/extra");
        assert_eq!(number(&stage.totals("-a --delete @src @full %new"), "deleted"), 1);
        stage.ends("-a --delete @full/ @src/ %new", 23, "--allow-empty-source");
        for flag in ["--delete", "--delete-before"] {
            stage.ends(&format!("-a {flag} @src/ %dst"), 23, "--allow-empty-source");
        }
        stage.ends(
            "-a --delete --allow-empty-source --max-delete=2 @src/ %dst",
            25,
            "--max-delete",
        );
        assert_eq!(stage.list("dst"), "c");
    });
}

#[test]
fn nothing_is_written_or_deleted_through_a_link() {
    in_each_way(|stage| {
        stage.sh("mkdir -p src/dir dst out; echo 1 | tee out/f src/dir/g src/file > src/dir/f; echo old > out/f");
        stage.sh("cd dst; ln -s ../out dir; ln -s ../out extra; ln -s ../out/f file; cp -a ../dst ../dst2");
        stage.totals("-a --delete @src/ %dst");
        stage.totals("-a --delete --inplace @src/ %dst2");
        assert_alike(&stage.path("dst"), &stage.path("src"));
        stage.sh("echo 22 > src/file; ln -s ../out dst/old");
        stage.ends("-a --backup-dir=old @src/ %dst", 23, "backup directory");
        assert_eq!((stage.list("out"), stage.read("out/f")), ("f".into(), b"old\n".into()));
    });
}

#[test]
fn a_source_inside_the_destination_is_not_deleted() {
    let stage = Stage::new(Way::Local);
    stage.sh("mkdir -p dst/in/src; touch dst/in/src/f dst/extra");
    stage.totals("-a --delete dst/in/src/ dst");
    assert_eq!(stage.list("dst"), "f in in/src in/src/f");
    stage.ends("-a dst/ dst/in/", 23, "it is the destination");
}

#[test]
fn a_full_directory_gives_way_to_a_file_only_when_told_to() {
    in_each_way(|stage| {
        stage.sh("mkdir -p src dst/name; touch src/name dst/name/inside");
        stage.ends("-a @src/ %dst", 23, "--force");
        assert_eq!(stage.listed("-rv --force @src/ %dst"), "deleting name/inside, name");
    });
}

#[test]
fn only_sources_that_arrived_and_have_not_changed_are_removed() {
    in_each_way(|stage| {
        stage.sh("mkdir -p src/d dst; cd src; echo 1 | tee a grows d/b twin > newer; ln a a2; ln -s a link");
        stage.sh("echo 2 | tee dst/twin > dst/newer; touch -r src/twin dst/twin; touch -d tomorrow dst/newer");
        stage.write("src/d/slow", bytes(1, 2 * MIB));
        let mut sync = stage.sync("-auH --remove-source-files --bwlimit=2M @src/ %dst");
        let child = sync.stderr(Stdio::piped()).spawn().unwrap();
        eventually("the file is copied", || stage.path("dst/grows").exists());
        stage.sh("echo more >> src/grows");
        let output = child.wait_with_output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(23) && errors.contains("has changed since"),
            "{errors}"
        );
        assert_eq!(stage.list("src"), "d grows newer");
        assert_eq!((stage.read("dst/twin"), stage.read("dst/a2")), (b"1\n".into(), b"1\n".into()));
        stage.ends("-a --remove-source-files @src/ %src/", 23, "same file");
        assert_eq!(stage.list("src"), "d grows newer");
    });
}

#[test]
fn a_file_that_vanishes_gives_24() {
    let stage = Stage::new(Way::Local);
    stage.write("src/a", bytes(1, MIB));
    stage.sh("mkdir dst; touch src/b dst/extra");
    let mut child = stage
        .sync("-avj1 --delete --bwlimit=1M src/ dst")
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually("the first file is begun", || stage.path("dst/.a.pagepass-part").exists());
    stage.sh("rm src/b");
    assert_eq!((child.wait().unwrap().code(), stage.list("dst")), (Some(24), "a".into()));
}

/// A tree, and an older one at the destination. Returns the two versions of each file.
fn two_versions(stage: &Stage) -> Vec<(String, [Vec<u8>; 2])> {
    let file = |index: u64| {
        let old = bytes(index, if index < 3 { 3 * MIB } else { 3000 });
        let mut new = old.clone();
        new.chunks_mut(100_000).step_by(2).for_each(|part| part.reverse());
        let name = format!("{}/{index}", index % 5);
        stage.write(&format!("dst/{name}"), &old);
        stage.write(&format!("src/{name}"), &new);
        stage.write(&format!("src/new/{name}"), &new[..new.len() / 2]);
        (name, [old, new])
    };
    let files = (0..40).map(file).collect();
    stage.sh("touch dst/extra; find dst -exec touch -d yesterday {} +");
    files
}

#[test]
fn after_a_kill_at_any_moment_each_file_is_old_or_new() {
    in_each_way(|stage| {
        let (files, mut rng) = (two_versions(&stage), fastrand::Rng::with_seed(stage.way as u64));
        for _ in 0..6 {
            let mut sync = stage.sync("-az --delete --bwlimit=12M --retries=0 @src/ %dst");
            let mut child = sync.stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(Duration::from_millis(rng.u64(10..300)));
            child.kill().and_then(|()| child.wait()).unwrap();
            await_far_exit(&stage);
            for (name, versions) in &files {
                assert!(versions.contains(&stage.read(&format!("dst/{name}"))), "{name}");
            }
        }
        stage.totals("-a --delete @src/ %dst");
        assert_alike(&stage.path("dst"), &stage.path("src"));
    });
}

#[test]
fn a_link_that_drops_at_random_moments_is_made_again() {
    for way in [Way::Push, Way::Pull] {
        let (stage, mut rng) = (Stage::new(way), fastrand::Rng::with_seed(way as u64));
        two_versions(&stage);
        let totals = std::thread::scope(|scope| {
            let run =
                scope.spawn(|| stage.totals("-a --delete --bwlimit=4M --retries=20 @src/ %dst"));
            // A first connection that fails is an error, and is not made again.
            eventually("the copy has begun", || stage.path("dst/.new.pagepass-part").exists());
            let mut killed = None;
            for _ in 0..3 {
                let next = || far_end(&stage).filter(|&far| Some(far) != killed);
                eventually("it connects", || next().is_some() || run.is_finished());
                std::thread::sleep(Duration::from_millis(rng.u64(..250)));
                killed = next().inspect(|&far| _ = kill_process(far, Signal::KILL));
            }
            run.join().unwrap()
        });
        assert!(totals["network"]["reconnects"].as_u64() >= Some(1), "{totals}");
        assert_alike(&stage.path("dst"), &stage.path("src"));
    }
}

#[test]
fn a_delta_resumes_and_one_from_an_old_file_that_changed_gets_no_name() {
    let (stage, old) = (Stage::new(Way::Pull), bytes(1, 4 * MIB));
    let new = [&bytes(2, 2 * MIB)[..], &old].concat();
    stage.write("new", &new);
    let begin = || {
        stage.write("old", &old);
        let child = stage
            .sync("-t --bwlimit=2M --retries=0 @new %old")
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let noted =
            || std::fs::metadata(stage.path(".old.pagepass-log")).map_or(0, |meta| meta.len());
        eventually("a piece is noted", || noted() > 64);
        child
    };
    let child = begin();
    kill_process(far_end(&stage).unwrap(), Signal::KILL).unwrap();
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(1));
    let totals = stage.totals("-t @new %old");
    assert!(number(&totals, "resumed_bytes") > 0 && number(&totals, "bytes") < 2 * MIB, "{totals}");
    assert_same(&stage.read("old"), &new);

    let child = begin();
    stage.tamper("old", 3 * MIB as u64);
    let errors = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(errors.contains("differs from the source"), "{errors}");
    assert_eq!(stage.meta("old").len(), old.len() as u64);
}
