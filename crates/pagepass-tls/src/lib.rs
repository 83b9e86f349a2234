//! TLS for pagepass. Internal: the API may change in any release.
//!
//! rustls does the handshake, derives every key, and seals and opens the records, until the kernel
//! takes a direction over ([`Session::offload`]). This crate moves the records to and from a
//! socket, and acts on those that are not data. An idle session holds only its keys.
//!
//! A [`Session`] owns no socket. On a non-blocking one its calls end with `WouldBlock`, and on a
//! blocking one they wait.
//!
//! ```
//! use std::io::{Read, Write};
//! use std::os::unix::net::UnixStream;
//!
//! use pagepass_tls::{Client, Identity, Server, Stream};
//!
//! let identity = Identity::self_signed(&["localhost"])?;
//! let client = Client::pinned(identity.fingerprint());
//! let server = Server::private(identity);
//! let (near, far) = UnixStream::pair()?;
//! std::thread::spawn(move || Stream::new(server.accept()?, far)?.write_all(b"hello"));
//!
//! let mut greeting = [0; 5];
//! Stream::new(client.connect("localhost")?, near)?.read_exact(&mut greeting)?;
//! assert_eq!(&greeting, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod certificates;
mod client;
mod clients;
mod error;
mod exporter;
mod identity;
mod kernel;
mod leaf;
mod provider;
mod record;
mod server;
mod session;
mod stream;
#[allow(unsafe_code)]
mod sys;

pub use certificates::Certificates;
pub use client::Client;
pub use clients::{ClientAuthorities, PeerCertificate};
pub use error::{SetupError, is_plain_http};
pub use identity::{Identity, SigningRequest};
pub use kernel::{KernelSupport, Offload, kernel_support};
pub use server::{ACME_PROTOCOL, Server, Version};
pub use session::{Receiver, Sender, Session};
pub use stream::Stream;
