use std::net::SocketAddr;
use std::path::PathBuf;

use axum::Router;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::request::Parts;
use axum::http::{Request, Response};
use axum::routing::get;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use pagepass_hyper::{FileResponse, Method, OpenError, Report};
use pagepass_testkit::{PATIENCE, bytes};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// What an untouched large body uses on this system.
pub const FAST: Option<Method> =
    Some(if pagepass::internal::ZERO_COPY { Method::Sendfile } else { Method::ReadWrite });
pub const READ: Option<Method> = Some(Method::ReadWrite);

/// A folder with `ten.txt` and `big.txt`, and a router that serves it through `FileResponse`.
pub struct Site {
    folder: TempDir,
    pub big: Vec<u8>,
    pub router: Router,
    reports: UnboundedReceiver<Report>,
}

impl Site {
    pub fn new() -> Self {
        let (folder, (sender, reports)) = (tempfile::tempdir().unwrap(), unbounded_channel());
        let root = folder.path().to_owned();
        let handler = async move |Path(name): Path<String>, request: Parts| {
            let file = FileResponse::open(root.join(name)).await?;
            Ok::<_, OpenError>(
                file.on_finish(move |report| _ = sender.send(report)).respond_to(&request),
            )
        };
        let router = Router::new().route("/{name}", get(handler));
        let site = Self { folder, big: bytes(1, 300_000), router, reports };
        site.write("ten.txt", b"0123456789");
        site.write("big.txt", &site.big);
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: &[u8]) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
        pagepass_testkit::age(&self.path(name));
    }

    pub async fn start(&self) -> SocketAddr {
        start(self.router.clone()).await
    }

    pub async fn report(&mut self) -> Report {
        tokio::time::timeout(PATIENCE, self.reports.recv()).await.unwrap().unwrap()
    }
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub async fn start(router: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(pagepass_hyper::serve(listener, router).into_future());
    address
}

/// `line` is a method and a target.
pub async fn ask(address: SocketAddr, line: &str, fields: &[(&str, &str)]) -> Response<Bytes> {
    let socket = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (mut client, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let (method, target) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(target).header("host", "test");
    let request =
        fields.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (head, body) =
        client.send_request(request.body(String::new()).unwrap()).await.unwrap().into_parts();
    Response::from_parts(head, body.collect().await.unwrap().to_bytes())
}

#[track_caller]
pub fn field<'a>(response: &'a Response<Bytes>, name: &str) -> &'a str {
    response.headers()[name].to_str().unwrap()
}

/// The status, and the body as text.
pub fn gist(response: &Response<Bytes>) -> (u16, &str) {
    (response.status().as_u16(), str::from_utf8(response.body()).unwrap())
}
