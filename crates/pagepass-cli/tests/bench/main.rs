//! `pagepass bench`, in short runs. What it measures is never judged here, only what it reports.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use pagepass_testkit::{Daemon, need, run};
use serde_json::Value;

fn bench(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pagepass"));
    command.arg("bench").args(args.split_whitespace());
    command
}

fn results(command: &mut Command) -> Vec<Value> {
    let report: Value = serde_json::from_slice(&run(command.arg("--json")).stdout).unwrap();
    report["results"].as_array().unwrap().clone()
}

#[track_caller]
fn fails(args: &str, code: i32, text: &str) {
    let output = bench(args).current_dir(std::env::temp_dir()).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && stderr.contains(text), "{args}: {stderr}");
}

fn sink() -> (Daemon, SocketAddr) {
    let sink = Daemon::start(&mut bench("--listen 0"));
    let address = sink.address("listening on");
    (sink, address)
}

#[test]
fn every_method_gets_a_row_and_no_file_is_left() {
    let directory = tempfile::tempdir().unwrap();
    let rows = results(bench("--time 1s --largest 1M").arg(directory.path()));
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 0);
    let of = |job: &'static str| rows.iter().filter(move |row| row["job"] == job);
    assert_eq!(["send", "copy", "relay"].map(|job| of(job).count()), [9, 7, 4]);
    for row in &rows {
        let may_be_absent = ["reflink", "direct"].contains(&row["method"].as_str().unwrap());
        let is_measured = row["bytes_checked"].as_u64() >= row["size"].as_u64();
        assert!(is_measured || (may_be_absent && row["unsupported"].is_string()), "{row}");
        assert_eq!(row["p99_seconds"].is_number(), row["job"] == "relay");
    }
    // A small file takes at least two calls by read and write, and one by sendfile.
    for (row, calls) in [(&rows[0], 2.0), (&rows[2], 1.0)] {
        let per_file = row["syscalls_per_gib"].as_f64().map(|per_gib| per_gib / f64::from(1 << 18));
        assert!(per_file.is_none_or(|found| found >= calls), "{row}");
    }
}

#[test]
fn the_page_is_whole_in_itself_and_its_text_stays_text() {
    need!("chromium");
    let directory = tempfile::tempdir().unwrap();
    let (hostile, page) = (directory.path().join("<i id=x>&"), directory.path().join("page.html"));
    std::fs::create_dir(&hostile).unwrap();
    std::fs::write(&page, "old ".repeat(100_000)).unwrap();
    let table = run(bench("--time 1s --largest 64K --html").arg(&page).arg(hostile)).stdout;
    assert!(String::from_utf8(table).unwrap().contains("sendfile is faster"));
    let html = std::fs::read_to_string(&page).unwrap();
    assert!(!["src=", "href=", "url(", "old old"].iter().any(|part| html.contains(part)));

    let mut browser = Command::new("chromium");
    browser.args(["--headless", "--disable-gpu", "--disable-background-networking", "--dump-dom"]);
    browser.args(pagepass_testkit::is_root().then_some("--no-sandbox"));
    browser.arg(format!("--user-data-dir={}/profile", directory.path().display()));
    let dom = String::from_utf8(run(browser.arg(&page)).stdout).unwrap();
    assert_eq!(
        ["<figure", "<table", "\"winner\">At "].map(|tag| dom.matches(tag).count()),
        [7, 3, 3]
    );
    assert!(dom.contains("&lt;i id=x&gt;&amp;") && !dom.contains("<i "));
}

#[test]
fn it_runs_against_a_listener_which_outlasts_a_stranger() {
    let ((sink, address), directory) = (sink(), tempfile::tempdir().unwrap());
    TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    sink.line("it is not this version");
    let rows =
        results(bench(&format!("--time 1s --largest 64K --to {address}")).arg(directory.path()));
    assert_eq!(rows.iter().filter(|row| row["job"] == "send").count(), 6);
    assert_eq!(rows.len(), 6);
}

#[test]
fn one_changed_byte_on_the_way_fails_the_run() {
    let (sink, address) = sink();
    let middle = TcpListener::bind("127.0.0.1:0").unwrap();
    let to = middle.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in middle.incoming().map(Result::unwrap) {
            let (mut server, mut bytes) = (TcpStream::connect(address).unwrap(), Vec::new());
            client.read_to_end(&mut bytes).unwrap();
            bytes.iter_mut().skip(3000).take(1).for_each(|byte| *byte ^= 1);
            server.write_all(&bytes).and_then(|()| server.shutdown(Shutdown::Write)).unwrap();
            std::io::copy(&mut server, &mut client).unwrap();
        }
    });
    fails(&format!("--time 1s --largest 4K --to {to}"), 1, "4 KiB by read-write: WRONG BYTES");
    sink.line("WRONG BYTES");
}

#[test]
fn wrong_input_is_refused_before_the_run() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    std::thread::spawn(move || silent.incoming().for_each(drop));
    fails(&format!("--to {address}"), 1, "run `pagepass bench --listen :PORT` there");
    fails("/no/such/place", 1, "cannot write to /no/such/place");
    fails("--html /no/such/page.html", 1, "cannot write to /no/such/page.html");
    fails("--largest 1K", 2, "give 4K or more");
    fails("--listen 0 --to 1", 2, "cannot be used with");
}
