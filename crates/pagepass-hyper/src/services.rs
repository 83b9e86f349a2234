//! Stand-ins for tower-http's services of the same names, with the same methods.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::BoxError;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use pagepass_http::coding::Coding;
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt};

use crate::BoxFuture;
use crate::lookup::Lookup;

/// Serves the files beneath a directory, with ranges and conditionals.
///
/// Each request opens its file anew, so it is never stale. A path with `..` is not found. As in
/// tower-http, symbolic links are followed and names that start with a dot are served.
///
/// ```
/// use pagepass_hyper::{ServeDir, ServeFile};
/// use tower::ServiceExt;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let site = ServeDir::new("src").precompressed_br().fallback(ServeFile::new("Cargo.toml"));
/// let request = axum::http::Request::get("/no/such/page").body(String::new()).unwrap();
/// let response = site.oneshot(request).await.unwrap();
/// assert_eq!(response.headers()["content-type"], "application/toml");
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ServeDir(Arc<Settings>);

#[derive(Clone, Debug)]
struct Settings {
    lookup: Lookup,
    fallback: Option<BoxCloneSyncService<Request, Response, Infallible>>,
    falls_back_for_any_method: bool,
}

impl ServeDir {
    /// Serves `path`, which need not exist yet.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self::of(Lookup::new(path.as_ref(), false))
    }

    fn of(lookup: Lookup) -> Self {
        Self(Arc::new(Settings { lookup, fallback: None, falls_back_for_any_method: false }))
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    fn precompressed(self, coding: Coding) -> Self {
        self.with(|settings| settings.lookup.precompressed[coding as usize] = true)
    }

    /// Whether a directory stands for its `index.html`, after a redirect that adds the final
    /// slash. On by default; when off, a directory is not found.
    pub fn append_index_html_on_directories(self, append: bool) -> Self {
        self.with(|settings| settings.lookup.appends_index = append)
    }

    /// Whether `/about` falls back to `about.html`. Off by default.
    pub fn html_as_default_extension(self, append: bool) -> Self {
        self.with(|settings| settings.lookup.appends_html = append)
    }

    /// Promises that no file is written in place. Nothing is then copied or checked.
    pub fn immutable(self) -> Self {
        self.with(|settings| settings.lookup.is_immutable = true)
    }

    /// Sends `name.gz`, if there is one, to clients that accept gzip.
    pub fn precompressed_gzip(self) -> Self {
        self.precompressed(Coding::Gzip)
    }

    /// Sends `name.br`, if there is one, to clients that accept Brotli.
    pub fn precompressed_br(self) -> Self {
        self.precompressed(Coding::Brotli)
    }

    /// Sends `name.zst`, if there is one, to clients that accept Zstandard.
    pub fn precompressed_zstd(self) -> Self {
        self.precompressed(Coding::Zstd)
    }

    /// Passes requests for which there is no file to `service`.
    pub fn fallback<S>(self, service: S) -> Self
    where
        S: Service<Request, Error = Infallible> + Clone + Send + Sync + 'static,
        S::Response: IntoResponse,
        S::Future: Send,
    {
        let service = BoxCloneSyncService::new(service.map_response(IntoResponse::into_response));
        self.with(|settings| settings.fallback = Some(service))
    }

    /// Like [`fallback`](Self::fallback), but the status is always 404, and `service` does not see
    /// the request's ranges and conditions.
    pub fn not_found_service<S>(self, service: S) -> Self
    where
        S: Service<Request, Error = Infallible> + Clone + Send + Sync + 'static,
        S::Response: IntoResponse,
        S::Future: Send,
    {
        let unconditional = |mut request: Request| {
            crate::response::CONDITIONS
                .iter()
                .for_each(|name| _ = request.headers_mut().remove(name));
            request
        };
        let not_found = |response| (StatusCode::NOT_FOUND, response);
        self.fallback(service.map_request(unconditional).map_response(not_found))
    }

    /// Whether methods other than GET and HEAD go to the fallback. By default they get 405.
    pub fn call_fallback_on_method_not_allowed(self, call_fallback: bool) -> Self {
        self.with(|settings| settings.falls_back_for_any_method = call_fallback)
    }
}

impl Settings {
    async fn answer(&self, request: Request) -> Response {
        let (request, body) = request.into_parts();
        if request.method == Method::GET || request.method == Method::HEAD {
            if let Some(response) = self.lookup.answer(&request).await {
                return response;
            }
        } else if !self.falls_back_for_any_method || self.fallback.is_none() {
            return (StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "GET,HEAD")]).into_response();
        }
        match self.fallback.clone() {
            Some(fallback) => {
                fallback.oneshot(Request::from_parts(request, body)).await.into_response()
            }
            None => StatusCode::NOT_FOUND.into_response(),
        }
    }
}

impl<B> Service<Request<B>> for ServeDir
where
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (settings, request) = (Arc::clone(&self.0), request.map(Body::new));
        Box::pin(async move { Ok(settings.answer(request).await) })
    }
}

/// Serves one file, whatever the request's path, with ranges and conditionals.
///
/// ```
/// use pagepass_hyper::ServeFile;
/// use tower::ServiceExt;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let request = axum::http::Request::get("/anything").body(String::new()).unwrap();
/// let response = ServeFile::new("Cargo.toml").oneshot(request).await.unwrap();
/// assert_eq!(response.status(), 200);
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ServeFile(ServeDir);

impl ServeFile {
    /// Serves `path`, with the type that its extension stands for.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(ServeDir::of(Lookup::new(path.as_ref(), true)))
    }

    /// Sets `Content-Type`.
    pub fn content_type(self, content_type: HeaderValue) -> Self {
        Self(self.0.with(|settings| settings.lookup.content_type = Some(content_type)))
    }

    /// As [`ServeDir::immutable`].
    pub fn immutable(self) -> Self {
        Self(self.0.immutable())
    }

    /// As [`ServeDir::precompressed_gzip`].
    pub fn precompressed_gzip(self) -> Self {
        Self(self.0.precompressed_gzip())
    }

    /// As [`ServeDir::precompressed_br`].
    pub fn precompressed_br(self) -> Self {
        Self(self.0.precompressed_br())
    }

    /// As [`ServeDir::precompressed_zstd`].
    pub fn precompressed_zstd(self) -> Self {
        Self(self.0.precompressed_zstd())
    }
}

impl<B> Service<Request<B>> for ServeFile
where
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.0.call(request)
    }
}
