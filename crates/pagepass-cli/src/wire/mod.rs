//! The transport between two pagepass processes.
