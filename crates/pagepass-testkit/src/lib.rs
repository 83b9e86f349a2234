//! What the tests of every crate share: seeded data, visible skips, and processes that are cleaned up.

mod daemon;
pub mod http2;

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use daemon::Daemon;
pub use rustix::process::Signal;

/// How long a test waits for something that should happen at once. It bounds a hang; it is never
/// a speed target, so it is long enough for a busy or emulated machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Ends the test, saying why. Only for what the machine lacks, such as a kernel feature.
#[macro_export]
macro_rules! skip {
    ($($reason:tt)*) => {{
        $crate::report_skip(&format!($($reason)*));
        return;
    }};
}

/// Skips the test unless all these programs are on `PATH`. Under `scripts/test`, which installs
/// them, a missing one fails the test instead.
#[macro_export]
macro_rules! need {
    ($($program:expr),+) => {$(
        if !$crate::installed($program) {
            assert!(std::env::var_os("PAGEPASS_TEST_TOOLS").is_none(), "{} is missing", $program);
            $crate::skip!("{} is not installed (scripts/test installs it)", $program);
        }
    )+};
}

#[doc(hidden)]
pub fn report_skip(reason: &str) {
    let thread = std::thread::current();
    // Not `eprintln!`: the harness would swallow it for a test that passes.
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("test"));
}

/// Whether `program` is on `PATH`.
pub fn installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

/// Whether the tests run as root, which mounts and network namespaces need.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A loopback address for a program that cannot pick a port and name it. No other test gets it, and
/// it is below the ports that the kernel hands out, so nothing takes it meanwhile.
pub fn free_address() -> SocketAddr {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    let next = || SocketAddr::from(([127, 0, 0, 1], NEXT.fetch_add(1, Relaxed)));
    // Not by listening: a child that another thread is starting would hold the socket for a moment.
    std::iter::repeat_with(next).find(|address| TcpStream::connect(address).is_err()).unwrap()
}

/// `len` bytes that depend only on `seed`.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Dates a file's last write an hour back, so that it counts as at rest and its pages are lent.
pub fn age(path: &std::path::Path) {
    age_file(&std::fs::File::open(path).unwrap());
}

pub fn age_file(file: &std::fs::File) {
    file.set_modified(std::time::SystemTime::now() - Duration::from_secs(3600)).unwrap();
}

/// Like `assert_eq!`, but names the first difference instead of printing megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let at = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("got {} bytes, expected {}; they differ from {at}", actual.len(), expected.len());
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let (out, err) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?}: {}\n{out}\n{err}", output.status);
    output
}

/// Property tests draw the same `cases` inputs on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x7061_6765),
        failure_persistence: None,
        ..Default::default()
    }
}
