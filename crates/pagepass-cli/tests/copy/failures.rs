//! Full disks, bad files, and sources that change.

use std::os::unix::fs::FileExt;

use pagepass_testkit::{Daemon, assert_same, bytes, eventually, need, skip};

use crate::network::{both_ways, scene_with};
use crate::scene::{MIB, Scene};

#[test]
fn a_full_disk_leaves_the_old_file() {
    let mut scene = Scene::new();
    if !scene.mount_tmpfs("small", "1M") {
        skip!("cannot mount a tmpfs");
    }
    scene.write("f", bytes(1, 2 * MIB));
    scene.write("small/f", "old");
    for flags in ["", "--direct", "--method sendfile", "--method mmap", "--method read-write"] {
        scene.fails(&format!("{flags} f small"), 1, "cannot write 'small/f': no space left");
        assert_eq!((scene.list("small"), scene.read("small/f")), ("f".to_owned(), b"old".to_vec()));
    }
}

#[test]
fn one_bad_file_is_named_and_the_rest_goes_on() {
    let scene = Scene::unprivileged();
    scene.sh("mkdir -p src/closed; echo x | tee src/{a,secret,z}; chmod 0 src/secret src/closed
        ln -s /proc/self/mem src/unreadable");
    for (index, text) in [
        "cannot open 'src/secret': permission denied",
        "cannot open 'src/closed': permission denied",
        "cannot read 'src/unreadable': input/output error",
        "3 errors",
    ]
    .into_iter()
    .enumerate()
    {
        scene.fails(&format!("-rL src dst{index}"), 1, text);
        assert_eq!(scene.list(&format!("dst{index}")), "a z");
    }
}

#[test]
fn a_read_error_inside_a_file_names_the_source() {
    need!("mkfs.ext4", "losetup");
    let mut scene = Scene::new();
    if !scene.mount_image("disk", "ext4") {
        skip!("cannot mount an ext4 image");
    }
    scene.write("disk/f", bytes(2, 24 * MIB));
    scene.write("f", "old");
    // The device ends just before the file does.
    scene.sh("mount -o remount,ro disk; dd if=disk/f iflag=nocache count=0 status=none
        end=$(filefrag -b1024 -v disk/f | awk -F'[ :.]+' '/last/ { print $6 }')
        truncate -s $((end - 1024))K disk.img; losetup -c $(findmnt -no SOURCE disk)");
    for flags in ["", "--direct", "--method sendfile", "--method mmap", "--method read-write"] {
        scene.fails(&format!("{flags} disk/f f"), 1, "cannot read 'disk/f': input/output error");
        assert_eq!(scene.read("f"), b"old");
    }
}

#[test]
fn protected_destinations_name_the_remedy() {
    let scene = Scene::unprivileged();
    scene.sh(
        "echo new > new; mkdir closed; echo old | tee locked closed/f; chmod a-w locked closed",
    );
    scene.fails("new locked", 1, "permission denied (use -f)");
    scene.fails("new closed/f", 1, "--inplace");
    scene.copy("-f new locked");
    scene.copy("--inplace new closed/f");
    assert_eq!(scene.sh("cat locked closed/f"), "new\nnew\n");
}

/// Starts a copy, and stops the process once `part` has some bytes but long before it has all.
pub fn frozen(scene: &Scene, args: &str, part: &str) -> Daemon {
    let copy =
        Daemon::start(&mut scene.command(&format!("--reflink=never --rate-limit 4M {args}")));
    eventually("the copy has begun", || {
        scene.path(part).metadata().is_ok_and(|meta| meta.len() > 0)
    });
    copy.freeze();
    copy
}

fn thaw(mut copy: Daemon) -> (Option<i32>, Daemon) {
    copy.signal(pagepass_testkit::Signal::CONT);
    (copy.wait().code(), copy)
}

#[test]
fn a_source_that_changes_is_reported_and_not_published() {
    for change in [
        "truncate -s 1K f",
        "echo x 1<> f; echo more >> f",
        "touch -r f t; echo x 1<> f; touch -r t f",
    ] {
        let scene = Scene::new();
        scene.write("f", bytes(3, 6 * MIB));
        scene.write("to/f", "old");
        let copy = frozen(&scene, "f to", "to/.f.pagepass-part");
        scene.sh(change);
        let (code, copy) = thaw(copy);
        copy.line("cannot copy 'f': it changed while it was read");
        assert_eq!(
            (code, scene.list("to"), scene.read("to/f")),
            (Some(1), "f".into(), b"old".into())
        );
    }
}

#[test]
fn a_file_that_is_only_appended_to_is_copied_to_the_length_that_it_had() {
    let rewrite_end = "truncate -s -9 f; echo 'a new trailer, and more' >> f";
    let changes =
        [("echo more >> f", true), ("echo x 1<> f; echo more >> f", false), (rewrite_end, false)];
    let [push, _] = both_ways("--plain", "f", "to");
    for args in ["f to", &push] {
        for (change, is_copied) in changes {
            let (scene, data) = (scene_with("exec"), bytes(5, 4 * MIB));
            scene.write("f", &data);
            scene.write("to/f", "old");
            let copy = frozen(&scene, args, "to/.f.pagepass-part");
            scene.sh(change);
            assert_eq!(thaw(copy).0, Some((!is_copied).into()), "{args}: {change}");
            assert_same(&scene.read("to/f"), if is_copied { &data } else { b"old" });
            if is_copied {
                scene.copy(&format!("-u {args}"));
                assert_same(&scene.read("to/f"), &scene.read("f"));
            }
        }
    }
}

#[test]
fn a_second_reading_finds_a_change_between_the_ends_of_a_file_that_grew() {
    let [push, _] = both_ways("", "f", "to");
    for args in ["f to", "--verify --direct f to", &push] {
        let (scene, data) = (scene_with("exec"), bytes(7, 4 * MIB));
        scene.write("f", &data);
        scene.write("to/f", "old");
        let copy =
            Daemon::start(&mut scene.command(&format!("--reflink=never --rate-limit 3M {args}")));
        eventually("the start has been copied", || {
            let part = std::fs::read(scene.path("to/.f.pagepass-part"));
            part.is_ok_and(|part| part.starts_with(&data[..20_000]))
        });
        copy.freeze();
        scene.tamper("f", 10_000);
        scene.sh("echo more >> f");
        let (code, copy) = thaw(copy);
        copy.line("it changed while it was read");
        assert_eq!((code, scene.read("to/f")), (Some(1), b"old".into()), "{args}");
    }
}

#[test]
fn logs_that_never_rest_arrive_as_a_start_of_themselves() {
    let scene = scene_with("exec");
    scene.write("s/large", bytes(6, 3 * MIB));
    let script = "while :; do echo line >> s/small; echo line >> s/large; done";
    let _writer = Daemon::start(scene.program("sh").args(["-c", script]));
    eventually("the writer has begun", || scene.read("s/large").len() > 3 * MIB);
    for args in
        both_ways("-aT", "s", "d").iter().map(String::as_str).chain(["-aT s d"]).cycle().take(6)
    {
        let before = ["small", "large"].map(|name| (name, scene.read(&format!("s/{name}"))));
        scene.copy(args);
        for (name, before) in before {
            // A file can hold half a line for an instant, where a write crosses a page.
            let copy = scene.read(&format!("d/{name}"));
            assert!(copy.starts_with(&before), "{args}: {name}");
            assert!(scene.read(&format!("s/{name}")).starts_with(&copy), "{args}: {name}");
        }
    }
}

#[test]
fn allow_changing_takes_the_first_length_and_lets_files_vanish() {
    for (flags, change) in [
        ("", "echo more >> src/a"),
        ("--verify", "truncate -s 3M src/a"),
        ("", "truncate -s 3M src/a"),
    ] {
        let (scene, mut data) = (Scene::new(), bytes(4, 4 * MIB));
        scene.write("src/a", &data);
        scene.write("src/later/gone", "x");
        let args = format!("-r -j1 --allow-changing {flags} src dst");
        let part = if flags.is_empty() { ".a.pagepass-part" } else { "a" };
        let copy = frozen(&scene, &args, &format!(".dst.pagepass-part/{part}"));
        scene.sh(&format!("{change}; rm -r src/later"));
        assert_eq!((thaw(copy).0, scene.list("dst")), (Some(0), "a".to_owned()));
        data[(scene.meta("src/a").len() as usize).min(4 * MIB)..].fill(0);
        assert_same(&scene.read("dst/a"), &data);
    }
}

#[test]
fn verify_catches_a_copy_that_went_bad() {
    let scene = Scene::new();
    scene.write("f", vec![1; 3 * MIB]);
    scene.write("to/f", "old");
    let copy = frozen(&scene, "--verify f to", "to/.f.pagepass-part");
    let part = std::fs::File::options().write(true).open(scene.path("to/.f.pagepass-part"));
    part.unwrap().write_all_at(&[2], 0).unwrap();
    let (code, copy) = thaw(copy);
    copy.line("cannot verify 'to/f': it differs from its source");
    assert_eq!((code, scene.list("to"), scene.read("to/f")), (Some(1), "f".into(), b"old".into()));
}
