use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::eventually;

/// A background process whose stderr is collected. Dropping it kills the process.
pub struct Daemon {
    child: Child,
    lines: Arc<Mutex<Vec<String>>>,
    reader: JoinHandle<()>,
}

impl Daemon {
    /// Starts `command`.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let spawned = command.stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let stderr = BufReader::new(child.stderr.take().expect("stderr is piped"));
        let lines = Arc::new(Mutex::new(Vec::new()));
        let collected = Arc::clone(&lines);
        let reader = std::thread::spawn(move || {
            for line in stderr.split(b'\n').map_while(Result::ok) {
                collected.lock().unwrap().push(String::from_utf8_lossy(&line).into_owned());
            }
        });
        Self { child, lines, reader }
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Everything written to stderr so far.
    pub fn lines(&self) -> Vec<String> {
        self.lines.lock().unwrap().clone()
    }

    /// Waits for the first line of stderr that contains `text`.
    #[track_caller]
    pub fn line(&self, text: &str) -> String {
        self.nth_line(0, text)
    }

    /// Waits for the `n`th line of stderr, from 0, that contains `text`.
    #[track_caller]
    pub fn nth_line(&self, n: usize, text: &str) -> String {
        let find = || self.lines().into_iter().filter(|line| line.contains(text)).nth(n);
        eventually(&format!("stderr says {text:?}"), || {
            find().is_some() || self.reader.is_finished()
        });
        find().unwrap_or_else(|| panic!("the process ended without saying {text:?}"))
    }

    /// Waits for a line that contains `text`, and returns the first socket address in it.
    #[track_caller]
    pub fn address(&self, text: &str) -> SocketAddr {
        let line = self.line(text);
        let found = line.split([' ', '/', ',']).find_map(|word| word.parse().ok());
        found.unwrap_or_else(|| panic!("no address in {line:?}"))
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the process exists");
    }

    /// Stops the process until `CONT`. Its threads may run on for a moment after the signal.
    #[track_caller]
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        eventually("the process stops", || self.of_threads("stat").all(|it| it.contains(") T ")));
    }

    /// Whether the process has not exited yet.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the process to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process exits", || !self.is_running());
        self.child.wait().unwrap()
    }

    /// The CPU time of the process's live threads, to tell waiting from spinning.
    pub fn cpu_time(&self) -> Duration {
        let nanos = |stat: String| stat.split(' ').next()?.parse::<u64>().ok();
        Duration::from_nanos(self.of_threads("schedstat").filter_map(nanos).sum())
    }

    /// Waits a little while any thread is running or would be. One that was preempted just after a
    /// send has not counted it yet, though the test has the bytes.
    pub fn settle(&self) {
        let end = Instant::now() + Duration::from_millis(500);
        while self.of_threads("stat").any(|stat| stat.contains(") R ")) && Instant::now() < end {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// This file of each live thread's folder in `/proc`.
    fn of_threads(&self, name: &str) -> impl Iterator<Item = String> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        tasks.filter_map(move |task| std::fs::read_to_string(task.ok()?.path().join(name)).ok())
    }

    /// What the process's open descriptors point at, such as `pipe:[123]` or a path.
    pub fn descriptors(&self) -> Vec<String> {
        let entries = std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let targets = entries.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        targets.map(|target| target.to_string_lossy().into_owned()).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("stderr of process {}:\n{}", self.pid(), self.lines().join("\n"));
        }
    }
}
