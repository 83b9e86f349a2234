//! cp's flags in random order on random trees, with GNU cp as the judge.

use crate::network::{both_ways, scene_with};
use crate::scene::Scene;
use crate::tree::grow;

const FLAGS: &[&str] = &[
    "-a",
    "-a",
    "-p",
    "-L",
    "-P",
    "-H",
    "-u",
    "--no-clobber",
    "--preserve",
    "--preserve=links",
    "--preserve=mode,timestamps",
    "--no-preserve=mode",
    "--no-preserve=links,ownership",
    "--no-preserve=timestamps",
];

/// Leaves only what `-L` can follow, and adds links to files and to a directory.
const SETUP: &str = "find src -type l -delete; chmod -R ug-s,-t src
    cd src; mkdir sub; echo 1 > one; echo 2 > sub/two; chmod 444 one
    ln -s one to-one; ln -s sub to-sub; cd ..; ln -s src operand";

/// Names, kinds, modes, owners, link counts, contents, and the times that were kept.
const DIFFERENCES: &str = "list() { (cd $1; find . -printf '%p %y %m %U %G %n %l\\n' | sort
    find . '(' -mmin +60 -o -newermt '1 hour' ')' -printf '%p %T@\\n' | sort
    find . -type f -exec cksum {} + | sort); }; diff -a <(list ours) <(list theirs) || true";

fn ours(case: usize, flags: &str, from: &str) -> String {
    match case % 3 {
        2 => format!("{flags} {from} ours"),
        0 => both_ways(flags, from, "ours")[0].clone(),
        _ => both_ways(flags, &from.replace(' ', " 127.0.0.1:"), "ours")[1].clone(),
    }
}

#[test]
fn flags_in_any_order_give_what_cp_gives() {
    let mut rng = fastrand::Rng::with_seed(14);
    let chosen = ["-L -a", "-aL", "-aL", "-aL", "--no-preserve=mode", "--no-preserve=mode -a"];
    let drawn = (0..12).map(|_| [(); 3].map(|()| *rng.choice(FLAGS).unwrap()).join(" "));
    for (case, flags) in chosen.map(String::from).into_iter().chain(drawn).enumerate() {
        let scene = scene_with("exec");
        grow(&scene.path("src"), 100 + case as u64, 15);
        let (flags, from) = (format!("-r {flags}"), "src operand");
        let script = format!(
            "{SETUP}; mkdir ours theirs; cp {flags} {from} theirs; $P copy {}; {DIFFERENCES}",
            ours(case, &flags, from)
        );
        assert_eq!(scene.sh(&script), "", "case {case}: {flags}");
    }
}

#[test]
fn an_update_links_a_new_name_to_the_copy_that_is_there() {
    for case in 0..6 {
        let scene = scene_with("exec");
        // Either name may be the one that the walk meets first.
        let (old, new) = if case < 3 { ("1", "2") } else { ("2", "1") };
        let both = format!("cp -au s theirs; $P copy {}", ours(case, "-au", "s"));
        scene.sh(&format!(
            "mkdir s ours theirs; echo x > s/{old}; {both}; ln s/{old} s/{new}; {both}"
        ));
        assert_eq!(scene.sh(DIFFERENCES), "");
        assert_eq!(scene.sh("stat -c %h ours/s/*"), "2\n2\n");
        assert_eq!(scene.sh(&format!("$P copy {} 2> /dev/null", ours(case, "-auv", "s"))), "");
        // A newer file is no copy of the source, and is neither linked to nor replaced.
        scene.sh(&format!("rm ours/s/*; echo y > ours/s/{old}; touch -d tomorrow ours/s/{old}"));
        scene.copy(&ours(case, "-au", "s"));
        assert_eq!(scene.sh(&format!("cat ours/s/{old} ours/s/{new}")), "y\nx\n");
    }
}

#[test]
fn an_attribute_that_the_source_has_lost_is_removed() {
    pagepass_testkit::need!("setfattr");
    for case in 0..3 {
        let scene = scene_with("exec");
        scene.sh("mkdir s ours; echo x | tee s/same s/changed; setfattr -n user.a -v 1 s s/*");
        scene.sh("touch outside; setfattr -n user.b -v 2 outside; ln -s $PWD/outside s/link");
        scene.copy(&ours(case, "-a", "s"));
        scene.sh("setfattr -x user.a s s/same s/changed; echo more >> s/changed");
        scene.copy(&ours(case, "-a", "s"));
        assert_eq!(scene.sh("getfattr -hRd ours; getfattr --only-values -n user.b outside"), "2");
    }
}

#[test]
fn a_user_can_update_the_attributes_of_a_read_only_file_on_a_host() {
    pagepass_testkit::need!("setfattr");
    let scene = Scene::unprivileged();
    let binary = if scene.path(".bin").exists() { "./.bin" } else { crate::scene::PAGEPASS };
    scene.sh("printf '#!/bin/sh\\nshift; exec \"$@\"' > rsh; chmod +x rsh; echo x > f");
    let args = format!("-af --ssh-only -e ./rsh --remote-path {binary} f host:g");
    scene.sh("setfattr -n user.a -v 1 f; chmod 444 f");
    scene.copy(&args);
    scene.sh("chmod 644 f; setfattr -x user.a f; setfattr -n user.b -v 2 f; chmod 444 f");
    assert_eq!(scene.copy(&args)["skipped"], 1);
    assert_eq!(scene.sh("getfattr -d g | grep user; stat -c %a g"), "user.b=\"2\"\n444\n");
}
