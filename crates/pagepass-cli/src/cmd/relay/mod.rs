//! `pagepass relay`: a layer 4 proxy.
//!
//! The main thread turns `options` into a `plan` and hands it to each `worker` (`control`). On a
//! worker, a `connection` passes through `greeting`, a dial of its upstream, and `tunnel`.

mod capture;
mod client;
mod connection;
mod context;
mod control;
mod counters;
mod ending;
mod greeting;
mod listeners;
mod mirror;
mod opening;
mod options;
mod plan;
mod report;
mod tunnel;
mod validate;
mod values;
mod worker;

use std::ops::{Index, IndexMut};

use crate::base::failure::{Failure, say};
use crate::daemon::lifecycle::Lifecycle;
use control::Control;
pub use options::Args;

pub fn run(args: Args) -> Result<(), Failure> {
    let read = || {
        let options = args.options()?;
        validate::validate(&options, args.config.is_some()).map(|()| options)
    };
    let options = read()?;
    if args.check {
        control::check(&options)?;
        for route in control::routes(&options, &plan::Plan::default(), 0) {
            let backends: Vec<_> = route.backends().map(|backend| &*backend.label).collect();
            let to = if backends.is_empty() {
                "the original destination".into()
            } else {
                backends.join(", ")
            };
            say(format_args!("route {} goes to {to}", route.name));
        }
        say("the settings are valid");
        return Ok(());
    }
    let mut lifecycle = Lifecycle::begin()?;
    let control = Control::start(options, &mut lifecycle)?;
    lifecycle.run(control, read);
    Ok(())
}

/// One of a connection's two peers. It indexes pairs, and is its socket's lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum End {
    Client,
    Backend,
}

impl End {
    const BOTH: [Self; 2] = [Self::Client, Self::Backend];

    fn other(self) -> Self {
        self.first_of(Self::Client, Self::Backend).1
    }

    fn name(self) -> &'static str {
        ["client", "backend"][self]
    }

    /// The pair with this end's part first.
    fn first_of<T>(self, client: T, backend: T) -> (T, T) {
        match self {
            Self::Client => (client, backend),
            Self::Backend => (backend, client),
        }
    }
}

impl<T> Index<End> for [T; 2] {
    type Output = T;

    fn index(&self, end: End) -> &T {
        &self[end as usize]
    }
}

impl<T> IndexMut<End> for [T; 2] {
    fn index_mut(&mut self, end: End) -> &mut T {
        &mut self[end as usize]
    }
}
