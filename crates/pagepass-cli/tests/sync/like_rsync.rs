//! Random trees, changes, filters and flags, given to rsync and to pagepass.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use pagepass_testkit::{bytes, is_root, need};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use crate::stage::{Stage, WAYS, sorted};
use crate::tree::{assert_alike, grow, paths};

const NAMES: [&str; 8] = ["a", "b", "c", "a.o", "b.txt", "x y", ".h", "é\n"];
const PATTERNS: [&str; 16] = [
    "a", "b/", "*.o", "/a", "/src/b", "a/b", "a/*", "b/**", "c/***", "**/c", "?", "[ab].*", "*/",
    "a**t", "/*/a", ".*",
];
/// Times before this were set by the test, and later ones by making something.
const PRESENT: i64 = 1_700_000_000;

fn pick<T: Clone>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())].clone()
}

fn remove(path: &Path) {
    let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

/// Makes, replaces, removes or changes something. Names are few, so that they often meet.
fn change(root: &Path, rng: &mut Rng) {
    let all = paths(root);
    let dirs: Vec<_> =
        all.iter().filter(|path| path.symlink_metadata().unwrap().is_dir()).collect();
    let (new, old) = (pick(rng, &dirs).join(pick(rng, &NAMES)), pick(rng, &all));
    let (kind, meta) = (rng.u8(..20), old.symlink_metadata().unwrap());
    if kind < 14 {
        remove(&new);
    }
    match kind {
        0..4 => fs::create_dir(&new).unwrap(),
        4..10 => {
            let len = pick(rng, &[0, 5, 5, 5, 900, 70_000]);
            fs::write(&new, bytes(rng.u64(..), len)).unwrap();
        }
        10 => symlink(pick(rng, &["b.txt", "nowhere"]), &new).unwrap(),
        11 => rustix::fs::mknodat(CWD, &new, FileType::Fifo, Mode::RUSR, 0).unwrap(),
        14 | 15 if !meta.is_symlink() => {
            let mode = pick(rng, &[0o700, 0o750, 0o777, 0o744]);
            fs::set_permissions(&old, fs::Permissions::from_mode(mode)).unwrap();
        }
        16 if is_root() => lchown(&old, Some(rng.u32(..3)), Some(rng.u32(..3))).unwrap(),
        17 => set_time(&old, rng),
        18 if meta.is_file() => fs::write(&old, bytes(rng.u64(..), meta.len() as usize)).unwrap(),
        19 => _ = rustix::fs::lsetxattr(&old, "user.x", &[rng.u8(..2)], XattrFlags::empty()),
        _ => {}
    }
}

fn set_time(path: &Path, rng: &mut Rng) {
    let time = Timespec { tv_sec: 1_000_000_000 + rng.i64(0..6), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

fn shake(root: &Path, rng: &mut Rng, changes: usize) {
    fs::create_dir_all(root).unwrap();
    (0..changes).for_each(|_| change(root, rng));
    fs::write(root.join("keep"), "").unwrap();
    let is_fresh = |path: &&PathBuf| path.symlink_metadata().unwrap().mtime() > PRESENT;
    paths(root).iter().filter(is_fresh).for_each(|path| set_time(path, rng));
}

fn describe(root: &Path) -> Vec<String> {
    let describe = |path: &PathBuf| {
        let meta = path.symlink_metadata().unwrap();
        let content =
            meta.is_file().then(|| blake3::hash(&fs::read(path).unwrap()).to_hex()[..8].to_owned());
        let mut note = [0; 1];
        let note = rustix::fs::lgetxattr(path, "user.x", &mut note).ok().map(|_| note);
        let (name, time) = (path.strip_prefix(root).unwrap(), meta.mtime().min(PRESENT));
        let (owner, links) =
            ((meta.uid(), meta.gid()), if meta.is_file() { meta.nlink() } else { 0 });
        format!(
            "{name:?} {:o} {owner:?} {time} {links} {content:?} {:?} {note:?}",
            meta.mode(),
            fs::read_link(path).ok()
        )
    };
    paths(root).iter().map(describe).collect()
}

/// The flags and the sources.
fn command(stage: &Stage, rng: &mut Rng) -> String {
    let mut words =
        vec![pick(rng, &["-a", "-a", "-a", "-rlt", "-rtp", "-rl", "-aX", "-a --no-o"]).to_owned()];
    // After --delete-before, rsync lists the times of the directories that it has itself changed.
    let groups: [&[&str]; 9] = [
        &["--delete", "--delete", "--delete-before -O", "--delete-excluded", "--delete-delay"],
        &["--delete", "--delete-after"],
        &["-c", "--size-only", "--modify-window=2", "-I"],
        &["-u", "--existing", "--ignore-existing"],
        &["-m", "-O"],
        &["--chmod=D750,F640", "--chmod=go-w,a+rX", "--chmod=Fu=rw,Dg+s"],
        &["--inplace", "-z", "-S", "-W", "--numeric-ids"],
        &["--backup-dir=../old", "--link-dest=../basis"],
        &["-og --chown=1:2"],
    ];
    for (index, group) in groups.into_iter().enumerate() {
        if rng.u8(..10) < [5, 1, 3, 2, 2, 2, 3, 2, u8::from(is_root())][index] {
            // rsync takes one time for deleting.
            let is_second = index == 1 && words.len() > 1;
            words.extend((!is_second).then(|| pick(rng, group).to_owned()));
        }
    }
    for _ in 0..rng.usize(..6).saturating_sub(2) {
        let kind = pick(
            rng,
            &[
                "--exclude=",
                "--exclude=",
                "--include=",
                "--filter=-_",
                "--filter=P_",
                "--filter=H_",
            ],
        );
        words.push(format!("'{kind}{}'", pick(rng, &PATTERNS)));
    }
    let top = stage.path("src");
    let is_usable = |path: &&PathBuf| !path.is_symlink() && !path.to_str().unwrap().contains('\n');
    let all: Vec<_> = paths(&top)[1..]
        .iter()
        .filter(is_usable)
        .map(|path| path.strip_prefix(&top).unwrap().display().to_string())
        .collect();
    words.push(match rng.u8(..10) {
        0 => "@src".into(),
        1 => format!("-R '@src/./{}' '@src/./{}'", pick(rng, &all), pick(rng, &all)),
        2 => {
            stage.write("list", (0..4).map(|_| pick(rng, &all) + "\n").collect::<String>());
            "--files-from=list @src/".into()
        }
        _ => "@src/".into(),
    });
    // A directory that is in a file's way is an error without this, and rsync then stops deleting.
    words.join(" ") + " --force"
}

fn compare(seed: u64) {
    let (stage, rng) = (Stage::new(WAYS[seed as usize % 3]), &mut Rng::with_seed(seed));
    shake(&stage.path("src"), rng, 60);
    stage.sh("mkdir ours theirs; cp -a src ours/dst; cp -a src ours/basis");
    shake(&stage.path("src"), rng, 15);
    let line = command(&stage, rng);
    shake(&stage.path("ours/dst"), rng, 15);
    // With --link-dest, rsync lists times that -O leaves out.
    let line = if line.contains("--link-dest") { line.replace(" -O", "") } else { line };
    if line.contains("--link-dest") || rng.u8(..10) == 0 {
        stage.sh("rm -r ours/dst");
    }
    stage.sh("cp -a ours/. theirs");

    let mut rsync = stage.program("rsync");
    let words = shlex::split(&line)
        .unwrap()
        .into_iter()
        .map(|word| word.trim_start_matches('@').to_owned());
    let theirs =
        rsync.env("LC_ALL", "C.UTF-8").arg("-i").args(words).arg("theirs/dst/").output().unwrap();
    // rsync fails where --ignore-existing keeps a file that has a directory's name.
    if line.contains("--ignore-existing") && theirs.status.code() == Some(23) {
        return;
    }
    let line = format!("--allow-empty-source {line}");
    let before = describe(&stage.path("ours"));
    let dry = stage.sync(&format!("-in {line} %ours/dst/")).output().unwrap();
    assert_eq!(describe(&stage.path("ours")), before, "seed {seed}: a dry run changed something");
    let ours = stage.sync(&format!("-i {line} %ours/dst/")).output().unwrap();

    let errors = [&ours, &theirs].map(|output| String::from_utf8_lossy(&output.stderr));
    let case = format!("seed {seed}, {:?}: {line}\n{}{}", stage.way, errors[0], errors[1]);
    let same = |what: &str, ours: Vec<String>, theirs: Vec<String>| {
        let only = |own: &[String], other: &[String]| {
            own.iter().filter(|line| !other.contains(line)).cloned().collect::<Vec<_>>()
        };
        assert!(
            ours == theirs,
            "{what} differ in {case}ours: {:#?}\ntheirs: {:#?}",
            only(&ours, &theirs),
            only(&theirs, &ours)
        );
    };
    same("the real and the dry run", sorted(&ours.stdout), sorted(&dry.stdout));
    assert_eq!(ours.status.code(), theirs.status.code(), "{case}");
    let is_change =
        |line: &String| line.as_bytes().get(11) == Some(&b' ') && !line.starts_with("cannot");
    same(
        "the lists",
        sorted(&ours.stdout),
        sorted(&theirs.stdout).into_iter().filter(is_change).collect(),
    );
    // With nothing to send, rsync may make no destination.
    stage.sh("mkdir -p ours/dst theirs/dst");
    let trees = ["ours", "theirs"].map(|side| describe(&stage.path(&format!("{side}/dst"))));
    same("the trees", trees[0].clone(), trees[1].clone());
    // rsync gives the directories among the backups the attributes of their originals.
    let backups = ["ours", "theirs"].map(|side| {
        let old = stage.path(&format!("{side}/old"));
        let all = if old.exists() { describe(&old) } else { Vec::new() };
        all.into_iter().filter(|line| !line.contains("\" 4")).collect::<Vec<_>>()
    });
    same("the backups", backups[0].clone(), backups[1].clone());
}

/// `PAGEPASS_SEEDS=FROM..TO` tries others.
#[test]
fn random_syncs_give_the_trees_and_the_lists_that_rsync_gives() {
    need!("rsync");
    let seeds = std::env::var("PAGEPASS_SEEDS").unwrap_or("0..60".into());
    let (from, to) = seeds.split_once("..").unwrap();
    let seeds = from.parse().unwrap()..to.parse().unwrap();
    let failed: Vec<u64> =
        seeds.filter(|&seed| std::panic::catch_unwind(|| compare(seed)).is_err()).collect();
    assert_eq!(failed, [0; 0]);
}

#[test]
fn every_kind_and_attribute_arrives_and_a_second_run_finds_nothing() {
    for (seed, way) in (0..).zip(WAYS) {
        let stage = Stage::new(way);
        // The second tree has many of the first one's names, for other things.
        for round in 0..2 {
            remove(&stage.path("src"));
            grow(&stage.path("src"), 2 * seed + round, 150);
            let line = "-aHAXi --delete @src/ %dst/";
            assert_eq!(stage.listed(&format!("-n {line}")), stage.listed(line), "{way:?}");
            assert_alike(&stage.path("dst"), &stage.path("src"));
            assert_eq!(stage.listed(line), "", "{way:?}");
        }
    }
}
