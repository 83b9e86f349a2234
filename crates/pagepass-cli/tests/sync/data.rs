//! Only differences move.

use std::os::unix::fs::MetadataExt;

use pagepass_testkit::{assert_same, bytes};

use crate::scene::{MIB, number};
use crate::stage::{Stage, Way, in_each_way};

#[test]
fn a_changed_file_costs_little_more_than_its_changes() {
    let edits: [fn(&mut Vec<u8>); 5] = [
        |data| (1..9).for_each(|at| data[at * MIB] ^= 1),
        |data| data.extend(b"one more line\n"),
        |data| drop(data.splice(..0, *b"a first line\n")),
        |data| drop(data.drain(MIB..2 * MIB + 7)),
        |data| data.rotate_left(3 * MIB + 1),
    ];
    for (way, flags) in [(Way::Push, ""), (Way::Pull, "-z --ssh-only")] {
        let (stage, mut data) = (Stage::new(way), bytes(1, 10 * MIB + 5));
        stage.write("old", &data);
        for edit in edits {
            edit(&mut data);
            stage.write("new", &data);
            let totals = stage.totals(&format!("-tI {flags} @new %old"));
            assert_same(&stage.read("old"), &data);
            assert!(number(&totals, "wire_bytes") < data.len() / 50, "{totals}");
            assert_eq!(number(&totals, "bytes") + number(&totals, "matched_bytes"), data.len());
        }
        assert_eq!(number(&stage.totals("-WI @new %old"), "bytes"), data.len());
    }
}

#[test]
fn in_place_only_the_changed_blocks_are_written() {
    in_each_way(|stage| {
        let mut data = bytes(2, 18 * MIB);
        stage.write("old", &data);
        let inode = stage.meta("old").ino();
        for len in [18 * MIB + 9, 17 * MIB - 1] {
            data.resize(len, 7);
            data[len / 2..][..9000].fill(0);
            stage.write("new", &data);
            assert!(number(&stage.totals("-tS --inplace @new %old"), "bytes") < 50_000);
            assert_same(&stage.read("old"), &data);
        }
        data.rotate_right(MIB);
        stage.write("new", &data);
        stage.totals("-tI --inplace @new %old");
        assert_same(&stage.read("old"), &data);
        assert_eq!(stage.meta("old").ino(), inode);
    });
}

#[test]
fn a_delta_keeps_holes() {
    let stage = Stage::new(Way::Push);
    stage.write("new", bytes(3, MIB));
    stage.sh("truncate -s 20M new; cp new old; echo end >> new");
    assert!(number(&stage.totals("-t @new %old"), "bytes") < 20_000);
    assert_same(&stage.read("old"), &stage.read("new"));
    assert!(stage.stored("old") < 2 * MIB as u64);
}

#[test]
fn compression_shrinks_text_and_steps_aside_for_noise() {
    let stage = Stage::new(Way::Push);
    stage.sh("seq 600000 > text");
    stage.write("noise", bytes(4, 4 * MIB));
    let [text, noise] = ["text", "noise"].map(|name| {
        let totals = stage.totals(&format!("-z @{name} %copy"));
        assert_same(&stage.read("copy"), &stage.read(name));
        stage.sh("rm copy");
        number(&totals, "wire_bytes")
    });
    assert!(text < MIB && noise == 4 * MIB, "{text} {noise}");
}

#[test]
fn a_directory_of_several_listings_is_sifted_whole() {
    in_each_way(|stage| {
        stage.sh("mkdir src; cd src; seq 9000 | xargs touch; cp -al . ../dst; rm 1 5000; echo x > new; rm 7; echo y > 7");
        let totals = stage.totals("-a --delete @src/ %dst");
        assert_eq!(["files", "deleted", "skipped"].map(|key| number(&totals, key)), [2, 2, 8997]);
    });
}
