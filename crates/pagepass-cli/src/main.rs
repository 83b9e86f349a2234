//! The `pagepass` command, in layers. Each uses only those below it: see docs/architecture.md.

mod cli;
mod manual;

mod cmd;

mod daemon;

mod net;

mod fs;

mod base;

mod sys;

use std::process::ExitCode;

use self::base::failure::Failure;
use self::cli::{Cli, Command};
use self::cmd::{bench, collect, copy, doctor, follow, pipe, relay, serve, sign, sync};

fn main() -> ExitCode {
    let command = Cli::read().command;
    if matches!(
        command,
        Command::Copy(_)
            | Command::Sync(_)
            | Command::Pipe(_)
            | Command::Doctor(_)
            | Command::Bench(_)
    ) {
        stop_on_signals_as_init();
    }
    let result = match command {
        Command::Serve(args) => serve::run(*args),
        Command::Sign(args) => sign::run(args),
        Command::Relay(args) => relay::run(*args),
        Command::Copy(args) => copy::run(*args),
        Command::Sync(args) => sync::run(*args),
        Command::Pipe(args) => pipe::run(*args),
        Command::Follow(args) => follow::run(*args),
        Command::Collect(args) => collect::run(*args),
        Command::Doctor(args) => doctor::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::man_pages(&directory),
    };
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

/// The kernel spares PID 1, which a container's command is, every signal that it does not catch.
fn stop_on_signals_as_init() {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
    if std::process::id() == 1 {
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            let always = std::sync::Arc::new(true.into());
            signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, always)
                .expect("these signals can be caught");
        }
    }
}
