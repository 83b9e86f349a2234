//! The transport between two pagepass processes.

mod token;

pub use token::Token;
