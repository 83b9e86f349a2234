//! Copies through a real sshd on loopback, with throw-away keys.

use std::net::TcpListener;
use std::process::Command;

use pagepass_testkit::{Daemon, assert_same, bytes, free_address, is_root, need};

use crate::scene::{MIB, PAGEPASS, Scene, fails, totals};
use crate::tree::{assert_alike, grow};

fn start_sshd(scene: &Scene) -> Daemon {
    if is_root() {
        std::fs::create_dir_all("/run/sshd").unwrap();
    }
    scene.sh("for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done");
    let home = scene.path("").display().to_string();
    let port = free_address().port();
    scene.write("sshd.conf", format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {home}host\nAuthorizedKeysFile {home}user.pub\n\
         PidFile none\nStrictModes no\nUsePAM no\nPermitRootLogin yes\nSetEnv HOME={home}\n"
    ));
    scene.write(
        "ssh conf",
        format!(
            "Host far\nHostName 127.0.0.1\nPort {port}\nIdentityFile {home}user\nBatchMode yes\n\
         UserKnownHostsFile /dev/null\nStrictHostKeyChecking no\nLogLevel error\n"
        ),
    );
    let program = scene.sh("command -v sshd");
    let sshd = Daemon::start(
        scene.program(program.trim()).args(["-De", "-f"]).arg(scene.path("sshd.conf")),
    );
    sshd.line("listening");
    sshd
}

fn over_ssh(scene: &Scene, flags: &str) -> Command {
    let mut command = scene.command(&format!("--remote-path {PAGEPASS} {flags}"));
    command.args(["-e", "ssh -F 'ssh conf'"]);
    command
}

#[test]
fn trees_go_there_and_back_and_paths_stay_text() {
    need!("sshd", "ssh");
    let scene = Scene::new();
    let _sshd = start_sshd(&scene);
    grow(&scene.path("src"), 40, 60);
    scene.write("src/large", bytes(1, 9 * MIB));
    for (flags, protection) in [("", "TLS"), ("--plain", "plain"), ("--ssh-only", "ssh")] {
        let there = scene.path(&format!("it's \"{protection}\" $(exit 1); *"));
        let far = format!("far:{}", there.display());
        let sent = totals(over_ssh(&scene, &format!("-a {flags} src")).arg(&far));
        assert_eq!(sent["network"]["protection"], protection);
        assert_alike(&there, &scene.path("src"));
        totals(over_ssh(&scene, &format!("-a {flags}")).args([&far, protection]));
        assert_alike(&scene.path(protection), &scene.path("src"));
    }
}

#[test]
fn a_far_end_without_pagepass_says_how_to_install_it() {
    need!("sshd", "ssh");
    let scene = Scene::new();
    let _sshd = start_sshd(&scene);
    scene.write("f", "x");
    fails(
        &mut over_ssh(&scene, "--remote-path no-such-program f far:"),
        1,
        "cargo install pagepass-cli",
    );
    fails(&mut over_ssh(&scene, "f no-such-user@far:"), 1, "ssh exited with 255");
}

#[test]
fn a_port_that_is_taken_falls_back_to_ssh() {
    need!("sshd", "ssh");
    let (scene, data) = (Scene::new(), bytes(2, 3 * MIB));
    let _sshd = start_sshd(&scene);
    scene.write("f", &data);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!(
        "--port {} f far:{}",
        taken.local_addr().unwrap().port(),
        scene.path("g").display()
    );
    fails(&mut over_ssh(&scene, &flags), 0, "the data goes through ssh");
    assert_same(&scene.read("g"), &data);
}
