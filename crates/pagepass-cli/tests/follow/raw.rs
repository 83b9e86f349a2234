//! Lines to a plain socket and to stdout.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use pagepass_testkit::{Daemon, PATIENCE, assert_same, eventually, run};

use crate::rig::{Rig, await_metric, await_same, lines, stderr, stop};

fn follow_raw(rig: &Rig, to: impl ToString, flags: &[&str]) -> Daemon {
    Daemon::start(rig.follower("*.log", flags).args(["--raw", "--to", &to.to_string()]))
}

fn take(mut from: impl Read, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    from.read_exact(&mut bytes).unwrap();
    bytes
}

#[test]
fn half_a_line_waits_for_its_end_across_a_restart() {
    let rig = Rig::new();
    let follow = || run(&mut rig.follower("app.log", &["--once"])).stdout;
    rig.append("app.log", b"one\r\nab");
    assert_eq!(follow(), b"one\r\n");
    rig.append("app.log", b"c\n");
    assert_eq!(follow(), b"abc\n");
    assert_eq!(follow(), b"");
}

#[test]
fn the_unfinished_last_line_of_a_rotated_file_gets_an_end() {
    let rig = Rig::new();
    let follow = || run(&mut rig.follower("app.log", &["--once"])).stdout;
    rig.append("app.log", b"cut");
    assert_eq!(follow(), b"");
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", b"next\n");
    assert_eq!(follow(), b"cut\nnext\n");
}

#[test]
fn lines_of_several_files_are_never_interleaved_by_either_method() {
    for (flags, method) in [(&[][..], "read-write"), (&["--append-only"], "sendfile")] {
        let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut rng = fastrand::Rng::with_seed(1);
        let mut expected = [b'a', b'b', b'c'].map(|letter| {
            let line = |_| [vec![letter; 1 << rng.u32(0..20)], vec![b'\n']].concat();
            let text = (0..100).map(line).collect::<Vec<_>>().concat();
            rig.append(format!("{}.log", letter as char), &text);
            text
        });
        let follower =
            follow_raw(&rig, listener.local_addr().unwrap(), &[flags, &["--once"]].concat());
        let mut received = <[Vec<u8>; 3]>::default();
        for line in BufReader::new(listener.accept().unwrap().0).split(b'\n') {
            let line = line.unwrap();
            received[usize::from(line[0] - b'a')].extend([&line[..], b"\n"].concat());
        }
        received
            .iter()
            .zip(&mut expected)
            .for_each(|(actual, expected)| assert_same(actual, expected));
        let total: usize = expected.iter().map(Vec::len).sum();
        follower.line(&format!("sent {total} bytes by {method}"));
    }
}

#[test]
fn only_the_files_declared_append_only_go_by_sendfile() {
    let rig = Rig::new();
    rig.append("audit.log", b"safe\n");
    rig.append("other.log", b"copied\n");
    let output = run(&mut rig.follower("*.log", &["--once", "--append-only=audit.*"]));
    assert!(stderr(&output).contains("sent 5 bytes by sendfile and 7 bytes by read-write"));
}

#[test]
fn a_sink_opened_for_append_falls_back() {
    let rig = Rig::new();
    rig.append("app.log", &lines(0..1000));
    rig.append("sink", b"old\n");
    run(rig.follower("app.log", &["--once", "--append-only"]).stdout(rig.writer("sink")));
    assert_same(
        &std::fs::read(rig.log("sink")).unwrap(),
        &[b"old\n", &lines(0..1000)[..]].concat(),
    );
}

#[test]
fn the_output_file_is_not_followed_even_if_it_matches() {
    let rig = Rig::new();
    rig.append("app.log", b"one\n");
    for _ in 0..2 {
        run(rig.follower("*.log", &["--once"]).stdout(rig.writer("out.log")));
    }
    assert_eq!(std::fs::read(rig.log("out.log")).unwrap(), b"one\n");
}

#[test]
fn a_line_over_the_limit_is_split_and_nothing_is_lost() {
    let (rig, limit) = (Rig::new(), 16 << 20);
    rig.append("app.log", &[vec![b'x'; limit + 5], b"\nnext\n".to_vec()].concat());
    let output = run(&mut rig.follower("app.log", &["--once"]));
    assert_same(&output.stdout, &[vec![b'x'; limit], b"\nxxxxx\nnext\n".to_vec()].concat());
    assert!(stderr(&output).contains("longer than 16 MiB"));
}

#[test]
fn what_a_unix_receiver_left_unread_is_sent_again() {
    let rig = Rig::new();
    let listener = UnixListener::bind(rig.socket()).unwrap();
    rig.append("app.log", b"read\n");
    let follower = follow_raw(&rig, rig.socket(), &[]);
    let first = listener.accept().unwrap().0;
    assert_eq!(take(&first, 5), b"read\n");
    await_metric(&follower, "follow_lag_bytes", 0);
    rig.append("app.log", b"unread\n");
    assert_eq!(take(&first, 2), b"un");
    drop(first);
    assert_eq!(take(listener.accept().unwrap().0, 7), b"unread\n");
}

#[test]
fn a_line_written_after_a_tcp_receiver_left_reaches_the_next() {
    let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    rig.append("app.log", b"one\n");
    let follower = follow_raw(&rig, listener.local_addr().unwrap(), &[]);
    assert_eq!(take(listener.accept().unwrap().0, 4), b"one\n");
    await_metric(&follower, "follow_lag_bytes", 0);
    rig.append("app.log", b"two\n");
    assert_eq!(take(listener.accept().unwrap().0, 4), b"two\n");
}

#[test]
fn a_receiver_that_half_closes_or_answers_still_gets_everything() {
    for echoes in [false, true] {
        let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let text = lines(0..if echoes { 600_000 } else { 10 });
        let follower = follow_raw(&rig, listener.local_addr().unwrap(), &[]);
        let mut receiver = listener.accept().unwrap().0;
        receiver.set_read_timeout(Some(PATIENCE)).unwrap();
        if !echoes {
            receiver.shutdown(Shutdown::Write).unwrap();
        }
        rig.append("app.log", &text);
        for piece in text.chunks(1 << 16) {
            assert_same(&take(&receiver, piece.len()), piece);
            if echoes {
                std::io::Write::write_all(&mut receiver, piece).unwrap();
            }
        }
        await_metric(&follower, "follow_connections_total", 1);
        stop(follower);
    }
}

#[test]
fn lines_left_in_a_pipe_whose_reader_died_come_again() {
    let rig = Rig::new();
    rig.append("app.log", b"one\n");
    let (reader, writer) = std::io::pipe().unwrap();
    let mut follower = Daemon::start(rig.follower("app.log", &[]).stdout(Stdio::from(writer)));
    eventually("the line is in the pipe", || rustix::io::ioctl_fionread(&reader) == Ok(4));
    drop(reader);
    assert_eq!(follower.wait().code(), Some(1));
    assert_eq!(run(&mut rig.follower("app.log", &["--once"])).stdout, b"one\n");
}

#[test]
fn a_full_stdout_is_a_failure_and_loses_nothing() {
    let rig = Rig::new();
    rig.append("app.log", b"one\n");
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = rig.follower("app.log", &["--once"]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr(&output).contains("cannot ship to stdout: no space left on device"));
    assert_eq!(run(&mut rig.follower("app.log", &["--once"])).stdout, b"one\n");
}

#[test]
fn bare_lines_aimed_at_a_collector_fail_and_stay_unsent() {
    for (count, is_unix) in [(1, false), (1, true), (100_000, false), (100_000, true)] {
        let rig = Rig::new();
        let collector = Daemon::start(
            &mut rig.collector(&if is_unix { rig.socket() } else { "0".into() }, &[]),
        );
        collector.line("listening on");
        let to = if is_unix { rig.socket() } else { collector.address("listening on").to_string() };
        rig.append("app.log", &lines(0..count));
        let output = rig.follower("app.log", &["--once", "--raw", "--to", &to]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(stderr(&output).contains("leave out --raw"), "{}", stderr(&output));
        run(&mut rig.shipper("app.log", &to, &["--once"]));
        assert_same(&rig.collected("app.log"), &lines(0..count));
    }
}

#[test]
fn a_single_run_fails_if_its_pipes_reader_leaves_late_without_reading() {
    let rig = Rig::new();
    rig.append("app.log", b"one\n");
    let (reader, writer) = std::io::pipe().unwrap();
    let mut follower = Daemon::start(rig.follower("app.log", &["--once"]).stdout(writer));
    eventually("the line is in the pipe", || rustix::io::ioctl_fionread(&reader) == Ok(4));
    std::thread::sleep(std::time::Duration::from_millis(400));
    drop(reader);
    assert_eq!(follower.wait().code(), Some(1));
    assert_eq!(run(&mut rig.follower("app.log", &["--once"])).stdout, b"one\n");
}

#[test]
fn a_line_that_grows_by_small_writes_is_not_read_again_each_time() {
    let (rig, start) = (Rig::new(), vec![b'x'; 2 << 20]);
    rig.append("app.log", &start);
    let follower = Daemon::start(rig.follower("app.log", &[]).stdout(rig.writer("out")));
    follower.line("shipping to");
    for _ in 0..50 {
        rig.append("app.log", b"x");
        std::thread::sleep(std::time::Duration::from_millis(6));
    }
    rig.append("app.log", b"\n");
    await_same(&[&start[..], &[b'x'; 50], b"\n"].concat(), || {
        std::fs::read(rig.log("out")).unwrap()
    });
    let Ok(counts) = std::fs::read_to_string(format!("/proc/{}/io", follower.pid())) else {
        pagepass_testkit::skip!("this kernel does not count the bytes that a process reads");
    };
    let read: usize = counts.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(read < 5 * start.len(), "{read} bytes were read");
}
