//! Sessions against each other, against rustls's own record layer, and against OpenSSL.

mod certificates;
mod kernel;
mod peer;
mod pem;
mod session;
