//! A download service: the files of one folder, for clients that have the token.
//!
//! ```sh
//! TOKEN=secret cargo run --bin downloads -- 127.0.0.1:8080 /srv/files
//! curl -OJ -H 'Authorization: Bearer secret' http://127.0.0.1:8080/files/report.pdf
//! ```

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, io};

use axum::Router;
use axum::extract::{ConnectInfo, Path, Request, State};
use axum::http::{StatusCode, header, request::Parts};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use pagepass_hyper::{FileResponse, OpenError};
use subtle::ConstantTimeEq;

struct Settings {
    folder: PathBuf,
    authorization: String,
}

#[tokio::main]
async fn main() -> io::Result<()> {
    let token = env::var("TOKEN").ok().filter(|token| !token.is_empty());
    let (Some(token), Some(address), Some(folder)) =
        (token, env::args().nth(1), env::args_os().nth(2))
    else {
        return Err(io::Error::other("usage: TOKEN=secret downloads ADDRESS FOLDER"));
    };
    let settings =
        Arc::new(Settings { folder: folder.into(), authorization: format!("Bearer {token}") });
    let app = Router::new()
        .route("/files/{name}", get(download))
        .layer(middleware::from_fn_with_state(Arc::clone(&settings), authenticate))
        .with_state(settings);

    let listener = tokio::net::TcpListener::bind(address).await?;
    eprintln!("listening on {}", listener.local_addr()?);
    pagepass_hyper::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) })
        .await
}

async fn authenticate(
    State(settings): State<Arc<Settings>>,
    request: Request,
    next: Next,
) -> Response {
    let given =
        request.headers().get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    if given.ct_eq(settings.authorization.as_bytes()).into() {
        next.run(request).await
    } else {
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")]).into_response()
    }
}

async fn download(
    State(settings): State<Arc<Settings>>,
    ConnectInfo(client): ConnectInfo<SocketAddr>,
    Path(name): Path<String>,
    request: Parts,
) -> Result<Response, OpenError> {
    // The name is the client's, and may hold an encoded slash.
    if std::path::Path::new(&name).file_name() != Some(OsStr::new(&name)) {
        return Ok(StatusCode::NOT_FOUND.into_response());
    }
    let file = FileResponse::open(settings.folder.join(&name)).await?.download_name(&name);
    let file = file.on_finish(move |report| {
        eprintln!("{client} got {} bytes of {name:?} by {:?}", report.bytes(), report.method());
    });
    Ok(file.respond_to(&request))
}
