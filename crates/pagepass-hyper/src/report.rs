use std::sync::Mutex;

use crate::{Method, lock};

/// How much of a file was sent, and by which method.
///
/// ```
/// use axum::response::IntoResponse;
/// use pagepass_hyper::{FileResponse, Report};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let (reports, received) = std::sync::mpsc::channel::<Report>();
/// let file = FileResponse::open("Cargo.toml").await?;
/// let response = file.on_finish(move |report| reports.send(report).unwrap()).into_response();
/// drop(response);
///
/// let report = received.recv().unwrap();
/// assert_eq!((report.bytes(), report.method(), report.is_complete()), (0, None, false));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    bytes: u64,
    expected: u64,
    method: Option<Method>,
}

impl Report {
    /// The file's bytes that the socket took by `sendfile`, or that the server took from ordinary
    /// reads. Neither proves that the client has them.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The cheapest method that moved any of them. `None` if there were none.
    pub fn method(&self) -> Option<Method> {
        self.method
    }

    /// Whether that was all that the response promised, which for HEAD or a 304 is nothing.
    pub fn is_complete(&self) -> bool {
        self.bytes == self.expected
    }
}

pub(crate) type Callback = Box<dyn FnOnce(Report) + Send>;

/// Counts for one response, and reports when the last part of it is dropped.
pub(crate) struct Reporter(Mutex<(Report, Option<Callback>)>);

impl Reporter {
    pub fn new(expected: u64, callback: Option<Callback>) -> Self {
        Self(Mutex::new((Report { bytes: 0, expected, method: None }, callback)))
    }

    pub fn add(&self, method: Method, bytes: u64) {
        if bytes > 0 {
            let (report, _) = &mut *lock(&self.0);
            report.bytes += bytes;
            report.method = Some(report.method.map_or(method, |earlier| earlier.min(method)));
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        let (report, callback) = &mut *lock(&self.0);
        if let Some(callback) = callback.take() {
            callback(*report);
        }
    }
}
