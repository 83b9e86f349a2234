//! Completions and man pages, in the programs that read them.

use std::process::Command;

use pagepass_testkit::{need, run};

use crate::{COMMANDS, PAGEPASS};

fn output(shell: &str, script: &str) -> String {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(shell);
    command.args(["-c", script]).env("P", PAGEPASS).env("HOME", home.path()).current_dir(&home);
    String::from_utf8(run(&mut command).stdout).unwrap()
}

#[test]
fn the_shells_complete_a_flag() {
    need!("bash", "fish", "zsh");
    let bash = "source <($P completions bash); COMP_WORDS=(pagepass doctor --band); COMP_CWORD=2
        _pagepass pagepass --band doctor; echo $COMPREPLY";
    assert_eq!(output("bash", bash), "--bandwidth\n");
    let fish = "$P completions FISH | source; complete -C 'pagepass doctor --band'";
    assert!(output("fish", fish).starts_with("--bandwidth\t"));
    let zsh =
        "autoload compinit; compinit -u; source <($P completions zsh); echo $_comps[pagepass]";
    assert_eq!(output("zsh", zsh), "_pagepass\n");
}

#[test]
fn each_command_has_a_man_page_with_its_examples() {
    need!("man");
    for command in COMMANDS {
        let page = output("sh", &format!("$P man man/man1; man -M man pagepass-{command}"));
        let (_, examples) = page.split_once("EXAMPLES").unwrap();
        assert!(examples.contains(&format!("pagepass {command} ")), "{page}");
    }
}
