//! Persistent memory that is mounted with DAX, and so has no page cache.

use pagepass_testkit::{bytes, skip};

use crate::network::{both_ways, scene_with};
use crate::scene::MIB;

#[test]
fn every_method_copies_to_from_and_within_a_dax_mount() {
    let Some(mount) = std::env::var_os("PAGEPASS_TEST_DAX") else {
        skip!("there is no DAX mount (scripts/guest has one)");
    };
    let (scene, dax) = (scene_with("exec"), tempfile::tempdir_in(mount).unwrap());
    std::os::unix::fs::symlink(dax.path(), scene.path("dax")).unwrap();
    scene.write("f", bytes(1, 9 * MIB + 5));
    let methods = ["copy-file-range", "sendfile", "splice", "mmap", "read-write"];
    let flags = methods.map(|method| format!("--method {method}"));
    for flags in flags.iter().map(String::as_str).chain(["", "--direct --verify --sync"]) {
        for operands in ["f dax/a", "dax/a dax/b", "dax/b g"] {
            scene.copy(&format!("{flags} {operands}"));
        }
        scene.sh("cmp f g; rm g dax/a dax/b");
    }
    scene.copy(&both_ways("--plain", "f", "dax/a")[0]);
    scene.copy(&both_ways("--plain", "dax/a", "g")[1]);
    scene.sh("cmp f g");
}
