//! The command line of `pipe`, with pv's letters.

use std::path::PathBuf;

use pagepass::Method;

use crate::base::progress::Layout;
use crate::base::rate;
use crate::base::units::{Size, Time};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// What to read, in order; `-` or none is stdin
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Also write to this file or FIFO; may be repeated
    #[arg(long, value_name = "PATH")]
    pub tee: Vec<PathBuf>,
    /// Append to the --tee files instead of emptying them
    #[arg(long, requires = "tee")]
    pub append: bool,
    /// At most this many bytes (or lines) a second, such as 50M
    #[arg(short = 'L', long, value_name = "RATE", value_parser = rate::parse)]
    pub rate_limit: Option<u64>,
    /// Expect this many bytes (or lines) [default: the size of the files]
    #[arg(short, long)]
    pub size: Option<Size>,
    /// Stop at that size
    #[arg(short = 'S', long)]
    pub stop_at_size: bool,
    /// Count lines instead of bytes, which takes reading them
    #[arg(short, long)]
    pub line_mode: bool,
    /// Like -l, for lines that end in NUL
    #[arg(short = '0', long)]
    pub null: bool,
    /// Move at most this much at once
    #[arg(short = 'B', long, value_name = "SIZE")]
    pub buffer_size: Option<Size>,
    /// Promise that no input file changes before its reader has it, so that nothing is checked
    #[arg(long)]
    pub immutable: bool,
    /// Read and write instead of splicing
    #[arg(short = 'C', long, conflicts_with = "method")]
    pub no_splice: bool,
    /// Start at this method: reflink, copy-file-range, sendfile, splice, mmap or read-write
    #[arg(long)]
    pub method: Option<Method>,

    /// Show the bar
    #[arg(short, long, help_heading = DISPLAY)]
    progress: bool,
    /// Show the time so far
    #[arg(short, long, help_heading = DISPLAY)]
    pub timer: bool,
    /// Show the time left
    #[arg(short, long, help_heading = DISPLAY)]
    eta: bool,
    /// Show the current rate
    #[arg(short, long, help_heading = DISPLAY)]
    rate: bool,
    /// Show the average rate
    #[arg(short, long, help_heading = DISPLAY)]
    average_rate: bool,
    /// Show the count
    #[arg(short, long, help_heading = DISPLAY)]
    pub bytes: bool,
    /// Print a percentage on each line; with -b the count, and with -t the seconds first
    #[arg(short, long, help_heading = DISPLAY)]
    pub numeric: bool,
    /// Show nothing
    #[arg(short, long, help_heading = DISPLAY)]
    pub quiet: bool,
    /// Show progress even if stderr is no terminal
    #[arg(short, long, help_heading = DISPLAY)]
    pub force: bool,
    /// Show nothing until the first byte has passed
    #[arg(short = 'W', long, help_heading = DISPLAY)]
    pub wait: bool,
    /// Show nothing until this much time has passed
    #[arg(short = 'D', long, value_name = "TIME", help_heading = DISPLAY)]
    pub delay_start: Option<Time>,
    /// The time between updates
    #[arg(short, long, value_name = "TIME", default_value = "1", help_heading = DISPLAY)]
    pub interval: Time,
    /// Start the line with this name
    #[arg(short = 'N', long, help_heading = DISPLAY)]
    name: Option<String>,
    /// Take a row of the terminal, beside other such commands in the pipeline
    #[arg(short, long, help_heading = DISPLAY)]
    cursor: bool,
    /// Assume a terminal of this many columns
    #[arg(short, long, value_name = "N", help_heading = DISPLAY)]
    width: Option<u16>,
    /// At the end, print the totals as JSON on stderr
    #[arg(long, help_heading = DISPLAY)]
    pub json: bool,
}

const DISPLAY: &str = "Display";

impl Args {
    pub fn counts_lines(&self) -> bool {
        self.line_mode || self.null
    }

    /// As in pv, naming any part of the line turns the others off.
    pub fn layout(&self) -> Layout {
        let Self { progress: bar, timer, eta, rate, average_rate: average, bytes: count, .. } =
            *self;
        let parts = match bar || timer || eta || rate || average || count {
            true => Layout { count, timer, rate, average, bar, eta, ..Layout::default() },
            false => Layout::standard(),
        };
        Layout {
            name: self.name.clone(),
            lines: self.counts_lines(),
            width: self.width,
            shares_terminal: self.cursor,
            ..parts
        }
    }
}
