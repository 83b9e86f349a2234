use std::fs::{File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{error, fmt};

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use pagepass::guard;
use pagepass_http::conditional::{self, Validators, Verdict};
use pagepass_http::range::{self, Multipart, Ranges, Selection};
use pagepass_http::{Field, Request, Version, field, mime};

use crate::Report;
use crate::body::{Content, Piece};
use crate::claim::Claim;
use crate::report::Callback;

/// The request's fields that decide what part of a file it gets, if any.
pub(crate) static CONDITIONS: [HeaderName; 6] = [
    header::RANGE,
    header::IF_RANGE,
    header::IF_MATCH,
    header::IF_NONE_MATCH,
    header::IF_MODIFIED_SINCE,
    header::IF_UNMODIFIED_SINCE,
];

/// A file as a handler's answer.
///
/// [`respond_to`](Self::respond_to) honours the request's ranges and conditions. Returned as it is,
/// it is the whole file with status 200.
///
/// ```
/// use axum::http::request::Parts;
/// use axum::response::Response;
/// use pagepass_hyper::{FileResponse, OpenError};
///
/// async fn download(request: Parts) -> Result<Response, OpenError> {
///     let file = FileResponse::open("Cargo.toml").await?.download_name("manifest.toml");
///     Ok(file.respond_to(&request))
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let app: axum::Router = axum::Router::new().route("/manifest", axum::routing::get(download));
///
/// let request = axum::http::Request::builder().header("range", "bytes=0-8").body(()).unwrap();
/// let response = download(request.into_parts().0).await.unwrap();
/// assert_eq!(response.status(), 206);
/// assert_eq!(response.headers()["content-length"], "9");
/// # }
/// ```
#[must_use]
pub struct FileResponse {
    file: Arc<File>,
    /// `None` if the file was promised never to change.
    version: Option<Arc<guard::Version>>,
    size: u64,
    /// In seconds since 1970.
    modified: u64,
    etag: String,
    content_type: HeaderValue,
    disposition: Option<HeaderValue>,
    callback: Option<Callback>,
}

impl FileResponse {
    /// Opens a regular file, and takes its type from its extension. The path is used as it is: for
    /// one that comes from a client, use [`ServeDir`](crate::ServeDir).
    ///
    /// # Errors
    ///
    /// The file cannot be opened, or is a directory, a FIFO or a device.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        let (file, metadata) =
            pagepass::internal::tokio::open(path.as_ref()).await.map_err(OpenError)?;
        Ok(Self::new(Arc::new(file), &metadata, type_of(path.as_ref())))
    }

    /// Serves an open file from its start, as `application/octet-stream`. Its position is not
    /// used, so one `Arc<File>` can serve many requests at once.
    ///
    /// # Errors
    ///
    /// It is not a regular file.
    pub async fn from_file(file: impl Into<Arc<File>>) -> Result<Self, OpenError> {
        let file = file.into();
        let metadata = pagepass::internal::tokio::metadata(&file).await.map_err(OpenError)?;
        Ok(Self::new(file, &metadata, HeaderValue::from_static(mime::UNKNOWN)))
    }

    fn new(file: Arc<File>, metadata: &Metadata, content_type: HeaderValue) -> Self {
        let modified =
            metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let (size, modified) = (metadata.len(), modified.unwrap_or_default());
        let etag = format!("\"{size:x}-{:x}-{:x}\"", modified.as_nanos(), incarnation(metadata));
        Self {
            file,
            version: Some(Arc::new(metadata.clone().into())),
            size,
            modified: modified.as_secs(),
            etag,
            content_type,
            disposition: None,
            callback: None,
        }
    }

    /// Sets `Content-Type`.
    pub fn content_type(self, content_type: HeaderValue) -> Self {
        Self { content_type, ..self }
    }

    /// Promises that the file is never written in place. Nothing is then copied or checked.
    pub fn immutable(self) -> Self {
        Self { version: None, ..self }
    }

    /// Has browsers save the file under `name`, which may be any text.
    pub fn download_name(self, name: &str) -> Self {
        let mut value = Vec::new();
        field::push_attachment(&mut value, name.as_bytes());
        Self { disposition: Some(visible(&value)), ..self }
    }

    /// Calls `callback` once the response has been sent or given up. It runs on the runtime, so it
    /// must not block.
    pub fn on_finish(self, callback: impl FnOnce(Report) + Send + 'static) -> Self {
        Self { callback: Some(Box::new(callback)), ..self }
    }

    /// The answer to `request`: 200, 206 with one or many ranges, 304, 412 or 416; and no body for
    /// HEAD.
    #[must_use]
    pub fn respond_to(self, request: &Parts) -> Response {
        self.answer(&request.method, &request.headers)
    }

    fn answer(self, method: &Method, headers: &HeaderMap) -> Response {
        let fields = fields(headers, &CONDITIONS);
        let request = Request::new(method.as_str(), b"/", b"", Version::Http11, &fields);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let current = Validators { etag: self.etag.as_bytes(), modified: self.modified.min(now) };
        let mut response = Response::default();
        let headers = response.headers_mut();
        headers.insert(header::ETAG, visible(current.etag));
        headers.insert(
            header::LAST_MODIFIED,
            value_of(|line| field::push_date(line, "", current.modified)),
        );
        let (status, pieces) = match conditional::evaluate(&request, Some(current)) {
            Verdict::NotModified => (StatusCode::NOT_MODIFIED, Vec::new()),
            Verdict::Failed => (StatusCode::PRECONDITION_FAILED, Vec::new()),
            Verdict::Proceed => {
                self.select(conditional::selection(&request, current, self.size, now), headers)
            }
        };
        if status.is_success() {
            headers.extend(self.disposition.map(|value| (header::CONTENT_DISPOSITION, value)));
            headers
                .insert(header::CONTENT_LENGTH, pieces.iter().map(Piece::len).sum::<u64>().into());
        }
        *response.status_mut() = status;
        let pieces = if method == Method::HEAD { Vec::new() } else { pieces };
        Claim::attach(&mut response, Content::new(self.file, self.version, pieces, self.callback));
        response
    }

    fn select(
        &self,
        selection: Selection<'_>,
        headers: &mut HeaderMap,
    ) -> (StatusCode, Vec<Piece>) {
        let content_range =
            |range| value_of(|line| range::push_content_range(line, range, self.size));
        headers.insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        let (status, range) = match selection {
            Selection::Whole => (StatusCode::OK, 0..self.size),
            Selection::One { offset, len } => {
                headers.insert(header::CONTENT_RANGE, content_range(Some(offset..offset + len)));
                (StatusCode::PARTIAL_CONTENT, offset..offset + len)
            }
            Selection::Many(ranges) => {
                return (StatusCode::PARTIAL_CONTENT, self.multipart(ranges, headers));
            }
            Selection::Unsatisfiable => {
                headers.insert(header::CONTENT_RANGE, content_range(None));
                return (StatusCode::RANGE_NOT_SATISFIABLE, Vec::new());
            }
        };
        headers.insert(header::CONTENT_TYPE, self.content_type.clone());
        (status, if range.is_empty() { Vec::new() } else { vec![Piece::File(range)] })
    }

    fn multipart(&self, ranges: Ranges<'_>, headers: &mut HeaderMap) -> Vec<Piece> {
        // The standard hasher is keyed by the system's random source.
        let random = |half: u8| u128::from(RandomState::new().hash_one(half)) << (64 * half);
        let framing = Multipart::new(random(0) | random(1));
        headers.insert(header::CONTENT_TYPE, value_of(|line| framing.push_content_type(line)));
        let content_type = self.content_type.to_str().unwrap_or(mime::UNKNOWN);
        let text = |write: &dyn Fn(&mut Vec<u8>)| {
            let mut text = Vec::new();
            write(&mut text);
            Piece::Text(text.into())
        };
        let parts = ranges.iter().flat_map(|range| {
            [
                text(&|text| framing.push_part(text, content_type, range.clone(), self.size)),
                Piece::File(range),
            ]
        });
        parts.chain([text(&|text| framing.push_end(text))]).collect()
    }
}

impl IntoResponse for FileResponse {
    fn into_response(self) -> Response {
        let mut response = self.answer(&Method::GET, &HeaderMap::new());
        // Without the request, no range can be honoured.
        response.headers_mut().remove(header::ACCEPT_RANGES);
        response
    }
}

impl fmt::Debug for FileResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("FileResponse");
        fields.field("file", &self.file).field("size", &self.size).finish_non_exhaustive()
    }
}

/// Differs between a file and another of the same size and pinned time that has replaced it.
#[cfg(unix)]
fn incarnation(metadata: &Metadata) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let changed = metadata.ctime().wrapping_mul(1_000_000_000).wrapping_add(metadata.ctime_nsec());
    changed as u64 ^ metadata.ino().wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(not(unix))]
fn incarnation(metadata: &Metadata) -> u64 {
    let created = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    created.unwrap_or_default().as_nanos() as u64
}

pub(crate) fn type_of(path: &Path) -> HeaderValue {
    HeaderValue::from_static(mime::of(path.file_name().unwrap_or_default().as_encoded_bytes()))
}

/// The lines with these names, as the sans-IO code takes them.
pub(crate) fn fields<'a>(headers: &'a HeaderMap, names: &'a [HeaderName]) -> Vec<Field<'a>> {
    let present = headers.iter().filter(|(name, _)| names.contains(name));
    present.map(|(name, value)| Field { name: name.as_str(), value: value.as_bytes() }).collect()
}

/// A value that this crate made of visible ASCII.
pub(crate) fn visible(value: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(value).expect("it has no control characters")
}

/// The value of the one header line that `write` appends.
fn value_of(write: impl FnOnce(&mut Vec<u8>)) -> HeaderValue {
    let mut line = Vec::with_capacity(96);
    write(&mut line);
    visible(field::lines(&line).next().unwrap_or_default().1)
}

/// A file could not be served. As a response it is 404 if there is no such file or it may not be
/// read, and otherwise 500; neither names the path.
///
/// ```
/// use axum::response::IntoResponse;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let error = pagepass_hyper::FileResponse::open("missing").await.unwrap_err();
/// assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
/// assert_eq!(error.into_response().status(), 404);
/// # }
/// ```
#[derive(Debug)]
pub struct OpenError(io::Error);

impl OpenError {
    /// The kind of the cause. Convert into an `io::Error` for all of it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind()
    }

    pub(crate) fn is_missing(&self) -> bool {
        use ErrorKind::*;
        let absent = [NotFound, NotADirectory, IsADirectory, InvalidFilename, InvalidInput];
        absent.contains(&self.kind()) || self.kind() == PermissionDenied
    }
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot serve the file: {}", self.0)
    }
}

impl error::Error for OpenError {}

impl From<OpenError> for io::Error {
    fn from(error: OpenError) -> Self {
        error.0
    }
}

impl IntoResponse for OpenError {
    fn into_response(self) -> Response {
        if self.is_missing() { StatusCode::NOT_FOUND } else { StatusCode::INTERNAL_SERVER_ERROR }
            .into_response()
    }
}
