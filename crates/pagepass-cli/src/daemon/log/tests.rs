use std::fs;

use std::time::Duration;

use super::*;

fn written(format: Format, fill: impl FnOnce(&mut Record<'_>)) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let backlog = Arc::<Backlog>::default();
    let log = Log::open(Some(file.path()), format, &backlog).unwrap();
    log.writer().record(fill);
    backlog.finish();
    fs::read_to_string(file.path()).unwrap()
}

fn fields(record: &mut Record<'_>) {
    record.text("name", b"a\"b\\\n\x1b \xc3\xa9\xff").text("empty", "").number("bytes", 7);
    record.ip("ip", [10, 0, 200, 1].into()).seconds("seconds", Duration::from_millis(1050));
}

#[test]
fn a_peers_text_stays_one_value_on_one_line() {
    let text = written(Format::Text, fields);
    let expected =
        r#"name="a\x22b\x5C\x0A\x1B \xC3\xA9\xFF" empty="" bytes=7 ip=10.0.200.1 seconds=1.050"#;
    assert_eq!(text.split_once("Z ").unwrap().1, format!("{expected}\n"));

    let json = written(Format::Json, fields);
    assert_eq!(json.lines().count(), 1);
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["name"], "a\"b\\\n\x1b é\u{fffd}");
    assert_eq!((&json["bytes"], &json["seconds"]), (&7.into(), &1.05.into()));
}

#[test]
fn reopening_follows_a_rotation() {
    let folder = tempfile::tempdir().unwrap();
    let (path, old) = (folder.path().join("log"), folder.path().join("log.1"));
    let backlog = Arc::<Backlog>::default();
    let log = Log::open(Some(&path), Format::Text, &backlog).unwrap();
    log.writer().line(|line, _| line.push(b'a'));
    fs::rename(&path, &old).unwrap();
    log.reopen();
    log.writer().line(|line, _| line.push(b'b'));
    backlog.finish();
    assert_eq!([fs::read(old).unwrap(), fs::read(path).unwrap()], [b"a\n", b"b\n"]);
}

#[test]
fn a_stalled_destination_drops_lines_and_counts_them() {
    let (mut reader, writer) = io::pipe().unwrap();
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&writer));
    let backlog = Arc::<Backlog>::default();
    let log = Log::open(Some(Path::new(&path)), Format::Text, &backlog).unwrap();
    let mut lines = log.writer();
    for _ in 0..400 {
        lines.line(|line, _| line.resize(BATCH - 1, b'x'));
    }
    let dropped = backlog.dropped();
    drop((lines, log, writer));
    let arrived = io::copy(&mut reader, &mut io::sink()).unwrap() / BATCH as u64;
    assert!(dropped > 0);
    assert_eq!(arrived + dropped, 400);
}
