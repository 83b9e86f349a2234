//! Certificates that are ordered and renewed by ACME (RFC 8555), on a thread of their own.

mod account;
mod challenges;
mod order;
mod store;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::EcdsaKeyPair;
use httpdate::fmt_http_date;
use pagepass_tls::{Client, Identity};

use self::account::{Account, Setback};
pub use self::challenges::Challenges;
use self::store::{Progress, Store};
use super::certificates::CertificateSources;
use crate::base::backoff::Backoff;
use crate::base::failure::{Failure, say};
use crate::cmd::serve::options::Challenge;
use crate::net::http::{Agent, Url};

/// The pause after a failure, which then grows fourfold. That stays within Let's Encrypt's five
/// failed validations an hour.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const BACKOFF: Backoff = Backoff::new(FIRST_PAUSE, Duration::from_secs(4 * 3600), 4);
/// The longest `Retry-After` that is obeyed.
const LONGEST_RETRY: Duration = Duration::from_secs(24 * 3600);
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
    pub challenge: Challenge,
    pub state: PathBuf,
}

impl Authority {
    pub fn trust(&self) -> Result<Client, Failure> {
        self.cacert.as_deref().map_or_else(Client::system, Client::trusting).map_err(Failure::new)
    }

    pub fn check_state(&self) -> Result<(), Failure> {
        Store::check(&self.state, &self.directory)
    }
}

struct Renewer {
    authority: Authority,
    agent: Agent,
    key: EcdsaKeyPair,
    store: Store,
    progress: Progress,
    challenges: Challenges,
    sources: CertificateSources,
    /// They share one certificate.
    names: Vec<String>,
}

/// Shelves the stored certificate, if there is one, and keeps it fresh from then on. Names that are
/// sent to the result replace `names`, and end any pause that the authority did not ask for.
pub fn start(
    authority: Authority,
    trust: Client,
    names: Vec<String>,
    challenges: Challenges,
    sources: CertificateSources,
) -> Result<Sender<Vec<String>>, Failure> {
    let store = Store::open(&authority.state, &authority.directory)?;
    let (agent, key) = (Agent::new(Some(trust), SERVER_PATIENCE), store.account_key()?);
    let progress = store.progress();
    let mut renewer =
        Renewer { authority, agent, key, store, progress, challenges, sources, names };
    let (due, (sender, receiver)) = (renewer.restore(), mpsc::channel());
    let thread = std::thread::Builder::new().name("acme".into());
    let spawned = thread.spawn(move || renewer.run(due, &receiver));
    spawned.map(|_| sender).map_err(|error| Failure::cannot("start a thread", error))
}

impl Renewer {
    fn run(mut self, mut due: SystemTime, new_names: &Receiver<Vec<String>>) {
        let (mut pause, mut paused_until) = (BACKOFF, UNIX_EPOCH);
        loop {
            let has_new_contact = self.progress.email != self.authority.email;
            let wanted = if has_new_contact { UNIX_EPOCH } else { due };
            let next = wanted.max(paused_until).max(self.retry_at());
            let wait = next.duration_since(SystemTime::now()).unwrap_or_default();
            match new_names.recv_timeout(wait.min(LONGEST_SLEEP)) {
                Ok(names) if names != self.names || pause.peek() > FIRST_PAUSE => {
                    (self.names, pause, paused_until) = (names, BACKOFF, UNIX_EPOCH);
                    due = self.restore();
                }
                Err(RecvTimeoutError::Disconnected) => return,
                _ if SystemTime::now() < next => {}
                _ => match self.call(&mut due) {
                    Ok(()) => pause.reset(),
                    Err(setback) => {
                        paused_until = SystemTime::now() + self.note(setback, due, pause.take());
                    }
                },
            }
        }
    }

    fn retry_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.progress.retry_at)
    }

    /// Reports a setback and remembers what the authority asked. Returns how long to wait.
    fn note(&mut self, setback: Setback, due: SystemTime, pause: Duration) -> Duration {
        let (now, asked) = (SystemTime::now(), setback.wait.map(|wait| wait.min(LONGEST_RETRY)));
        if let Some(asked) = asked {
            self.progress.retry_at = unix_seconds(now + asked) + 1;
            self.store.save_progress(&self.progress);
        }
        let wait = asked.unwrap_or_default().max(pause);
        let what = match due <= now {
            true => format!("no new certificate for {}", self.names.join(", ")),
            false => "the ACME account still has its old contact".to_owned(),
        };
        say(format_args!("{what}: {}; next try in {}s", setback.why, wait.as_secs()));
        wait
    }

    /// Shelves the stored certificate, even if it lacks a name. Returns when a new one is due.
    fn restore(&mut self) -> SystemTime {
        if self.progress.names != self.names {
            let (email, names) = (self.progress.email.take(), self.names.clone());
            self.progress = Progress { email, names, ..Progress::default() };
        }
        // The clock may have been set back since.
        let now = SystemTime::now();
        self.progress.retry_at = self.progress.retry_at.min(unix_seconds(now + LONGEST_RETRY) + 1);
        if let Ok(wait) = self.retry_at().duration_since(now) {
            say(format_args!(
                "the ACME authority has asked to be left alone for {}s more",
                wait.as_secs()
            ));
        }
        let Some(identity) = self.store.certificate() else { return UNIX_EPOCH };
        let is_complete = self.names.iter().all(|name| identity.names().contains(name));
        let due = if is_complete { renewal_time(&identity) } else { UNIX_EPOCH };
        self.sources.set_ordered(identity);
        due
    }

    /// Renews the certificate if it is `due`, and moves that on. Then updates the contact if it
    /// has changed: second, so that an address that the authority refuses costs no certificate.
    fn call(&mut self, due: &mut SystemTime) -> Result<(), Setback> {
        let Self { authority: Authority { directory, email, .. }, store, progress, .. } = self;
        let mut account = Account::open(&self.agent, directory, &self.key, email.as_deref())?;
        while *due <= SystemTime::now() {
            let (placed, is_resumed) = match progress.order.clone() {
                Some(placed) => (placed, true),
                None => (order::place(&mut account, &self.names)?, false),
            };
            progress.order = Some(placed.clone());
            store.save_progress(progress);
            let outcome =
                order::complete(&mut account, &placed, &self.challenges).and_then(|pem| {
                    let unusable = |why| format!("the authority's certificate is unusable: {why}");
                    let identity =
                        Identity::from_pem(&pem).map_err(|why| Setback::refusal(unusable(why)))?;
                    // A full disk must not cost the site its certificate.
                    store.save_certificate(&pem).unwrap_or_else(say);
                    Ok(identity)
                });
            if outcome.as_ref().err().is_none_or(|setback| setback.is_final) {
                progress.order = None;
                store.save_progress(progress);
            }
            let identity = match outcome {
                // An old order may have expired, which says nothing about a new one.
                Err(setback) if setback.is_final && is_resumed => continue,
                outcome => outcome?,
            };
            // By a clock that is far ahead, each new certificate would be due at once.
            let earliest = SystemTime::now() + third_of_life(&identity);
            *due = renewal_time(&identity).max(if is_resumed { UNIX_EPOCH } else { earliest });
            let (names, until) = (self.names.join(", "), fmt_http_date(identity.validity().end));
            self.sources.set_ordered(identity);
            say(format_args!("got a certificate for {names}, valid until {until}"));
        }
        if progress.email != *email {
            account.set_contact(email.as_deref())?;
            progress.email.clone_from(email);
            store.save_progress(progress);
            let contact = email.as_deref().unwrap_or("nobody");
            say(format_args!("the ACME account's contact is now {contact}"));
        }
        Ok(())
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn renewal_time(identity: &Identity) -> SystemTime {
    identity.validity().end - third_of_life(identity)
}

fn third_of_life(identity: &Identity) -> Duration {
    let valid = identity.validity();
    (valid.end.duration_since(valid.start).unwrap_or_default() / 3).max(Duration::from_secs(1))
}
