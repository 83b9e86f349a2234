//! Real receivers, with their inputs as they come.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use pagepass_testkit::{Daemon, eventually, free_address, installed, need, run, skip};

use crate::consumers::consume;
use crate::formats::messages;
use crate::rig::{Rig, await_same, stop};
use crate::usage::fails;

fn access_log(numbers: std::ops::Range<u32>) -> String {
    let line = |number| {
        format!(
            "192.0.2.1 - - [01/Mar/2026:09:05:00 +0000] \"GET /{number} HTTP/1.1\" 200 5 \"-\" \"curl\"\n"
        )
    };
    numbers.map(line).collect()
}

fn listening(command: &mut Command, port: u16) -> Daemon {
    let daemon = Daemon::start(command);
    eventually("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    daemon
}

/// It writes each message's text to `received`, under a line with its host and tag in `headers`.
fn rsyslog(rig: &Rig, port: u16, load: &str) -> Daemon {
    let folder = rig.path("");
    let folder = folder.display();
    let config = format!(
        r#"{load}
        input(type="imtcp" address="127.0.0.1" port="{port}" ruleset="in")
        template(name="text" type="string" string="%msg%\n")
        template(name="header" type="string" string="%pri-text% %hostname% %app-name%\n")
        ruleset(name="in") {{
            action(type="omfile" file="{folder}/received" template="text")
            action(type="omfile" file="{folder}/headers" template="header")
        }}
        action(type="omfile" file="{folder}/own")"#
    );
    fs::write(rig.path("rsyslog.conf"), config).unwrap();
    listening(
        Command::new("rsyslogd").args(["-n", "-iNONE", "-f"]).arg(rig.path("rsyslog.conf")),
        port,
    )
}

fn received(rig: &Rig) -> Vec<u8> {
    fs::read(rig.path("received")).unwrap_or_default()
}

#[test]
fn rsyslog_gets_every_line_intact_from_follow() {
    need!("rsyslogd");
    let (rig, port) = (Rig::new(), free_address().port());
    let _rsyslog = rsyslog(&rig, port, r#"module(load="imtcp")"#);
    let long = "é<1>".repeat(5000);
    rig.append("app.log", format!("{}trace\n at a\n{long}\n", access_log(0..3000)).as_bytes());
    let flags =
        ["--format", "syslog", "--multiline", "--record-wait", "1ms", "--once", "--host", "web"];
    run(rig.follower("app.log", &flags).args(["--to", &port.to_string()]));
    let start = access_log(0..3000) + "trace#012 at a\n";
    eventually("all arrives", || received(&rig).len() >= start.len() + long.len() + 4);
    let text = String::from_utf8(received(&rig)).unwrap();
    assert_eq!(text.strip_prefix(&start).unwrap().replace('\n', ""), long);
    let headers = "user.info web app.log\n".repeat(3005);
    await_same(headers.as_bytes(), || fs::read(rig.path("headers")).unwrap_or_default());
}

#[test]
fn rsyslog_gets_them_from_tail_under_tls_across_its_own_death() {
    need!("rsyslogd", "openssl");
    let (rig, port) = (Rig::new(), free_address().port());
    for name in ["own", "other"] {
        let make = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
             -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        );
        run(Command::new("openssl").args(make.split(' ')).current_dir(rig.path("")));
    }
    let [cert, key, other] =
        ["own.pem", "own.key", "other.pem"].map(|it| rig.path(it).display().to_string());
    let load = format!(
        r#"global(DefaultNetstreamDriver="gtls" DefaultNetstreamDriverCAFile="{cert}"
            DefaultNetstreamDriverCertFile="{cert}" DefaultNetstreamDriverKeyFile="{key}")
        module(load="imtcp" StreamDriver.Mode="1" StreamDriver.AuthMode="x509/certvalid")"#
    );
    let (first, _collector) = (rsyslog(&rig, port, &load), rig.collect_on_socket(&[]));
    rig.append("app.log", access_log(0..3000).as_bytes());
    rig.ship();
    let to = port.to_string();
    let flags = ["--format", "syslog", "--to", &to, "--cert", &cert, "--key", &key, "--cacert"];
    fails(rig.consumer(rig.socket(), "", &flags).args([&other, "--once"]), 1, "certificate");
    let flags = [&flags[..], &[&cert]].concat();
    rig.read("read.state", &flags);
    await_same(access_log(0..3000).as_bytes(), || received(&rig));
    let consumer = consume(&rig, "read", &flags);
    drop(first);
    rig.append("app.log", access_log(3000..4000).as_bytes());
    rig.ship();
    let _second = rsyslog(&rig, port, &load);
    await_same(access_log(0..4000).as_bytes(), || received(&rig));
    stop(consumer);
}

#[test]
fn fluent_bit_takes_json_and_syslog() {
    if !installed("fluent-bit") {
        skip!("fluent-bit is not installed, and Debian has no package of it");
    }
    // The fields of RFC 5424, in the place of the parser that Fluent Bit's packages bring.
    let parser = "[PARSER]\n  Name syslog-rfc5424\n  Format regex\n  \
        Regex ^<\\d+>1 \\S+ (?<host>\\S+) \\S+ - - \\[.*?\\] (?<message>.+)$\n";
    for (format, input) in [("json", "tcp"), ("syslog", "syslog -p mode=tcp")] {
        let (rig, port, log) =
            (Rig::new(), free_address().port(), "x".repeat(40_000) + "\n" + &access_log(0..3000));
        fs::write(rig.path("parsers"), parser).unwrap();
        let words = format!(
            "-f 0.1 -R parsers -i {input} -p listen=127.0.0.1 -p port={port} \
             -o file -p file=received -p format=plain"
        );
        let _receiver = listening(
            Command::new("fluent-bit").args(words.split(' ')).current_dir(rig.path("")),
            port,
        );
        rig.append("app.log", log.as_bytes());
        run(&mut rig
            .follower("app.log", &["--format", format, "--once", "--to", &port.to_string()]));
        let text = || String::from_utf8(received(&rig)).unwrap();
        eventually("all arrives", || text().contains("GET /2999 ") && text().ends_with('\n'));
        let messages = messages(&text());
        let (long, rest) = messages.split_at(messages.len() - 3000);
        assert!([long.concat()].iter().chain(rest).eq(log.lines()));
    }
}
