//! `sendfile` for axum and hyper.
//!
//! [`FileResponse`], [`ServeDir`] and [`ServeFile`] answer with files, under any server and any
//! middleware. Changing `axum::serve` to [`serve`] makes them go out by `sendfile`.
//!
//! ```
//! use axum::Router;
//! use pagepass_hyper::ServeDir;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let app = Router::new().nest_service("/assets", ServeDir::new("assets"));
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! # let shutdown = async {};
//! pagepass_hyper::serve(listener, app).with_graceful_shutdown(shutdown).await?;
//! # Ok(())
//! # }
//! ```
//!
//! # When sendfile is used
//!
//! A file's body is an ordinary one that reads the file. [`serve`] replaces it only
//! - on Linux, over HTTP/1, and for 32 KiB or more, below which reading is cheaper;
//! - if it arrives as the very body that was made. Middleware that only changes headers keeps it.
//!   Middleware that wraps the body does not, unless you vouch for it with [`transparent`].
//!
//! The bytes are the same either way, and a [`Report`] says which way they went.
//!
//! A complete response is one version of the file. If the file is changed in place while it is
//! sent, the connection ends short of its `Content-Length`. For that, [`pagepass::guard`] copies at
//! least the last 256 KiB, and all of a file that was written a moment ago, unless you promise that
//! the file is [immutable](FileResponse::immutable).

#![warn(missing_docs, missing_debug_implementations, unnameable_types)]

mod body;
mod claim;
mod lookup;
mod report;
mod response;
mod serve;
mod services;
mod sys;
mod transparent;

pub use pagepass::Method;
pub use report::Report;
pub use response::{FileResponse, OpenError};
pub use serve::serve;
pub use services::{ServeDir, ServeFile};
pub use transparent::{Transparent, transparent};

/// The types that [`serve`] and [`transparent`] name in their signatures. No program needs to build one.
pub mod types {
    pub use crate::serve::{Accepting, Connecting, Connection, Joining, Outermost};
    pub use crate::transparent::Inspect;
}

type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;

/// Nothing that is guarded here can be left half changed by a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
