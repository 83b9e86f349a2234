//! The bytes: every method, holes, direct I/O, hashes and durability.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use pagepass_testkit::{assert_same, bytes, need, skip};

use crate::scene::{MIB, Scene, methods, number};

const COPYING: [&str; 5] = ["copy-file-range", "sendfile", "splice", "mmap", "read-write"];

#[test]
fn every_method_can_be_forced() {
    let (scene, data) = (Scene::new(), bytes(1, 17 * MIB + 3));
    scene.write("f", &data);
    for method in COPYING {
        let totals = scene.copy(&format!("--method {method} f g"));
        assert_eq!(
            totals["methods"],
            serde_json::json!({ method: { "bytes": data.len(), "files": 1 } })
        );
        assert_same(&scene.read("g"), &data);
    }
}

#[test]
fn another_file_system_falls_back_and_says_why() {
    let (mut scene, data) = (Scene::new(), bytes(2, MIB));
    if !scene.mount_tmpfs("other", "8M") {
        skip!("cannot mount a tmpfs");
    }
    scene.write("f", &data);
    let totals = scene.copy("f other");
    assert_same(&scene.read("other/f"), &data);
    assert_eq!(methods(&totals), "splice");
    for method in ["reflink", "copy-file-range"] {
        assert_eq!(totals["fallbacks"][method], "the ends are on different file systems");
    }
    scene.fails("--reflink f other/g", 1, "cannot clone to 'other/g'");
    assert_eq!(scene.list("other"), "f");
}

#[test]
fn blocks_are_shared_only_when_that_is_allowed() {
    need!("mkfs.xfs", "filefrag");
    let (mut scene, data) = (Scene::new(), bytes(3, 2 * MIB + 5));
    if !scene.mount_image("xfs", "xfs") {
        skip!("cannot mount an XFS image");
    }
    scene.write("xfs/f", &data);
    for (flags, method) in [
        ("", "reflink"),
        ("--reflink=always --verify", "reflink"),
        ("--reflink=never", "splice"),
        ("--direct", "direct"),
    ] {
        assert_eq!(methods(&scene.copy(&format!("{flags} xfs/f xfs/g"))), method);
        assert_eq!(
            scene.sh("filefrag -sv xfs/g").contains("shared"),
            method == "reflink",
            "{flags}"
        );
        assert_same(&scene.read("xfs/g"), &data);
    }
}

#[test]
fn holes_stay_holes() {
    let scene = Scene::new();
    scene.sh("printf hello > f; truncate -s 1G f");
    let forced = COPYING.map(|method| format!("--method {method}"));
    for flags in
        forced.iter().map(String::as_str).chain(["", "--direct", "--inplace", "--sparse=always"])
    {
        scene.copy(&format!("{flags} f g"));
        assert_eq!(scene.meta("g").len(), 1 << 30, "{flags}");
        assert!(scene.stored("g") <= 64 << 10, "{flags}");
        scene.sh("cmp -n 1M f g");
    }
}

#[test]
fn offsets_past_four_gibibytes_are_right() {
    let scene = Scene::new();
    scene.sh("truncate -s 5G f; printf end >> f");
    scene.copy("f g");
    assert_eq!(scene.sh("stat -c %s g; tail -c 4 g"), "5368709123\n\0end");
}

#[test]
fn more_than_one_call_can_move_is_complete() {
    let mut scene = Scene::new();
    if !scene.mount_tmpfs("zeros", "1M") {
        skip!("cannot mount a tmpfs, where holes are read without filling the page cache");
    }
    scene.sh("truncate -s 3G zeros/f");
    assert_eq!(number(&scene.copy("--reflink=never zeros/f /dev/null"), "bytes"), 3 << 30);
}

#[test]
fn sparse_makes_or_fills_holes() {
    let scene = Scene::new();
    let data = [bytes(4, 5000), vec![0; 3 * MIB], bytes(5, 10), vec![0; MIB]].concat();
    scene.write("dense", &data);
    scene.copy("--sparse=always dense holey");
    scene.copy("--sparse=never holey filled");
    scene.copy("--verify --allow-changing holey hashed");
    assert!(scene.stored("holey").max(scene.stored("hashed")) <= 64 << 10);
    assert!(scene.stored("filled") >= data.len() as u64);
    ["holey", "filled", "hashed"].iter().for_each(|name| assert_same(&scene.read(name), &data));
}

#[test]
fn files_that_lie_about_their_size_give_their_text() {
    let scene = Scene::new();
    for path in ["/proc/version", "/sys/devices/system/cpu/online"] {
        for flags in ["", "--direct", "--verify", "--allow-changing", "--sparse=always"] {
            scene.copy(&format!("-f {flags} {path} f"));
            assert_same(&scene.read("f"), &std::fs::read(path).unwrap());
        }
    }
}

#[test]
fn direct_copies_exact_lengths() {
    let scene = Scene::new();
    for len in [0, 1, 512, 4096, 8191, 4 * MIB, 20 * MIB + 1] {
        scene.write("f", bytes(6, len));
        for flags in ["", "--verify --allow-changing"] {
            assert_eq!(number(&scene.copy(&format!("--direct {flags} f g")), "bytes"), len);
            assert_same(&scene.read("g"), &bytes(6, len));
        }
    }
}

#[test]
fn direct_leaves_the_page_cache_as_it_was() {
    need!("fincore");
    let scene = Scene::new();
    if scene.sh("stat -f -c %T .") == "tmpfs\n" {
        skip!("the temporary directory is a tmpfs, which is all cache");
    }
    scene.write("hot", bytes(7, 9 * MIB + 1));
    scene.write("cold", bytes(8, 9 * MIB + 1));
    scene.sh("mkdir to; sync hot cold; dd if=cold iflag=nocache count=0 status=none");
    let cached = |names: &str| scene.sh(&format!("fincore -nro PAGES {names}"));
    let before = cached("hot cold");
    assert_eq!(number(&scene.copy("--direct --verify hot cold to"), "verified"), 2);
    assert_eq!((cached("hot cold"), cached("to/hot to/cold")), (before, "0\n0\n".to_owned()));
}

#[test]
fn b3sum_accepts_the_manifest() {
    need!("b3sum");
    let scene = Scene::new();
    scene.write("src/large", bytes(9, 9 * MIB));
    scene.sh("cd src; touch empty; echo x > $'new\\nline'; echo y > 'back\\slash'; ln large link");
    for flags in ["", "--verify", "--verify --allow-changing --direct"] {
        scene.copy(&format!("-aT {flags} --manifest sums src dst"));
        assert_eq!(scene.sh("sort sums"), scene.sh("b3sum dst/* | sort"));
        scene.sh("b3sum --check sums");
    }
    scene.fails("-r --manifest missing/sums src other", 1, "manifest 'missing/sums'");
}

#[test]
fn sync_comes_before_the_name_and_after_it() {
    need!("strace");
    let scene = Scene::new();
    scene.write("src/f", "x");
    let calls = |args: &str| {
        let trace = "strace -fqq -o calls -e trace=fsync,syncfs,renameat,renameat2";
        scene.sh(&format!("{trace} $P copy {args}; grep -oE '(fsync|syncfs|rename)' calls | xargs"))
    };
    assert_eq!(calls("--sync src/f g"), "fsync rename fsync\n");
    assert_eq!(calls("--sync -r src dst"), "syncfs rename fsync\n");
    assert_eq!(calls("-r src plain"), "rename\n");
}

#[test]
fn the_rate_limit_holds_over_all_threads() {
    let scene = Scene::new();
    (0..8).for_each(|index| scene.write(&format!("src/{index}"), bytes(index, MIB)));
    let start = Instant::now();
    scene.copy("-r --reflink=never --rate-limit 16M src dst");
    assert!(start.elapsed() >= Duration::from_millis(450));
}

#[test]
fn small_files_that_grow_or_shrink_are_overwritten_exactly() {
    for flags in ["", "--inplace"] {
        let (scene, lens) = (Scene::new(), [0, 1, 4096, 9000, 16_384]);
        let pairs = || lens.into_iter().flat_map(|old| lens.map(|new| (old, new)));
        for (old, new) in pairs() {
            scene.write(&format!("src/{old}-{new}"), bytes(1, new));
            scene.write(&format!("dst/{old}-{new}"), bytes(2, old));
        }
        let inode = scene.meta("dst/9000-1").ino();
        scene.copy(&format!("-rT -j1 {flags} src dst"));
        for (old, new) in pairs() {
            assert_same(&scene.read(&format!("dst/{old}-{new}")), &bytes(1, new));
        }
        assert_eq!(scene.meta("dst/9000-1").ino() == inode, flags == "--inplace");
    }
}
