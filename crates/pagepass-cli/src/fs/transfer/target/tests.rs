//! Notes that the first release wrote, against the `stat` results that it saw.

use std::fs;
use std::path::Path;

use super::*;
use crate::fs::transfer::entry::Time;
use crate::fs::transfer::landing::Aim;
use crate::fs::transfer::options::Preserve;
use crate::fs::transfer::report::{Event, Voice};

struct Mute;

impl Voice for Mute {
    fn tell(&self, _: Event) {}
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/copy/fixtures").join(name)).unwrap()
}

fn open(dir: &Path, source: &str, options: Options) -> Arc<Dir> {
    let (landing, report) =
        (Landing::find(dir, Aim::Either), Report::new(&options, Arc::new(Mute)));
    Target::open(landing.unwrap(), &[source.into()], Origin::Local, options.into(), report).unwrap()
}

fn file(inode: u64, size: u64, modified: Time, changed: Time) -> Meta {
    Meta {
        id: (65024, inode),
        mode: 0o100_644,
        links: 1,
        size,
        modified,
        changed,
        ..Meta::default()
    }
}

#[test]
fn a_partial_file_of_the_first_release_resumes() {
    let temp = tempfile::tempdir().unwrap();
    fs::write(temp.path().join(".f.pagepass-log"), fixture("file.notes")).unwrap();
    fs::write(temp.path().join(".f.pagepass-part"), fixture("file.part")).unwrap();
    let time = (1_798_550_718, 997_911_079);
    let meta = file(10_010_994, 1 << 20, time, time);
    let entry = Entry { name: Name::new(c"f".into()), meta, xattrs: Vec::new() };
    let dir = open(temp.path(), "f", Options::default());
    let incoming = dir.admit(&entry).unwrap().unwrap().create(true).unwrap();
    let [gap] = &incoming.missing()[..] else { panic!("{:?}", incoming.missing()) };
    assert_eq!(*gap, 64 << 10..1 << 20);

    let content: String = (0..1 << 17).map(|number| format!("{number:07}\n")).collect();
    crate::fs::write::write_all(incoming.fd(), &content.as_bytes()[64 << 10..], Some(64 << 10))
        .unwrap();
    incoming.publish(None).unwrap();
    dir.target.finish();
    pagepass_testkit::assert_same(&fs::read(temp.path().join("f")).unwrap(), content.as_bytes());
    assert_eq!(fs::read_dir(&temp).unwrap().count(), 1);
}

#[test]
fn files_that_the_first_release_finished_are_known() {
    let temp = tempfile::tempdir().unwrap();
    fs::write(temp.path().join(".194759721b24226c.pagepass-log"), fixture("tree.notes")).unwrap();
    let [mode, owner, times, links, xattrs] = [true; 5];
    let preserve =
        Preserve { mode, owner, times, links, xattrs, default_mode: false, ..Preserve::default() };
    let dir = open(temp.path(), "src", Options { recursive: true, preserve, ..Options::default() });
    let time = (1_798_550_719, 783_698_238);
    let source = file(10_011_154, 1000, time, time);
    let copy = file(10_011_908, 1000, time, (1_798_550_720, 215_698_227));
    // That many were synced, which is all that counts after a reboot.
    assert!(dir.target.finished.len() >= 30);
    assert!(dir.target.was_finished(&source, &copy));
    assert!(!dir.target.was_finished(&Meta { changed: (time.0, 0), ..source }, &copy));
}
