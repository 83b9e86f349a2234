//! Gives the methods of a comparison their turns, and shows how far the run has come.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use super::meter::{Meter, Sample};
use super::report::{Figures, Job, Row};
use crate::base::failure::{Failure, reason};
use crate::base::progress::{Bar, Layout};
use crate::base::units::Size;

const TURNS: u32 = 6;
/// Enough for thousands of calls, slowed as they are.
const COUNTING: Duration = Duration::from_millis(60);

pub struct Track {
    rows: Vec<Row>,
    expected: usize,
    /// The time for each row.
    share: Duration,
    bar: Option<Bar>,
}

impl Track {
    pub fn new(expected: usize, share: Duration, is_quiet: bool) -> Self {
        let layout = Layout { timer: true, bar: true, ..Layout::default() };
        let bar = (io::stderr().is_terminal() && !is_quiet).then(|| Bar::new(layout));
        Self { rows: Vec::new(), expected, share, bar }
    }

    pub fn show(&self, note: &str) {
        self.show_part(0, note);
    }

    /// `turns` of the rows under way have been taken.
    fn show_part(&self, turns: usize, note: &str) {
        let [done, all] = [self.rows.len(), self.expected].map(|rows| rows * TURNS as usize);
        self.bar.iter().for_each(|bar| bar.show((done + turns) as u64, Some(all as u64), note));
    }

    /// `turn` runs the method of that index for about the time given. An error of the kind
    /// `Unsupported` takes the method out of the race.
    pub fn race(
        &mut self,
        (job, size): (Job, u64),
        methods: &[&'static str],
        mut turn: impl FnMut(usize, Meter, Duration) -> io::Result<Sample>,
    ) -> Result<(), Failure> {
        let failed = |index: usize, error| {
            let (title, size, method) = (job.title().to_lowercase(), Size(size), methods[index]);
            Failure::new(format_args!("{title}, {size} by {method}: {}", reason(&error)))
        };
        // This also warms up whatever the method uses.
        let mut runners = Vec::new();
        for index in 0..methods.len() {
            runners.push(match turn(index, Meter::Syscalls, COUNTING.min(self.share)) {
                Ok(counted) => Ok((counted, Vec::new())),
                Err(error) if error.kind() == io::ErrorKind::Unsupported => Err(reason(&error)),
                Err(error) => return Err(failed(index, error)),
            });
        }
        let (start, allowed) = (Instant::now(), self.share * methods.len() as u32 * 3 / 2);
        for round in 0..TURNS as usize {
            for place in 0..methods.len() {
                let index = (place + round) % methods.len();
                let Ok((_, timed)) = &mut runners[index] else { continue };
                let note = format!("{}, {}: {:15}", job.title(), Size(size), methods[index]);
                self.show_part(round * methods.len() + place, &note);
                timed.push(
                    turn(index, Meter::Time, self.share / TURNS).map_err(|e| failed(index, e))?,
                );
            }
            // A whole file on a slow disk can take many times its turn.
            if start.elapsed() > allowed {
                break;
            }
        }
        for (index, (&method, runner)) in methods.iter().zip(runners).enumerate() {
            let figures = match runner {
                Ok((counted, timed)) => {
                    let mut timed = timed.into_iter().reduce(Sample::plus).unwrap_or_default();
                    timed.check_clock().map_err(|error| failed(index, error))?;
                    Ok(Figures::new(timed, &counted))
                }
                Err(why) => Err(why),
            };
            let unsupported = figures.as_ref().err().cloned();
            self.rows.push(Row { job, size, method, figures: figures.ok(), unsupported });
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<Row> {
        self.show("done");
        std::mem::take(&mut self.rows)
    }
}

impl Drop for Track {
    fn drop(&mut self) {
        self.bar.iter().for_each(Bar::finish);
    }
}

pub fn unsupported(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, why.to_string())
}

pub fn wrong_bytes() -> io::Error {
    io::Error::other("WRONG BYTES arrived (check the memory, the disk and the network)")
}
