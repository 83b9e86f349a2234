//! The socket options and queries that rustix lacks.

pub use pagepass::internal::{set_option, unacknowledged};
