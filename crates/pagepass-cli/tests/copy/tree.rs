//! Seeded random trees, and a description of a tree that leaves nothing out.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use pagepass_testkit::{bytes, is_root};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

/// Makes a tree of about `count` things of every kind, with every kind of attribute.
pub fn grow(root: &Path, seed: u64, count: usize) {
    let mut rng = Rng::with_seed(seed);
    let (mut dirs, mut others) = (vec![root.to_owned()], Vec::<PathBuf>::new());
    fs::create_dir(root).unwrap();
    for index in 0..count {
        let path = rng.choice(&dirs).unwrap().join(OsStr::from_bytes(&name(&mut rng, index)));
        let node =
            |kind, device| rustix::fs::mknodat(CWD, &path, kind, Mode::RUSR, device).unwrap();
        match rng.u8(..20) {
            0..3 => {
                fs::create_dir(&path).unwrap();
                dirs.push(path);
                continue;
            }
            3 | 4 if !others.is_empty() => {
                fs::hard_link(rng.choice(&others).unwrap(), &path).unwrap()
            }
            5 | 6 => symlink(rng.choice(["..", "nowhere", "/dev/null", "a b/c"]).unwrap(), &path)
                .unwrap(),
            7 => node(rng.choice([FileType::Fifo, FileType::Socket]).unwrap(), 0),
            8 if is_root() => node(FileType::CharacterDevice, rustix::fs::makedev(1, 3)),
            9 => write_sparse(&path, &mut rng),
            _ => {
                let len = rng.choice([0, 1, 4096, 9000, 70_000, 1_200_000]).unwrap();
                fs::write(&path, bytes(rng.u64(..), rng.usize(len * 9 / 10..=len))).unwrap();
            }
        }
        others.push(path);
    }
    // Children first, so that a read-only parent is no obstacle.
    others.iter().chain(dirs.iter().rev()).for_each(|path| dress(path, &mut rng));
}

fn name(rng: &mut Rng, index: usize) -> Vec<u8> {
    let odd: [&[u8]; 8] =
        [b"", b" x", b"\n", b"\xff\xfe", b"'\"$(x)", b"\\", "é".as_bytes(), &[b'n'; 245]];
    [
        rng.choice(["", ".", "-"]).unwrap().as_bytes(),
        index.to_string().as_bytes(),
        rng.choice(odd).unwrap(),
    ]
    .concat()
}

fn write_sparse(path: &Path, rng: &mut Rng) {
    let file = File::create(path).unwrap();
    file.set_len(rng.u64(1 << 20..3 << 20)).unwrap();
    for _ in 0..rng.u8(..4) {
        file.write_all_at(&bytes(rng.u64(..), rng.usize(1..20_000)), rng.u64(..2 << 20)).unwrap();
    }
}

fn dress(path: &Path, rng: &mut Rng) {
    let meta = fs::symlink_metadata(path).unwrap();
    if is_root() && rng.bool() {
        lchown(path, Some(rng.u32(..3000)), Some(rng.u32(..3000))).unwrap();
    }
    // A file system without attributes refuses these, and the test is then a little weaker.
    let mut set = |name: &str, value: fn(&mut Rng) -> Vec<u8>| {
        if rng.u8(..4) == 0 {
            let _ = rustix::fs::lsetxattr(path, name, &value(rng), XattrFlags::empty());
        }
    };
    set("user.note", |rng| bytes(rng.u64(..), rng.usize(..600)));
    set("trusted.note", |rng| bytes(rng.u64(..), 9));
    set("system.posix_acl_access", acl);
    set("system.posix_acl_default", acl);
    if !meta.is_symlink() {
        let needed = if is_root() { 0 } else { 0o500 };
        fs::set_permissions(path, fs::Permissions::from_mode(rng.u32(..0o10000) | needed)).unwrap();
    }
    let time = Timespec {
        tv_sec: rng.i64(-99_999..2_000_000_000),
        tv_nsec: rng.i64(..1_000_000_000).rem_euclid(1_000_000_000),
    };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

/// An ACL with one named user, as the kernel stores it.
fn acl(rng: &mut Rng) -> Vec<u8> {
    let entries = [
        (1_u16, u32::MAX),
        (2, rng.u32(1..3000)),
        (4, u32::MAX),
        (0x10, u32::MAX),
        (0x20, u32::MAX),
    ];
    let entry = |(tag, id): (u16, u32)| {
        [&tag.to_le_bytes()[..], &rng.u16(4..8).to_le_bytes(), &id.to_le_bytes()].concat()
    };
    [vec![2, 0, 0, 0], entries.map(entry).concat()].concat()
}

/// Fails unless two trees agree in names, types, bytes, holes, modes, owners, times, attributes
/// and hard links.
#[track_caller]
pub fn assert_alike(actual: &Path, expected: &Path) {
    let (actual, expected) = (describe(actual), describe(expected));
    for (path, description) in &expected {
        assert_eq!(actual.get(path), Some(description), "{path:?}");
    }
    assert_eq!(actual.keys().find(|path| !expected.contains_key(*path)), None, "one too many");
}

fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut first_names) = (BTreeMap::new(), HashMap::new());
    for path in paths(root) {
        let (meta, name) = (fs::symlink_metadata(&path).unwrap(), path.strip_prefix(root).unwrap());
        let content = match meta.is_file() {
            true => format!("{} {:?}", blake3::hash(&fs::read(&path).unwrap()), extents(&path)),
            false => format!("{:?} {}", fs::read_link(&path).ok(), meta.rdev()),
        };
        let first = first_names.entry(meta.ino()).or_insert(name.to_owned());
        let (owner, time) = ((meta.uid(), meta.gid()), (meta.mtime(), meta.mtime_nsec()));
        let rest = format!("{:o} {owner:?} {time:?} {first:?} {:?}", meta.mode(), xattrs(&path));
        all.insert(name.to_owned(), format!("{content} {rest}"));
    }
    all
}

/// `root` and all below it, in order.
pub fn paths(root: &Path) -> Vec<PathBuf> {
    let mut all = vec![root.to_owned()];
    if fs::symlink_metadata(root).unwrap().is_dir() {
        all.extend(fs::read_dir(root).unwrap().flat_map(|entry| paths(&entry.unwrap().path())));
    }
    all.sort();
    all
}

/// Where data starts and ends.
fn extents(path: &Path) -> Vec<(u64, u64)> {
    use rustix::fs::{SeekFrom, seek};
    let file = File::open(path).unwrap();
    let after = |offset| {
        let start = seek(&file, SeekFrom::Data(offset)).ok()?;
        Some((start, seek(&file, SeekFrom::Hole(start)).unwrap()))
    };
    std::iter::successors(after(0), |&(_, end)| after(end)).collect()
}

fn xattrs(path: &Path) -> BTreeMap<String, blake3::Hash> {
    let (mut names, mut value) = ([0; 1024], [0; 1024]);
    let len = rustix::fs::llistxattr(path, &mut names).unwrap_or(0);
    let names = str::from_utf8(&names[..len]).unwrap().split_terminator('\0');
    let get = |name: &str| {
        let len = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.to_owned(), blake3::hash(&value[..len]))
    };
    names.map(get).collect()
}
