//! What rsync does not do: several destinations, web servers, and output for programs.

use pagepass_testkit::{Daemon, bytes, eventually, free_address, need};
use serde_json::Value;

use crate::scene::{MIB, PAGEPASS, number};
use crate::stage::{Stage, Way};
use crate::tree::{assert_alike, grow};

#[test]
fn each_destination_gets_the_tree_and_a_result_of_its_own() {
    let stage = Stage::new(Way::Push);
    grow(&stage.path("src"), 7, 40);
    let output = stage
        .sync("-aHAX --json src/ --to %one --to two --to %no/such --to %three")
        .output()
        .unwrap();
    let results = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let codes: Vec<_> = results.map(|result| number(&result.unwrap(), "exit_code")).collect();
    assert_eq!((output.status.code(), codes), (Some(1), vec![0, 0, 1, 0]));
    for copy in ["one", "two", "three"] {
        assert_alike(&stage.path(copy), &stage.path("src"));
    }
    stage.sh("touch src/new");
    assert_eq!(
        stage.listed("-rv --size-only src/ --to two --to %one"),
        "127.0.0.1:one: new, two: new"
    );
}

#[test]
fn progress_and_totals_suit_a_log() {
    let stage = Stage::new(Way::Push);
    stage.write("src/f", bytes(1, MIB));
    let output =
        stage.sync("-ah --info=progress2 --stats --bwlimit=4M src/ %dst").output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(err.contains("(100%)") && !err.contains(['\r', '\x1b']), "{err}");
    assert!(
        out.contains("Number of regular files transferred: 1\n") && out.contains("MiB"),
        "{out}"
    );
}

fn mirror_from(stage: &Stage, url: &str) {
    stage.sh("mkdir -p web/d/e; cd web; echo 1 > 'a b&c%41:é'; echo 2 > d/f; echo 3 > skip.tmp; seq 400000 > d/big");
    stage.sh("cd web; sha256sum d/{f,big} > SHA256SUMS; find . -exec touch -d yesterday {} +; chmod -R a+rX ..");
    let line = format!("-ai --delete --exclude '*.tmp' {url}/ dst");
    assert_eq!(stage.listed(&format!("-n {line}")), stage.listed(&line));
    stage.sh("diff -r -x skip.tmp web dst; test ! -e dst/skip.tmp");
    assert_eq!(stage.listed(&line), "");

    stage.sh("echo 22 > web/d/f; touch dst/extra");
    stage.ends(&line, 23, "its sha256 is");
    stage.sh("test -e dst/extra -a $(cat dst/d/f) = 2; cd web; sha256sum --tag d/f > SHA256SUMS");
    assert_eq!(stage.listed(&line), "*deleting   extra, >f.st...... SHA256SUMS, >f.st...... d/f");
    stage.totals(&format!("-r {url}/d other"));
    assert_eq!(stage.list("other"), "d d/big d/e d/f");

    stage.write("web/d/index.html", "<html>no listing</html>");
    stage.ends(&line, 23, "no listing");
    assert!(stage.path("dst/d/f").exists());
}

#[test]
fn a_folder_that_pagepass_lists_is_mirrored() {
    let stage = Stage::new(Way::Local);
    stage.sh("mkdir web");
    let server =
        Daemon::start(stage.program(PAGEPASS).args(["serve", "web", "--listen", "127.0.0.1:0"]));
    let line = server.line("http://");
    let url = line[line.find("http://").unwrap()..].split_whitespace().next().unwrap();
    mirror_from(&stage, url.trim_end_matches('/'));
}

#[test]
fn folders_that_nginx_lists_are_mirrored() {
    need!("nginx");
    for format in ["html", "json"] {
        let stage = Stage::new(Way::Local);
        let address = free_address();
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"));
        stage.write(
            "nginx.conf",
            format!(
                "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {}
             server {{ listen {address}; root web; autoindex on; autoindex_format {format}; }} }}",
                paths.concat()
            ),
        );
        let _nginx = Daemon::start(
            stage
                .program("nginx")
                .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
                .arg(stage.path("")),
        );
        eventually("nginx listens", || stage.path("pid").exists());
        mirror_from(&stage, &format!("http://{address}"));
    }
}
