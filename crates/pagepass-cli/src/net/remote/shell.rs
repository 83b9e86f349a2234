//! The remote shell that starts the far end. No path ever goes on its command line.

use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::Args;
use crate::base::failure::Failure;
use crate::net::wire::{Channel, Error};

/// How long the shell gets to exit by itself, once its pipes are closed.
const GRACE: Duration = Duration::from_secs(2);
/// What shells exit with for a command that cannot be run, or was not found.
const NOT_RUN: [i32; 2] = [126, 127];

pub struct Shell {
    child: Child,
    program: String,
}

impl Shell {
    pub fn start(args: &Args, login: &str) -> Result<(Self, Channel), Failure> {
        let words = shlex::split(args.rsh.as_deref().unwrap_or("ssh")).unwrap_or_default();
        let Some((program, flags)) = words.split_first() else {
            return Err(Failure::usage("-e needs a command, with its quotes closed"));
        };
        let mut command = Command::new(program);
        command.args(flags).arg(login).arg(args.remote_path.as_deref().unwrap_or("pagepass"));
        command.args(["copy", "--far-end"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let cannot = |error| Failure::cannot(format_args!("run {program}"), error);
        let spawned = command.spawn().map_err(cannot);
        let mut child =
            spawned.map_err(|f| f.remedy("install it, or name another shell with -e"))?;
        let pipes = child.stdout.take().zip(child.stdin.take()).expect("both are piped");
        let shell = Self { child, program: program.clone() };
        Ok((shell, Channel::pipes(pipes.0, pipes.1).map_err(cannot)?))
    }

    /// Says why the far end did not answer as it should.
    pub fn explain(mut self, host: &str, error: Error) -> Failure {
        let (code, program) = (self.wait().and_then(|status| status.code()), &self.program);
        let failure = |why: &dyn std::fmt::Display| {
            Failure::new(format_args!("cannot start pagepass on {host}: {why}"))
        };
        match (error, code) {
            (Error::Aborted(reason), _) => Failure::new(format_args!("{host}: {reason}")),
            (_, Some(code)) if NOT_RUN.contains(&code) => failure(&"it is not installed there").remedy(
                "copy this binary into its PATH, run `cargo install pagepass-cli` there, or say \
                 where it is with --remote-path",
            ),
            (error @ Error::NotPagepass(_), _) => {
                failure(&error).remedy("the shell's start-up files there must print nothing")
            }
            (Error::Closed, Some(code)) => failure(&format_args!("{program} exited with {code}"))
                .remedy("if a local file was meant, write it as ./NAME"),
            (error, _) => failure(&error),
        }
    }

    fn wait(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if start.elapsed() < GRACE => std::thread::sleep(Duration::from_millis(1)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // On a dead network, ssh could wait for hours.
        if self.wait().is_none() {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}
