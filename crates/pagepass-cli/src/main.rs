//! The `pagepass` command: a folder per subcommand, and beside them what they share.

// The subcommands. None imports another.
mod collect;
mod copy;
mod follow;
mod pipe;
mod relay;
mod serve;

// What they share.
mod config;
mod failure;
mod log;
mod metrics;
mod net;
mod progress;
mod rate;
mod reactor;
mod sys;
mod units;
mod web;
mod wire;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Moves bytes between files, sockets and pipes without copying them through user space.
#[derive(Parser)]
#[command(name = "pagepass", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a directory over HTTP
    Serve(Box<serve::Args>),
    /// Relay, balance and mirror TCP connections
    Relay(Box<relay::Args>),
    /// Copy files and trees, never leaving half a file
    Copy(Box<copy::Args>),
    /// Pass files or stdin to stdout, with progress, a rate limit and tees
    Pipe(Box<pipe::Args>),
    /// Ship growing files as they are written
    Follow(Box<follow::Args>),
    /// Receive the files that `follow` ships
    Collect(Box<collect::Args>),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::run(*args),
        Command::Relay(args) => relay::run(*args),
        Command::Copy(args) => copy::run(*args),
        Command::Pipe(args) => pipe::run(*args),
        Command::Follow(args) => follow::run(*args),
        Command::Collect(args) => collect::run(*args),
    };
    result.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
