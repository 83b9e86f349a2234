//! The `pagepass` command: a folder per subcommand, and beside them what they share.

// The command line, and the subcommands. None of those imports another.
mod bench;
mod cli;
mod collect;
mod copy;
mod doctor;
mod follow;
mod manual;
mod pipe;
mod relay;
mod serve;

// What they share.
mod config;
mod direct;
mod failure;
mod file_system;
mod html;
mod log;
mod machine;
mod metrics;
mod net;
mod progress;
mod rate;
mod reactor;
mod scratch;
mod sys;
mod units;
mod web;
mod wire;
mod write;

use std::process::ExitCode;

use clap::Parser;

use self::cli::{Cli, Command};

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::run(*args),
        Command::Relay(args) => relay::run(*args),
        Command::Copy(args) => copy::run(*args),
        Command::Pipe(args) => pipe::run(*args),
        Command::Follow(args) => follow::run(*args),
        Command::Collect(args) => collect::run(*args),
        Command::Doctor(args) => doctor::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::man_pages(&directory),
    };
    result.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
