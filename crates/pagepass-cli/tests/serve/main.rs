//! `pagepass serve`, as clients see it.

mod cache;
mod clients;
mod conditions;
mod dax;
mod framing;
mod http2;
mod inheritance;
mod lifecycle;
mod limits;
mod listing;
mod paths;
mod process;
mod sites;
mod support;
mod tls;
mod transfers;
mod uploads;
