//! Certificates that are ordered and renewed by ACME (RFC 8555), on a thread of their own.

mod account;
mod challenges;
mod order;
mod store;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime};

use aws_lc_rs::signature::EcdsaKeyPair;
use httpdate::fmt_http_date;
use pagepass_tls::{Client, Identity};

use self::account::{Account, Setback};
pub use self::challenges::{Challenges, Kind};
use self::store::Store;
use super::shelf::Shelf;
use crate::failure::{Failure, say};
use crate::web::{Agent, Url};

/// The pause after a failure, which then grows fourfold. That stays within Let's Encrypt's five
/// failed validations an hour.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(4 * 3600);
/// The calendar is looked at this often, since a timer stands still while a machine is suspended.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
const SERVER_PATIENCE: Duration = Duration::from_secs(30);

/// What cannot change while the server runs.
#[derive(Clone, PartialEq)]
pub struct Authority {
    pub directory: Url,
    /// What its HTTPS is trusted by, instead of the system's list.
    pub cacert: Option<PathBuf>,
    pub email: Option<String>,
    pub challenge: Kind,
    pub state: PathBuf,
}

impl Authority {
    pub fn trust(&self) -> Result<Client, Failure> {
        self.cacert.as_deref().map_or_else(Client::system, Client::trusting).map_err(Failure::new)
    }
}

struct Renewer {
    authority: Authority,
    agent: Agent,
    key: EcdsaKeyPair,
    store: Store,
    challenges: Challenges,
    shelf: Shelf,
    /// They share one certificate.
    names: Vec<String>,
}

/// Shelves the stored certificate, if there is one, and keeps it fresh from then on. Names that are
/// sent to the result replace `names`, and end any pause after a failure.
pub fn start(
    authority: Authority,
    trust: Client,
    names: Vec<String>,
    challenges: Challenges,
    shelf: Shelf,
) -> Result<Sender<Vec<String>>, Failure> {
    let store = Store::open(&authority.state, &authority.directory)?;
    let (agent, key) = (Agent::new(Some(trust), SERVER_PATIENCE), store.account_key()?);
    let renewer = Renewer { authority, agent, key, store, challenges, shelf, names };
    let (due, (sender, receiver)) = (renewer.restore(), mpsc::channel());
    let thread = std::thread::Builder::new().name("acme".into());
    let spawned = thread.spawn(move || renewer.run(due, &receiver));
    spawned.map(|_| sender).map_err(|error| Failure::cannot("start a thread", error))
}

impl Renewer {
    fn run(mut self, mut due: SystemTime, new_names: &Receiver<Vec<String>>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let wait = due.duration_since(SystemTime::now()).unwrap_or_default();
            match new_names.recv_timeout(wait.min(LONGEST_SLEEP)) {
                Ok(names) if names != self.names || pause > FIRST_PAUSE => {
                    (self.names, pause) = (names, FIRST_PAUSE);
                    due = self.restore();
                }
                Err(RecvTimeoutError::Disconnected) => return,
                _ if SystemTime::now() < due => {}
                _ => match self.renew() {
                    Ok(next) => (due, pause) = (next, FIRST_PAUSE),
                    Err(Setback { why, wait }) => {
                        let wait = wait.unwrap_or_default().clamp(pause, 6 * LONGEST_PAUSE);
                        let (names, seconds) = (self.names.join(", "), wait.as_secs());
                        say(format_args!(
                            "no new certificate for {names}: {why}; next try in {seconds}s"
                        ));
                        (due, pause) = (SystemTime::now() + wait, (4 * pause).min(LONGEST_PAUSE));
                    }
                },
            }
        }
    }

    /// Shelves the stored certificate, even if it lacks a name. Returns when a new one is due.
    fn restore(&self) -> SystemTime {
        let Some(identity) = self.store.certificate() else { return SystemTime::UNIX_EPOCH };
        let is_complete = self.names.iter().all(|name| identity.names().contains(name));
        let due = if is_complete {
            identity.validity().end - third_of_life(&identity)
        } else {
            SystemTime::UNIX_EPOCH
        };
        self.shelf.set_ordered(identity);
        due
    }

    /// Returns when the next is due.
    fn renew(&self) -> Result<SystemTime, Setback> {
        let Authority { directory, email, .. } = &self.authority;
        let mut account = Account::open(&self.agent, directory, &self.key, email.as_deref())?;
        let pem = order::obtain(&mut account, &self.names, &self.challenges)?;
        let identity = Identity::from_pem(&pem)
            .map_err(|error| format!("the authority's certificate is unusable: {error}"))?;
        // A full disk must not cost the site its certificate.
        self.store.save_certificate(&pem).unwrap_or_else(say);
        let (end, third) = (identity.validity().end, third_of_life(&identity));
        self.shelf.set_ordered(identity);
        let (names, until) = (self.names.join(", "), fmt_http_date(end));
        say(format_args!("got a certificate for {names}, valid until {until}"));
        // By a clock that is far ahead, each new certificate would be due at once.
        Ok((end - third).max(SystemTime::now() + third))
    }
}

fn third_of_life(identity: &Identity) -> Duration {
    let valid = identity.validity();
    (valid.end.duration_since(valid.start).unwrap_or_default() / 3).max(Duration::from_secs(1))
}
