//! The outputs that `follow` and `tail` share.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;

use pagepass_testkit::{Daemon, eventually, run};
use serde_json::{Value, json};

use crate::consumers::consume;
use crate::rig::{Rig, stop};
use crate::usage::fails;

const TIME: &str = "2026-03-01T09:05:00.123456789Z";

/// What `follow` and what `tail` make of a log, with `FILE` for its path.
fn outputs(log: &[u8], flags: &[&str]) -> [String; 2] {
    let rig = Rig::new();
    let _collector = rig.collect_on_socket(&[]);
    rig.append("app.log", log);
    rig.ship();
    fs::remove_dir_all(rig.path("state")).unwrap();
    let once = ["--once", "--host", "web", "--record-wait", "1ms"];
    let followed = run(rig.follower("app.log", flags).args(once));
    [followed, rig.read("", flags)].map(|output| {
        String::from_utf8(output.stdout)
            .unwrap()
            .replace(rig.log("app.log").to_str().unwrap(), "/FILE")
    })
}

fn objects(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn messages(text: &str) -> Vec<String> {
    objects(text).iter().map(|it| it["message"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn any_bytes_stay_text_in_json_and_on_a_terminal() {
    let log = b"\xef\xbb\xbf\"a\\\"\r\n\x1b[2J\tcaf\xc3\xa9 \xff\n\n";
    for text in outputs(log, &["--format", "JSON"]) {
        assert_eq!(messages(&text), ["\"a\\\"", "\x1b[2J\tcafé \u{fffd}", ""]);
        assert_eq!([&objects(&text)[0]["host"], &objects(&text)[0]["file"]], ["web", "/FILE"]);
    }
    for text in outputs(log, &["--format", "prefix"]) {
        assert_eq!(text, "web/FILE: \"a\\\"\nweb/FILE: \\u{1b}[2J\tcafé \u{fffd}\nweb/FILE: \n");
    }
}

#[test]
fn the_lines_that_a_runtime_split_are_joined() {
    let parts =
        [("stdout", "one "), ("stderr", "oops\n"), ("stdout", "line\n"), ("stdout", " at x\n")];
    let kubelet = parts.map(|(stream, text)| match text.strip_suffix('\n') {
        Some(text) => format!("{TIME} {stream} F {text}\n"),
        None => format!("{TIME} {stream} P {text}\n"),
    });
    let docker = parts
        .map(|(stream, log)| format!("{}\n", json!({"log": log, "stream": stream, "time": TIME})));
    let record = |stream, message| json!({"time": TIME, "host": "web", "file": "/FILE", "stream": stream, "message": message});
    for (runtime, log) in [("kubelet", kubelet), ("docker", docker)] {
        let log = log.concat() + "not wrapped\n";
        for text in
            outputs(log.as_bytes(), &["--parse", runtime, "--multiline", "--format", "json"])
        {
            assert_eq!(
                objects(&text)[..2],
                [record("stderr", "oops"), record("stdout", "one line\n at x")]
            );
            assert_eq!(messages(&text)[2..], ["not wrapped"]);
        }
    }
}

#[test]
fn syslog_has_the_header_and_the_framings_of_its_rfcs() {
    let log = format!("{TIME} stderr F a\n{TIME} stderr F  b\n");
    let flags =
        ["--format", "syslog", "--parse", "cri", "--multiline", "--syslog-facility", "LOCAL0"];
    let header = r#"<131>1 2026-03-01T09:05:00.123456Z web app.log - - [log@32473 file="/FILE" stream="stderr"]"#;
    for text in outputs(log.as_bytes(), &flags) {
        assert_eq!(text, format!("{header} a#012 b\n"));
    }
    for text in outputs(log.as_bytes(), &[&flags[..], &["--syslog-framing", "counted"]].concat()) {
        assert_eq!(text.split_once(' ').unwrap().1, format!("{header} a\n b"));
    }
}

#[test]
fn a_long_record_is_split_into_objects_of_the_size_and_between_characters() {
    let line = ["é\"x\u{1}🙂".repeat(2000), "x".repeat(5000)].concat();
    for text in
        outputs(format!("{line}\n").as_bytes(), &["--format", "json", "--message-size", "2K"])
    {
        assert!(text.lines().all(|object| object.len() < 2048));
        assert_eq!(messages(&text).concat(), line);
        let whole = objects(&text).iter().position(|it| it["partial"] != true);
        assert_eq!(whole, Some(text.lines().count() - 1));
    }
}

#[test]
fn records_stay_whole_across_chunks_and_frames() {
    let record = |number: usize| {
        let depth = if number == 700 { 40_000 } else { number % 40 };
        format!("2026 error {number}{}", "\nTraceback: a frame".repeat(depth))
    };
    let records: Vec<_> = (0..1500).map(record).collect();
    let flags = ["--record-start", r"^\d{4} ", "--format", "json"];
    for text in outputs((records.join("\n") + "\n").as_bytes(), &flags) {
        assert!(messages(&text) == records);
    }
}

#[test]
fn a_record_waits_for_its_end_across_a_restart_but_not_for_ever() {
    for is_tail in [false, true] {
        let rig = Rig::new();
        let _collector = rig.collect_on_socket(&[]);
        let _shipper = is_tail.then(|| rig.follow("app.log", rig.socket(), &[]));
        let start = |wait| {
            let flags = ["--multiline", "--format", "json", "--record-wait", wait];
            let file = File::options().append(true).create(true).open(rig.path("read")).unwrap();
            match is_tail {
                true => consume(&rig, "read", &flags),
                false => Daemon::start(rig.follower("app.log", &flags).stdout(file)),
            }
        };
        let read = || fs::read_to_string(rig.path("read")).unwrap();
        let process = start("1h");
        rig.append("app.log", b"first\nsecond\n at a\n");
        eventually("the first record arrives", || read().ends_with('\n'));
        stop(process);
        rig.append("app.log", b"Caused by: b\n");
        if is_tail {
            eventually("the collector has it", || rig.read("", &[]).stdout.ends_with(b"b\n"));
        }
        let _process = start("50ms");
        eventually("the second record arrives", || read().matches('\n').count() == 2);
        assert_eq!(messages(&read()), ["first", "second\n at a\nCaused by: b"]);
    }
}

#[test]
fn lines_that_a_tls_server_turns_down_are_not_delivered() {
    let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let flags = ["--format", "json", "--once", "--to", &listener.local_addr().unwrap().to_string()];
    std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        assert!(socket.read(&mut [0; 4096]).unwrap() > 0);
        socket.write_all(&[21, 3, 3, 0, 2, 2, 10]).unwrap();
    });
    rig.append("a", b"line\n");
    fails(&mut rig.follower("a", &flags), 1, "give --tls");
    assert_eq!(run(&mut rig.follower("a", &["--once"])).stdout, b"line\n");
}

#[test]
fn each_mistake_is_named() {
    let rig = Rig::new();
    fails(&mut rig.follower("a", &["--record-start", "(a"]), 2, "unclosed group");
    fails(&mut rig.follower("a", &["--tls"]), 2, "name it with --to");
    fails(&mut rig.shipper("a", rig.socket(), &["--multiline"]), 2, "give these flags to tail");
    let _collector = rig.collect_on_socket(&[]);
    rig.append("a", b"line\n");
    fails(
        &mut rig.shipper("a", rig.socket(), &["--format", "json", "--once"]),
        1,
        "the peer is pagepass",
    );
}
