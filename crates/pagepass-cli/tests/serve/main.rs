//! `pagepass serve`, as clients see it.

mod budgets;
mod cache;
mod clients;
mod conditions;
mod dax;
mod framing;
mod gateway;
mod http2;
mod inheritance;
mod large_uploads;
mod lifecycle;
mod limits;
mod listing;
mod neighbours;
mod paths;
mod process;
mod sharing;
mod siblings;
mod sites;
mod store;
mod support;
mod tls;
mod transfers;
mod upload_checks;
mod uploads;
mod versions;
