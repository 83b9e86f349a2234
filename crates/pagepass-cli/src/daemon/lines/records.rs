//! Finds the records in a log's lines: it unwraps a container runtime's format, joins the lines
//! that the runtime split, and keeps the lines of a stack trace together.

use std::borrow::Cow;

use regex_automata::meta::Regex;

/// How much of a log may wait for the end of a record. Beyond that, the record is ended.
const MAX_RECORD: usize = 4 << 20;

/// What a container runtime puts around each line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wrapping {
    Kubelet,
    Docker,
}

/// Which lines start a record.
#[derive(Clone, Debug, Default)]
pub enum Start {
    #[default]
    Every,
    Unindented,
    Matching(Regex),
}

#[derive(Clone, Debug, Default)]
pub struct Grammar {
    pub wrapping: Option<Wrapping>,
    pub start: Start,
}

#[derive(Debug, Default)]
pub struct Record<'a> {
    /// The runtime's time, in the form of RFC 3339, and its stream. Both are empty if unknown.
    pub time: &'a str,
    pub stream: &'a str,
    /// Without its last line end.
    pub text: Cow<'a, [u8]>,
}

#[derive(serde::Deserialize)]
struct DockerLine<'a> {
    #[serde(borrow)]
    log: Cow<'a, str>,
    stream: &'a str,
    time: &'a str,
}

impl Grammar {
    /// Whether a record can span several lines of the log.
    pub fn joins(&self) -> bool {
        self.wrapping.is_some() || !matches!(self.start, Start::Every)
    }

    /// Has `write` append each finished record of `lines` to `out`, and returns how many bytes they
    /// took. Call it again with the rest, and with what follows that. `is_over` ends every record.
    pub fn scan(
        &self,
        lines: &[u8],
        is_over: bool,
        out: &mut Vec<u8>,
        mut write: impl FnMut(&Record, &mut Vec<u8>),
    ) -> usize {
        // The split lines of stdout and of stderr, each with its start if no other was open there.
        let mut split: [Option<(Record, Option<usize>)>; 2] = [None, None];
        let mut open: Option<Record> = None;
        // The last place in the log, and in `out`, that no record spans.
        let mut boundary = (0, out.len());
        let (mut end, mut finished_at) = (0, 0);
        while end < lines.len() {
            let start = end;
            end = memchr::memchr(b'\n', &lines[start..]).map_or(lines.len(), |at| start + at + 1);
            let (mut line, is_split) = self.unwrap(&lines[start..end]);
            let mut start = split.iter().all(Option::is_none).then_some(start);
            let slot = &mut split[usize::from(line.stream == "stderr")];
            if let Some((mut first, at)) = slot.take_if(|_| !line.stream.is_empty()) {
                first.text.to_mut().extend_from_slice(&line.text);
                (line, start) = (first, at);
            }
            if is_split {
                *slot = Some((line, start));
                continue;
            }
            if matches!(self.start, Start::Every) {
                write(&line, out);
                if split.iter().all(Option::is_none) {
                    boundary = (end, out.len());
                }
            } else if let Some(record) = open.as_mut().filter(|it| self.continues(it, &line)) {
                record.text.to_mut().push(b'\n');
                record.text.to_mut().extend_from_slice(&line.text);
            } else {
                open.replace(line).inspect(|record| write(record, out));
                if let Some(start) = start.filter(|&start| finished_at <= start) {
                    boundary = (start, out.len());
                }
            }
            finished_at = end;
        }
        if !is_over && lines.len() - boundary.0 < MAX_RECORD {
            out.truncate(boundary.1);
            return boundary.0;
        }
        let unfinished = split.into_iter().flatten().map(|(line, _)| line);
        open.into_iter().chain(unfinished).for_each(|record| write(&record, out));
        lines.len()
    }

    fn continues(&self, record: &Record, line: &Record) -> bool {
        let text = &*line.text;
        record.stream == line.stream
            && match &self.start {
                Start::Every => false,
                Start::Unindented => {
                    matches!(text, [] | [b' ' | b'\t', ..]) || text.starts_with(b"Caused by:")
                }
                Start::Matching(start) => !start.is_match(text),
            }
    }

    /// A line's contents, and whether the stream's next line goes on with them. A line that is not
    /// in the runtime's format is all text.
    fn unwrap<'a>(&self, line: &'a [u8]) -> (Record<'a>, bool) {
        let unwrapped = match self.wrapping {
            Some(Wrapping::Kubelet) => kubelet(line),
            Some(Wrapping::Docker) => docker(line),
            None => None,
        };
        let is_sound = |record: &Record| {
            matches!(record.stream, "stdout" | "stderr") && is_time(record.time.as_bytes())
        };
        unwrapped.filter(|(record, _)| is_sound(record)).unwrap_or_else(|| {
            let text = trim_end(line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line));
            (Record { text: text.into(), ..Record::default() }, false)
        })
    }
}

/// `TIME STREAM TAGS TEXT`, where the first tag is `F`, or `P` for a part of a line.
fn kubelet(line: &[u8]) -> Option<(Record<'_>, bool)> {
    let mut fields = line.strip_suffix(b"\n").unwrap_or(line).splitn(4, |&byte| byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let (time, stream, tags) = (word()?, word()?, word()?);
    let is_split = tags.split(':').next().filter(|tag| matches!(*tag, "F" | "P"))? == "P";
    let text = fields.next().unwrap_or_default();
    let text = if is_split { text } else { trim_end(text) };
    Some((Record { time, stream, text: text.into() }, is_split))
}

/// A JSON object, whose `log` has no newline if it is a part of a line.
fn docker(line: &[u8]) -> Option<(Record<'_>, bool)> {
    let DockerLine { log, stream, time } = serde_json::from_slice(line).ok()?;
    let (is_split, mut text) = (!log.ends_with('\n'), log.into_owned().into_bytes());
    if !is_split {
        text.truncate(trim_end(&text).len());
    }
    Some((Record { time, stream, text: text.into() }, is_split))
}

fn trim_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Whether it has the shape of RFC 3339, so that it needs no escape anywhere.
fn is_time(time: &[u8]) -> bool {
    let fits = |text: &[u8], shape: &[u8]| {
        let fits = |(a, b): (&u8, &u8)| if *b == b'0' { a.is_ascii_digit() } else { a == b };
        text.len() == shape.len() && text.iter().zip(shape).all(fits)
    };
    let Some((seconds, rest)) = time.split_at_checked(19) else { return false };
    let digits = rest.iter().skip(1).take_while(|byte| byte.is_ascii_digit()).count();
    let zone = if rest.starts_with(b".") && digits > 0 { &rest[1 + digits..] } else { rest };
    fits(seconds, b"0000-00-00T00:00:00")
        && [&b"Z"[..], b"+00:00", b"-00:00"].iter().any(|shape| fits(zone, shape))
}

/// For the fuzzer and the tests: where a log is cut in two makes no difference to its records.
#[cfg_attr(not(test), allow(dead_code))]
pub fn check(log: &[u8], cut: usize) {
    let cut = memchr::memrchr(b'\n', &log[..cut % (log.len() + 1)]).map_or(0, |at| at + 1);
    for wrapping in [None, Some(Wrapping::Kubelet), Some(Wrapping::Docker)] {
        for start in [Start::Every, Start::Unindented] {
            let (grammar, mut whole, mut parts) = (Grammar { wrapping, start }, vec![], vec![]);
            let write =
                |record: &Record, out: &mut Vec<u8>| out.extend(format!("{record:?}").bytes());
            assert_eq!(grammar.scan(log, true, &mut whole, write), log.len());
            let used = grammar.scan(&log[..cut], false, &mut parts, write);
            grammar.scan(&log[used..], true, &mut parts, write);
            assert!(whole == parts, "{grammar:?} at {cut} of {}", log.escape_ascii());
        }
    }
}

#[test]
fn a_cut_between_any_two_lines_changes_no_record() {
    let mut rng = fastrand::Rng::with_seed(20);
    for _ in 0..1500 {
        let mut log = Vec::new();
        for _ in 0..8 {
            let (time, stream) = ("2026-03-01T09:05:00.1Z", ["stdout", "stderr"][rng.usize(..2)]);
            let (text, end) = (["a", " b", ""][rng.usize(..3)], ["", "\\n"][rng.usize(..2)]);
            let line = match rng.u8(..5) {
                0 => format!("{text}\n"),
                1 => format!("{time} {stream} P {text}\n"),
                2 => format!("{time} {stream} F {text}\n"),
                _ => {
                    format!(r#"{{"log":"{text}{end}","stream":"{stream}","time":"{time}"}}"#) + "\n"
                }
            };
            log.extend(line.bytes());
        }
        let at = rng.usize(..log.len());
        log[at] = rng.u8(..);
        check(&log, rng.usize(..));
    }
}
