//! The cache and the fall-backs on NFS, which `scripts/guest` mounts.

use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;

use pagepass_testkit::{assert_same, bytes, eventually, skip};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use tempfile::TempDir;

use crate::support::{Client, Server, Site};

const LEN: usize = 600_001;
const TOKEN: &str = "0123456789abcdef0123";

/// A new folder on the mount.
struct Share {
    mounted: TempDir,
    /// The same folder on the NFS server, where a change raises no event on the mount.
    behind: PathBuf,
}

macro_rules! share {
    () => {{
        let variables = ["PAGEPASS_TEST_NFS", "PAGEPASS_TEST_NFS_EXPORT"].map(std::env::var_os);
        let [Some(mount), Some(export)] = variables else {
            skip!("there is no NFS mount (scripts/guest runs this)");
        };
        assert_eq!(rustix::fs::statfs(&*mount).unwrap().f_type, rustix::fs::NFS_SUPER_MAGIC);
        let mounted = tempfile::tempdir_in(mount).unwrap();
        Share { behind: PathBuf::from(export).join(mounted.path().file_name().unwrap()), mounted }
    }};
}

impl Share {
    fn serve(&self, flags: &[&str]) -> Server {
        let site = Site::new();
        site.write_beside("token", TOKEN);
        let mut command = site.command(&["--listen=0", "--metrics=0", "--workers=1"]);
        site.start(command.arg(self.mounted.path()).args(flags))
    }

    /// The NFS client keeps a folder's names for up to a minute, unless it is told to ask.
    fn look_again(&self) {
        statx(CWD, self.mounted.path(), AtFlags::STATX_FORCE_SYNC, StatxFlags::MTIME).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.mounted.path().join(name)
    }
}

#[test]
fn a_change_through_the_mount_is_seen_by_the_next_request() {
    let share = share!();
    let server = share.serve(&[]);
    let mut client = server.connect();
    assert_eq!(client.get("/a").status, 404);
    for content in ["one", "two", "longer"] {
        fs::write(share.path("a"), content).unwrap();
        (0..3).for_each(|_| assert_eq!(client.get("/a").text(), content));
    }
    fs::File::options().append(true).open(share.path("a")).unwrap().write_all(b" still").unwrap();
    assert_eq!(client.get("/a").text(), "longer still");
    fs::write(share.path("b"), "renamed").unwrap();
    fs::rename(share.path("b"), share.path("a")).unwrap();
    assert_eq!(client.get("/a").text(), "renamed");
    fs::remove_file(share.path("a")).unwrap();
    assert_eq!(client.get("/a").status, 404);
}

#[test]
fn a_change_by_another_machine_is_seen_as_soon_as_an_open_would_see_it() {
    let share = share!();
    let server = share.serve(&[]);
    let (mut client, path) = (server.connect(), share.behind.join("a"));
    for content in ["one", "three", "seventeen"] {
        fs::write(&path, content).unwrap();
        (0..3).for_each(|_| assert_eq!(client.get("/a").text(), content));
    }
    fs::write(share.behind.join("b"), "renamed").unwrap();
    fs::rename(share.behind.join("b"), &path).unwrap();
    share.look_again();
    assert_eq!(client.get("/a").text(), "renamed");
    fs::remove_file(&path).unwrap();
    share.look_again();
    assert_eq!(client.get("/a").status, 404);
}

#[test]
fn every_method_sends_a_cold_file_and_a_range_of_it() {
    let share = share!();
    for (seed, method) in (0..).zip(["sendfile", "mmap", "read-write"]) {
        let (server, content) = (share.serve(&["--method", method]), bytes(seed, LEN));
        fs::write(share.behind.join(method), &content).unwrap();
        pagepass_testkit::age(&share.behind.join(method));
        let range = server.get(&format!("/{method}"), &["Range: bytes=300000-"]);
        assert_same(&range.body, &content[300_000..]);
        assert_same(&server.get(&format!("/{method}"), &[]).body, &content);
        eventually("the method is counted", || server.sent_by(method) > 0);
    }
}

#[test]
fn a_file_that_another_machine_truncates_ends_the_connection() {
    let share = share!();
    let server = share.serve(&[]);
    let content = vec![7; 12 << 20];
    fs::write(share.behind.join("a"), &content).unwrap();
    let mut client = Client::narrow(server.address);
    assert_eq!(client.begin("GET", "/a", &["Connection: close"]).head().status, 200);
    let mut received = client.bytes(100_000);
    // Until it next asks for the size, an NFS client reads zeros past the new end.
    fs::write(share.behind.join("a"), "short").unwrap();
    let _ = client.0.read_to_end(&mut received);
    assert_same(&received, &content[..received.len()]);
    assert!(received.len() < content.len());
    assert_eq!(server.get("/a", &[]).text(), "short");
}

#[test]
fn uploads_are_published_whole_without_o_tmpfile_or_rename_flags() {
    let share = share!();
    let server = share.serve(&["--upload", "--token-file=token"]);
    let token = &*format!("Authorization: Bearer {TOKEN}");
    let put =
        |fields: &[&str], body: &[u8]| server.connect().ask("PUT", "/d/a", fields, body).status;
    assert_eq!(put(&[token, "If-None-Match: *"], b"first"), 201);
    assert_eq!(put(&[token, "If-None-Match: *"], b"again"), 412);
    assert_eq!(put(&[token], &bytes(1, LEN)), 204);
    server.connect().begin("PUT", "/d/a", &[token, "Content-Length: 100"]).send("half");
    assert!(server.get("/d/", &["Accept: application/json"]).text().contains(&LEN.to_string()));
    eventually("nothing is left behind", || {
        fs::read_dir(share.behind.join("d")).unwrap().count() == 1
    });
    assert_same(&fs::read(share.behind.join("d/a")).unwrap(), &bytes(1, LEN));
    assert_eq!(server.connect().ask("DELETE", "/d/a", &[token], b"").status, 204);
    assert_eq!(server.get("/d/a", &[]).status, 404);
}
