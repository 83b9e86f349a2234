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
//! `sendfile` sends references to the file's pages, so overwriting a file in place can change
//! bytes that are already queued. Replace files by renaming over them. A file that shrinks while it
//! is sent ends the connection, short of its `Content-Length`.

#![warn(missing_docs, missing_debug_implementations)]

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

type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;

/// Nothing that is guarded here can be left half changed by a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
