//! `pagepass serve`, as clients see it.

mod http2;
mod support;
mod tls;
