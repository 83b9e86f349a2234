//! axum's own server, between a socket and a service of ours.
//!
//! The service is outermost, so no middleware comes after it. It swaps a file's body for one that
//! yields *markers*, slices of one fixed buffer, and queues a file range for each. hyper hands its
//! buffers to a vectored socket uncopied, so the socket knows a marker by its address, and sends
//! the range in its place.

mod connection;
mod markers;
mod self_test;

use std::convert::Infallible;
use std::io;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::extract::Request;
use axum::http::Version;
use axum::response::Response;
use axum::serve::{Listener, ListenerExt, Serve, TapIo};
use pagepass::tokio::Socket;
use tower::Service;

use crate::BoxFuture;
use crate::claim::Claim;
pub use connection::Connection;
use markers::{Jobs, MarkerBody};

/// axum gives connection info for any listener that is inside a `TapIo`.
type Wrapped<L> = TapIo<Accepting<L>, fn(&mut Connection<<L as Listener>::Io>)>;

type IncomingStream<'a, L> = axum::serve::IncomingStream<'a, Wrapped<L>>;

/// `axum::serve`, with `sendfile` for this crate's responses. It takes the same arguments and
/// returns axum's own type, so graceful shutdown, connection info, upgrades and HTTP/2 work as
/// before. The listener gives plain TCP or Unix sockets; for TLS, keep your server.
///
/// Accepted TCP sockets get `TCP_NODELAY` and, on Linux, a `TCP_NOTSENT_LOWAT` of 16 KiB.
///
/// ```
/// use std::net::SocketAddr;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let app = axum::Router::new().fallback_service(pagepass_hyper::ServeDir::new("public"));
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let shutdown = async {};
/// pagepass_hyper::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
///     .with_graceful_shutdown(shutdown)
///     .await?;
/// # Ok(())
/// # }
/// ```
///
/// Connection info is the listener's address type. For a type of your own, wrap the listener:
///
/// ```
/// use axum::serve::Listener;
/// use tokio::net::{TcpListener, TcpStream};
///
/// #[derive(Clone, Debug)]
/// struct Port(u16);
/// struct Ports(TcpListener);
///
/// impl Listener for Ports {
///     type Io = TcpStream;
///     type Addr = Port;
///
///     async fn accept(&mut self) -> (TcpStream, Port) {
///         let (socket, peer) = Listener::accept(&mut self.0).await;
///         (socket, Port(peer.port()))
///     }
///
///     fn local_addr(&self) -> std::io::Result<Port> {
///         Ok(Port(self.0.local_addr()?.port()))
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let app = axum::Router::new().into_make_service_with_connect_info::<Port>();
/// let listener = Ports(TcpListener::bind("127.0.0.1:0").await?);
/// # let shutdown = async {};
/// pagepass_hyper::serve(listener, app).with_graceful_shutdown(shutdown).await?;
/// # Ok(())
/// # }
/// ```
pub fn serve<L, M, S>(
    listener: L,
    make_service: M,
) -> Serve<Wrapped<L>, Connecting<M>, Outermost<S>>
where
    L: Listener<Io: Socket>,
    M: for<'a> Service<IncomingStream<'a, L>, Error = Infallible, Response = S>,
    for<'a> <M as Service<IncomingStream<'a, L>>>::Future: Send,
    S: Service<Request, Response = Response, Error = Infallible> + Clone + Send + 'static,
    S::Future: Send,
{
    let tune: fn(&mut Connection<L::Io>) =
        |connection| pagepass::internal::tokio::tune(connection.get_ref());
    axum::serve(Accepting(listener).tap_io(tune), Connecting(make_service))
}

/// Wraps each accepted socket.
#[derive(Debug)]
pub struct Accepting<L>(L);

impl<L: Listener<Io: Socket>> Listener for Accepting<L> {
    type Io = Connection<L::Io>;
    type Addr = L::Addr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        let takes_markers =
            pagepass::internal::ZERO_COPY && self_test::markers_keep_their_address().await;
        let (socket, address) = self.0.accept().await;
        (Connection::new(socket, takes_markers.then(Jobs::default)), address)
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.0.local_addr()
    }
}

/// Joins each connection's service to its socket.
#[derive(Debug)]
pub struct Connecting<M>(M);

impl<'a, L, M> Service<IncomingStream<'a, L>> for Connecting<M>
where
    L: Listener<Io: Socket>,
    M: Service<IncomingStream<'a, L>>,
{
    type Response = Outermost<M::Response>;
    type Error = M::Error;
    type Future = Joining<M::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), M::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, stream: IncomingStream<'a, L>) -> Self::Future {
        Joining { jobs: stream.io().jobs().cloned(), service: Box::pin(self.0.call(stream)) }
    }
}

/// A connection's service that is still being made.
#[derive(Debug)]
pub struct Joining<F> {
    service: std::pin::Pin<Box<F>>,
    jobs: Option<Jobs>,
}

impl<S, E, F: Future<Output = Result<S, E>>> Future for Joining<F> {
    type Output = Result<Outermost<S>, E>;

    fn poll(mut self: std::pin::Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.service
            .as_mut()
            .poll(context)
            .map_ok(|inner| Outermost { inner, jobs: self.jobs.take() })
    }
}

/// Swaps a file's untouched body for markers.
#[derive(Clone, Debug)]
pub struct Outermost<S> {
    inner: S,
    jobs: Option<Jobs>,
}

impl<S> Service<Request> for Outermost<S>
where
    S: Service<Request, Response = Response, Future: Send + 'static>,
{
    type Response = Response;
    type Error = S::Error;
    type Future = BoxFuture<Result<Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        // HTTP/2 cuts and copies what it is given.
        let jobs = self.jobs.clone().filter(|_| request.version() <= Version::HTTP_11);
        let future = self.inner.call(request);
        Box::pin(async move {
            let mut response = future.await?;
            if let Some(jobs) = jobs
                && let Some((content, send)) = Claim::redeem(&mut response)
            {
                response = response
                    .map(|replaced| Body::new(MarkerBody::new(content, send, jobs, replaced)));
            }
            Ok(response)
        })
    }
}
