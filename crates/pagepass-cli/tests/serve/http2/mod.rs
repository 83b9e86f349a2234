//! HTTP/2.

mod browser;
pub mod client;
mod handler;
mod lifecycle;
mod limits;
pub mod programs;
mod secure;
mod streams;
mod ways;
