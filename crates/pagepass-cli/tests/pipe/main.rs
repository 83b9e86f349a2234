//! `pagepass pipe`, in real pipelines.

use std::process::Command;
use std::time::{Duration, Instant};

use pagepass_testkit::{bytes, run};
use serde_json::Value;

/// Runs a script that must succeed, beside a file `f` of 3 MB and a file `ten` of ten digits.
#[track_caller]
fn sh(script: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("f"), bytes(1, 3_000_001)).unwrap();
    std::fs::write(dir.path().join("ten"), "0123456789").unwrap();
    let script =
        format!("pipe() {{ '{}' pipe \"$@\"; }}; {script}", env!("CARGO_BIN_EXE_pagepass"));
    let output =
        run(Command::new("bash").current_dir(&dir).args(["-euo", "pipefail", "-c", &script]));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json(script: &str) -> Value {
    serde_json::from_str(&sh(script)).unwrap()
}

#[test]
fn every_method_gives_the_same_bytes_with_and_without_tees() {
    for method in ["reflink", "copy-file-range", "sendfile", "splice", "mmap", "read-write"] {
        sh(&format!(
            "p() {{ pipe --method {method} \"$@\"; }}
            p f | cmp - f; cat f | p | cmp - f; p < f > out; cmp out f; cat f | p > out; cmp out f
            mkfifo fifo; cmp fifo f & p --tee a --tee fifo --tee ./a f | cmp - f; wait $!; cmp a f
            cat f | p --tee b > out; cmp b f; cmp out f"
        ));
    }
}

#[test]
fn bytes_stay_in_the_kernel_unless_they_are_needed() {
    for (flags, method) in
        [("", "splice"), ("--tee t", "splice"), ("-C", "read-write"), ("-l", "read-write")]
    {
        let totals = json(&format!("cat f | pipe --json {flags} 2> totals | cmp - f; cat totals"));
        assert_eq!(
            totals["methods"],
            serde_json::json!({ method: { "bytes": 3_000_001 } }),
            "{flags}"
        );
    }
}

#[test]
fn inputs_come_in_argument_order_however_each_moves() {
    for flags in ["", "--tee t"] {
        sh(&format!(
            "set -- f /proc/self/limits - ten /proc/version
            echo in | pipe {flags} \"$@\" | grep -av '^Max' | cmp - <(echo in | cat \"$@\" | grep -av '^Max')"
        ));
    }
}

#[test]
fn appending_keeps_the_old_bytes() {
    let script = "printf old | tee out > t; pipe ten >> out; cat ten | pipe --tee t --append >> out; cat out t";
    assert_eq!(sh(script), "old01234567890123456789old0123456789");
}

#[test]
fn stop_at_size_takes_no_more_than_it_passes() {
    for flags in ["", "-C", "--tee t"] {
        assert_eq!(
            sh(&format!("cat ten | {{ pipe -S -s 4 {flags}; echo; cat; }}")),
            "0123\n456789"
        );
        assert_eq!(sh(&format!("pipe -S -s 12 {flags} ten ten missing")), "012345678901");
    }
    assert_eq!(sh("seq 9 | pipe -lS -s 2"), "1\n2\n");
    assert!(sh("echo | pipe -S 2>&1 || echo $?").ends_with("(add -s SIZE)\n2\n"));
}

#[test]
fn numeric_output_is_what_dialog_reads() {
    assert_eq!(sh("pipe -n f 2>&1 > /dev/null | tail -1"), "100\n");
    assert_eq!(sh("cat ten | pipe -n -s 40 2>&1 > /dev/null | tail -1"), "25\n");
    assert_eq!(sh("pipe -nb ten 2>&1 > /dev/null | tail -1"), "10\n");
    assert_eq!(sh("printf 'a\\0b\\0' | pipe -0nb 2>&1 > /dev/null | tail -1"), "2\n");
}

#[test]
fn the_line_is_drawn_only_when_wanted() {
    for flags in ["", "-fq", "-nq", "-f -D 1h"] {
        assert_eq!(sh(&format!("pipe {flags} f 2>&1 > /dev/null")), "", "{flags}");
    }
    let line = sh("pipe -f -N name f 2>&1 > /dev/null");
    assert!(
        ["name: 2.86 MiB", "/s]", "100%", "ETA"].iter().all(|part| line.contains(part)),
        "{line:?}"
    );
    assert!(!sh("pipe -fb f 2>&1 > /dev/null").contains('%'));
}

#[test]
fn the_slow_side_is_named() {
    // The slow side starts a while after the command has opened its tee.
    let late = "until test -e t; do sleep 0.01; done; sleep 0.5";
    for (pipeline, side) in [
        (format!("({late}; echo) | p | cat"), "input"),
        (format!("p f | ({late}; cat)"), "stdout"),
        (format!("mkfifo q; ({late}; cat) < q & p --tee q f"), "'q'"),
        ("p -L 6M f".to_owned(), "rate limit"),
    ] {
        let script = format!(
            "p() {{ pipe --json --tee t \"$@\" 2> totals; }}; ({pipeline}) > /dev/null; cat totals"
        );
        assert_eq!(json(&script)["slowest"], side);
    }
}

#[test]
fn idle_time_is_not_banked() {
    for flags in ["", "--tee t", "-C"] {
        let start = Instant::now();
        sh(&format!("(echo; sleep 0.4; cat f) | pipe -L 10MB {flags} > /dev/null"));
        assert!(start.elapsed() >= Duration::from_millis(650), "{flags}");
    }
}

#[test]
fn one_bad_input_or_tee_is_named_and_the_rest_goes_on() {
    for flags in ["", "-C"] {
        let said = sh(&format!(
            "pipe {flags} --tee /dev/full --tee no/t --tee t missing . f 2> said > out || echo $?
            cmp out f; cmp t f; cat said"
        ));
        for text in [
            "1\n",
            "read 'missing': no such",
            "read '.': is a dir",
            "'/dev/full': no space",
            "'no/t'",
        ] {
            assert!(said.contains(text), "{text:?} is not in {said:?}");
        }
    }
}

#[test]
fn an_input_is_never_an_output() {
    assert_eq!(sh("pipe --tee ten ten 2> /dev/null || cat ten"), "0123456789");
    assert_eq!(sh("pipe ten >> ten 2> /dev/null || cat ten"), "0123456789");
}

#[test]
fn a_reader_that_leaves_early_is_a_failure() {
    let said = sh("{ pipe f 2> said || echo $? >> said; } | head -c 1 > /dev/null; cat said");
    assert_eq!(said, "pagepass: cannot write to stdout: broken pipe\n1\n");
}

#[test]
fn with_cursor_each_command_of_a_pipeline_gets_a_row() {
    // Each is still running when the other draws, because the reader starts only after both have.
    let screen = sh("(pipe -fcb -i 0.05 -N one f | pipe -fcb -i 0.05 -N two | {
            until grep -q one screen && grep -q two screen; do sleep 0.01; done; cat > /dev/null; }) 2> screen
        cat screen");
    let is_lower = |name| {
        screen
            .split('\n')
            .any(|row| row.split_once("\x1b[1A").is_some_and(|(text, _)| text.contains(name)))
    };
    assert_ne!(is_lower("one:"), is_lower("two:"), "{screen:?}");
}
