//! `pagepass doctor`, against what other tools and the commands themselves find.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use pagepass_testkit::{is_root, need, run, skip};
use serde_json::Value;

const PAGEPASS: &str = env!("CARGO_BIN_EXE_pagepass");

fn examine(path: &Path) -> Value {
    let output = run(Command::new(PAGEPASS).args(["doctor", "--json"]).arg(path));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Runs a script with `pagepass` on its `PATH`, in mount and network namespaces of its own, and
/// returns the JSON values that it prints. `None` if the machine allows no such thing.
fn isolated(script: &str) -> Option<Vec<Value>> {
    let can = Command::new("unshare").args(["-mn", "true"]).output().ok()?.status.success();
    let (directory, bin) = (tempfile::tempdir().unwrap(), Path::new(PAGEPASS).parent().unwrap());
    let script = format!("PATH={}:$PATH; ip link set lo up; {script}", bin.display());
    let mut shell = Command::new("unshare");
    shell.args(["-mn", "bash", "-euc", &script]).current_dir(&directory);
    let output = can.then(|| run(&mut shell).stdout)?;
    Some(serde_json::Deserializer::from_slice(&output).into_iter().map(Result::unwrap).collect())
}

macro_rules! isolated {
    ($script:expr) => {{
        need!("unshare", "ip");
        match isolated($script) {
            Some(values) => values,
            None => skip!("cannot make namespaces"),
        }
    }};
}

#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap()
}

fn status<'a>(report: &'a Value, mechanism: &str) -> &'a str {
    named(&report["mechanisms"], mechanism)["status"].as_str().unwrap()
}

fn method<'a>(report: &'a Value, case: &str) -> &'a Value {
    let mut choices = report["commands"].as_array().unwrap().iter();
    &choices.find(|choice| choice["case"] == case).unwrap()["method"]
}

#[test]
fn it_tries_every_mechanism_and_leaves_no_trace() {
    let directory = tempfile::tempdir().unwrap();
    let changed = || fs::metadata(&directory).unwrap().modified().unwrap();
    let before = changed();
    let report = examine(directory.path());
    assert_eq!((fs::read_dir(&directory).unwrap().count(), changed()), (0, before));
    for name in ["copy-file-range", "sendfile", "splice", "mmap", "inotify", "openat2"] {
        assert_eq!(status(&report, name), "ok", "{name}");
    }
    for name in ["reflink", "pipes", "o-direct", "dax", "ktls", "io-uring", "msg-zerocopy", "rdma"]
    {
        assert_ne!(status(&report, name), "unknown", "{name}");
    }
    assert_eq!(method(&report, "larger files"), "sendfile");
    let text = run(Command::new(PAGEPASS).arg("doctor").current_dir(&directory)).stdout;
    let text = String::from_utf8(text).unwrap();
    for finding in report["limits"].as_array().unwrap() {
        assert!(text.contains(finding["name"].as_str().unwrap()), "{finding}");
    }
}

#[test]
fn the_method_it_names_is_the_one_that_copy_takes() {
    need!("mkfs.xfs", "mkfs.ext4");
    if !is_root() || !Path::new("/dev/loop-control").exists() {
        skip!("cannot mount an image");
    }
    let found = isolated!(
        "mkdir xfs ext4 tmpfs; mount -t tmpfs none tmpfs
        for kind in xfs ext4; do
            truncate -s 320M $kind.img; mkfs.$kind -q $kind.img >&2; mount -o loop $kind.img $kind
        done
        for kind in xfs ext4 tmpfs; do
            head -c 1M /dev/urandom > $kind/a
            pagepass doctor --json $kind/a; pagepass copy --json $kind/a $kind/b
        done"
    );
    let expected = [("XFS", "reflink"), ("ext4", "copy-file-range"), ("tmpfs", "copy-file-range")];
    assert_eq!(found.len(), 2 * expected.len());
    for (pair, (file_system, wanted)) in found.chunks(2).zip(expected) {
        assert_eq!(pair[0]["file_system"], file_system);
        assert_eq!(method(&pair[0], "within this file system"), wanted);
        assert_eq!(pair[1]["methods"][wanted]["bytes"], 1 << 20);
    }
}

#[test]
fn a_user_who_cannot_write_there_is_told_what_reading_shows() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("page"), "text").unwrap();
    fs::copy(PAGEPASS, directory.path().join("pagepass")).unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o555)).unwrap();
    // By way of a shell, which waits for no other test's child to close the new binary.
    let drop_root =
        if is_root() { "setpriv --reuid 65534 --regid 65534 --clear-groups" } else { "" };
    let script = format!(
        "until ./pagepass -V >&2; do sleep 0.1; done; {drop_root} ./pagepass doctor --json"
    );
    let output = run(Command::new("sh").args(["-c", &script]).current_dir(&directory));
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([status(&report, "sendfile"), status(&report, "inotify")], ["ok"; 2]);
    assert_eq!(status(&report, "reflink"), "unknown");
    assert!(method(&report, "within this file system").is_null());
}

#[test]
fn the_commands_that_it_prints_fix_what_it_found() {
    need!("ethtool", "sysctl");
    let found = isolated!(
        "ip link add 'a$b' type veth peer other; ip link set 'a$b' up; ethtool -K 'a$b' sg off >&2
        sysctl -qw net.core.somaxconn=128 net.ipv4.tcp_rmem='4096 131072 6291456' net.ipv4.tcp_wmem='4096 16384 4194304'
        doctor='pagepass doctor --bandwidth 10Gbit --rtt 80ms'
        $doctor --json
        $doctor | sed -En 's/^  sudo (ethtool.*sg|sysctl -w net.(ipv4|core.somax))/\\1/p' | sh >&2
        $doctor --json"
    );
    let [before, after] = &found[..] else { panic!("{found:?}") };
    assert_eq!(before["link"]["bytes_in_flight"], 100_000_000);
    assert_eq!((&before["link"]["streams"], &after["link"]["streams"]), (&48.into(), &1.into()));
    for (report, expected) in [(before, "warning"), (after, "ok")] {
        let findings = [
            named(&named(&report["cards"], "a$b")["offloads"], "scatter-gather"),
            named(&report["limits"], "listen-backlog"),
            named(&report["link"]["findings"], "send-buffer"),
            named(&report["link"]["findings"], "receive-buffer"),
        ];
        findings.iter().for_each(|finding| assert_eq!(finding["status"], expected, "{finding}"));
    }
}

#[test]
fn workers_follow_the_cgroups_cpu_limit() {
    let name = format!("pagepass-test-{}", std::process::id());
    let limited = [("cpu", "cpu.cfs_quota_us", "100000"), ("", "cpu.max", "100000 100000")];
    let group = limited.into_iter().find_map(|(hierarchy, file, limit)| {
        let parent = Path::new("/sys/fs/cgroup").join(hierarchy);
        let group = parent.join(&name);
        parent.join("cgroup.procs").exists().then(|| fs::create_dir(&group).ok())??;
        let written = fs::write(group.join(file), limit);
        written.map_err(|_| fs::remove_dir(&group)).ok().map(|()| group)
    });
    let Some(group) = group else { skip!("cannot make a cgroup with a CPU limit") };
    let inside = |args: &str| {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", &format!("echo $$ > $1/cgroup.procs; exec $0 {args}"), PAGEPASS])
            .arg(&group);
        shell
    };
    let report: Value = serde_json::from_slice(&run(&mut inside("doctor --json")).stdout).unwrap();
    let server = pagepass_testkit::Daemon::start(&mut inside("serve --listen 0"));
    server.line("serving");
    let threads = fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap();
    let names = threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("comm")));
    let workers = names.flatten().filter(|name| name.starts_with("worker-")).count();
    drop(server);
    fs::remove_dir(&group).unwrap();
    assert_eq!(named(&report["limits"], "cgroup-cpu")["detail"], "1 core; workers: 1");
    assert_eq!(workers, 1);
}

#[test]
fn it_finds_dax_rdma_and_kernel_tls_where_they_are() {
    let Some(mount) = std::env::var_os("PAGEPASS_TEST_DAX") else {
        skip!("there is no DAX mount (scripts/guest has one)");
    };
    let report = examine(mount.as_ref());
    assert_eq!(["dax", "sendfile", "ktls"].map(|name| status(&report, name)), ["ok"; 3]);
    assert_eq!(status(&report, "rdma"), if cfg!(feature = "rdma") { "ok" } else { "warning" });
    assert_eq!(method(&report, "HTTPS with --ktls"), "sendfile");
}

#[test]
fn wrong_input_names_the_remedy() {
    for (args, code, text) in [
        ("/no/such/place", 1, "name a directory or file"),
        ("--bandwidth 1Gbit", 2, "--rtt"),
        ("--bandwidth fast --rtt 1ms", 2, "write it like 10Gbit"),
        ("--bandwidth 1Gbit --rtt 80", 2, "as in 80ms"),
    ] {
        let output = Command::new(PAGEPASS).arg("doctor").args(args.split(' ')).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && stderr.contains(text), "{args}: {stderr}");
    }
}

#[test]
fn it_says_that_the_cache_is_off_without_openat2() {
    need!("strace");
    let mut command = Command::new("strace");
    command.args([
        "-fqq",
        "-o",
        "/dev/null",
        "-e",
        "trace=openat2",
        "-e",
        "inject=openat2:error=ENOSYS",
    ]);
    let folder = tempfile::tempdir().unwrap();
    let output = run(command.args([PAGEPASS, "doctor", "--json"]).arg(folder.path()));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(status(&report, "openat2"), "missing");
    assert!(report["commands"].to_string().contains("the cache is off"));
}
