//! Whole trees, and what is preserved.

use std::os::unix::fs::MetadataExt;

use pagepass_testkit::{is_root, need, skip};

use crate::scene::{Scene, number};
use crate::tree::{assert_alike, grow};

#[test]
fn random_trees_match_cp_a() {
    let flags = ["", "-j1", "--inplace", "--sync", "--verify", "--direct", "--method mmap"];
    for (seed, flags) in flags.into_iter().enumerate() {
        let scene = Scene::new();
        grow(&scene.path("src"), seed as u64, 120);
        scene.sh("cp -a src theirs");
        scene.copy(&format!("-a {flags} src ours"));
        assert_alike(&scene.path("ours"), &scene.path("src"));
        assert_eq!(scene.sh(DIFFERENCES), "", "with {flags}");
        // Once more, over what is there.
        scene.copy(&format!("-aTf {flags} src ours"));
        assert_alike(&scene.path("ours"), &scene.path("src"));
    }
}

/// cp may fill or punch holes, so those are compared only with the source.
const DIFFERENCES: &str = "list() { (cd $1; find . -printf '%p %y %m %U %G %T@ %n %l\\n' | sort;
    find . -type f -exec cksum {} + | sort); }; diff -a <(list ours) <(list theirs) || true";

#[test]
fn without_flags_modes_and_links_are_what_cp_gives() {
    let scene = Scene::new();
    grow(&scene.path("src"), 20, 100);
    for flags in ["-r", "-rp", "-r --preserve=links"] {
        let listings = scene.sh(&format!(
            "umask 027; $P copy {flags} src ours; cp {flags} src theirs
            list() {{ (cd $1; find . -printf '%p %y %m %U %G %n %l\\n' | sort); }}
            diff -a <(list ours) <(list theirs) || true; chmod -R u+rwX ours theirs; rm -r ours theirs"
        ));
        assert_eq!(listings, "", "with {flags}");
    }
}

#[test]
fn access_times_are_kept() {
    let scene = Scene::new();
    scene.sh("echo x > f; touch -a -d @1000.123456789 f");
    scene.copy("-p f g");
    assert_eq!((scene.meta("g").atime(), scene.meta("g").atime_nsec()), (1000, 123_456_789));
}

#[test]
fn an_inherited_acl_does_not_leak_into_an_archive() {
    need!("setfacl");
    let scene = Scene::new();
    grow(&scene.path("src"), 21, 40);
    scene.sh("mkdir shared; setfacl -d -m u:1234:rwx shared");
    scene.copy("-a src shared");
    assert_alike(&scene.path("shared/src"), &scene.path("src"));
}

#[test]
fn a_replaced_file_keeps_its_mode_owner_and_attributes() {
    need!("setfacl", "getfattr");
    let scene = Scene::new();
    scene.sh(
        "echo new > new; echo old > f; chmod 640 f; setfacl -m u:77:r f; setfattr -n user.a -v b f",
    );
    if is_root() {
        scene.sh("chown 12:34 f");
    }
    let state = || scene.sh("stat -c '%a %u %g' f; getfattr -d -m - f | sort");
    let before = state();
    scene.copy("new f");
    assert_eq!((state(), scene.read("f")), (before, b"new\n".to_vec()));
}

#[test]
fn other_names_of_a_replaced_file_keep_the_old_bytes_unless_inplace() {
    let scene = Scene::new();
    scene.sh("echo new > new; echo older > f; ln f g; ln f h");
    scene.copy("new f");
    assert_eq!(scene.read("g"), b"older\n");
    scene.copy("--inplace new g");
    assert_eq!(scene.read("h"), b"new\n");
}

#[test]
fn read_only_trees_copy_without_privilege() {
    let scene = Scene::unprivileged();
    scene.sh(
        "mkdir -p src/d; head -c 2M /dev/urandom > src/d/f; ln src/d/f src/g; chmod -R a-w src",
    );
    for _ in 0..2 {
        scene.copy("-afT src dst");
        assert_alike(&scene.path("dst"), &scene.path("src"));
    }
    scene.copy("-r src plain");
    assert_eq!(scene.sh("stat -c %a plain/d plain/d/f"), scene.sh("stat -c %a src/d src/d/f"));
}

#[test]
fn set_id_bits_go_when_the_owner_cannot_be_kept() {
    if !is_root() {
        skip!("making another user's file takes root");
    }
    let scene = Scene::unprivileged();
    scene.write("f", "x");
    std::fs::set_permissions(scene.path("f"), std::os::unix::fs::PermissionsExt::from_mode(0o6755))
        .unwrap();
    scene.copy("-p f g");
    assert_eq!(scene.meta("g").mode() & 0o7777, 0o755);
}

#[test]
fn a_tree_deeper_than_path_max_copies() {
    let scene = Scene::new();
    // 1,500 levels and 7,500 bytes, with a hard link from the bottom to the top.
    let descend =
        "step=$(printf 'deep/%.0s' {1..500}); for _ in 1 2 3; do mkdir -p $step; cd $step; done";
    scene.sh(&format!("mkdir src; cd src; top=$PWD; {descend}; echo bottom > f; ln f $top/g"));
    let totals = scene.copy("-a src dst");
    assert_eq!((number(&totals, "directories"), number(&totals, "hard_links")), (1501, 1));
    assert_eq!(scene.sh(&format!("cd dst; {descend}; cat f; stat -c %h f")), "bottom\n2\n");
    scene.sh("rm -r src dst");
}

#[test]
fn a_directory_of_many_batches_is_complete() {
    let scene = Scene::new();
    scene.sh("mkdir src; cd src; seq 9000 | xargs touch");
    assert_eq!(number(&scene.copy("-r src dst"), "files"), 9000);
    assert_eq!(scene.list("dst"), scene.list("src"));
}

#[test]
fn one_file_system_leaves_mount_points_empty() {
    let mut scene = Scene::new();
    if !scene.mount_tmpfs("src/mount", "1M") {
        skip!("cannot mount a tmpfs");
    }
    scene.sh("touch src/f src/mount/g");
    scene.copy("-rx src dst");
    assert_eq!(scene.list("dst"), "f mount");
    // As in `cp -ax / /mnt`.
    scene.copy("-rx src src/mount/copy");
    assert_eq!(scene.list("src/mount"), "copy copy/f copy/mount g");
}

#[test]
fn exclude_matches_names_paths_and_directories() {
    let scene = Scene::new();
    scene.sh("mkdir -p src/{a/log,log,b}; touch src/{x.tmp,.h,a/y.tmp,a/log/f,log/f,b/log}");
    for (pattern, left) in [
        ("*.tmp", ".h a a/log a/log/f b b/log log log/f"),
        ("log", ".h a a/y.tmp b x.tmp"),
        ("log/", ".h a a/y.tmp b b/log x.tmp"),
        ("/log", ".h a a/log a/log/f a/y.tmp b b/log x.tmp"),
        ("a/*", ".h a b b/log log log/f x.tmp"),
        (".*", "a a/log a/log/f a/y.tmp b b/log log log/f x.tmp"),
    ] {
        for source in ["src", "src/."] {
            scene.copy(&format!("-r --exclude {pattern} {source} dst"));
            assert_eq!(scene.list("dst"), left, "{pattern} in {source}");
            scene.sh("rm -r dst");
        }
    }
    scene.fails("-r --exclude [ src dst", 2, "--exclude");
}
