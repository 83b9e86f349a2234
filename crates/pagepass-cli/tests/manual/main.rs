//! The manual is true: its commands run, its files are valid, and its links lead somewhere.
//!
//! A block marked `sh` is run as it stands. One marked `bash` builds or administers, and is not.

mod shells;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pagepass_testkit::{is_root, need, run, skip};

const PAGEPASS: &str = env!("CARGO_BIN_EXE_pagepass");
const COMMANDS: [&str; 13] = [
    "serve",
    "relay",
    "copy",
    "sync",
    "sign",
    "pipe",
    "follow",
    "collect",
    "tail",
    "doctor",
    "bench",
    "completions",
    "man",
];

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Each with its text.
fn pages() -> Vec<(PathBuf, String)> {
    let folders =
        ["docs", "docs/guides"].map(|name| fs::read_dir(repository().join(name)).unwrap());
    let docs = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let read = |path: PathBuf| (path.clone(), fs::read_to_string(path).unwrap());
    pages
        .chain(["README.md", "CHANGELOG.md"].map(|name| repository().join(name)))
        .map(read)
        .collect()
}

/// The fenced blocks of every page, each with its language.
fn blocks() -> Vec<(String, String)> {
    let of_page = |(_, text): (_, String)| {
        let fenced =
            text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
        fenced.map(|(language, body)| (language.to_owned(), body.to_owned())).collect::<Vec<_>>()
    };
    pages().into_iter().flat_map(of_page).collect()
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]);
    command.args((!is_root()).then_some("--map-root-user"));
    command
}

macro_rules! need_a_stage {
    () => {
        need!(
            "unshare",
            "ip",
            "openssl",
            "curl",
            "nghttp",
            "nft",
            "b3sum",
            "redis-server",
            "redis-cli"
        );
        if !unshare().arg("true").output().unwrap().status.success() {
            skip!("cannot make namespaces");
        }
    };
}

/// Runs a script that must succeed, cut off from the network and from the folders that it names.
#[track_caller]
fn perform(script: &str) {
    let (stage, folder) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/manual/stage"),
        tempfile::tempdir().unwrap(),
    );
    run(unshare()
        .args(["timeout", "120"])
        .arg(stage)
        .args([PAGEPASS, script])
        .current_dir(&folder));
}

#[test]
fn the_commands_of_the_pages_run() {
    need_a_stage!();
    let mut performed = String::new();
    for (language, body) in blocks() {
        if language == "sh" {
            perform(&body);
            performed += &body;
        } else {
            let has_command = COMMANDS
                .iter()
                .any(|name| format!("\n{body}").contains(&format!("\npagepass {name} ")));
            assert!(!has_command, "mark this block as sh:\n{body}");
        }
    }
    COMMANDS
        .iter()
        .for_each(|name| assert!(performed.contains(&format!("pagepass {name}")), "{name}"));
}

#[test]
fn the_examples_of_the_help_run() {
    need_a_stage!();
    for command in COMMANDS.map(Some).into_iter().chain([None]) {
        let help =
            String::from_utf8(run(Command::new(PAGEPASS).args(command).arg("--help")).stdout)
                .unwrap();
        let (_, examples) = help.split_once("Examples:\n").unwrap();
        perform(examples.split("\n\n").next().unwrap());
    }
}

#[test]
fn the_config_files_of_the_pages_are_valid() {
    need_a_stage!();
    let mut checked = 0;
    for (_, body) in blocks().iter().filter(|(language, _)| language == "toml") {
        for command in ["serve", "relay"].iter().filter(|name| body.contains(&format!("[{name}"))) {
            perform(&format!(
                "cat > file <<'END'\n{body}END\npagepass {command} --config file --check"
            ));
            checked += 1;
        }
    }
    assert!(checked >= 4);
}

#[test]
fn the_containers_of_the_manifests_work_together_and_answer_their_probes() {
    need_a_stage!();
    let mut script = String::new();
    for (index, name) in ["serve", "collect", "follow"].into_iter().enumerate() {
        let manifest =
            fs::read_to_string(repository().join(format!("deploy/kubernetes/{name}.yaml")))
                .unwrap();
        // Pods have a network each, and here they share one.
        let manifest =
            manifest.replace("9100", &format!("910{index}")).replace("$(NODE_NAME)", "node");
        let after = |text: &str| manifest.split_once(text).unwrap().1.lines().map(str::trim);
        let args = after("args:\n").map_while(|line| line.strip_prefix("- "));
        script += &format!("pagepass '{}'\n", args.collect::<Vec<_>>().join("' '"));
        let probe: Vec<_> =
            after("httpGet:\n").map_while(|line| Some(line.split_once(": ")?.1)).collect();
        let port = after(&format!("- name: {}\n", probe[1]))
            .next()
            .unwrap()
            .strip_prefix("containerPort: ");
        script += &format!("curl -fsS http://127.0.0.1:{}{}\n", port.unwrap(), probe[0]);
    }
    let log = "/var/log/pods/a/b/0.log";
    perform(&format!(
        "{script}until cmp -s {log} /var/lib/pagepass/logs/node{log}; do sleep 0.1; done"
    ));
}

#[test]
fn a_file_arrives_through_both_tiers_of_the_caches_manifest() {
    need_a_stage!();
    let manifest = fs::read_to_string(repository().join("deploy/kubernetes/cache.yaml")).unwrap();
    let mut tiers = manifest.split("args:\n").skip(1).map(|rest| {
        let args = rest.lines().map_while(|line| line.trim().strip_prefix("- "));
        args.collect::<Vec<_>>().join(" ")
    });
    let (shard, mut edge) = (tiers.next().unwrap(), tiers.next().unwrap());
    // Pods have a network and a disk each, and here they share one.
    let mut script = String::new();
    for number in 0..3 {
        let own = shard.replace("8080", &format!("700{number}")).replace("9100", "0");
        script += &format!("real {} &\n", own.replace("/srv/", &format!("/srv/{number}/")));
        script += &format!("until curl -s 127.0.0.1:700{number}/healthz; do sleep 0.05; done\n");
        let name = format!("pagepass-shard-{number}.pagepass-shard:8080");
        edge = edge.replace(&name, &format!("127.0.0.1:700{number}"));
    }
    perform(&format!(
        "{script}real {edge} &\n{}",
        "curl -fsS --retry 9 --retry-connrefused 127.0.0.1:8080/a.tar | cmp - web/a.tar"
    ));
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
        Some(
            title
                .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "")
                .replace(' ', "-"),
        )
    };
    for (page, text) in pages() {
        for target in text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)) {
            let (name, heading) = target.split_once('#').unwrap_or((target, ""));
            let path = if name.is_empty() { page.clone() } else { page.with_file_name(name) };
            assert!(path.exists(), "{page:?} links to {target}");
            let has_heading = || {
                fs::read_to_string(&path).unwrap().lines().filter_map(anchor).any(|a| a == heading)
            };
            assert!(heading.is_empty() || has_heading(), "{page:?} links to {target}");
        }
    }
}
