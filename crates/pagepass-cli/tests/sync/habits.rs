//! What rsync's users type, where the random tests do not go.

use std::os::unix::fs::MetadataExt;

use pagepass_testkit::{is_root, skip};

use crate::scene::{Scene, number};
use crate::stage::{Stage, WAYS, Way, in_each_way};

#[test]
fn operands_land_where_rsync_puts_them() {
    in_each_way(|stage| {
        stage.sh(
            "mkdir -p a/d b/d out; echo 1 > a/f; echo 22 > b/f; touch a/d/x b/d/y; ln -s a link",
        );
        for (line, expected) in [
            ("@a %out/n", "n n/a n/a/d n/a/d/x n/a/f"),
            ("@a/. %out/n", "n n/d n/d/x n/f"),
            ("@link/ %out", "d d/x f"),
            ("@link %out/", "link"),
            ("@a/f %out/g", "g"),
            ("@a/f %out/g/", "g g/f"),
            ("--mkpath @a/f %out/p/q/g", "p p/q p/q/g"),
            ("-R @a/d/x @b/./d %out", "a a/d a/d/x d d/y"),
            ("--no-r -d @a/ %out", "d f"),
            ("-L @link %out", "link link/d link/d/x link/f"),
            ("--delete @a/ @b/ %out", "d d/x d/y f"),
        ] {
            stage.sh("rm -r out; mkdir out");
            let line = format!("-ai {line}");
            let dry = stage.listed(&format!("-n {line}"));
            assert_eq!((stage.list("out"), stage.listed(&line)), (String::new(), dry), "{line}");
            assert_eq!(stage.list("out"), expected, "{line}");
            assert_eq!(stage.listed(&line), "", "{line}");
        }
        assert_eq!(stage.read("out/f"), b"1\n");
        stage.ends("-a @a %out/p/q", 1, "--mkpath");
        stage.ends("-a @a %out/f", 1, "not a directory");
        stage.ends("-a @missing @a %out", 23, "missing");
        stage.ends("@a %out", 0, "skipping directory");
    });
}

#[test]
fn gitignore_files_hide_at_the_source_and_protect_at_the_destination() {
    in_each_way(|stage| {
        stage.sh("mkdir -p src/{sub,target} dst/sub; touch src/{a.o,a.c,top,target/x} src/sub/{b.o,top,own} own dst/{k.o,gone} dst/sub/own");
        stage.write("src/.gitignore", "\u{feff}# built\r\n*.o  \r\n/top\r\ntarget/\r\n");
        stage.write("src/sub/.gitignore", "own\n");
        stage.totals("-a --delete --filter=':- .gitignore' @src/ %dst");
        assert_eq!(stage.list("dst"), ".gitignore a.c k.o sub sub/.gitignore sub/own sub/top");
        stage.write("src/.rsync-filter", "+ b.o\n- *.o\n- .gitignore\n");
        stage.write("rules", "exclude target\n");
        stage.totals("-aFF --delete-excluded -f '. rules' @src/ %dst");
        assert_eq!(stage.list("dst"), "a.c sub sub/b.o sub/own sub/top top");
    });
}

#[test]
fn lists_are_read_as_people_save_them() {
    let stage = Stage::new(Way::Pull);
    stage.sh("mkdir -p src/d; touch src/{a,b,c,d/é}");
    let wide: Vec<u8> = "\u{feff}a\r\nd/é\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (text, flags) in
        [(&b"a\n\n# b\n/d/\xc3\xa9"[..], ""), (&wide, ""), (b"./a\0d/\xc3\xa9\0", "-0")]
    {
        stage.write("list", text);
        stage.totals(&format!("-a {flags} --files-from list @src %dst"));
        assert_eq!(stage.list("dst"), "a d d/é");
        stage.sh("rm -r dst");
    }
    stage.ends("-a --files-from list @src %dst", 2, "--from0");
    stage.write("list", "../list\nb\n");
    stage.ends("-a --files-from list @src %dst", 23, "out of the destination");
    stage.write("list", "a\r\n+ b \r\n?\r\n");
    stage.totals("-a --delete-excluded --exclude-from list @src/ %dst");
    assert_eq!(stage.list("dst"), "b");
}

#[test]
fn other_flags_of_rsync_are_refused_by_name() {
    let stage = Stage::new(Way::Local);
    stage.sh("mkdir src");
    for (flag, text) in [
        ("-avK", "--keep-dirlinks (-K)"),
        ("--rsync-path=x", "--remote-path"),
        ("--port 873", "--data-port"),
        ("--append-verify", "--append-verify"),
        ("-B 1024", "--block-size"),
        ("--max-size=1M", "--max-size"),
        ("--no-such", "--no-such"),
        ("--info=flist2", "flist2"),
        ("-f '-x user.a'", "modifier 'x'"),
        ("-f '*.o'", "must start with"),
        ("--chmod=u+q", "not a mode"),
    ] {
        stage.ends(&format!("-a {flag} src/ dst"), 2, text);
    }
    stage.ends("-a src/ rsync://host/module", 2, "unknown scheme");
    stage.ends("-a src/ host::module", 2, "daemon");
    assert!(!stage.path("dst").exists());
}

#[test]
fn backups_keep_what_is_replaced_and_deleted() {
    in_each_way(|stage| {
        stage.sh("mkdir -p src/d dst/gone; echo new > src/f; for f in f d x gone/y; do echo $f > dst/$f; done");
        stage.sh("cp -a dst dst2");
        for _ in 0..2 {
            stage.totals("-ab --delete --inplace @src/ %dst");
            assert_eq!(stage.list("dst"), "d d~ f f~ gone gone/y~ x~");
            stage.totals("-a --delete --backup-dir=old/1 @src/ %dst2");
            assert_eq!(
                stage.list("dst2"),
                "d f old old/1 old/1/d old/1/f old/1/gone old/1/gone/y old/1/x"
            );
        }
        assert_eq!(
            (stage.read("dst/f~"), stage.read("dst2/old/1/f")),
            (b"f\n".into(), b"f\n".into())
        );
    });
}

#[test]
fn other_file_systems_take_backups_and_are_not_entered_with_x() {
    let mut stage = Stage::new(Way::Local);
    if !stage.scene.mount_tmpfs("src/mnt", "1m") || !stage.scene.mount_tmpfs("old", "1m") {
        skip!("tmpfs cannot be mounted");
    }
    stage.sh("mkdir -p dst/mnt; touch src/mnt/in dst/mnt/kept; echo a > dst/f; chmod 640 dst/f; ln -s f dst/l");
    stage.totals("-ax --delete --backup-dir=../old src/ dst");
    assert_eq!((stage.list("dst"), stage.list("old")), ("mnt mnt/kept".into(), "f l".into()));
    assert_eq!((stage.read("old/l"), stage.meta("old/f").mode()), (b"a\n".into(), 0o100_640));
}

#[test]
fn snapshots_share_unchanged_files_and_never_change_earlier_ones() {
    in_each_way(|stage| {
        stage.sh("mkdir src; for f in same mode text; do echo 1 > src/$f; done");
        stage.totals("-a @src/ %one");
        stage.sh("chmod 600 src/mode; echo 22 > src/text");
        stage.totals("-ac --link-dest=../one @src/ %two");
        let links = |name| stage.meta(&format!("two/{name}")).nlink();
        assert_eq!(["same", "mode", "text"].map(links), [2, 1, 1]);
        stage.sh("chmod 600 src/same");
        stage.totals("-a --inplace --link-dest=../one @src/ %two");
        assert_eq!(
            [stage.meta("one/same"), stage.meta("two/same")].map(|meta| meta.mode() & 0o77 == 0),
            [false, true]
        );
    });
}

#[test]
fn attributes_are_repaired_in_place_and_a_change_within_a_second_is_seen() {
    in_each_way(|stage| {
        stage.sh("mkdir src; echo 1 | tee src/a > src/b; touch -d @1000.25 src/b");
        stage.totals("-a @src/ %dst");
        let inode = stage.meta("dst/a").ino();
        stage.sh("chmod 600 src/a; echo 2 > src/b; touch -d @1000.75 src/b");
        assert_eq!(stage.listed("-ai @src/ %dst"), ".f...p..... a, >f..t...... b");
        assert_eq!(stage.meta("dst/a").ino(), inode);
    });
}

#[test]
fn an_ordinary_user_syncs_read_only_trees() {
    for way in WAYS {
        let stage = Stage::on(Scene::unprivileged(), way);
        stage.sh("mkdir -p src/d/e; echo 1 | tee src/d/{f,g} > src/d/e/h; chmod -R a-w src");
        stage.totals("-a @src/ %dst");
        stage.sh("chmod -R u+w src; echo 22 > src/d/f; rm -r src/d/{g,e}; chmod -R a-w src");
        assert_eq!(number(&stage.totals("-a --delete @src/ %dst"), "deleted"), 3);
        assert_eq!(
            (stage.read("dst/d/f"), stage.listed("-ai --delete @src/ %dst")),
            (b"22\n".into(), String::new())
        );
    }
}

#[test]
fn a_set_id_bit_is_kept_only_with_its_owner() {
    if !is_root() {
        skip!("only root can make another user's file");
    }
    let stage = Stage::new(Way::Pull);
    stage.sh("touch f; chown 1:1 f; chmod 6755 f");
    stage.totals("-pt @f %without");
    stage.totals("-a @f %with");
    assert_eq!(["without", "with"].map(|name| stage.meta(name).mode()), [0o100_755, 0o106_755]);
    assert_eq!(stage.listed("-pti @f %without"), "");
}

#[test]
fn owners_go_by_name_unless_numbers_are_asked_for() {
    let stage = Stage::new(Way::Push);
    if !stage.program("unshare").args(["-m", "true"]).status().is_ok_and(|status| status.success())
    {
        skip!("the far end cannot be given a mount namespace");
    }
    // There, the user and the group 1 of this machine have the number 4321.
    stage.sh(r#"for f in passwd group; do awk -F: -v OFS=: '$3 == 1 { $3 = 4321 } 1' /etc/$f > $f; done
        printf '#!/bin/sh\nmount --bind passwd /etc/passwd; mount --bind group /etc/group; exec ./rsh "$@"' > other
        chmod +x other; mkdir src; touch src/{named,nameless}; chown 1:1 src/named; chown 54321:54321 src/nameless"#);
    let owners = || {
        ["dst/named", "dst/nameless"].map(|name| (stage.meta(name).uid(), stage.meta(name).gid()))
    };
    let line = "-ai -e 'unshare -m ./other' src/ %dst";
    stage.totals(line);
    assert_eq!((owners(), stage.listed(line)), ([(4321, 4321), (54321, 54321)], String::new()));
    assert_eq!(stage.listed(&format!("--numeric-ids {line}")), ".f....og... named");
    assert_eq!(owners()[0], (1, 1));
}
