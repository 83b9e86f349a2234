//! Every flag against every kind of operand: it has its effect, or it is refused.

use crate::download::mock::{Mock, response};
use crate::network::scene_with;

/// The flag; the kinds that take it (local, remote, URL); and a script that shows its effect.
///
/// `c` copies the file `f` to `out` with the flag, and `t` the tree `d`. Both add their arguments.
/// `j KEY` is a field of `c`'s totals.
const FLAGS: &[(&str, &str, &str)] = &[
    ("--target-directory in", "LRU", "mkdir in; run $F; cmp f in/f"),
    ("-t in", "LRU", "mkdir in; run $F; cmp f in/f"),
    ("--no-target-directory", "LRU", "c; cmp f out; rm out; mkdir out; fails c; test ! -e out/f"),
    ("--recursive", "LRU", "c; cmp f out; rm out; if url; then fails t; else t; cmp f out/a; fi"),
    ("--archive", "LRU", "c; is $(stat -c %Y out) 1000000000"),
    ("-p", "LRU", "c; is $(stat -c %Y out) 1000000000"),
    ("--preserve", "LRU", "c; is $(stat -c %Y out) 1000000000"),
    ("--preserve=timestamps", "LRU", "c; is $(stat -c %Y out) 1000000000"),
    ("--preserve=mode", "LR", "c; is $(stat -c %a out) 466"),
    ("--no-preserve=mode", "LRU", "c; is $(stat -c %a out) 644"),
    ("--dereference", "LR", "t -r; test ! -L out/link"),
    ("--no-dereference", "LR", "run $D/link out; test -L out"),
    ("-H", "LR", "ln -s d l; run -r ${D%d}l out; test ! -L out -a -L out/link"),
    ("--one-file-system", "LR", "ln -s /proc/sys/fs d/m; t -rL; is \"$(ls out/m)\" ''"),
    ("--exclude a", "LR", "t -r; is $(ls out) link"),
    ("--no-clobber", "LRU", "echo old > out; c; is $(<out) old"),
    ("-n", "LRU", "echo old > out; c; is $(<out) old"),
    ("--update", "LRU", "echo old > out; c; is $(<out) old; touch -d @9 out; c; cmp f out"),
    ("--force", "LRU", "echo old > out; chmod 444 out; c; cmp f out"),
    ("--inplace", "LRU", "echo old > out; ln out other; c; cmp f other"),
    ("--dry-run", "LRU", "c | grep \"> 'out'\"; test ! -e out"),
    (
        "--reflink=never",
        "LRU",
        "c --json | fails grep '\"methods\":{\"\\(reflink\\|copy-f\\)'; cmp f out",
    ),
    ("--reflink=always", "L", "if cp --reflink f g; then c; else fails c; fi"),
    ("--sparse=always", "LR", "rm f; head -c 1M /dev/zero > f; c; is $(stat -c %b out) 0"),
    ("--method read-write", "LRU", "c --json | grep '\"methods\":{\"read-write'"),
    ("--method mmap", "LR", "rm f; seq 99999 > f; c --json $PLAIN | grep 'methods\":{\"mmap'"),
    ("--method copy-file-range", "L", "c --json | grep '\"methods\":{\"copy-file-range'"),
    ("--direct", "LR", "c --json 2>&1 | grep '\"direct\"\\|no O_DIRECT'; cmp f out"),
    ("--sync", "LRU", "strace -fo calls -e fsync bash -c c; grep fsync calls"),
    ("--verify", "LRU", "is $(j verified $(! url || echo --checksum $SUM)) 1"),
    (
        "--manifest m",
        "LRU",
        "c; is \"$(<m)\" \"$(b3sum out)\"; c -n; is \"$(<m)\" \"$(b3sum out)\"",
    ),
    ("--allow-changing", "LR", "ln -s nowhere d/gone; t -rL"),
    ("--jobs 2", "LRU", "c; cmp f out; ! remote || is $(j streams) 2"),
    ("--rate-limit 15000", "LRU", "takes_200ms"),
    ("--bwlimit 15", "LRU", "takes_200ms"),
    ("--verbose", "LRU", "c | grep \"> 'out'\""),
    ("--quiet", "LRU", "is \"$(script -qec 'c --rate-limit 12K' /dev/null < /dev/null)\" ''"),
    ("--json", "LRU", "c | grep '\"files\":1'"),
    ("--rsh ./other", "R", "fails c 2> said; grep 'cannot run ./other' said"),
    ("--remote-path there", "R", "sed -i '2i echo $2 > ran' rsh; c; is $(<ran) there"),
    ("--plain", "R", "is $(j protection) '\"plain\"'"),
    ("--ktls", "R", "j protection | grep TLS"),
    ("--rdma=auto", "R", "c --json 2>&1 | grep 'cannot use RDMA\\|\"rdma_streams\":4'"),
    ("--port 7", "R", "strace -fo calls -e bind bash -c c; grep 'htons(7)' calls"),
    ("--ssh-only", "R", "is $(j streams) 0"),
    // `reconnect.rs` and `download/faults.rs` break connections for these two.
    ("--retries 1", "RU", "c; cmp f out"),
    ("--stall-timeout 9s", "RU", "c; cmp f out"),
    ("--checksum $SUM", "U", "is $(j verified) 1"),
    ("--header X-Wanted:yes", "U", "c; is $(<out) wanted"),
    ("--cacert f", "U", "fails c 2> said; grep 'no certificate' said"),
];

const HELPERS: &str = r#"
    umask 022; seq 1000 > f; chmod 466 f; touch -d @1000000000 f
    mkdir d; cp f d/a; ln -s a d/link
    export SUM=$(sha256sum f | cut -c-64) SHELL=/bin/bash
    run() { $P copy $SHELL_FLAG $FLAG "$@"; }
    c() { run "$@" $F out; }
    t() { run "$@" $D out; }
    j() { c --json "${@:2}" | grep -o "\"$1\":[^,}]*" | tail -1 | cut -d: -f2; }
    is() { [ "$1" = "$2" ] || { echo "'$1' is not '$2'" >&2; exit 1; }; }
    fails() { if "$@"; then exit 1; fi; }
    url() { [ $KIND = U ]; }
    remote() { [ $KIND = R ]; }
    takes_200ms() { start=$(date +%s%N); c --reflink=never; [ $(($(date +%s%N) - start)) -gt 200000000 ]; }
    export -f run c
"#;

fn check(kind: char, settings: &str) {
    for (flag, kinds, effect) in FLAGS {
        let refusal = "c 2> said || is $? 2; grep 'does not apply' said; test ! -e out";
        let script = if kinds.contains(kind) { effect } else { refusal };
        scene_with("exec").sh(&format!(
            "export KIND={kind} SHELL_FLAG= PLAIN= {settings}; {HELPERS}\nexport FLAG=\"{flag}\"; {script}"
        ));
    }
}

macro_rules! need_the_tools {
    () => {
        pagepass_testkit::need!("b3sum", "strace", "script");
    };
}

#[test]
fn each_flag_works_or_is_refused_locally() {
    need_the_tools!();
    check('L', "F=f D=d");
}

#[test]
fn each_flag_works_or_is_refused_with_a_host() {
    need_the_tools!();
    check('R', "F=127.0.0.1:f D=127.0.0.1:d SHELL_FLAG='-e ./rsh' PLAIN=--plain");
}

#[test]
fn each_flag_works_or_is_refused_with_a_url() {
    need_the_tools!();
    let content: String = (1..=1000).map(|number| format!("{number}\n")).collect();
    let mock = Mock::new(move |request| match (request.target(), request.field("X-Wanted")) {
        ("/d", _) => response("200 OK", "Content-Type: text/html\r\n", b"<a href=a>a</a>"),
        (_, Some(_)) => response("200 OK", "", b"wanted"),
        _ => response(
            "200 OK",
            "Last-Modified: Sun, 09 Sep 2001 01:46:40 GMT\r\n",
            content.as_bytes(),
        ),
    });
    check('U', &format!("F={} D={}", mock.url("/f"), mock.url("/d")));
}

#[test]
fn the_table_has_every_flag_of_the_help() {
    let help = scene_with("exec").sh("$P copy -h");
    let lines = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let mut count = 0;
    for line in lines {
        let mut names = line.split([' ', ',', '[']).filter(|word| word.starts_with('-'));
        let first = names.next().unwrap();
        let name =
            if line.starts_with(&format!("  {first},")) { names.next().unwrap() } else { first };
        let is_listed = FLAGS.iter().any(|(flag, ..)| flag.split([' ', '=']).next() == Some(name));
        assert!(is_listed || name == "--help", "{name}");
        count += 1;
    }
    assert!(count > 40, "{help}");
}

#[test]
fn the_habits_of_rsync_and_s3_get_an_error_or_a_notice() {
    let scene = scene_with("exec");
    scene.sh("mkdir -p s www e/logs x/y/z; touch s/f e/logs/l x/y/z/k.o x/k.o x/y/k.c");
    scene.fails("-avh s d", 2, "-h is not a flag");
    scene.fails("s3://b/x .", 2, "unknown scheme s3://");
    scene.fails("s/f gs://b/x", 2, "unknown scheme gs://");
    scene.fails("s/f host::module", 2, "rsync daemon");
    assert!(!scene.path("d").exists());

    scene.fails("-avn s d", 0, "rsync's -n is --dry-run");
    scene.fails("-e ./rsh -a s/ 127.0.0.1:www/", 0, "'s/' becomes 'www/s'");
    scene.fails("-e ./rsh -rt s/ 127.0.0.1:www/", 0, "-t makes 's/' the destination");
    assert_eq!(
        [scene.list("d"), scene.list("www"), scene.list("s")],
        ["f", "s s/f", "f www www/s www/s/f"]
    );
    assert_eq!(scene.sh("$P copy -a --no-clobber s/. www/ 2>&1; $P copy -a s/ new 2>&1"), "");

    scene.fails("-a e d/ --exclude /e/logs", 0, "'/e/logs' matched nothing");
    assert_eq!(scene.sh("$P copy -a x d/ --exclude 'x/**.o' --exclude '*.tmp' 2>&1"), "");
    assert_eq!([scene.list("d/e"), scene.list("d/x")], ["logs logs/l", "y y/k.c y/z"]);

    // At 5,000 bytes a second, this would outlast the test's patience.
    scene.write("large", vec![1; 1 << 20]);
    scene.sh("for limit in 5000 0; do timeout 60 $P copy --bwlimit=$limit large copy; done");
}

#[test]
fn a_copy_that_is_pid_1_stops_on_sigterm() {
    use pagepass_testkit::{Daemon, Signal, eventually, skip};
    let scene = scene_with("exec");
    let unshare = || {
        let mut command = scene.program("unshare");
        command.args(["--pid", "--fork", "--kill-child"]);
        command
    };
    if !unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        skip!("cannot make a PID namespace");
    }
    scene.write("f", vec![1; 1 << 20]);
    let args = ["copy", "--reflink=never", "--rate-limit=1K", "f", "g"];
    let mut outer = Daemon::start(unshare().arg(crate::scene::PAGEPASS).args(args));
    eventually("the copy has begun", || scene.path(".g.pagepass-part").exists());
    let child = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", outer.pid()));
    let pid = rustix::process::Pid::from_raw(child.unwrap().trim().parse().unwrap()).unwrap();
    rustix::process::kill_process(pid, Signal::TERM).unwrap();
    assert_eq!(outer.wait().code(), Some(143));
}
