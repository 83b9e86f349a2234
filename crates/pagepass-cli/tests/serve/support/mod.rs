//! A server on a temporary directory, a raw client, and a browser.

mod browser;
mod client;
mod mount;
mod server;

pub use browser::Browser;
pub use client::{Client, Reply};
pub use mount::Mount;
pub use server::{Server, Site};

/// The content of the file `F` that every site starts with.
pub const F: &[u8] = b"0123456789";
