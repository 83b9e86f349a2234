use std::task::{Context, Poll};

use axum::response::{IntoResponse, Response};
use tower::{Layer, Service};

use crate::BoxFuture;
use crate::claim::Claim;

/// Keeps `sendfile` under a layer that wraps response bodies without changing their bytes, such as
/// tower-http's `TraceLayer`, `RequestBodyLimitLayer` and `CompressionLayer`.
///
/// You vouch that `layer` changes the bytes only when it also changes the body's length or its
/// `Content-Encoding`; those responses are read as usual. For the others, the layer's body is kept
/// but never polled, so it sees no chunks: do not use this for one that hashes or throttles.
///
/// ```
/// use axum::Router;
/// use pagepass_hyper::{ServeDir, transparent};
/// use tower_http::trace::TraceLayer;
///
/// let app: Router = Router::new()
///     .fallback_service(ServeDir::new("public"))
///     .layer(transparent(TraceLayer::new_for_http()));
/// ```
pub fn transparent<L>(layer: L) -> Transparent<L> {
    Transparent(layer)
}

/// The layer that [`transparent`] returns.
///
/// ```
/// use pagepass_hyper::{Transparent, transparent};
/// use tower_http::limit::RequestBodyLimitLayer;
///
/// let limit: Transparent<RequestBodyLimitLayer> = transparent(RequestBodyLimitLayer::new(1 << 20));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Transparent<L>(L);

impl<S, L: Layer<Inspect<S>>> Layer<S> for Transparent<L> {
    type Service = Inspect<L::Service>;

    fn layer(&self, inner: S) -> Self::Service {
        let inner = self.0.layer(Inspect { inner, act: Claim::vouch });
        Inspect { inner, act: Claim::renew }
    }
}

/// A service that acts on each response of another.
#[derive(Clone, Debug)]
pub struct Inspect<S> {
    inner: S,
    act: fn(&mut Response),
}

impl<S, R> Service<R> for Inspect<S>
where
    S: Service<R, Response: IntoResponse, Future: Send + 'static>,
{
    type Response = Response;
    type Error = S::Error;
    type Future = BoxFuture<Result<Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let (future, act) = (self.inner.call(request), self.act);
        Box::pin(async move {
            let mut response = future.await?.into_response();
            act(&mut response);
            Ok(response)
        })
    }
}
