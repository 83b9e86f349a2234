//! `--rdma`. The tests that need a device run on soft-RoCE under `scripts/guest`.

use pagepass_testkit::{Daemon, assert_same, bytes, eventually, skip};

use crate::network::{Blow, both_ways, scene_with};
use crate::resume::has_journal;
use crate::scene::{MIB, Scene, methods, number};

/// A scene whose far end is reached at the RDMA device's address.
macro_rules! scene_with_device {
    ($prefix:literal) => {
        match std::env::var("PAGEPASS_TEST_RDMA") {
            Ok(address) if cfg!(feature = "rdma") => {
                scene_with(&format!("SSH_CONNECTION='{address} 1 {address} 22'; {}", $prefix))
            }
            _ => skip!("it needs the rdma feature and a device (scripts/guest has both)"),
        }
    };
}

#[test]
fn without_a_device_it_says_so_or_goes_by_tcp() {
    if std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some()) {
        skip!("this machine has an RDMA device");
    }
    let why = if cfg!(feature = "rdma") { "no RDMA device is up" } else { "--features rdma" };
    let scene = scene_with("exec");
    scene.write("f", bytes(1, 3 * MIB));
    for args in both_ways("", "f", "g") {
        scene.fails(&format!("--rdma {args}"), 1, why);
        assert!(!scene.path("g").exists());
        scene.fails(&format!("--rdma=auto {args}"), 0, "going on without it");
        scene.sh("cmp f g; rm g");
    }
    Scene::new().fails("--rdma f g", 2, "HOST:PATH");
}

#[test]
fn trees_arrive_whole_by_rdma_under_every_flag() {
    for (way, flags) in
        ["", "--verify -j1", "--sparse=always --plain", "--direct"].iter().enumerate()
    {
        let scene = scene_with_device!("exec");
        scene.write("src/large", bytes(2, 9 * MIB + 1));
        scene.write("src/middling", bytes(3, 100_000));
        scene.write("src/d/small", "small");
        scene.sh("printf hello > src/sparse; truncate -s 3M src/sparse");
        let totals = scene.copy(&both_ways(&format!("-aT --rdma {flags}"), "src", "dst")[way % 2]);
        scene.sh("diff -r src dst");
        assert_eq!(totals["network"]["rdma_streams"], totals["network"]["streams"]);
        for methods in [&totals["methods"], &totals["network"]["far_methods"]] {
            assert!(number(&methods["rdma"], "bytes") > 9 * MIB + 100_000, "{flags}: {totals}");
        }
    }
}

#[test]
fn a_copy_by_rdma_resumes_after_a_kill_or_a_cut() {
    for (way, blow) in Blow::ALL.into_iter().enumerate() {
        let (scene, data) = (scene_with_device!("exec"), bytes(4, 8 * MIB));
        scene.write("f", &data);
        scene.write("to/f", "old");
        let args = &both_ways("--rdma --verify", "f", "to")[way % 2];
        let near =
            Daemon::start(&mut scene.command(&format!("--retries 0 --rate-limit 300K {args}")));
        eventually("some work is noted", || has_journal(&scene, "to"));
        assert_ne!(blow.strike(&scene, near), Some(0));
        assert_eq!(scene.read("to/f"), b"old");
        let totals = scene.copy(args);
        assert!(number(&totals, "resumed_bytes") > 0, "{blow:?}");
        assert_eq!(methods(&totals), "rdma");
        assert_same(&scene.read("to/f"), &data);
    }
}

#[test]
fn streams_that_cannot_lock_memory_go_by_tcp() {
    // Room for two rings, and without the capability that lifts the limit.
    let scene = scene_with_device!("ulimit -l 2500; exec setpriv --bounding-set -ipc_lock");
    scene.write("f", bytes(5, 20 * MIB));
    let [push, _] = both_ways("--plain", "f", "g");
    scene.fails(&format!("--rdma {push}"), 1, "raise ulimit -l");
    assert_eq!(scene.copy(&format!("--rdma=auto {push}"))["network"]["rdma_streams"], 2);
    scene.sh("cmp f g");
}

#[test]
fn a_full_disk_frees_its_slots_and_the_rest_goes_on() {
    let mut scene = scene_with_device!("exec");
    assert!(scene.mount_tmpfs("small", "1M"));
    scene.write("src/f", bytes(6, 9 * MIB));
    scene.write("src/empty", "");
    scene.write("small/f", "old");
    scene.fails(&both_ways("-rT --rdma", "src", "small")[0], 1, "no space left");
    assert_eq!((scene.list("small"), scene.read("small/f")), ("empty f".into(), b"old".into()));
}
