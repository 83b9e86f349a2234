//! HTTP/2.

mod client;
mod handler;
mod lifecycle;
mod limits;
mod programs;
mod streams;
mod ways;
