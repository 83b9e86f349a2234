use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGXFSZ};

use crate::base::failure::Failure;

/// What the operator asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// SIGTERM, SIGINT or SIGQUIT.
    Stop,
    /// SIGHUP.
    Reload,
    /// SIGUSR1.
    ReopenLogs,
}

/// The signals that servers act on. Catch them before saying that the server is ready.
pub struct Signals(signal_hook::iterator::Signals);

impl Signals {
    /// SIGXFSZ is caught too, so that a file size limit is a failed write and not the end.
    pub fn catch() -> Result<Self, Failure> {
        let caught = signal_hook::iterator::Signals::new([
            SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGXFSZ,
        ]);
        caught.map(Self).map_err(|error| Failure::cannot("catch signals", error))
    }

    /// Blocks until a signal arrives.
    pub fn wait(&mut self) -> Signal {
        self.0.forever().find_map(meaning).unwrap_or(Signal::Stop)
    }

    /// Whether a [`Signal::Stop`] has arrived. Other signals are dropped.
    pub fn stop_requested(&mut self) -> bool {
        self.0.pending().any(|number| meaning(number) == Some(Signal::Stop))
    }
}

fn meaning(number: i32) -> Option<Signal> {
    match number {
        SIGHUP => Some(Signal::Reload),
        SIGUSR1 => Some(Signal::ReopenLogs),
        SIGXFSZ => None,
        _ => Some(Signal::Stop),
    }
}
