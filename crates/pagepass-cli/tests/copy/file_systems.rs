//! Destinations that are not like ext4: file systems that refuse calls, and devices.

use pagepass_testkit::{assert_same, bytes, is_root, need, skip};

use crate::download::mock::{Mock, response};
use crate::network::{both_ways, scene_with};
use crate::scene::{MIB, Scene, number};

const REFUSING: &str = "--chmod-deny --chown-deny --chgrp-deny --xattr-none";

#[test]
fn a_file_is_replaced_where_its_attributes_cannot_be_set() {
    need!("bindfs");
    let mock = Mock::new(|_| response("200 OK", "", b"new\n"));
    for (mut scene, is_user) in [(Scene::unprivileged(), true), (scene_with("exec"), false)] {
        if !scene.mount_bindfs("to", REFUSING) {
            skip!("cannot mount through FUSE");
        }
        scene.sh("mkdir d; echo new | tee f d/f; chmod a-w f d/f d");
        let mut commands = vec!["f to/f".to_owned(), format!("{} to/f", mock.url("/f"))];
        commands.extend(both_ways("", "f", "to/f").into_iter().filter(|_| !is_user));
        for args in commands {
            scene.sh("rm -f to/f; umask 022; echo older > to/f");
            if is_root() && !is_user {
                scene.sh("chown 12:34 to.real/f");
            }
            scene.copy(&args);
            assert_eq!(scene.sh("cat to/f; stat -c %a to/f; ls -A to"), "new\n644\nf\n", "{args}");
        }
        // These are read-only, so they get more rights while they are written.
        scene.copy("-r f d --target-directory to");
        scene.copy("f to/g");
        // What was asked for is still an error, as in cp.
        scene.fails("-p f to/h", 1, "cannot keep the mode");
    }
}

struct Loop(String);

impl Drop for Loop {
    fn drop(&mut self) {
        let _ = std::process::Command::new("losetup").args(["-d", &self.0]).status();
    }
}

fn attach(scene: &Scene, image: &str) -> Option<Loop> {
    let output = scene.program("losetup").args(["--find", "--show", image]).output().unwrap();
    output.status.success().then(|| Loop(String::from_utf8(output.stdout).unwrap().trim().into()))
}

#[test]
fn a_device_is_measured_before_it_is_written_and_can_be_verified() {
    need!("losetup");
    let (scene, old, fitting) = (Scene::new(), bytes(1, 2 * MIB), bytes(2, MIB + 7));
    scene.write("disk", &old);
    scene.write("large", bytes(3, 2 * MIB + 512));
    scene.write("fitting", &fitting);
    let (Some(disk), Some(large)) = (attach(&scene, "disk"), attach(&scene, "large")) else {
        skip!("cannot attach a loop device");
    };
    let (disk, mock) = (&disk.0, Mock::new(|_| response("200 OK", "", &bytes(3, 3 * MIB))));
    for source in ["large", &large.0, &mock.url("/f")] {
        scene.fails(&format!("{source} {disk}"), 1, "nothing was written");
        assert_same(&std::fs::read(disk).unwrap(), &old);
    }
    for flags in ["", "--direct"] {
        assert_eq!(number(&scene.copy(&format!("--verify {flags} fitting {disk}")), "verified"), 1);
        assert_same(&scene.read("disk"), &[&fitting, &old[fitting.len()..]].concat());
    }
    scene.sh(&format!("$P copy <(cat large) {disk} 2> said || :; grep 'too small' said"));

    // The device loses a byte behind the page cache's back.
    let args = format!("--verify --rate-limit 2M fitting {disk}");
    scene.sh(&format!("head -c 2M /dev/zero > {disk}; sync {disk}"));
    let mut copy = pagepass_testkit::Daemon::start(&mut scene.command(&args));
    pagepass_testkit::eventually("the start is written", || {
        std::fs::read(disk).unwrap().starts_with(&fitting[..8192])
    });
    copy.freeze();
    scene.sh(&format!("sync {disk}"));
    scene.tamper("disk", 0);
    copy.signal(pagepass_testkit::Signal::CONT);
    copy.line("it differs from its source");
    assert_eq!(copy.wait().code(), Some(1));
}
