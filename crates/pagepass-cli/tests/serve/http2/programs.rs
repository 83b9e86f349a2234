//! Other people's HTTP/2: a conformance suite, and real clients.

use std::fs;
use std::process::Command;

use pagepass_testkit::{assert_same, bytes, need, run};

use super::handler::{TOKEN, writable};
use crate::support::{F, Server, Site};

#[test]
fn the_httpwg_suite_passes_in_full() {
    need!("httpwg");
    // The suite posts to `/`, and one case wants 200 for that.
    passes_httpwg(&Site::new().serve(&["--health", "/"]));
}

pub fn passes_httpwg(server: &Server) {
    let mut httpwg = Command::new("httpwg");
    httpwg.args(["--address", &server.address.to_string()]);
    let output = run(httpwg.args(["--frame-timeout", "20000", "--connect-timeout", "20000"]));
    // It exits with 0 after a bad flag too, so count.
    let report = String::from_utf8_lossy(&output.stderr);
    assert_eq!(report.matches("Test passed").count(), 107, "{report}");
}

#[test]
fn nghttp_gets_the_file_whatever_its_settings() {
    need!("nghttp");
    let (site, content) = (Site::new(), bytes(1, 1_000_003));
    site.write("large", &content);
    let server = site.serve(&[]);
    for flags in [
        &[][..],
        &["-w13"],
        &["-w8", "-W10"],
        &["--header-table-size=0", "--padding=200"],
        &["--continuation"],
    ] {
        let output = run(Command::new("nghttp").args(flags).arg(server.url("/large")));
        assert!(output.stderr.is_empty(), "{flags:?}: {}", String::from_utf8_lossy(&output.stderr));
        assert_same(&output.stdout, &content);
    }
}

#[test]
fn h2load_loses_no_request() {
    need!("h2load");
    let site = Site::new();
    site.write("16k", bytes(1, 16 << 10));
    let server = site.serve(&["--workers", "2"]);
    let urls = [server.url("/F"), server.url("/16k")];
    let output = run(Command::new("h2load").args(["-n4000", "-c4", "-m128"]).args(urls));
    let report = String::from_utf8_lossy(&output.stdout);
    let data = format!("({}) data", 2000 * (F.len() + (16 << 10)));
    assert!(report.contains("4000 2xx") && report.contains(&data), "{report}");
}

#[test]
fn curl_uploads_more_than_a_window_and_reads_a_refusal() {
    need!("curl");
    let (site, content) = (Site::new(), bytes(1, 20 << 20));
    let source = site.write_beside("source", &content);
    let server = writable(site, &[]);
    let curl = |flags: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--http2-prior-knowledge"]);
        run(curl.args(["-w", "%{http_version} %{http_code}"]).args(flags).arg(server.url("/new")))
            .stdout
    };
    assert!(curl(&["-T", &source]).ends_with(b"2 401"));
    assert!(curl(&["-T", &source, "-H", TOKEN]).ends_with(b"2 201"));
    assert_same(&fs::read(server.path("new")).unwrap(), &content);
    assert_same(&curl(&[]), &[&content[..], b"2 200"].concat());
}

#[test]
fn the_h2_crate_uploads_and_downloads_on_many_streams_at_once() {
    let server = writable(Site::new(), &[]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(async {
        let socket = tokio::net::TcpStream::connect(server.address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (client, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let round_trip = |number: usize| {
            let (client, url) = (client.clone(), server.url(&format!("/{number}")));
            tokio::spawn(async move {
                let content = bytes(number as u64, number * number * 500);
                assert_eq!(exchange(client.clone(), "PUT", &url, content.clone()).await.0, 201);
                assert_same(&exchange(client, "GET", &url, Vec::new()).await.1, &content);
            })
        };
        for task in (0..40).map(round_trip).collect::<Vec<_>>() {
            task.await.unwrap();
        }
    });
}

async fn exchange(
    client: h2::client::SendRequest<bytes::Bytes>,
    method: &str,
    url: &str,
    body: Vec<u8>,
) -> (u16, Vec<u8>) {
    let (name, value) = TOKEN.split_once(": ").unwrap();
    let request = http::Request::builder().method(method).uri(url).header(name, value);
    let mut client = client.ready().await.unwrap();
    let (response, mut sink) = client.send_request(request.body(()).unwrap(), false).unwrap();
    sink.send_data(body.into(), true).unwrap();
    let (head, mut source) = response.await.unwrap().into_parts();
    let mut body = Vec::new();
    while let Some(part) = source.data().await.transpose().unwrap() {
        source.flow_control().release_capacity(part.len()).unwrap();
        body.extend_from_slice(&part);
    }
    (head.status.as_u16(), body)
}
