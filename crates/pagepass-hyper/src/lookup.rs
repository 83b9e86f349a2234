//! From a request to a file: its path, its index, and its precompressed siblings.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use pagepass_http::coding::{self, Coding};
use pagepass_http::{Request, Version, path};

use crate::response::{fields, type_of, visible};
use crate::{FileResponse, OpenError};

#[derive(Clone, Debug)]
pub(crate) struct Lookup {
    pub path: PathBuf,
    /// `path` is the one file to serve, not a directory.
    pub is_file: bool,
    pub content_type: Option<HeaderValue>,
    pub appends_index: bool,
    pub appends_html: bool,
    pub is_immutable: bool,
    /// By [`Coding`].
    pub precompressed: [bool; Coding::ALL.len()],
}

impl Lookup {
    pub fn new(path: &Path, is_file: bool) -> Self {
        let (path, precompressed) = (path.to_owned(), Default::default());
        Self {
            path,
            is_file,
            content_type: None,
            appends_index: true,
            appends_html: false,
            is_immutable: false,
            precompressed,
        }
    }

    /// `None` if there is nothing to serve.
    pub async fn answer(&self, request: &Parts) -> Option<Response> {
        let mut path = self.path.clone();
        let names_directory = !self.is_file && push_url(&mut path, request.uri.path())?;
        if names_directory {
            self.appends_index.then(|| path.push("index.html"))?;
        }
        let mut result = self.open(&path, request).await;
        let is_named_file = !self.is_file && !names_directory;
        match result.as_ref().map_err(OpenError::kind) {
            Err(ErrorKind::IsADirectory) if is_named_file && self.appends_index => {
                return Some(redirect(request));
            }
            Err(ErrorKind::NotFound)
                if is_named_file && self.appends_html && path.extension().is_none() =>
            {
                result = self.open(&path.with_extension("html"), request).await;
            }
            _ => {}
        }
        match result {
            Err(error) if error.is_missing() => None,
            result => Some(result.into_response()),
        }
    }

    /// Answers with the file, or with the sibling that the client likes best.
    async fn open(&self, path: &Path, request: &Parts) -> Result<Response, OpenError> {
        let (file, coding) = match FileResponse::open(path).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            plain => match self.sibling(path, request).await {
                Some((file, coding)) => (file.content_type(type_of(path)), Some(coding)),
                None => (plain?, None),
            },
        };
        let file = self.content_type.iter().cloned().fold(file, FileResponse::content_type);
        let mut response =
            if self.is_immutable { file.immutable() } else { file }.respond_to(request);
        if let Some(coding) = coding.filter(|_| response.status().is_success()) {
            response
                .headers_mut()
                .insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding.name()));
        }
        if self.precompressed.contains(&true) {
            response
                .headers_mut()
                .insert(header::VARY, HeaderValue::from_static("accept-encoding"));
        }
        Ok(response)
    }

    async fn sibling(&self, path: &Path, request: &Parts) -> Option<(FileResponse, Coding)> {
        let mut untried = self.precompressed;
        while untried.contains(&true) {
            let coding = {
                let names = [header::ACCEPT_ENCODING];
                let fields = fields(&request.headers, &names);
                let request = Request::new("GET", b"/", b"", Version::Http11, &fields);
                coding::choose(&request, |coding| untried[coding as usize])?
            };
            let mut name = OsString::from(path);
            name.push(coding.suffix());
            if let Ok(file) = FileResponse::open(name).await {
                return Some((file, coding));
            }
            untried[coding as usize] = false;
        }
        None
    }
}

/// Appends a URL's path to a directory, and says whether it ends in a slash. `None` if it names
/// nothing beneath the directory.
fn push_url(directory: &mut PathBuf, url: &str) -> Option<bool> {
    // Even one that stays inside would get round the router, which has matched the path as sent.
    if url.contains("..") || url.contains('%') {
        let plain = url.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/");
        plain.split('/').all(|segment| segment != "..").then_some(())?;
    }
    let mut decoded = Vec::with_capacity(url.len());
    path::decode(url.as_bytes(), &mut decoded).ok()?;
    for name in decoded.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
        #[cfg(unix)]
        directory.push(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(name));
        #[cfg(not(unix))]
        directory.push(windows_name(name)?);
    }
    Some(decoded.ends_with(b"/"))
}

/// A name that Windows takes for one plain file: no separator, drive, stream or device, and no
/// final dot or space, which it would drop.
#[cfg(any(not(unix), test))]
fn windows_name(name: &[u8]) -> Option<&str> {
    let name = str::from_utf8(name).ok()?;
    let stem = name.split('.').next()?.trim_end().to_ascii_uppercase();
    let port = stem.strip_prefix("COM").or(stem.strip_prefix("LPT"));
    let is_device = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"].contains(&&*stem)
        || port.is_some_and(|number| {
            number.chars().count() == 1 && number.chars().all(char::is_numeric)
        });
    (!is_device && !name.contains(['\\', ':']) && !name.ends_with(['.', ' '])).then_some(name)
}

/// Adds the slash. The location is relative, so it is right under any prefix that a router or a
/// proxy has taken off, and can never name another host.
fn redirect(request: &Parts) -> Response {
    let name = request.uri.path().rsplit('/').next().unwrap_or_default();
    let query = request.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let mut location = Vec::new();
    path::tidy(format!("./{name}/{query}").as_bytes(), &mut location);
    (StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, visible(&location))]).into_response()
}

#[test]
fn windows_gets_only_plain_names() {
    for name in ["..\\x", "c:", "a.txt::$DATA", "nul", "Con.txt", "COM1", "lpt²", "a.", ".. "] {
        assert_eq!(windows_name(name.as_bytes()), None, "{name}");
    }
    for name in ["a b.txt", "console.js", "com10", ".well-known"] {
        assert_eq!(windows_name(name.as_bytes()), Some(name));
    }
}
