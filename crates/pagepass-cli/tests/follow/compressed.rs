//! Compressed files are unpacked or passed over, and never shipped as they are.

use std::fs;
use std::process::Command;

use pagepass_testkit::{Signal, need, run};

use crate::rig::{Rig, lines, stderr};
use crate::schemes::{Compression, Naming, PROGRAMS, Scheme, compress_stream};

const KUBELET: Scheme = Scheme {
    naming: Naming::Kubelet,
    copies_and_truncates: false,
    creates: true,
    compression: Some(Compression { program: "gzip", is_delayed: true, keeps_time: false }),
    rotations: 0,
};

#[test]
fn a_line_that_was_appended_and_compressed_unseen_arrives_once() {
    need!("gzip", "zstd", "xz", "bzip2");
    for (program, _) in PROGRAMS {
        let (rig, name) = (Rig::new(), "access.2026-01-01.log");
        let follow = || run(&mut rig.follower("access*", &["--once"])).stdout;
        rig.append(name, b"one\n");
        assert_eq!(follow(), b"one\n");
        rig.append(name, b"two\n");
        run(Command::new(program).args(["-q", "-k"]).arg(rig.log(name)));
        fs::remove_file(rig.log(name)).unwrap();
        rig.append("access.2026-01-02.log", b"three\n");
        assert_eq!(follow(), b"two\nthree\n", "{program}");
        assert_eq!(follow(), b"", "{program}");
    }
}

#[test]
fn every_stream_of_a_joined_file_is_unpacked() {
    need!("gzip", "zstd", "xz", "bzip2");
    for (program, end) in PROGRAMS {
        let rig = Rig::new();
        let follow = || run(&mut rig.follower("app.log", &["--once"])).stdout;
        rig.append("app.log", &lines(0..1));
        follow();
        for part in [0..20_000, 20_000..20_010] {
            fs::write(rig.path("part"), lines(part)).unwrap();
            compress_stream(program, &rig.path("part"), &rig.path("packed"));
            rig.append(format!("app.log.1{end}"), &fs::read(rig.path("packed")).unwrap());
        }
        rig.truncate("app.log", 0);
        assert!(follow() == lines(1..20_010), "{program}");
    }
}

#[test]
fn other_compressed_files_are_passed_over_with_a_notice() {
    need!("gzip");
    let rig = Rig::new();
    rig.append("app.log", b"one\n");
    for name in ["app.log.1.gz", "old.gz", "no-ending"] {
        fs::write(rig.path("plain"), name).unwrap();
        compress_stream("gzip", &rig.path("plain"), &rig.log(name));
    }
    let output = run(&mut rig.follower("*", &["--once"]));
    assert_eq!(output.stdout, b"one\n");
    for name in ["app.log.1.gz", "old.gz", "no-ending"] {
        let notice = format!("passing over {}:", rig.log(name).display());
        assert_eq!(stderr(&output).matches(&notice).count(), 1, "{}", stderr(&output));
    }
}

#[test]
fn a_missed_file_that_cannot_be_unpacked_fails_a_single_run() {
    let rig = Rig::new();
    rig.append("app.log", b"one\n");
    run(&mut rig.follower("app.log", &["--once"]));
    rig.rename("app.log", "app.log.2");
    std::thread::sleep(std::time::Duration::from_millis(20));
    rig.append("app.log.1.lz4", b"\x04\x22\x4d\x18 and so on");
    rig.append("app.log", b"three\n");
    let output = rig.follower("app.log", &["--once"]).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b"three\n"[..]));
    assert!(stderr(&output).contains("only gzip, zstd, xz and bzip2 are read"));
}

#[test]
fn a_lost_state_repeats_and_skips_nothing_across_the_kubelets_rotations() {
    need!("gzip");
    for (pattern, unseen) in
        [("*.log", 0), ("*.log", 1), ("*.log", 3), ("*", 0), ("*", 1), ("*", 3)]
    {
        let (rig, mut scheme, mut next) = (Rig::new(), KUBELET, 0);
        let (collector, address) = rig.collect(&[]);
        let mut runs = 0;
        let mut ship = || {
            run(&mut rig.shipper(pattern, address, &["--once"]));
            collector.nth_line(runs, "left");
            runs += 1;
        };
        let mut write = |rotations| {
            for round in 0..=rotations {
                if round > 0 {
                    scheme.rotate(&rig, || {});
                }
                rig.append("app.log", &lines(next..next + 10));
                next += 10;
            }
            next
        };
        write(0);
        ship();
        write(1);
        ship();
        fs::remove_dir_all(rig.path("state")).unwrap();
        write(unseen);
        ship();
        let end = write(2);
        ship();
        assert!(rig.collected("app.log") == lines(0..end), "{pattern}, {unseen} rotations unseen");
        assert_eq!(rig.collected_names(), ["app.log"]);
    }
}

#[test]
fn compressing_a_daily_file_does_not_make_it_a_rotation_of_the_log_beside_it() {
    need!("gzip");
    let rig = Rig::new();
    let (_collector, address) = rig.collect(&[]);
    let ship = || run(&mut rig.shipper("*.log", address, &["--once"]));
    rig.writer("app.log");
    rig.append("app-2025-01-01.log", b"one\n");
    ship();
    rig.append("app-2025-01-01.log", b"two\n");
    run(Command::new("gzip").arg(rig.log("app-2025-01-01.log")));
    rig.append("app-2025-01-02.log", b"three\n");
    ship();
    let collected =
        ["app.log", "app-2025-01-01.log", "app-2025-01-02.log"].map(|name| rig.collected(name));
    assert_eq!(collected, [&b""[..], b"one\ntwo\n", b"three\n"]);
}

#[test]
fn a_log_from_before_the_start_shows_where_it_rotates_to_even_once_compressed() {
    need!("gzip");
    let (rig, compression) =
        (Rig::new(), Compression { program: "gzip", is_delayed: false, keeps_time: true });
    let mut scheme = Scheme {
        naming: Naming::NumberedBeforeExtension,
        compression: Some(compression),
        ..KUBELET
    };
    let (_collector, address) = rig.collect(&[]);
    rig.append("app.log", &lines(0..1));
    let follower = rig.follow("app.log", address, &[]);
    follower.freeze();
    for number in 1..4 {
        scheme.rotate(&rig, || {});
        rig.append("app.log", &lines(number..number + 1));
    }
    follower.signal(Signal::CONT);
    rig.expect("app.log", &lines(0..4));
}
