//! Log lines for other programs: the outputs that `follow` and `tail` share.
//!
//! [`Renderer`] turns a log's bytes into records and writes them in a format. It remembers nothing
//! of a log between calls, so an offset is all that its caller must store. [`Outlet`] takes the
//! result to a socket or to stdout, and tells what has been delivered.

mod args;
mod format;
mod outlet;
mod records;
mod syslog;

pub use self::args::{OutputArgs, Target};
pub use self::format::{Format, Origin, Renderer};
pub use self::outlet::{Destination, Outlet, dial};

/// The longest line that is passed on in one piece.
pub const MAX_LINE: u64 = 16 << 20;
