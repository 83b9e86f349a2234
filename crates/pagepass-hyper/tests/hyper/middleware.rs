//! Whatever a layer does to a body, the client gets what that layer made.

use std::io::Read;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use pagepass_hyper::{FileResponse, Method, transparent};
use pagepass_testkit::assert_same;
use tower_http::compression::CompressionLayer;
use tower_http::limit::RequestBodyLimitLayer;
use tower_http::trace::TraceLayer;

use crate::site::*;

/// The body of `big.txt` through `router`, and the method that read the file.
async fn fetch(
    site: &mut Site,
    router: Router,
    fields: &[(&str, &str)],
) -> (Bytes, Option<Method>) {
    let body = ask(start(router).await, "GET /big.txt", fields).await.into_body();
    (body, site.report().await.method())
}

/// Changes one late byte, and forwards the exact length: nothing but the body shows it.
struct Redacted(Body);

impl HttpBody for Redacted {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<http_body::Frame<Bytes>, axum::Error>>> {
        let frame = std::pin::Pin::new(&mut self.0).poll_frame(context);
        let is_last = self.0.is_end_stream();
        let redact = |bytes: Bytes| {
            if is_last { [&bytes[..bytes.len() - 1], b"#"].concat().into() } else { bytes }
        };
        frame.map_ok(|frame| frame.map_data(redact))
    }

    fn size_hint(&self) -> http_body::SizeHint {
        self.0.size_hint()
    }
}

#[tokio::test]
async fn layers_that_wrap_the_body_get_reads_unless_vouched_for() {
    let mut site = Site::new();
    let plain = site.router.clone();
    let (trace, limit, gzip) =
        (TraceLayer::new_for_http, RequestBodyLimitLayer::new(9), CompressionLayer::new);
    let header = map_response(async |response: Response| ([("x-added", "1")], response));
    for (router, method) in [
        (plain.clone().layer(header).layer(axum::extract::DefaultBodyLimit::max(9)), FAST),
        (plain.clone().layer(trace()), READ),
        (plain.clone().layer(limit), READ),
        (plain.clone().layer(gzip()), READ),
        (plain.clone().layer(transparent(limit)).layer(trace()), READ),
        (plain.clone().layer(limit).layer(transparent(trace())), READ),
        (
            plain
                .clone()
                .layer(transparent(gzip()))
                .layer(transparent(limit))
                .layer(transparent(trace())),
            FAST,
        ),
    ] {
        let (body, used) = fetch(&mut site, router, &[]).await;
        assert_same(&body, &site.big);
        assert_eq!(used, method);
    }
}

#[tokio::test]
async fn compression_compresses_even_when_vouched_for() {
    let mut site = Site::new();
    let plain = site.router.clone();
    for router in [
        plain.clone().layer(CompressionLayer::new()),
        plain.layer(transparent(CompressionLayer::new())),
    ] {
        let (body, method) = fetch(&mut site, router, &[("accept-encoding", "gzip")]).await;
        let mut unpacked = Vec::new();
        flate2::read::GzDecoder::new(&body[..]).read_to_end(&mut unpacked).unwrap();
        assert_same(&unpacked, &site.big);
        assert_eq!(method, READ);
    }
}

#[tokio::test]
async fn a_change_that_keeps_the_length_reaches_the_client() {
    let mut site = Site::new();
    let redact =
        map_response(async |response: Response| response.map(|body| Body::new(Redacted(body))));
    let router = site.router.clone().layer(redact).layer(transparent(TraceLayer::new_for_http()));
    let (body, method) = fetch(&mut site, router, &[]).await;
    assert_same(&body, &[&site.big[..299_999], b"#"].concat());
    assert_eq!(method, READ);
}

#[tokio::test]
async fn a_body_that_is_collected_or_swapped_is_what_the_client_gets() {
    let mut site = Site::new();
    let collect = map_response(async |response: Response| {
        let (head, body) = response.into_parts();
        Response::from_parts(head, Body::from(body.collect().await.unwrap().to_bytes()))
    });
    let router = site.router.clone().layer(collect);
    assert_eq!(fetch(&mut site, router, &[]).await, (site.big.clone().into(), READ));

    // Another file's body of the same length, likely in the very box that the first has freed.
    let (other, path) = (vec![b'o'; 300_000], site.path("other"));
    site.write("other", &other);
    let swap = map_response(move |response: Response| {
        let path = path.clone();
        async move {
            let file = FileResponse::open(path).await.unwrap();
            let (head, _) = response.into_parts();
            Response::from_parts(head, file.into_response().into_body())
        }
    });
    let router = site.router.clone().layer(swap);
    assert_eq!(fetch(&mut site, router, &[]).await, (other.into(), None));
}

#[tokio::test]
async fn a_layer_that_reframes_the_body_gets_reads() {
    let mut site = Site::new();
    let chunked = map_response(async |mut response: Response| {
        response.headers_mut().remove("content-length");
        ([("transfer-encoding", "chunked")], response)
    });
    let service = tower::Layer::layer(&chunked, site.router.clone());
    let (listener, address) = listen().await;
    let service = axum::ServiceExt::<axum::extract::Request>::into_make_service(service);
    tokio::spawn(pagepass_hyper::serve(listener, service).into_future());
    assert_same(ask(address, "GET /big.txt", &[]).await.body(), &site.big);
    assert_eq!(site.report().await.method(), READ);
}
