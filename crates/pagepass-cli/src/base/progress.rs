//! The progress line on stderr.
//!
//! Those who move bytes only add to counters. A thread of its own reads them and draws.

use std::fmt;
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Mutex;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use indicatif::{
    FormattedDuration, HumanBytes, HumanCount, ProgressBar, ProgressDrawTarget, ProgressState,
};
use indicatif::{ProgressStyle, TermLike};

/// Runs `work`, and meanwhile calls `tick` on another thread once every `interval`.
pub fn while_ticking<T>(
    interval: Duration,
    mut tick: impl FnMut() + Send,
    work: impl FnOnce() -> T,
) -> T {
    std::thread::scope(|scope| {
        let (_running, ended) = channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        });
        work()
    })
}

/// What the line shows, in this order.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub name: Option<String>,
    pub count: bool,
    pub timer: bool,
    pub rate: bool,
    pub average: bool,
    /// With a percentage. Like `eta`, it appears once the total is known.
    pub bar: bool,
    pub eta: bool,
    /// The unit is lines, not bytes.
    pub lines: bool,
    /// Instead of the terminal's.
    pub width: Option<u16>,
    /// Other processes draw on this terminal too, so each takes a row of its own.
    pub shares_terminal: bool,
}

impl Layout {
    /// Count, timer, rate, bar and time left.
    pub fn standard() -> Self {
        Self { count: true, timer: true, rate: true, bar: true, eta: true, ..Self::default() }
    }

    fn style(&self, has_total: bool, speed: &ProgressBar) -> ProgressStyle {
        let parts = [
            (self.name.is_some(), "{prefix}:"),
            (self.count, "{count}"),
            (self.timer, "{elapsed_precise}"),
            (self.rate, "[{rate}/s]"),
            (self.average, "[average {average}/s]"),
            (self.bar && has_total, "[{wide_bar}] {percent:>3}%"),
            (self.eta && has_total, "ETA {left}"),
            (true, "{msg}"),
        ];
        let shown: Vec<_> = parts.iter().filter(|(on, _)| *on).map(|(_, part)| *part).collect();
        let lines = self.lines;
        let amount = |value: fn(&ProgressState, &ProgressBar) -> f64| {
            let speed = speed.clone();
            move |state: &ProgressState, out: &mut dyn fmt::Write| {
                let _ = match value(state, &speed) as u64 {
                    count if lines => write!(out, "{} lines", HumanCount(count)),
                    bytes => write!(out, "{}", HumanBytes(bytes)),
                };
            }
        };
        let left = FormattedDuration(speed.eta()).to_string();
        let template = ProgressStyle::with_template(&shown.join(" "));
        (template.expect("the parts above are valid").progress_chars("=> "))
            .with_key("count", amount(|state, _| state.pos() as f64))
            .with_key("rate", amount(|_, speed| speed.per_sec()))
            .with_key("average", amount(|_, s| s.position() as f64 / s.elapsed().as_secs_f64()))
            .with_key("left", move |_: &ProgressState, out: &mut dyn fmt::Write| {
                let _ = out.write_str(&left);
            })
    }
}

/// A line that is redrawn in place. It appears with the first [`show`](Self::show).
pub struct Bar {
    bar: ProgressBar,
    /// Never drawn. It follows only what really moves, and gives the rates and the time left.
    speed: ProgressBar,
    layout: Layout,
    row: Mutex<Option<Row>>,
}

impl Bar {
    /// Whether stderr should get a bar at all is the caller's decision.
    pub fn new(layout: Layout) -> Self {
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden());
        let name = layout.name.as_deref().unwrap_or_default().replace(char::is_control, "?");
        let row = Mutex::new(layout.shares_terminal.then(Row::claim).flatten());
        Self { bar: bar.with_prefix(name), speed: ProgressBar::hidden(), layout, row }
    }

    pub fn show(&self, position: u64, total: Option<u64>, note: &str) {
        self.show_moved(position, position, total, note);
    }

    /// For work of which only `moved` took time, since the rest was skipped or done earlier.
    pub fn show_moved(&self, position: u64, moved: u64, total: Option<u64>, note: &str) {
        self.speed.update(|state| {
            state.set_pos(moved);
            state.set_len(moved.saturating_add(total.unwrap_or(0).saturating_sub(position)));
        });
        self.bar.set_style(self.layout.style(total.is_some(), &self.speed));
        self.bar.update(|state| {
            state.set_pos(position);
            state.set_len(total.unwrap_or(u64::MAX).max(position));
        });
        let row = self.row.lock().unwrap().as_mut().map_or(0, Row::survey);
        if self.bar.is_hidden() {
            let stderr = Stderr { width: self.layout.width, row, pending: Mutex::default() };
            self.bar.set_draw_target(ProgressDrawTarget::term_like(Box::new(stderr)));
        }
        self.bar.set_message(note.to_owned());
    }

    /// Takes the line away while `print` writes.
    pub fn suspend(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }

    /// Leaves the line as it stands, if it ever appeared.
    pub fn finish(&self) {
        if !self.bar.is_hidden() {
            self.speed.abandon();
            self.bar.abandon();
            let rows = self.row.lock().unwrap().take().map_or(1, Row::release);
            let _ = io::stderr().write_all("\n".repeat(rows).as_bytes());
        }
    }

    pub fn is_shown(&self) -> bool {
        !self.bar.is_hidden()
    }
}

/// A claim on one row of a terminal: an abstract socket name, which ends with the process.
struct Row {
    index: usize,
    claim: UnixDatagram,
    /// The most rows that were seen in use.
    height: usize,
}

impl Row {
    const MOST: usize = 16;

    fn claim() -> Option<Self> {
        (0..Self::MOST).find_map(|index| {
            let claim = UnixDatagram::bind_addr(&Self::name(index)?).ok()?;
            Some(Self { index, claim, height: index + 1 })
        })
    }

    fn name(index: usize) -> Option<SocketAddr> {
        let stat = rustix::fs::fstat(io::stderr()).ok()?;
        SocketAddr::from_abstract_name(format!(
            "pagepass-row-{}-{}-{index}",
            stat.st_dev, stat.st_ino
        ))
        .ok()
    }

    fn lowest_in_use() -> Option<usize> {
        let probe = UnixDatagram::unbound().ok()?;
        (0..Self::MOST)
            .rfind(|&index| Self::name(index).is_some_and(|name| probe.connect_addr(&name).is_ok()))
    }

    /// Notes how many rows there are, and returns this one's index.
    fn survey(&mut self) -> usize {
        self.height = self.height.max(Self::lowest_in_use().map_or(0, |index| index + 1));
        self.index
    }

    /// Returns how far to move the cursor down: past all the rows, if this was the last.
    fn release(self) -> usize {
        drop(self.claim);
        if Self::lowest_in_use().is_none() { self.height } else { 0 }
    }
}

/// Unlike indicatif's own target, this also draws to a file or pipe, which `pipe --force` asks for.
#[derive(Debug)]
struct Stderr {
    width: Option<u16>,
    /// How far below the cursor to draw.
    row: usize,
    pending: Mutex<String>,
}

impl Stderr {
    fn move_cursor(&self, count: usize, direction: char) -> io::Result<()> {
        if count == 0 { Ok(()) } else { self.write_str(&format!("\x1b[{count}{direction}")) }
    }
}

impl TermLike for Stderr {
    fn width(&self) -> u16 {
        let columns = || Some(rustix::termios::tcgetwinsize(io::stderr()).ok()?.ws_col);
        self.width.or_else(columns).filter(|&width| width > 0).unwrap_or(80)
    }

    fn move_cursor_up(&self, count: usize) -> io::Result<()> {
        self.move_cursor(count, 'A')
    }

    fn move_cursor_down(&self, count: usize) -> io::Result<()> {
        self.move_cursor(count, 'B')
    }

    fn move_cursor_right(&self, count: usize) -> io::Result<()> {
        self.move_cursor(count, 'C')
    }

    fn move_cursor_left(&self, count: usize) -> io::Result<()> {
        self.move_cursor(count, 'D')
    }

    fn write_line(&self, line: &str) -> io::Result<()> {
        self.write_str(&format!("{line}\n"))
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.pending.lock().unwrap().push_str(text);
        Ok(())
    }

    fn clear_line(&self) -> io::Result<()> {
        self.write_str("\r\x1b[2K")
    }

    fn flush(&self) -> io::Result<()> {
        let mut text = std::mem::take(&mut *self.pending.lock().unwrap());
        text.insert(0, '\r');
        if self.row > 0 {
            // One write, so that another process cannot find the cursor elsewhere.
            text = format!("{}{text}\x1b[{}A\r", "\n".repeat(self.row), self.row);
        }
        io::stderr().write_all(text.as_bytes())
    }
}
