//! What the threads of one end share: the control connection's writer, and the way to end it all.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::frames::{self, MAX_FIELDS, head};
use crate::base::progress::while_ticking;
use crate::fs::transfer::report::{Console, Event, Report, Voice};
use crate::fs::transfer::target::another_copy_waits;
use crate::net::wire::{Closer, Decoder, Error, Frame, MAX_PAYLOAD, Reader, Writer};

/// The longest time between two heartbeats.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this much silence, an end lets another copy have its locks. That waits for 10 s.
const GIVE_WAY_AFTER: Duration = Duration::from_secs(4);

pub struct Session {
    pub control: Mutex<Writer>,
    closers: Mutex<Vec<Closer>>,
    is_broken: AtomicBool,
    /// The frames that have come on the control connection.
    pub heard: AtomicU64,
    /// A pipe or device is among the sources, so a second try would miss what the first has read.
    pub reads_stream: AtomicBool,
    /// The first failure. The later ones only follow from it.
    failure: Mutex<Option<Error>>,
    /// At the near end, the user, and what to call the far end.
    user: Option<(Arc<Console>, String)>,
}

impl Session {
    pub fn new(control: Writer, closer: Closer, user: Option<(Arc<Console>, String)>) -> Arc<Self> {
        let (control, closers) = (Mutex::new(control), Mutex::new(vec![closer]));
        Arc::new(Self {
            control,
            closers,
            is_broken: false.into(),
            heard: 0.into(),
            reads_stream: false.into(),
            failure: Mutex::default(),
            user,
        })
    }

    /// Makes a stream end with the rest.
    pub fn adopt(&self, closer: Closer) {
        self.closers.lock().unwrap().push(closer);
    }

    /// Runs `work`, and meanwhile shows the other end that this one is alive, however long it
    /// hashes or syncs. So silence means a dead connection, which the reader's timeout then ends.
    pub fn with_heartbeat<T>(&self, stall_timeout: Duration, work: impl FnOnce() -> T) -> T {
        // A failure is left to the reader: the other end may just have finished.
        let beat = || drop(self.send(frames::HEARTBEAT, [], &[]).and_then(|()| self.flush()));
        // On a thread of its own, since a dead connection can hold up the heartbeat.
        let mut last = (0, Instant::now());
        let give_way = || match self.heard.load(SeqCst) {
            heard if heard != last.0 => last = (heard, Instant::now()),
            _ if last.1.elapsed() >= GIVE_WAY_AFTER && another_copy_waits() => {
                let why = "it is silent, and another copy waits for these files";
                self.check::<()>(Err(Error::Io(std::io::Error::other(why))));
            }
            _ => {}
        };
        let watched = || while_ticking(HEARTBEAT / 4, give_way, work);
        while_ticking(HEARTBEAT.min(stall_timeout / 4), beat, watched)
    }

    /// Queues a frame on the control connection.
    pub fn send<const N: usize>(
        &self,
        kind: u8,
        numbers: [u64; N],
        payload: &[u8],
    ) -> Result<(), Error> {
        self.control.lock().unwrap().send(kind, head(numbers).as_flattened(), payload)
    }

    pub fn flush(&self) -> Result<(), Error> {
        self.control.lock().unwrap().flush()
    }

    /// Sends a frame at once, with this end's totals.
    pub fn send_totals(&self, kind: u8, report: &Report) -> Result<(), Error> {
        self.send(kind, [], Value::from(report.summary()).to_string().as_bytes())?;
        self.flush()
    }

    /// If `result` is a failure, ends every connection, which wakes every thread that waits on one.
    pub fn check<T>(&self, result: Result<T, Error>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.failure.lock().unwrap().get_or_insert(error);
        self.is_broken.store(true, SeqCst);
        self.closers.lock().unwrap().iter().for_each(Closer::close);
        None
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken.load(SeqCst)
    }

    /// `value`, unless anything has failed.
    pub fn outcome<T>(&self, value: Option<T>) -> Result<T, Error> {
        self.failure.lock().unwrap().take().map_or(value.ok_or(Error::Closed), Err)
    }

    /// Passes on what the far end has to say to the user. Any other frame is out of place.
    pub fn relay(&self, frame: &Frame, reader: &mut Reader) -> Result<(), Error> {
        if frame.kind == frames::HEARTBEAT {
            return Ok(());
        }
        let (console, host) = self.user.as_ref().ok_or(Error::Malformed)?;
        if frame.kind == frames::TOTAL {
            console.set_total(Decoder::new(&frame.head).u64()?);
            return Ok(());
        }
        console.tell(match frames::get_event(frame.kind, reader.payload(MAX_FIELDS)?)? {
            Event::Message(message) => Event::Message(format!("{host}: {message}")),
            event => event,
        });
        Ok(())
    }
}

/// The far end speaks to the user through the near one.
impl Voice for Session {
    fn tell(&self, event: Event) {
        let (kind, payload) = frames::put_event(&event);
        let sent = self.send(kind, [], &payload);
        self.check(sent.and_then(|()| if kind == frames::MESSAGE { self.flush() } else { Ok(()) }));
    }
}

/// The other end's totals.
pub fn totals(reader: &mut Reader) -> Result<Value, Error> {
    serde_json::from_slice(reader.payload(MAX_FIELDS)?).map_err(|_| Error::Malformed)
}

/// The next frame, which must be of this kind.
pub fn expect(reader: &mut Reader, kind: u8) -> Result<&[u8], Error> {
    // The setup of a sync may list many files.
    let limit = if kind == frames::SETUP { MAX_PAYLOAD } else { MAX_FIELDS };
    if reader.frame()?.kind == kind { reader.payload(limit) } else { Err(Error::Malformed) }
}

/// Runs `work` on a thread with room for the deepest tree. Its failure breaks the session.
pub fn spawn<'scope>(
    scope: &'scope std::thread::Scope<'scope, '_>,
    session: &'scope Session,
    work: impl FnOnce() -> Result<(), Error> + Send + 'scope,
) {
    let spawned = crate::fs::transfer::walk::thread().spawn_scoped(scope, || session.check(work()));
    session.check(spawned.map_err(Error::Io));
}
