//! The socket options and queries that rustix lacks.

pub use pagepass::{set_option, unacknowledged};
