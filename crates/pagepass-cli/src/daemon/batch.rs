//! A thread that writes the batches that workers fill, so that no loop waits for a disk.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use crate::base::failure::Failure;

/// The written batches that are kept to be filled again.
const SPARES: usize = 8;

/// Where batches go. It lives on the thread, and counts and reports its own losses.
pub trait Output: Send + 'static {
    fn write(&mut self, batch: &[u8]);

    fn reopen(&mut self) {}
}

enum Message {
    Write(Vec<u8>),
    Reopen,
    Finish(mpsc::Sender<()>),
}

/// A handle to the thread, which ends with the last handle.
#[derive(Clone)]
pub struct BatchWriter {
    messages: mpsc::Sender<Message>,
    waiting: Arc<AtomicU64>,
    spare: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl BatchWriter {
    /// `waiting` counts the memory of unwritten batches. Writers that share a limit share it.
    pub fn start(
        name: &str,
        waiting: Arc<AtomicU64>,
        mut output: impl Output,
    ) -> Result<Self, Failure> {
        let ((messages, inbox), spare) = (mpsc::channel(), Arc::default());
        let writer = Self { messages, waiting: Arc::clone(&waiting), spare: Arc::clone(&spare) };
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            for message in inbox {
                match message {
                    Message::Write(mut batch) => {
                        output.write(&batch);
                        waiting.fetch_sub(batch.capacity() as u64, Relaxed);
                        batch.clear();
                        if let Some(mut spare) = spare.lock().ok().filter(|all| all.len() < SPARES)
                        {
                            spare.push(batch);
                        }
                    }
                    Message::Reopen => output.reopen(),
                    Message::Finish(done) => drop(done),
                }
            }
        });
        thread.map(|_| writer).map_err(|error| Failure::cannot("start a thread", error))
    }

    /// The bytes that wait for the disk. The caller sends no more once they pass its limit.
    pub fn waiting(&self) -> u64 {
        self.waiting.load(Relaxed)
    }

    /// Hands `batch` over, and leaves an empty one in its place.
    pub fn send(&self, batch: &mut Vec<u8>) {
        let spare = self.spare.try_lock().ok().and_then(|mut spare| spare.pop());
        self.waiting.fetch_add(batch.capacity() as u64, Relaxed);
        let _ =
            self.messages.send(Message::Write(std::mem::replace(batch, spare.unwrap_or_default())));
    }

    pub fn reopen(&self) {
        let _ = self.messages.send(Message::Reopen);
    }

    /// Waits until what was sent is written, for `timeout` at most.
    pub fn finish(&self, timeout: Duration) {
        let (done, wait) = mpsc::channel();
        let _ = self.messages.send(Message::Finish(done));
        let _ = wait.recv_timeout(timeout);
    }
}
