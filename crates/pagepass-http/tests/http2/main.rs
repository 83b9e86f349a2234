//! An HTTP/2 connection driven in memory, with time stepped by hand.

mod client;
mod flow;
mod lifecycle;
mod limits;
mod requests;
mod scheduling;
